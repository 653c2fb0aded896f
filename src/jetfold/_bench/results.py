"""A run's results, and the two formats that they are written in."""

import dataclasses
import json
import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jetfold._bench.errors import InputError
from jetfold._bench.workload import AUTOGRAD, FUNC

FORMAT, VERSION = "jetfold-bench", 1
TABLE_COLUMNS = ("model", "task", "mean", "var")
OK, FAILED, MISMATCH, OUT_OF_MEMORY = "ok", "failed", "mismatch", "out of memory"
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


@dataclass
class Results:
    environment: dict[str, Any]
    settings: dict[str, Any]
    cells: list[Cell] = field(default_factory=list)


def markdown(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """A table laid out as PyTorch's scripts write and read it."""
    lines = [columns, ["--"] * len(columns), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def as_table(results: Results) -> str:
    """PyTorch's four columns. A failed cell keeps its row, with `nan`, so that it can be missed."""
    return markdown(TABLE_COLUMNS, [(c.model, c.label, c.mean, c.variance) for c in results.cells])


def as_json(results: Results) -> str:
    document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(results)}
    for record, cell in zip(document["cells"], results.cells, strict=True):
        if cell.kernels is not None:
            record["kernels"] = {name: kernel._asdict() for name, kernel in cell.kernels.items()}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def check_writable(path: Path) -> None:
    """Finds out now what would otherwise be found out after minutes of measuring."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{path}: permission denied")


def write_atomically(path: Path, text: str) -> None:
    """A reader, or an interrupt, sees the old file or the new one and never a part."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def save(results: Results, path: Path) -> None:
    write_atomically(
        path, as_json(results) if path.suffix.lower() == ".json" else as_table(results)
    )
