"""Lists of sets of integers, stored as the rows of a boolean CSR matrix.

SciPy has such matrices, but importing them takes longer than to find that a pattern is dense.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]

_AT_ONCE = 1 << 16
"""Members that are sorted together. So many stay in the cache."""


def offsets_of(counts: Integers) -> Integers:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts)])


def _distinct(keys: NDArray[np.integer]) -> NDArray[np.integer]:
    """In order. It overwrites `keys`, and is several times as fast as `np.unique`."""
    keys.sort()
    first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return keys[first]


class Sets(NamedTuple):
    """Set i is `members[offsets[i] : offsets[i + 1]]`, in order. Members are below `bound`."""

    offsets: Integers
    members: Integers
    bound: int

    @staticmethod
    def of_pairs(owners: Integers, members: Integers, count: int, bound: int) -> "Sets":
        """`count` sets, from pairs that may repeat and come in any order."""
        shift = bound.bit_length()
        keys = owners << shift | members
        keys = _distinct(keys.astype(np.int32) if count << shift < 1 << 31 else keys).astype(
            np.int64
        )
        owners, members = keys >> shift, keys & (1 << shift) - 1
        return Sets(offsets_of(np.bincount(owners, minlength=count)), members, bound)

    @staticmethod
    def stacked(parts: Sequence["Sets"]) -> "Sets":
        counts = np.concatenate([part.sizes for part in parts])
        members = np.concatenate([part.members for part in parts])
        return Sets(offsets_of(counts), members, parts[0].bound)

    @property
    def length(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def owners(self) -> Integers:
        """For each of `members`, the set that holds it."""
        return np.repeat(np.arange(self.length), self.sizes)

    def take(self, chosen: Integers) -> "Sets":
        starts = self.offsets[chosen]
        counts = self.offsets[chosen + 1] - starts
        offsets = offsets_of(counts)
        places = np.repeat(starts - offsets[:-1], counts)
        places += np.arange(len(places))
        return Sets(offsets, self.members[places], self.bound)

    def unions(self, groups: "Sets") -> "Sets":
        """For each group of places in this list, the union of those sets."""
        work = offsets_of(self.sizes[groups.members])[groups.offsets]
        cuts = np.searchsorted(work, np.arange(_AT_ONCE, work[-1], _AT_ONCE))
        parts = []
        for start, end in itertools.pairwise([0, *np.unique(cuts).tolist(), groups.length]):
            taken = self.take(groups.members[groups.offsets[start] : groups.offsets[end]])
            owners = np.repeat(np.arange(end - start), np.diff(work[start : end + 1]))
            parts.append(Sets.of_pairs(owners, taken.members, end - start, self.bound))
        return Sets.stacked(parts)

    def transposed(self) -> "Sets":
        return Sets.of_pairs(self.members, self.owners, self.bound, self.length)
