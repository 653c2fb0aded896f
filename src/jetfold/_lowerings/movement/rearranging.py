"""Joins, triangles, patches and shuffles: operations that only move entries, or drop them."""

import itertools
import math

import torch

from jetfold import _primitives as p
from jetfold._autodiff.fused import vjp_of
from jetfold._graph import ALL, Node, Primitive, Shape, axis_rules
from jetfold._lowerings.movement.padding import pad
from jetfold._lowerings.movement.windows import unfold
from jetfold._lowerings.promotion import promote
from jetfold._lowerings.registry import aten, lowering
from jetfold._sparsity.rules import copies

TRIANGLE: Primitive = Primitive(
    "triangle",
    lambda x, upper, offset: x.type,
    lambda x, upper, offset: (torch.triu if upper else torch.tril)(x, offset),
    linear=ALL,
    transpose=lambda node, ct, _: [TRIANGLE(ct, **node.params)],
    batch=p.batch_leading(),
    axes=axis_rules.leading(2),
    singular=False,
)
copies(TRIANGLE)
lowering(aten.tril)(lambda x, offset: TRIANGLE(x, upper=False, offset=offset))
lowering(aten.triu)(lambda x, offset: TRIANGLE(x, upper=True, offset=offset))


@lowering(aten.cat.default)
def _cat(parts: tuple[Node, ...], dim: int) -> Node:
    promoted = promote(*parts)
    return p.concat([part for part in promoted if part.shape != (0,)] or promoted[:1], dim)


@lowering(aten.stack.default)
def _stack(parts: tuple[Node, ...], dim: int) -> Node:
    return _cat(tuple(p.unsqueeze(part, dim) for part in parts), dim)


@lowering(aten.repeat)
def _repeat(x: Node, repeats: Shape) -> Node:
    pairs = list(zip(repeats, p.align(x, len(repeats)).shape, strict=True))
    spaced = p.reshape(x, [n for _, size in pairs for n in (1, size)])
    return p.reshape(p.broadcast(spaced, itertools.chain(*pairs)), [a * b for a, b in pairs])


@lowering(aten.block_diag)
def _block_diag(parts: tuple[Node, ...]) -> Node:
    if not parts:
        return p.broadcast(p.scalar(0, torch.get_default_dtype(), p.CPU), (1, 0))
    blocks = promote(*(p.align(part, 2) for part in parts))
    width, start, rows = sum(block.shape[1] for block in blocks), 0, []
    for block in blocks:
        rows.append(p.embed(block, 1, start, width))
        start += block.shape[1]
    return p.concat(rows)


@lowering(aten.rot90)
def _rot90(x: Node, turns: int, dims: Shape) -> Node:
    flipped = p.flip(x, [(), dims[1:], dims, dims[:1]][turns % 4])
    return p.swap(flipped, *dims) if turns % 2 else flipped


def _regrouped(x: Node, axes: int, split: Shape, order: Shape, merged: Shape) -> Node:
    """Split the last axes, reorder the pieces, and merge them again."""
    lead = x.shape[:-axes]
    dims = [*range(len(lead)), *(len(lead) + axis for axis in order)]
    return p.reshape(p.permute(p.reshape(x, lead + split), dims), lead + merged)


@lowering(aten.pixel_shuffle)
def _pixel_shuffle(x: Node, r: int) -> Node:
    c, h, w = x.shape[-3] // r**2, *x.shape[-2:]
    return _regrouped(x, 3, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r))


@lowering(aten.pixel_unshuffle)
def _pixel_unshuffle(x: Node, r: int) -> Node:
    c, h, w = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    return _regrouped(x, 3, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r**2, h, w))


@lowering(aten.channel_shuffle, aten.native_channel_shuffle)
def _channel_shuffle(x: Node, groups: int) -> Node:
    split = (groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return _regrouped(x, x.ndim - 1, split, (1, 0, 2), x.shape[1:])


@lowering(aten.im2col)
def _im2col(x: Node, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Node:
    x, rows = pad(x, (padding[1], padding[1], padding[0], padding[0])), x.ndim - 2
    for axis, (size, gap, step) in enumerate(zip(kernel, dilation, stride, strict=True), rows):
        x = p.narrow(unfold(x, axis, (size - 1) * gap + 1, step), -1, 0, size, gap)
    c, h, w = x.shape[-5:-2]
    return _regrouped(x, 5, x.shape[-5:], (0, 3, 4, 1, 2), (c * math.prod(kernel), h * w))


@lowering(aten.col2im)
def _col2im(x: Node, size: Shape, kernel: Shape, *window: Shape) -> Node:
    shape = (*x.shape[:-2], x.shape[-2] // math.prod(kernel), *size)
    image = p.zeros(x.type.with_shape(shape))
    return vjp_of(lambda image: _im2col(image, kernel, *window), [image], [x], [True])[0]
