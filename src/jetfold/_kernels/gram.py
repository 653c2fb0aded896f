"""Inner products of matrices that are given by their factors.

A block holds a matrix Σₛ g[r, c, s] ⊗ a[r, s] for each row (r, c). The sum runs over its lanes s.
The inner product of two such matrices is Σₛₜ (gₛ · hₜ)(aₛ · bₜ), so neither has to be formed.
Every tensor also has a leading batch axis.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from jetfold._graph import Node
from jetfold._kernels import dense

T = TypeVar("T", Node, Tensor)

Block = tuple[Tensor, ...]
"""The factors g (batch, r, c, lane, o) and a (batch, r, lane, i), or rows (batch, row, k)."""

_ASPECT = 8
"""A tile is this many times as tall as wide. Narrow tiles follow the diagonal closely."""


def sides(factors: Sequence[T], symmetric: bool) -> list[list[tuple[T, ...]]]:
    """The left and the right blocks. The factors list the latter only if they are not the same."""
    blocks: list[tuple[T, ...]] = [
        (x,) if x.ndim == 3 else (x, factors[i + 1]) for i, x in enumerate(factors) if x.ndim != 4
    ]
    half = len(blocks) // 2
    return [blocks, blocks] if symmetric else [blocks[:half], blocks[half:]]


def rows(block: tuple[T, ...]) -> int:
    return math.prod(block[0].shape[1 : 1 + len(block)])


def result_shape(factors: Sequence[T], symmetric: bool) -> tuple[int, int, int]:
    left, right = sides(factors, symmetric)
    return factors[0].shape[0], rows(left[0]), rows(right[0])


def gram(factors: Sequence[Tensor], symmetric: bool, tile: int) -> Tensor:
    """Each left row with each right row, summed over the blocks, `tile` products at a time.

    It is an operator of PyTorch's, so that a compiler calls it and does not unroll its loops.
    """
    result: Tensor = torch.ops.jetfold.gram.default(factors, symmetric, tile)
    return result


def _empty(factors: Sequence[Tensor], symmetric: bool, tile: int) -> Tensor:
    return factors[0].new_empty(result_shape(factors, symmetric))


def _gram(factors: Sequence[Tensor], symmetric: bool, tile: int) -> Tensor:
    result = _empty(factors, symmetric, tile).zero_()
    if not result.numel():
        return result
    width = 1 << (tile // len(result) // _ASPECT).bit_length() // 2  # near the square root
    for left, right in zip(*sides(factors, symmetric), strict=True):
        left = _orthogonal(left)
        for across, part in _cut(left if symmetric else _orthogonal(right), 0, width):
            part = _by_lane(part)
            for down, other in _cut(left, across.start if symmetric else 0, width * _ASPECT):
                result[:, down, across].add_(_products(other, part))
    if symmetric and result.shape[1] > 1:
        _mirror(result, width)
    return result


_library = torch.library.Library("jetfold", "FRAGMENT")
_library.define("gram(Tensor[] factors, bool symmetric, int tile) -> Tensor")
_library.impl("gram", _gram, "CompositeExplicitAutograd")
torch.library.register_fake("jetfold::gram", _empty, lib=_library)


def _orthogonal(block: Block) -> Block:
    """The same matrices, with each row's aₛ orthogonal and of entries up to 1, by Gram-Schmidt.

    Lanes may nearly cancel, as those of a finite difference do. Their inner products would then
    lose twice the digits that the formed matrices do. After this, no lane is larger than its sum.
    It uses g ⊗ a + h ⊗ b = (g + c h) ⊗ a + h ⊗ (b - c a), which holds for any c.
    """
    if len(block) == 1:
        return block
    g, a = block
    gs, units = [], []
    while a.shape[2]:
        scale = a[:, :, :1].abs().amax(-1, keepdim=True).clamp_min(torch.finfo(a.dtype).tiny)
        unit, total = a[:, :, :1] / scale, g[:, :, :, :1] * scale[:, :, None]
        g, a = g[:, :, :, 1:], a[:, :, 1:]
        if a.shape[2]:
            length = unit.square().sum(-1, keepdim=True).clamp_min(1)  # unless the lane is zero
            c = (a * unit).sum(-1, keepdim=True) / length
            a, total = a - c * unit, total + (c[:, :, None] * g).sum(3, keepdim=True)
        gs.append(total)
        units.append(unit)
    return torch.cat(gs, 3), torch.cat(units, 2)


def _cut(block: Block, start: int, vectors: int) -> Iterator[tuple[slice, Block]]:
    """The rows from `start` on, in parts that hold about so many vectors."""
    count = block[0].shape[1]
    group, step = rows(block) // count, max(vectors // math.prod(block[0].shape[2:-1]), 1)
    for r in range(start // group, count, step):
        yield slice(r * group, (r + step) * group), tuple(x[:, r : r + step] for x in block)


def _by_lane(block: Block) -> Block:
    """With the lanes first and r last, a product's sum over the lanes runs in whole vectors."""
    if len(block) == 1:
        return block
    return block[0].transpose(1, 3).contiguous(), block[1].transpose(1, 2).contiguous()


def _products(left: Block, right_by_lane: Block) -> Tensor:
    if len(left) == 1:
        return _dots(left[0], right_by_lane[0])
    (g, a), (h, b) = left, right_by_lane
    terms = _dots(g, h).mul_(_dots(a, b)[:, :, None, :, :, None])  # (batch, r, c, s, t, d, m)
    total = terms.sum((3, 4)) if terms.shape[3] * terms.shape[4] > 1 else terms[:, :, :, 0, 0]
    return total.mT.flatten(3).flatten(1, 2)


def _dots(x: Tensor, y: Tensor) -> Tensor:
    """Each vector of x with each of y, for each entry of the batch."""
    shape = (*x.shape[:-1], *y.shape[1:-1])
    x, y = x.flatten(1, -2), y.flatten(1, -2)
    if x.shape[1] == y.shape[1] == 1:
        return (x * y).sum(-1).view(shape)
    return (dense.mm(x[0], y[0].T) if len(x) == 1 else torch.bmm(x, y.mT)).view(shape)


def _mirror(matrices: Tensor, width: int) -> None:
    """Copies the lower triangle over the upper one."""
    for start in range(0, matrices.shape[1], width):
        panel, end = slice(start, start + width), start + width
        corner = matrices[:, panel, panel]
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        matrices[:, panel, end:] = matrices[:, end:, panel].mT
