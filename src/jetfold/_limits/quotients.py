"""The quotients of a function's slopes by the gaps of its sorted values, and their limits."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._limits.ties import (
    ROUNDINGS,
    any_of,
    eps_of,
    is_finite,
    is_own,
    largest_of,
    pairwise,
    tied_pairs,
)


def _near(gaps: Node, sizes: Node, largest: Node, order: int) -> Node:
    """Where a quotient, which is off by eps / gap, may give way to its limit, off by gap².

    A third derivative is off by only eps / gap², and the limit would make it NaN.
    """
    eps = eps_of(gaps)
    reach = math.pow(eps, 0.4 if order == 2 else 0.5)
    return (gaps <= largest * (ROUNDINGS * eps)) | (gaps <= sizes * reach)


def any_near(values: Node, order: int) -> Node:
    """For each matrix, whether two of its values are near. Those would be neighbours."""
    sizes, count = p.ABS(values), values.shape[-1] - 1
    low, high = (p.narrow(values, -1, start, count) for start in (0, 1))
    largest = p.squeeze(largest_of(sizes), -1)
    return any_of(_near(p.ABS(high - low), p.ABS(high) + p.ABS(low), largest, order), -1)


class Quotients(NamedTuple):
    """(gᵢ + sign · gⱼ) / (λᵢ + sign · λⱼ) for each result's gradient g, along a first axis."""

    value: Node
    known: Node
    tied: Node
    is_limit: Node
    """The value is the limit at a gap of zero, which is more accurate there."""


def quotients_at(
    values: Node, point: Node, sign: int, gradient: Node, hessian: Node, order: int
) -> Quotients:
    """The gradient and the Hessian are taken at `point`, which is `values` up to rounding."""
    eps, sizes = eps_of(values), p.ABS(values)
    largest = largest_of(sizes)
    tie = tied_pairs(values) if sign < 0 else p.eq(pairwise(values, 1), 0)
    near = _near(p.ABS(pairwise(values, sign)), pairwise(sizes, 1), largest, order)

    diagonal = p.DIAGONAL(hessian)
    limit = pairwise(diagonal, 1) * 0.5
    limit = limit - hessian if sign < 0 else limit
    change, gaps = pairwise(gradient, sign), pairwise(point, sign)
    # A function is symmetric in a pair if their slopes agree, and their rows of the Hessian do. For
    # a sum of singular values that is zero, it must be even in each.
    bend, slope = pairwise(p.sum_(p.ABS(hessian), -1), 1), pairwise(p.ABS(gradient), 1)
    scale = slope + bend * largest
    tolerance = p.where(tie, p.like(math.sqrt(eps), scale), ROUNDINGS * eps)
    rows = p.ABS(pairwise(p.sum_(hessian * p.unsqueeze(point, -2), -1), sign))
    uneven = p.ABS(pairwise(diagonal, -1))
    if sign > 0:
        uneven = uneven + p.where(is_own(hessian), 0, p.ABS(hessian))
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
