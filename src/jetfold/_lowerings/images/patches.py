"""The windows that a convolution sees, copied out for a matrix product, and the transpose."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.fused import vjp_of
from jetfold._graph import ALL, Fates, Node, Primitive, Shape, Type, axis_rules
from jetfold._lowerings.images.channels import batch_images, image_labels
from jetfold._sparsity.rules import adds, copies

_LONG_RUN = 8
"""With this many entries adjacent in both the image and a row, one copy beats one for each tap."""


class Window(NamedTuple):
    """How a kernel moves over the spatial axes."""

    stride: Shape
    padding: Shape
    dilation: Shape

    def positions(self, space: Shape, taps: Shape) -> Shape:
        return tuple(
            (size + 2 * padding - dilation * (count - 1) - 1) // stride + 1
            for size, count, stride, padding, dilation in zip(space, taps, *self, strict=True)
        )


def _under_taps(padded: Tensor, positions: Shape, taps: Shape, window: Window) -> list[Tensor]:
    """For each tap, a view of the entries that it meets."""
    slices = [
        [slice(k * gap, k * gap + (count - 1) * stride + 1, stride) for k in range(length)]
        for count, length, stride, _, gap in zip(positions, taps, *window, strict=True)
    ]
    return [padded[(slice(None), *index)] for index in itertools.product(*slices)]


def _patches_type(x: Node, taps: Shape, window: Window, order: str) -> Type:
    positions = window.positions(x.shape[1:-1], taps)
    sizes = {"p": math.prod(positions), "t": math.prod(taps), "c": x.shape[-1]}
    return x.type.with_shape((x.shape[0], *(sizes[letter] for letter in order)))


def _patches_kernel(x: Tensor, taps: Shape, window: Window, order: str) -> Tensor:
    rank, channels = len(taps), x.shape[-1]
    positions = window.positions(tuple(x.shape[1:-1]), taps)
    widths = [n for n in window.padding[::-1] for _ in range(2)]
    if order == "ctp":
        x = torch.constant_pad_nd(x.movedim(-1, 1).contiguous(), widths).movedim(1, -1)
    elif any(widths):
        x = torch.constant_pad_nd(x, [0, 0, *widths])
    run = channels * (taps[-1] if window.dilation[-1] == 1 else 1)
    apart = order == "pct" and 1 not in (channels, math.prod(taps))
    if order != "ctp" and (apart or run < _LONG_RUN):
        rows = torch.stack(_under_taps(x, positions, taps, window), order.index("t") - 3)
        return rows.flatten(1, rank)
    for axis, (count, stride, _, gap) in enumerate(zip(taps, *window, strict=True), 1):
        x = x.unfold(axis, gap * (count - 1) + 1, stride)[..., ::gap]
    axes = {"p": range(1, rank + 1), "c": [rank + 1], "t": range(rank + 2, x.ndim)}
    sizes = [math.prod(x.shape[axis] for axis in axes[letter]) for letter in order]
    x = x.permute(0, *(axis for letter in order for axis in axes[letter]))
    return x.clone(memory_format=torch.contiguous_format).view(x.shape[0], *sizes)


def _overlap_kernel(rows: Tensor, space: Shape, taps: Shape, window: Window, order: str) -> Tensor:
    positions = window.positions(space, taps)
    t, *others = (order.index(letter) + 1 for letter in "tpc")
    terms = rows.permute(t, 0, *others).unflatten(2, positions)
    padded = [size + 2 * padding for size, padding in zip(space, window.padding, strict=True)]
    total = rows.new_zeros((rows.shape[0], *padded, terms.shape[-1]))
    for target, term in zip(_under_taps(total, positions, taps, window), terms, strict=True):
        target.add_(term)
    inside = (slice(start, start + size) for start, size in zip(window.padding, space, strict=True))
    return total[(slice(None), *inside)].contiguous()


def _overlap_type(rows: Node, space: Shape, order: str, **_: object) -> Type:
    return rows.type.with_shape((rows.shape[0], *space, rows.shape[order.index("c") + 1]))


def _axes(node: Node) -> Fates:
    rows = ["batch", *("channels" if letter == "c" else None for letter in node.params["order"])]
    if node.op is PATCHES:
        return axis_rules.labelled([image_labels(node.args[0])], rows)
    return axis_rules.labelled([rows], image_labels(node))


PATCHES: Primitive = Primitive(
    "patches",
    _patches_type,
    _patches_kernel,
    linear=ALL,
    transpose=lambda node, ct, _: [OVERLAP_ADD(ct, space=node.args[0].shape[1:-1], **node.params)],
    batch=batch_images,
    axes=_axes,
    singular=False,
)
"""(batch, *space, channels) gives the batch, then positions, taps and channels.

`order` holds their initials: "ptc", "pct" or "ctp".
"""

OVERLAP_ADD: Primitive = Primitive(
    "overlap_add",
    _overlap_type,
    _overlap_kernel,
    linear=ALL,
    transpose=lambda node, ct, _: [
        PATCHES(ct, **{name: node.params[name] for name in ("taps", "window", "order")})
    ],
    batch=batch_images,
    axes=_axes,
    singular=False,
)
copies(PATCHES)
adds(OVERLAP_ADD)


def patches(x: Node, taps: Shape, window: Window, order: str) -> Node:
    if math.prod((*taps, *window.stride)) == 1 and not any(window.padding):
        pixels = p.reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), 1, x.shape[-1]))
        return p.permute(pixels, (0, *("ptc".index(letter) + 1 for letter in order)))
    return PATCHES(x, taps=taps, window=window, order=order)


def window_sums(x: Node, space: Shape, taps: Shape, window: Window) -> Node:
    """An image of the given `space`, with the sum of each window. The last ones may overhang."""
    for axis, (count, stride) in enumerate(zip(space, window.stride, strict=True), 1):
        if count > window.positions(x.shape[1:-1], taps)[axis - 1]:
            x = p.embed(x, axis, 0, x.shape[axis] + stride)
    positions = window.positions(x.shape[1:-1], taps)
    sums = p.sum_(patches(x, taps, window, "ptc"), 2)
    sums = p.reshape(sums, (x.shape[0], *positions, x.shape[-1]))
    for axis, count in enumerate(space, 1):
        sums = p.narrow(sums, axis, 0, count)
    return sums


def spread_over_windows(y: Node, space: Shape, taps: Shape, window: Window) -> Node:
    """The transpose of `window_sums`, for an image of the given `space`."""
    x = p.zeros(y.type.with_shape((y.shape[0], *space, y.shape[-1])))
    return vjp_of(lambda x: window_sums(x, y.shape[1:-1], taps, window), [x], [y], [True])[0]
