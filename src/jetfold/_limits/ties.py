"""When eigenvalues count as equal, and the quotients of a function's slopes by their gaps.

Values are `[*matrices, n]`, in sorted order. What concerns pairs of them is `[*matrices, n, n]`.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._graph import Node

_ROUNDINGS = 64
"""Forming a matrix and decomposing it parts equal values by up to this many units of rounding."""


def is_finite(x: Node) -> Node:
    return p.ABS(x) < math.inf


def any_of(mask: Node, axes: int | Iterable[int] | None = None) -> Node:
    """Inductor cannot compile every sum of booleans, so this counts them."""
    if not p.axes_of(mask, axes):
        return mask
    return p.sum_(p.convert(mask, torch.int32), axes) > 0


def _eps(x: Node) -> float:
    return torch.finfo(x.dtype).eps


def _pairwise(x: Node, sign: int) -> Node:
    """xᵢ + sign · xⱼ."""
    rows, columns = p.unsqueeze(x, -1), p.unsqueeze(x, -2)
    return rows + columns if sign > 0 else rows - columns


def _largest(sizes: Node) -> Node:
    """The largest magnitude of sorted values is at one of the ends."""
    first, last = (p.narrow(sizes, -1, i, 1) for i in (0, sizes.shape[-1] - 1))
    return p.unsqueeze(p.where(first > last, first, last), -1)


def tied(gaps: Node, sizes: Node, largest: Node) -> Node:
    """The pairs that are equal up to rounding, given their gaps' and the values' magnitudes.

    Values that are themselves mere rounding, as at low rank, tie only if they are equal: a function
    that vanishes at zero has the right derivatives there, however the vectors turn.
    """
    noise = largest * (_ROUNDINGS * _eps(sizes))
    return (gaps <= noise) & (gaps <= _pairwise(sizes, 1) * math.sqrt(_eps(sizes)))


def _ties(values: Node) -> Node:
    sizes = p.ABS(values)
    return tied(p.ABS(_pairwise(values, -1)), sizes, _largest(sizes))


def _means(values: Node, groups: Node) -> Node:
    members = p.like(groups, values)
    return p.sum_(members * p.unsqueeze(values, -2), -1) / p.sum_(members, -1)


def joined(values: Node) -> Node:
    """Each value that ties, replaced by the mean of its group."""
    return _means(values, _ties(values))


def _is_own(pairs: Node) -> Node:
    return p.eq(_pairwise(p.iota(pairs.shape[-1], pairs.device), -1), 0)


def _closure(pairs: Node) -> Node:
    """The pairs of different values that a chain of these pairs joins."""
    linked = pairs | _is_own(pairs)
    for _ in range(max(int(pairs.shape[-1]) - 2, 0).bit_length()):
        links = p.convert(linked, torch.float32)
        linked = p.matmul(links, links) > 0
    return linked & ~_is_own(pairs)


def _magnitude(x: Node) -> Node:
    if not x.dtype.is_complex:
        return p.ABS(x)
    return p.ABS(p.convert(x, x.dtype.to_real())) + p.ABS(p.convert(x * 1j, x.dtype.to_real()))


def total_size(x: Node, axes: int | Iterable[int]) -> Node:
    return p.sum_(_magnitude(x), axes)


def flushed(values: Node) -> Node:
    """With 0 for the values that are mere rounding."""
    sizes = _magnitude(values)
    noise = p.SQRT(p.sum_(sizes * sizes, -1, keep=True)) * (_ROUNDINGS * _eps(sizes))
    return p.where(sizes <= noise, 0, values)


class Parting(NamedTuple):
    """A point at which the ties are exact, and a direction that parts them."""

    masks: list[Node]
    joined: Node
    nudged: Node
    """Parted again by a few units of rounding. On the tie itself, a kink would look smooth."""
    offsets: Node
    """Distinct multiples of the unit for the values that tie, and 0 for the others."""
    unit: Node
    """For each matrix, the size of the values that tie, or failing that a size that is not 0."""
    room: Node
    """Less than the unit, and than the distance from those values to the others."""


def parting(values: Node, masks: Sequence[Node]) -> Parting:
    """The first mask holds the pairs that are equal. Here the values may be in any order."""
    masks, sizes = [_closure(masks[0]), *masks[1:]], _magnitude(values)
    is_tied = p.like(any_of(functools.reduce(operator.or_, masks), -1), sizes)
    own, whole = p.sum_(sizes * is_tied, -1), p.sum_(sizes, -1)
    unit = p.where(own > 0, own / p.sum_(is_tied, -1), p.where(whole > 0, whole, 1))
    earlier = _pairwise(p.iota(values.shape[-1], values.device), -1) >= 0
    ranks = p.sum_(p.where(earlier, p.unsqueeze(is_tied, -2), 0), -1) * is_tied
    offsets = p.like(ranks * p.unsqueeze(unit, -1), values)
    groups = masks[0] | _is_own(masks[0])
    ignored = groups | p.unsqueeze(p.eq(ranks, 0), -1)
    gaps = p.where(ignored, math.inf, _magnitude(_pairwise(values, -1)))
    crowding = p.sum_((p.reshape(unit, (*unit.shape, 1, 1)) / gaps) ** 2, (-2, -1))
    joined, room = _means(values, groups), unit * p.RSQRT(crowding + 1)
    return Parting(masks, joined, _nudged(joined, ranks - is_tied), offsets, unit, room)


def parted(values: Node, ascending: bool) -> Node:
    """Ties broken by a few units of rounding. On the tie itself, `amax` would look symmetric."""
    places = p.iota(values.shape[-1], values.device)
    ahead = _pairwise(places, -1) > 0 if ascending else _pairwise(places, -1) < 0
    ranks = p.sum_(p.like(_ties(values) & ahead, values), -1)
    return _nudged(values, ranks)


def _nudged(values: Node, ranks: Node) -> Node:
    step = _magnitude(values) * (2 * _eps(values)) + math.sqrt(torch.finfo(values.dtype).tiny)
    return values + ranks * step


def _near(gaps: Node, sizes: Node, largest: Node, order: int) -> Node:
    """Where a quotient, which is off by eps / gap, may give way to its limit, off by gap².

    A third derivative is off by only eps / gap², and the limit would make it NaN.
    """
    eps = _eps(gaps)
    reach = math.pow(eps, 0.4 if order == 2 else 0.5)
    return (gaps <= largest * (_ROUNDINGS * eps)) | (gaps <= sizes * reach)


def any_near(values: Node, order: int) -> Node:
    """For each matrix, whether two of its values are near. Those would be neighbours."""
    sizes, count = p.ABS(values), values.shape[-1] - 1
    low, high = (p.narrow(values, -1, start, count) for start in (0, 1))
    largest = p.squeeze(_largest(sizes), -1)
    return any_of(_near(p.ABS(high - low), p.ABS(high) + p.ABS(low), largest, order), -1)


class Quotients(NamedTuple):
    """(gᵢ + sign · gⱼ) / (λᵢ + sign · λⱼ) for each result's gradient g, along a first axis."""

    value: Node
    known: Node
    tied: Node
    is_limit: Node
    """The value is the limit at a gap of zero, which is more accurate there."""


