"""What `compare` needs of a run, whichever format it was read from."""

from dataclasses import dataclass, field
from typing import TypeAlias

from jetfold._bench.errors import InputError, abridged
from jetfold._bench.results import Kernel

LONGEST_TIME = 1e100  # keeps sums of squares finite

Key: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class Timing:
    """One row of results. `failure` says why it has no time, if it has none."""

    model: str
    task: str
    mean: float
    variance: float
    samples: int
    failure: str | None = None
    kernels: dict[str, Kernel] | None = None


@dataclass
class Run:
    """`conditions` are what two runs must share to be comparable; a table records none.

    A key keeps the letter case of its model, since `net.py` and `Net.py` are two workloads.
    """

    timings: dict[Key, Timing] = field(default_factory=dict)
    conditions: dict[str, object] = field(default_factory=dict)
    partial: bool = False

    def add(self, timing: Timing, place: str) -> None:
        name, key = (
            abridged(f"{timing.model} {timing.task}"),
            (timing.model, timing.task.casefold()),
        )
        if "\N{REPLACEMENT CHARACTER}" in timing.model + timing.task:
            raise InputError(f"{place}: {name!r} is not valid UTF-8. Save the file as UTF-8")
        if key in self.timings:
            raise InputError(f"{place}: a second result for {name}")
        self.timings[key] = timing
