"""The windows that a convolution sees, as the rows of a matrix, and the transpose that adds them up."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import ALL, Node, Primitive, Shape, Type
from jetfold._lowerings.channels import batch_images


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


def _patches_type(x: Node, taps: Shape, window: Window, axis: int) -> Type:
    inner = (math.prod(taps), x.shape[-1]) if axis == -2 else (x.shape[-1], math.prod(taps))
    return x.type.with_shape((x.shape[0], *window.positions(x.shape[1:-1], taps), *inner))


def _patches_kernel(x: Tensor, taps: Shape, window: Window, axis: int) -> Tensor:
    positions = window.positions(tuple(x.shape[1:-1]), taps)
    if any(window.padding):
        x = torch.constant_pad_nd(x, [0, 0, *(n for n in window.padding[::-1] for _ in range(2))])
    return torch.stack(_under_taps(x, positions, taps, window), axis)


def _overlap_kernel(rows: Tensor, space: Shape, taps: Shape, window: Window, axis: int) -> Tensor:
    terms = rows.unbind(axis)
    padded = [size + 2 * padding for size, padding in zip(space, window.padding, strict=True)]
    total = rows.new_zeros((rows.shape[0], *padded, terms[0].shape[-1]))
    targets = _under_taps(total, tuple(rows.shape[1:-2]), taps, window)
    for target, term in zip(targets, terms, strict=True):
        target.add_(term)
    inside = (slice(start, start + size) for start, size in zip(window.padding, space, strict=True))
    return total[(slice(None), *inside)].contiguous()


def _overlap_type(rows: Node, space: Shape, axis: int, **_: Any) -> Type:
    return rows.type.with_shape((rows.shape[0], *space, rows.shape[-3 - axis]))


PATCHES: Primitive = Primitive(
    "patches",
    _patches_type,
    _patches_kernel,
    linear=ALL,
    transpose=lambda node, ct, _: [OVERLAP_ADD(ct, space=node.args[0].shape[1:-1], **node.params)],
    batch=batch_images,
    singular=False,
)
"""(batch, *space, channels) gives (batch, *positions, channels) with a new `axis` of taps, -1 or -2."""

OVERLAP_ADD = Primitive(
    "overlap_add",
    _overlap_type,
    _overlap_kernel,
    linear=ALL,
    transpose=lambda node, ct, _: [
        PATCHES(ct, **{name: node.params[name] for name in ("taps", "window", "axis")})
    ],
    batch=batch_images,
    singular=False,
)


def patches(x: Node, taps: Shape, window: Window, axis: int) -> Node:
    """A matrix with a row for each image and position. Taps vary fastest if `axis` is -1."""
    if math.prod(taps) == 1 and not any(window.padding):
        for i, count in enumerate(window.positions(x.shape[1:-1], taps)):
            x = p.narrow(x, i + 1, 0, count, window.stride[i])
        return p.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    rows = PATCHES(x, taps=taps, window=window, axis=axis)
    return p.reshape(rows, (math.prod(rows.shape[:-2]), math.prod(rows.shape[-2:])))