def quotients(
    values: Node, point: Node, sign: int, gradient: Node, hessian: Node, order: int
) -> Quotients:
    """The gradient and the Hessian are taken at `point`, which is `values` up to rounding."""
    eps, sizes = _eps(values), p.ABS(values)
    largest = _largest(sizes)
    tie = _ties(values) if sign < 0 else p.eq(_pairwise(values, 1), 0)
    near = _near(p.ABS(_pairwise(values, sign)), _pairwise(sizes, 1), largest, order)

    diagonal = p.DIAGONAL(hessian)
    limit = _pairwise(diagonal, 1) * 0.5
    limit = limit - hessian if sign < 0 else limit
    change, gaps = _pairwise(gradient, sign), _pairwise(point, sign)
    # A function is symmetric in a pair if their slopes agree, and their rows of the Hessian do. For
    # a sum of singular values that is zero, it must be even in each.
    bend, slope = _pairwise(p.sum_(p.ABS(hessian), -1), 1), _pairwise(p.ABS(gradient), 1)
    scale = slope + bend * largest
    tolerance = p.where(tie, p.like(math.sqrt(eps), scale), _ROUNDINGS * eps)
    rows = p.ABS(_pairwise(p.sum_(hessian * p.unsqueeze(point, -2), -1), sign))
    uneven = p.ABS(_pairwise(diagonal, -1))
    if sign > 0:
        uneven = uneven + p.where(_is_own(hessian), 0, p.ABS(hessian))
    is_limit = (
        near
        & is_finite(scale)
        & (p.ABS(change - limit * gaps) <= scale * tolerance)
        & (uneven <= (bend + slope / p.where(largest > 0, largest, 1)) * eps**0.25)
        & (rows <= scale * eps**0.25 + bend * p.ABS(gaps))
    )
    quotient = change / p.where(tie, 1, gaps)
    known = is_limit | (~tie & is_finite(quotient))
    return Quotients(p.where(is_limit, limit, quotient), known, tie, is_limit)


def needs_limit(found: Sequence[Quotients]) -> Node:
    """The pairs that tie, or that are so near that every result is better off with its limit."""
    differs = functools.reduce(operator.or_, (any_of(~q.is_limit, 0) for q in found))
    matters = (any_of(q.is_limit & p.ne(q.value, 0), 0) for q in found)
    return found[0].tied | (~differs & functools.reduce(operator.or_, matters))
