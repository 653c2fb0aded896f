"""Convolutions of every rank: strided, dilated, grouped and transposed.

⟨y, conv(x, w)⟩ is linear in each of x, w and y. Its three gradients are the three primitives here,
so the transposes of each are the other two, and every order runs on PyTorch's three kernels.
Images are (batch, *space, channels), and weights (outputs, *taps, inputs of one group).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Fates, Node, Nodes, Primitive, Shape, Tangents, Type, axis_rules
from jetfold._lowerings.images.channels import (
    as_image,
    blank_image,
    channels_first,
    channels_last,
    per_axis,
)
from jetfold._lowerings.images.patches import Window, patches, spread_over_windows, window_sums
from jetfold._lowerings.movement.padding import pad
from jetfold._lowerings.registry import aten, lowering
from jetfold._sparsity.rules import resembles
from jetfold._targets import target_of

_FEW_CHANNELS = 8


def _shape(result: str, known: dict[str, Any], space: Shape, groups: int) -> Shape:
    """The shape of x, w or y, given its spatial part and the other two, as nodes or tensors."""
    if result == "y":
        return (known["x"].shape[0], *space, known["w"].shape[0])
    if result == "x":
        return (known["y"].shape[0], *space, known["w"].shape[-1] * groups)
    return (known["y"].shape[-1], *space, known["x"].shape[-1] // groups)


def _output_kernel(x: Tensor, w: Tensor, space: Shape, window: Window, groups: int) -> Tensor:
    y = torch.convolution(as_image(x), as_image(w), None, *window, False, (0,) * len(space), groups)
    return y.movedim(1, -1)


def _backward(x: Tensor, w: Tensor, y: Tensor, window: Window, groups: int, index: int) -> Tensor:
    mask, no_padding = [i == index for i in range(3)], (0,) * len(window.stride)
    results: Sequence[Tensor] = aten.convolution_backward.default(
        y, x, w, None, *window, False, no_padding, groups, mask
    )
    return results[index].movedim(1, -1)


def _input_kernel(w: Tensor, y: Tensor, space: Shape, window: Window, groups: int) -> Tensor:
    x = blank_image(y, _shape("x", {"w": w, "y": y}, space, groups))
    return _backward(x, as_image(w), as_image(y), window, groups, 0)


def _weight_kernel(x: Tensor, y: Tensor, space: Shape, window: Window, groups: int) -> Tensor:
    w = blank_image(y, _shape("w", {"x": x, "y": y}, space, groups))
    return _backward(as_image(x), w, as_image(y), window, groups, 1)


def _apply(result: str, known: dict[str, Node], space: Shape, window: Window, groups: int) -> Node:
    args = [known[role] for role in "xwy" if role != result]
    return _PRIMITIVES[result](*args, space=space, window=window, groups=groups)


def _folded(stack: Node, axis: int, groups: int) -> Node:
    """Merge the first axis of a stack into an axis of its samples, inside each of some groups."""
    size, shape = stack.shape[0], stack.shape[1:]
    axis %= len(shape)
    split = p.reshape(
        stack, (size, *shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    )
    return p.reshape(p.move(split, 0, axis + 1), p.resized(shape, axis, size * shape[axis]))


def _unfolded(x: Node, axis: int, groups: int, size: int) -> Node:
    axis %= x.ndim
    shape = p.resized(x.shape, axis, x.shape[axis] // size)
    split = p.reshape(x, (*shape[:axis], groups, size, shape[axis] // groups, *shape[axis + 1 :]))
    return p.reshape(p.move(split, axis + 1, 0), (size, *shape))


def _per_sample_weights(x: Node, y: Node, taps: Shape, window: Window) -> Node:
    """One matrix product for each sample: a CPU runs that faster than a group for each."""
    size, outputs, inputs = x.shape[0], y.shape[-1], x.shape[-1]
    rows, width = math.prod(y.shape[1:-1]), inputs * math.prod(taps)
    images, x, y = x.shape[1], _folded(x, 0, 1), p.reshape(y, (size, rows, outputs))
    if inputs < _FEW_CHANNELS and window.stride[-1] == 1 and images == 1:
        # Only positions give the copy long runs, and BLAS is slow with few columns.
        columns = p.reshape(patches(x, taps, window, "ctp"), (size, width, rows))
        product = p.swap(p.contract(columns, "bkr", y, "bro", "bko"))
        return p.move(p.reshape(product, (size, outputs, inputs, *taps)), 2, -1)
    # The result must end with its taps last, so transpose whichever is smaller: it or the patches.
    order = "pct" if rows < 2 * outputs else "ptc"
    columns = p.reshape(patches(x, taps, window, order), (size, rows, width))
    product = p.contract(y, "bro", columns, "brk", "bok")
    if order == "pct":
        return p.move(p.reshape(product, (size, outputs, inputs, *taps)), 2, -1)
    return p.reshape(product, (size, outputs, *taps, inputs))


def _primitive(name: str, result: str, kernel: Callable[..., Tensor]) -> Primitive:
    roles = [role for role in "xwy" if role != result]

    def named(args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(roles, args, strict=True))

    def infer(*args: Node, space: Shape, window: Window, groups: int) -> Type:
        return args[0].type.with_shape(_shape(result, named(args), space, groups))

    def simplify(*args: Node, **params: Any) -> Node | None:
        return p.zeros(infer(*args, **params)) if any(0 in x.shape for x in args) else None

    def transpose(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
        known = {**named(node.args), result: cotangent}
        window, groups = node.params["window"], node.params["groups"]
        return [
            _apply(role, known, known[role].shape[1:-1], window, groups) if want else None
            for role, want in zip(roles, wanted, strict=True)
        ]

    def batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
        """The samples join the index that the mapped two of x, w and y share, or become groups."""
        space, window, groups = (node.params[key] for key in ("space", "window", "groups"))
        shared = next((role for role, has_axis in named(mapped).items() if not has_axis), None)
        if shared is None and result == "w" and groups == 1 and _suits_patches(node, space):
            return _per_sample_weights(args[0], args[1], space, window)
        places = {
            "w": {"x": (0, 1), "y": (0, 1)},
            "x": {"w": (0, groups), "y": (-1, groups)},
            "y": {"x": (-1, groups), "w": (-1, 1)},
            None: {"x": (-1, 1), "w": (0, 1), "y": (-1, 1)},
        }[shared]
        known = {r: x if r == shared else _folded(x, *places[r]) for r, x in named(args).items()}
        whole = _apply(result, known, space, window, groups if shared else groups * size)
        return _unfolded(whole, *places[result], size)

    def axes(node: Node) -> Fates:
        """With several groups, a channel's place decides which others it meets."""
        inputs, outputs = ("i", "o") if node.params["groups"] == 1 else (None, None)
        space = [None] * (node.ndim - 2)
        ends = {"x": ("b", inputs), "w": (outputs, inputs), "y": ("b", outputs)}
        labels = {role: [first, *space, last] for role, (first, last) in ends.items()}
        return axis_rules.labelled([labels[role] for role in roles], labels[result])

    def flops(node: Node) -> int:
        known: dict[str, Node] = {**named(node.args), result: node}
        return 2 * known["y"].size * math.prod(known["w"].shape[1:])

    return Primitive(
        name,
        infer,
        kernel,
        linear=((0,), (1,)),
        transpose=transpose,
        batch=batch,
        axes=axes,
        simplify=simplify,
        flops=flops,
        singular=False,
    )


