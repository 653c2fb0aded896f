"""Finding the stretches of a sequence that repeat back to back.

Trying every period would take quadratic time. But if a stretch has the period p, then any piece of
it that is long enough to be unique within a period next occurs p places on. So the commonest gaps
between equal pieces, of 1, 4, 16, ... tokens, are the periods worth trying.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEWEST_STEPS = 4
_GAPS_TRIED = 3
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Repeats(NamedTuple):
    period: int
    stretches: list[range]
    """Each holds `FEWEST_STEPS` periods or more, and may end within one."""

    @property
    def saved(self) -> int:
        return sum((len(x) // self.period - 1) * self.period for x in self.stretches)


def repeats(tokens: Sequence[int]) -> list[Repeats]:
    """Those that would save the most come first."""
    sequence = np.array(tokens, dtype=np.uint64)
    found = [Repeats(period, _stretches(sequence, period)) for period in _periods(sequence)]
    return sorted((x for x in found if x.stretches), key=lambda x: (-x.saved, x.period))


def _periods(sequence: NDArray[np.uint64]) -> set[int]:
    """Pieces are compared by their hashes. A collision only adds a period that fails."""
    periods: set[int] = set()
    hashes, length = sequence, 1
    while length * FEWEST_STEPS <= len(sequence):
        order = np.argsort(hashes, kind="stable")
        gaps = np.diff(order)[hashes[order][1:] == hashes[order][:-1]]
        values, counts = np.unique(gaps[gaps * FEWEST_STEPS <= len(sequence)], return_counts=True)
        periods.update(values[np.argsort(-counts, kind="stable")[:_GAPS_TRIED]].tolist())
        for _ in range(2):
            mixed = hashes[:-length] * _MULTIPLIER
            hashes, length = (mixed ^ (mixed >> np.uint64(29))) + hashes[length:], 2 * length
    return periods


def _stretches(sequence: NDArray[np.uint64], period: int) -> list[range]:
    same = np.concatenate([[False], sequence[period:] == sequence[:-period], [False]])
    edges = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
    found, taken = [], 0
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= (FEWEST_STEPS - 1) * period].tolist():
        stretch = range(max(start, taken), stop + period)
        if len(stretch) >= FEWEST_STEPS * period:
            found.append(stretch)
            taken = stretch.stop
    return found
