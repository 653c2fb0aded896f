"""A node's pattern: for each of its entries, the set of the variables' entries that it depends on.

Most entries share their set with others, as all the features of one atom do. So a pattern is a list
of sets, and an array of places in it, which broadcasts to the node's shape. With three entries,
u[1:] * u[:-1] has the sets {}, {0, 1} and {1, 2}, and the places [1, 2]. An operation that only
moves entries moves their places, and a dense layer leaves one set for all of its results.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jetfold._graph import Shape
from jetfold._sparsity.sets import Integers, Sets, offsets_of

_OVERLAP = 8
"""The sets that a sum joins overlap, so forming them may take this many times their own size."""


class Pattern(NamedTuple):
    places: Integers
    """It has as many axes as the node."""
    sets: Sets
    """The first is empty, so an operation that fills with zeros fills with the empty set."""

    @staticmethod
    def of_variable(shape: Shape, start: int, bound: int) -> "Pattern":
        size = math.prod(shape)
        offsets = np.concatenate([np.zeros(1, np.int64), np.arange(size + 1)])
        sets = Sets(offsets, np.arange(start, start + size), bound)
        return Pattern(np.arange(1, size + 1).reshape(shape), sets)

    def flat(self, shape: Shape) -> Integers:
        return np.broadcast_to(self.places, shape).reshape(-1)

    def aligned(self, rank: int) -> "Pattern":
        shape = (1,) * (rank - self.places.ndim) + self.places.shape
        return Pattern(self.places.reshape(shape), self.sets)

    def entries(self, shape: Shape) -> int:
        """How many entries the node's Jacobian stores."""
        repeats = math.prod(shape) // max(self.places.size, 1)
        return int(self.sets.sizes[self.places].sum()) * repeats


def compact(places: Integers, sets: Sets) -> Pattern:
    """Keeps one slice of each axis along which the places are equal."""
    places = np.asarray(places)
    for axis in reversed(range(places.ndim)):
        if places.shape[axis] > 1 and (places == (first := places.take([0], axis))).all():
            places = first
    return Pattern(places, sets)


def on_one_list(patterns: Sequence[Pattern]) -> tuple[list[Integers], Sets]:
    """Their places, in one list of sets. It holds only those in use, or a loop would double it."""
    lists = {id(x.sets): x.sets for x in patterns}
    if len(lists) == 1:
        return [x.places for x in patterns], patterns[0].sets
    kept, renumbered, start = [patterns[0].sets.take(np.zeros(1, np.int64))], {}, 0
    for key, sets in lists.items():
        used = np.zeros(sets.length, bool)
        for x in patterns:
            if x.sets is sets:
                used[x.places] = True
        used[0] = False
        renumbered[key] = (np.cumsum(used) + start) * used
        kept.append(sets.take(np.flatnonzero(used)))
        start += kept[-1].length
    return [np.asarray(renumbered[id(x.sets)][x.places]) for x in patterns], Sets.stacked(kept)


class Unions:
    """Forms unions within a limit on their entries. Past it, all entries get one common set.

    That is never wrong, since a pattern may hold more than it must.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.work = 0
        """The entries that have been formed, or that would have been."""

    def of(self, a: Pattern, b: Pattern) -> Pattern:
        """Entry by entry."""
        if a.sets is b.sets and (a.places is b.places or (a.places == b.places).all()):
            return a
        (first, second), sets = on_one_list([a, b])
        keys = np.asarray(first * sets.length + second)
        pairs, places = np.unique(keys, return_inverse=True)
        members = np.stack(np.divmod(pairs, sets.length), 1)
        groups = Sets(np.arange(0, members.size + 1, 2), members.reshape(-1), sets.length)
        joined = self._joined(sets, groups)
        if joined is None:
            return self._common(sets, groups, keys.ndim)
        # Where one holds the other it is kept, so that their next union is known at a glance.
        for own, column in ((a, 0), (b, 1)):
            if np.array_equal(joined.sizes[1:], sets.sizes[members[:, column]]):
                return own
        return compact(places.reshape(keys.shape) + 1, joined)

    def gathered(self, sets: Sets, places: Integers, targets: Integers, shape: Shape) -> Pattern:
        """Each entry of `shape` gets the sets at the `places` whose target is its position."""
        size = math.prod(shape)
        groups = Sets.of_pairs(targets, places, size, sets.length)
        joined = self._joined(sets, groups)
        if joined is None:
            return self._common(sets, groups, len(shape))
        return compact(
            np.arange(1, size + 1).reshape(shape) * (joined.sizes[1:] > 0).reshape(shape), joined
        )

    def over(self, pattern: Pattern, axes: Sequence[int]) -> Pattern:
        """Along some axes, which keep a size of 1."""
        places = pattern.places
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(places.shape))
        if shape == places.shape:
            return pattern
        targets = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), places.shape)
        return self.gathered(pattern.sets, places.reshape(-1), targets.reshape(-1), shape)

    def _joined(self, sets: Sets, groups: Sets) -> Sets | None:
        """The empty set and then each group's union, or `None` if they are too large."""
        sizes = sets.sizes[groups.members]
        starts = groups.offsets[:-1][groups.sizes > 0]
        total, least = int(sizes.sum()), int(np.maximum.reduceat(sizes, starts).sum())
        self.work += total
        if least > self.limit or total > _OVERLAP * self.limit:
            return None
        joined = sets.unions(groups)
        return joined._replace(offsets=np.concatenate([np.zeros(1, np.int64), joined.offsets]))

    @staticmethod
    def _common(sets: Sets, groups: Sets, rank: int) -> Pattern:
        used = sets.take(np.flatnonzero(np.bincount(groups.members)))
        members = np.flatnonzero(np.bincount(used.members))
        offsets = offsets_of(np.array([0, len(members)]))
        return Pattern(np.ones((1,) * rank, np.int64), Sets(offsets, members, sets.bound))