_PRIMITIVES = {
    "y": _primitive("convolution", "y", _output_kernel),
    "x": _primitive("convolution_input", "x", _input_kernel),
    "w": _primitive("convolution_weight", "w", _weight_kernel),
}


def _stencil(node: Node, args: Nodes) -> Node:
    """For patterns: an entry reads its window in each channel of its group, and some weights."""
    space, window, groups = (node.params[key] for key in ("space", "window", "groups"))
    is_output = node.op is _PRIMITIVES["y"]
    image, weight = args if is_output else args[::-1]
    grouped = p.sum_(p.reshape(image, (*image.shape[:-1], groups, -1)), -1)
    move = window_sums if is_output else spread_over_windows
    moved = p.unsqueeze(move(grouped, space, weight.shape[1:-1], window), -1)
    result = p.reshape(
        p.broadcast(moved, (*moved.shape[:-1], node.shape[-1] // groups)), node.shape
    )
    return result + p.sum_(weight, range(is_output, weight.ndim))


resembles(_PRIMITIVES["y"], _stencil)
resembles(_PRIMITIVES["x"], _stencil)


def _suits_patches(x: Node, taps: Shape) -> bool:
    return math.prod(taps) <= target_of(x.device).kernels.patch_taps


def _without_idle_taps(weight: Node, space: Shape, window: Window) -> tuple[Node, Window]:
    """Drop the outer taps that only ever meet padding, as many from each end, and that padding."""
    taps, paddings = weight.shape[2:], []
    for i, count in enumerate(window.positions(space, taps)):
        stride, padding, gap = (values[i] for values in window)
        # At position o, tap k reads the entry o · stride + k · gap - padding.
        first = -(((count - 1) * stride - padding) // gap)
        last = (space[i] - 1 + padding) // gap
        idle = max(min(first, taps[i] - 1 - last, padding // gap, (taps[i] - 1) // 2), 0)
        weight = p.narrow(weight, i + 2, idle, taps[i] - 2 * idle)
        paddings.append(padding - idle * gap)
    return weight, window._replace(padding=tuple(paddings))


def _forward(x: Node, weight: Node, window: Window, groups: int) -> Node:
    weight, window = _without_idle_taps(weight, x.shape[1:-1], window)
    outputs, taps = weight.shape[0], weight.shape[2:]
    space = window.positions(x.shape[1:-1], taps)
    # Patches with fewer rows than there are outputs are smaller than the weight, which a matrix
    # product reads, and whose gradient it writes, in the user's own layout.
    count = x.shape[0] * math.prod(space)
    heavy = weight.size >= target_of(x.device).kernels.heavy_weight and count <= outputs
    if groups == 1 and _suits_patches(x, taps) and (heavy or math.prod(taps) == 1):
        matrix = p.reshape(weight, (outputs, math.prod(weight.shape[1:])))
        rows = p.reshape(patches(x, taps, window, "pct"), (count, matrix.shape[1]))
        product = p.contract(rows, "rk", matrix, "ok", "ro")
        return p.reshape(product, (x.shape[0], *space, outputs))
    return _apply("y", {"x": x, "w": channels_last(weight)}, space, window, groups)


def _transposed(y: Node, weight: Node, window: Window, extra: Shape, groups: int) -> Node:
    taps = weight.shape[2:]
    space = tuple(
        (count - 1) * stride - 2 * padding + gap * (length - 1) + 1 + more
        for count, length, more, stride, padding, gap in zip(
            y.shape[1:-1], taps, extra, *window, strict=True
        )
    )
    # An output padding as large as the stride makes room for positions that `y` does not have.
    for i, count in enumerate(window.positions(space, taps)):
        y = p.embed(y, i + 1, 0, count)
    return _apply("x", {"w": channels_last(weight), "y": y}, space, window, groups)


@lowering(aten.convolution, aten._convolution.default)
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    *_: bool,
) -> Node:
    """With PyTorch's axes."""
    rank = weight.ndim - 2
    settings = [per_axis(values, rank) for values in (stride, padding, dilation, output_padding)]
    if rank == 1:  # PyTorch has no channels-last kernels for one axis
        x, weight = p.unsqueeze(x, 2), p.unsqueeze(weight, 2)
        settings = [(unit, *values) for unit, values in zip((1, 0, 1, 0), settings, strict=True)]
    window = Window(*settings[:3])
    if transposed:
        y = _transposed(channels_last(x), weight, window, settings[3], groups)
    else:
        y = _forward(channels_last(x), weight, window, groups)
    y = channels_first(y if bias is None else y + p.like(bias, y))
    return p.squeeze(y, 2) if rank == 1 else y


@lowering(aten.conv_tbc)
def _conv_tbc(x: Node, weight: Node, bias: Node, padding: int) -> Node:
    x, weight = p.permute(x, (1, 2, 0)), p.permute(weight, (2, 1, 0))
    y = convolution(pad(x, (padding, padding)), weight, bias, (1,), (0,), (1,), False, (0,), 1)
    return p.permute(y, (2, 0, 1))
