"""The table of everything that a program builds when it is first called in some way.

A program has several parts that run: its forward pass, each backward pass and each loop. What a
part runs depends on the conditions of the call, which a `Variant` names.
"""

import enum
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

Built = TypeVar("Built")

MOST_VARIANTS = 8
"""The bound is for each part, so that a program with many loops does not evict what it needs."""


class Keep(enum.Enum):
    """What a forward pass keeps. It depends on whether a backward pass is expected."""

    RESIDUALS = "the values that it reads"
    GRADIENTS = "the loss's gradients, computed in the same pass"
    INPUTS = "only the inputs, from which it computes the rest again"


class Variant(NamedTuple):
    """The conditions that something was built for. A part leaves out those that it ignores."""

    tiled: bool = False
    budget: int | None = None
    """The memory budget on the part's device."""
    chunk: int | None = None
    """The user's `chunk_size`."""
    threads: int | None = None
    """The number of threads, which compiled code holds as a constant."""
    length: int | None = None
    """The length of the batch or of the tile, which compiled code also holds as a constant."""
    keep: Keep | None = None
    """What a forward pass keeps for the backward pass."""


class Variants:
    """One program's table. A part's entries go when it does, or else the least recently used."""

    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._parts: weakref.WeakKeyDictionary[object, dict[Variant, object]]
        self._parts = weakref.WeakKeyDictionary()

    def get(self, part: object, variant: Variant, build: Callable[[], Built]) -> Built:
        """What `build` gave for this part and variant. The result must not refer to the part.

        No lock is held, so two threads may both build a variant, and either result is right.
        """
        built = self._parts.get(part)
        if built is None:
            built = self._parts.setdefault(part, {})
        try:
            found = built[variant]
        except KeyError:
            self.misses += 1
            found = build()
        else:
            self.hits += 1
            if len(built) == 1:
                return cast(Built, found)
        built.pop(variant, None)
        built[variant] = found  # the most recently used is last
        for oldest in list(built)[:-MOST_VARIANTS]:
            built.pop(oldest, None)
        return cast(Built, found)

    def __len__(self) -> int:
        return sum(map(len, self._parts.values()))
