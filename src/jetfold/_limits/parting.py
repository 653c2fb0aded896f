"""Points beside a tie: with the values exactly equal, or parted by distinct amounts."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._limits.ties import any_of, eps_of, is_own, magnitude, pairwise, tied_pairs


def _means(values: Node, groups: Node) -> Node:
    members = p.like(groups, values)
    return p.sum_(members * p.unsqueeze(values, -2), -1) / p.sum_(members, -1)


def joined(values: Node) -> Node:
    """Each sorted value that ties, replaced by the mean of its group."""
    return _means(values, tied_pairs(values))


def _closure(pairs: Node) -> Node:
    """The pairs of different values that a chain of these pairs joins."""
    linked = pairs | is_own(pairs)
    for _ in range(max(int(pairs.shape[-1]) - 2, 0).bit_length()):
        links = p.convert(linked, torch.float32)
        linked = p.matmul(links, links) > 0
    return linked & ~is_own(pairs)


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


def parting_of(values: Node, masks: Sequence[Node]) -> Parting:
    """The first mask holds the pairs that are equal. Here the values may be in any order."""
    masks, sizes = [_closure(masks[0]), *masks[1:]], magnitude(values)
    is_tied = p.like(any_of(functools.reduce(operator.or_, masks), -1), sizes)
    own, whole = p.sum_(sizes * is_tied, -1), p.sum_(sizes, -1)
    unit = p.where(own > 0, own / p.sum_(is_tied, -1), p.where(whole > 0, whole, 1))
    earlier = pairwise(p.iota(values.shape[-1], values.device), -1) >= 0
    ranks = p.sum_(p.where(earlier, p.unsqueeze(is_tied, -2), 0), -1) * is_tied
    offsets = p.like(ranks * p.unsqueeze(unit, -1), values)
    groups = masks[0] | is_own(masks[0])
    ignored = groups | p.unsqueeze(p.eq(ranks, 0), -1)
    gaps = p.where(ignored, math.inf, magnitude(pairwise(values, -1)))
    crowding = p.sum_((p.reshape(unit, (*unit.shape, 1, 1)) / gaps) ** 2, (-2, -1))
    joined, room = _means(values, groups), unit * p.RSQRT(crowding + 1)
    return Parting(masks, joined, _nudged(joined, ranks - is_tied), offsets, unit, room)


def parted(values: Node, ascending: bool) -> Node:
    """Ties broken by a few units of rounding. On the tie itself, `amax` would look symmetric."""
    places = p.iota(values.shape[-1], values.device)
    ahead = pairwise(places, -1) > 0 if ascending else pairwise(places, -1) < 0
    ranks = p.sum_(p.like(tied_pairs(values) & ahead, values), -1)
    return _nudged(values, ranks)


def _nudged(values: Node, ranks: Node) -> Node:
    step = magnitude(values) * (2 * eps_of(values)) + math.sqrt(torch.finfo(values.dtype).tiny)
    return values + ranks * step
