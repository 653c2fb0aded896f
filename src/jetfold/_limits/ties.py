"""When eigenvalues count as equal.

Values are `[*matrices, n]`, and what concerns pairs of them is `[*matrices, n, n]`.
"""

import math
from collections.abc import Iterable

import torch

from jetfold import _primitives as p
from jetfold._graph import Node

ROUNDINGS = 64
"""Forming a matrix and decomposing it parts equal values by up to this many units of rounding."""


def is_finite(x: Node) -> Node:
    return p.ABS(x) < math.inf


def any_of(mask: Node, axes: int | Iterable[int] | None = None) -> Node:
    """Inductor cannot compile every sum of booleans, so this counts them."""
    if not p.axes_of(mask, axes):
        return mask
    return p.sum_(p.convert(mask, torch.int32), axes) > 0


def eps_of(x: Node) -> float:
    return torch.finfo(x.dtype).eps


def pairwise(x: Node, sign: int) -> Node:
    """xᵢ + sign · xⱼ."""
    rows, columns = p.unsqueeze(x, -1), p.unsqueeze(x, -2)
    return rows + columns if sign > 0 else rows - columns


def largest_of(sizes: Node) -> Node:
    """The largest magnitude of sorted values is at one of the ends."""
    first, last = (p.narrow(sizes, -1, i, 1) for i in (0, sizes.shape[-1] - 1))
    return p.unsqueeze(p.where(first > last, first, last), -1)


def tied(gaps: Node, sizes: Node, largest: Node) -> Node:
    """The pairs that are equal up to rounding, given their gaps' and the values' magnitudes.

    Values that are themselves mere rounding, as at low rank, tie only if they are equal: a function
    that vanishes at zero has the right derivatives there, however the vectors turn.
    """
    noise = largest * (ROUNDINGS * eps_of(sizes))
    return (gaps <= noise) & (gaps <= pairwise(sizes, 1) * math.sqrt(eps_of(sizes)))


def tied_pairs(values: Node) -> Node:
    """Of sorted values."""
    sizes = p.ABS(values)
    return tied(p.ABS(pairwise(values, -1)), sizes, largest_of(sizes))


def is_own(pairs: Node) -> Node:
    return p.eq(pairwise(p.iota(pairs.shape[-1], pairs.device), -1), 0)


def magnitude(x: Node) -> Node:
    if not x.dtype.is_complex:
        return p.ABS(x)
    return p.ABS(p.convert(x, x.dtype.to_real())) + p.ABS(p.convert(x * 1j, x.dtype.to_real()))


def total_size(x: Node, axes: int | Iterable[int]) -> Node:
    return p.sum_(magnitude(x), axes)


def flushed(values: Node) -> Node:
    """With 0 for the values that are mere rounding."""
    sizes = magnitude(values)
    noise = p.SQRT(p.sum_(sizes * sizes, -1, keep=True)) * (ROUNDINGS * eps_of(sizes))
    return p.where(sizes <= noise, 0, values)
