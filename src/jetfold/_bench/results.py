"""A run's results, and the two formats that they are written in."""

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from jetfold._bench import markdown
from jetfold._bench.workload import AUTOGRAD, FUNC, Settings

FORMAT, VERSION = "jetfold-bench", 1
TABLE_COLUMNS = ("model", "task", "mean", "var")
PARTIAL_COLUMN = "(partial run)"
OK, FAILED, MISMATCH, OUT_OF_MEMORY = STATUSES = "ok", "failed", "mismatch", "out of memory"
OUTSIDE_KERNELS = "(outside kernels)"  # in a profile, the time of Python and of other libraries


class Kernel(NamedTuple):
    """One kernel's share of one call: how often it ran, and its own time without its callees'."""

    calls: int
    seconds: float


@dataclass
class Cell:
    """One back end on one task. `samples` are seconds per call, and only an `ok` cell has any."""

    model: str
    task: str
    backend: str
    status: str = OK
    reason: str | None = None
    samples: list[float] = field(default_factory=list)
    first_call: float | None = None
    peak_bytes: int | None = None
    relative_error: float | None = None
    kernels: dict[str, Kernel] | None = None

    @property
    def label(self) -> str:
        """The task as PyTorch's table names it."""
        prefix = {AUTOGRAD: "", FUNC: "functorch "}.get(self.backend, f"{self.backend} ")
        return prefix + self.task

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples) if self.samples else math.nan

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def variance(self) -> float:
        return statistics.variance(self.samples) if len(self.samples) > 1 else math.nan


class Environment(TypedDict):
    date: str
    versions: dict[str, str]
    system: str
    processor: str
    cores: int
    memory_bytes: int
    gpu: str | None


@dataclass
class Results:
    """`partial` says that some of the run's tasks have not finished."""

    environment: Environment
    settings: Settings
    cells: list[Cell] = field(default_factory=list)
    partial: bool = False

    @property
    def has_samples(self) -> bool:
        return any(cell.samples for cell in self.cells)


def as_table(results: Results) -> str:
    """PyTorch's four columns. A failed cell keeps its row, with `nan`, so that it can be missed.

    PyTorch's reader skips the header and takes every other line for a row of four cells, so the
    header is the one place that can mark a partial run.
    """
    columns = (*TABLE_COLUMNS, PARTIAL_COLUMN) if results.partial else TABLE_COLUMNS
    return markdown.table(columns, [(c.model, c.label, c.mean, c.variance) for c in results.cells])


def as_json(results: Results) -> str:
    members = dataclasses.asdict(results)
    mark = {"partial": True} if members.pop("partial") else {}
    for record, cell in zip(members["cells"], results.cells, strict=True):
        if cell.kernels is not None:
            record["kernels"] = {name: kernel._asdict() for name, kernel in cell.kernels.items()}
    document = {"format": FORMAT, "version": VERSION, **mark, **members}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
