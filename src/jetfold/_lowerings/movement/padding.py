"""Padding in every mode, and rolls. Widths are listed as for `torch.nn.functional.pad`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import ALL, Fates, Node, Number, Primitive, Shape, Type, axis_rules
from jetfold._lowerings.registry import aten, lowering
from jetfold._sparsity.rules import adds, copies, resembles


def _by_axis(rank: int, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded axis, with its widths before and after."""
    for i in range(len(widths) // 2):
        if widths[2 * i] or widths[2 * i + 1]:
            yield rank - 1 - i, widths[2 * i], widths[2 * i + 1]


def _padded_shape(shape: Shape, widths: Sequence[int]) -> Shape:
    for axis, before, after in _by_axis(len(shape), widths):
        shape = p.resized(shape, axis, before + shape[axis] + after)
    return shape


def _padded_type(x: Node, widths: Shape, **_: object) -> Type:
    return x.type.with_shape(_padded_shape(x.shape, widths))


def _negated(widths: Shape) -> Shape:
    return tuple(-width for width in widths)


def _axes(node: Node) -> Fates:
    padded = [axis for axis, *_ in _by_axis(node.ndim, node.params["widths"])]
    return axis_rules.apart_from(node, padded)


ZERO_PAD = Primitive(
    "zero_pad",
    _padded_type,
    lambda x, widths: torch.constant_pad_nd(x, widths),
    linear=ALL,
    transpose=lambda node, ct, _: [pad(ct, _negated(node.params["widths"]))],
    batch=p.batch_leading(),
    axes=_axes,
    singular=False,
)
FILL_PAD = Primitive(
    "fill_pad",
    _padded_type,
    lambda x, widths, value: torch.constant_pad_nd(x, widths, value),
    jvp=lambda node, tangents: pad(
        p.or_zeros(tangents[0], node.args[0].type), node.params["widths"]
    ),
    batch=p.batch_leading(),
    axes=_axes,
    singular=False,
)


def pad(x: Node, widths: Sequence[int], value: Number = 0) -> Node:
    """`widths` holds (before, after) for each axis, from the last. Negative widths crop."""
    shape, grown = _padded_shape(x.shape, widths), [max(width, 0) for width in widths]
    for axis, before, after in _by_axis(x.ndim, widths):
        count = x.shape[axis] + min(before, 0) + min(after, 0)
        if count <= 0:
            return p.full(value, x.type.with_shape(shape))
        x = p.narrow(x, axis, max(-before, 0), count)
    axes = list(_by_axis(x.ndim, grown))
    if not axes:
        return x
    if value != 0:
        return FILL_PAD(x, widths=tuple(grown), value=value)
    if len(axes) > 1:
        return ZERO_PAD(x, widths=tuple(grown))
    axis, before, _ = axes[0]
    return p.embed(x, axis, before, shape[axis])


lowering(aten.constant_pad_nd)(pad)
copies(ZERO_PAD)
resembles(FILL_PAD, lambda node, args: pad(args[0], node.params["widths"]))


def _border(mode: str) -> Callable[[Node, Shape], Node]:
    """Padding that repeats entries, on PyTorch's kernels, which take exactly two leading axes."""

    def on_planes(suffix: str, x: torch.Tensor, shape: Shape, *args: Shape) -> torch.Tensor:
        rank = len(args[-1]) // 2
        kernel = getattr(aten, f"{mode}_pad{rank}d{suffix}").default
        planes = x.reshape(-1, 1, *x.shape[-rank:])
        like = [x.new_empty(()).expand(*planes.shape[:2], *shape[-rank:])] if suffix else []
        result: torch.Tensor = kernel(planes, *like, *args).reshape(shape)
        return result

    def kernel(x: torch.Tensor, widths: Shape) -> torch.Tensor:
        shape = _padded_shape(tuple(x.shape), widths)
        return on_planes("", x, shape, widths) if x.numel() else x.new_zeros(shape)

    def transpose_kernel(x: torch.Tensor, widths: Shape) -> torch.Tensor:
        shape = _padded_shape(tuple(x.shape), _negated(widths))
        return on_planes("_backward", x, shape, widths) if x.numel() else x.new_zeros(shape)

    shared: dict[str, Any] = {
        "linear": ALL,
        "batch": p.batch_leading(),
        "axes": _axes,
        "singular": False,
    }
    forward: Primitive = Primitive(
        f"{mode}_pad",
        _padded_type,
        kernel,
        transpose=lambda node, ct, _: [backward(ct, **node.params)],
        **shared,
    )
    backward = Primitive(
        f"{mode}_pad_transpose",
        lambda x, widths: _padded_type(x, _negated(widths)),
        transpose_kernel,
        transpose=lambda node, ct, _: [forward(ct, **node.params)],
        **shared,
    )
    copies(forward)
    adds(backward)
    return lambda x, widths: forward(x, widths=tuple(widths))


reflection_pad, replication_pad = _border("reflection"), _border("replication")
lowering(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(reflection_pad)
lowering(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(replication_pad)


@lowering(aten._pad_circular)
def circular_pad(x: Node, widths: Shape) -> Node:
    x = pad(x, [min(width, 0) for width in widths])
    for axis, before, after in _by_axis(x.ndim, [max(width, 0) for width in widths]):
        head = p.narrow(x, axis, x.shape[axis] - before, before)
        x = p.concat([head, x, p.narrow(x, axis, 0, after)], axis)
    return x


@lowering(aten.pad)
def _pad(x: Node, widths: Shape, mode: str, value: float | None) -> Node:
    if mode == "constant":
        return pad(x, widths, value or 0)
    modes = {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}
    return modes[mode](x, widths)


@lowering(aten.roll)
def roll(x: Node, shifts: Shape, dims: Shape) -> Node:
    if not x.size or not x.ndim:
        return x
    if not dims:
        return p.reshape(roll(p.reshape(x, (x.size,)), shifts, (0,)), x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[axis]
        x = p.concat([p.narrow(x, axis, cut, x.shape[axis] - cut), p.narrow(x, axis, 0, cut)], axis)
    return x
