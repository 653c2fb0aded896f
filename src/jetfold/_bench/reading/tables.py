"""Reads the Markdown table of results, which `jetfold bench` and PyTorch's script both write."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from jetfold._bench import markdown
from jetfold._bench.errors import InputError, abridged
from jetfold._bench.reading.run import LONGEST_TIME, Run, Timing
from jetfold._bench.results import PARTIAL_COLUMN, TABLE_COLUMNS

LARGEST_TABLE = 1 << 20  # characters, enough for over ten thousand rows
_TABLE_SAMPLES = 10  # a table does not say, and this is the default of both benchmarks


def _rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The place and the cells of each row under a results header. Prose is passed over."""
    columns: list[str] = []
    fewest, in_table = 0, False
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not line or line.isspace():
            continue
        cells = markdown.cells(line)
        names = [cell.casefold() for cell in cells]
        if set(TABLE_COLUMNS) <= set(names):
            columns, in_table = names, True
            fewest = 1 + max(map(names.index, TABLE_COLUMNS))  # later columns may be left out
        elif not columns or all(re.fullmatch(r"[-:=+ ]*", cell) for cell in cells[:fewest]):
            continue
        elif fewest <= len(cells) <= len(columns):
            yield f"{path}:{number}", dict(itertools.zip_longest(columns, cells, fillvalue=""))
            in_table = True
        elif line.lstrip().startswith("|") or (in_table and len(cells) > 2):
            found = f"{len(cells)} cells where the header has {len(columns)}"
            raise InputError(f"{path}:{number}: {found}: {abridged(line)!r}")
        else:
            in_table = False
    if not columns:
        header = f"| {' | '.join(TABLE_COLUMNS)} |"
        raise InputError(
            f"{path}: is not JSON, which starts with {{, and has no table with the header {header}"
        )


def _number(row: dict[str, str], column: str, place: str) -> float:
    text = row[column]
    try:
        value = float(text)
    except ValueError:
        hint = ". Write it with a decimal point and no commas" if "," in text else ""
        raise InputError(f"{place}: {column} is {abridged(text)!r}, not a number{hint}") from None
    if value < 0 or value > LONGEST_TIME or (value == 0 and column == "mean"):
        raise InputError(f"{place}: {column} is {abridged(text)!r}, which no timing can give")
    return value


def from_table(text: str, path: Path) -> Run:
    if len(text) > LARGEST_TABLE:
        raise InputError(f"{path}: is over {LARGEST_TABLE >> 20} MiB, too large to be a table")
    run = Run()
    for place, row in _rows(text, path):
        run.partial |= PARTIAL_COLUMN in row
        for column in ("model", "task"):
            if not row[column]:
                raise InputError(f"{place}: {column} is empty")
        mean, variance = _number(row, "mean", place), _number(row, "var", place)
        failure = "it has no time" if math.isnan(mean) else None
        run.add(Timing(row["model"], row["task"], mean, variance, _TABLE_SAMPLES, failure), place)
    return run
