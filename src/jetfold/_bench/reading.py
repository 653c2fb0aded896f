"""Reads results back: our JSON, our tables and PyTorch's, however they were saved."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jetfold._bench.errors import InputError, abridged
from jetfold._bench.results import FORMAT, OK, TABLE_COLUMNS, VERSION, Cell, Kernel

LARGEST_FILE = 16 << 20  # bytes of JSON; a profiled cell takes some kilobytes
LARGEST_TABLE = 1 << 20  # characters, enough for over ten thousand rows
_LONGEST_TIME = 1e100  # keeps sums of squares finite
_TABLE_SAMPLES = 10  # a table does not say, and this is the default of both benchmarks
_INVISIBLE = re.compile(r"[\0\ufeff\u200b]|\x1b\[[0-9;]*[mK]")  # marks, and a terminal's colours
_FENCE = re.compile(r"^```\w*", re.MULTILINE)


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

    @property
    def key(self) -> tuple[str, str]:
        return self.model.casefold(), self.task.casefold()


@dataclass
class Run:
    """`conditions` are what two runs must share to be comparable; a table records none."""

    timings: dict[tuple[str, str], Timing] = field(default_factory=dict)
    conditions: dict[str, object] = field(default_factory=dict)

    def add(self, timing: Timing, place: str) -> None:
        if timing.key in self.timings:
            name = abridged(f"{timing.model} {timing.task}")
            raise InputError(f"{place}: a second result for {name}")
        self.timings[timing.key] = timing


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if data[:64].count(0) >= 8:  # UTF-16 with no mark: ASCII has a zero in every second byte
        big_endian = data[0:64:2].count(0) > data[1:64:2].count(0)
        return data.decode("utf-16-be" if big_endian else "utf-16-le", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _cells(line: str) -> list[str]:
    """A row's cells. A table that was copied from a rendered page has tabs in place of bars."""
    line = line.strip()
    cells = line.removeprefix("|").removesuffix("|").split("|") if "|" in line else line.split("\t")
    return [" ".join(cell.split()).strip("*`") for cell in cells]


def _rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The place and the cells of each row under a results header. Prose is passed over."""
    columns: list[str] = []
    fewest, in_table = 0, False
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not line or line.isspace():
            continue
        cells = _cells(line)
        names = [cell.casefold() for cell in cells]
        if set(TABLE_COLUMNS) <= set(names):
            columns, in_table = names, True
            fewest = 1 + max(map(names.index, TABLE_COLUMNS))  # later columns may be left out
        elif not columns or all(re.fullmatch(r"[-:=+ ]*", cell) for cell in cells[:fewest]):
            continue
        elif fewest <= len(cells) <= len(columns):
            yield f"{path}:{number}", dict(zip(columns, cells, strict=False))
            in_table = True
        elif line.lstrip().startswith("|") or (in_table and len(cells) > 2):
            found = f"{len(cells)} cells where the header has {len(columns)}"
            raise InputError(f"{path}:{number}: {found}: {abridged(line)!r}")
        else:
            in_table = False
    if not columns:
        header = f"| {' | '.join(TABLE_COLUMNS)} |"
        raise InputError(f"{path}: is not JSON, and has no table with the header {header}")


def _number(row: dict[str, str], column: str, place: str) -> float:
    text = row[column]
    try:
        value = float(text)
    except ValueError:
        hint = ". Write it with a decimal point and no commas" if "," in text else ""
        raise InputError(f"{place}: {column} is {abridged(text)!r}, not a number{hint}") from None
    if value < 0 or value > _LONGEST_TIME or (value == 0 and column == "mean"):
        raise InputError(f"{place}: {column} is {abridged(text)!r}, which no timing can give")
    return value


def _from_table(text: str, path: Path) -> Run:
    if len(text) > LARGEST_TABLE:
        raise InputError(f"{path}: is over {LARGEST_TABLE >> 20} MiB, too large to be a table")
    run = Run()
    for place, row in _rows(text, path):
        for column in ("model", "task"):
            if not row[column]:
                raise InputError(f"{place}: {column} is empty")
        mean, variance = _number(row, "mean", place), _number(row, "var", place)
        failure = "it has no time" if math.isnan(mean) else None
        run.add(Timing(row["model"], row["task"], mean, variance, _TABLE_SAMPLES, failure), place)
    return run


def _shown(value: object) -> str:
    return abridged(json.dumps(value))


def _member(record: Any, name: str, kind: type, place: str, optional: bool = False) -> Any:
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected an object, found {_shown(record)}")
    value = record.get(name)
    if type(value) is kind or (optional and value is None):
        return value
    expected = {str: "a string", int: "an integer", list: "a list", dict: "an object"}[kind]
    found = _shown(value) if name in record else "missing"
    raise InputError(f"{place}: {name!r} must be {expected}, but is {found}")


def _seconds(value: Any, place: str, may_be_zero: bool = False) -> float:
    if type(value) in (int, float) and 0 <= value <= _LONGEST_TIME and (value or may_be_zero):
        return float(value)
    raise InputError(f"{place}: {_shown(value)} is not a time in seconds")


def _timing(record: Any, place: str) -> Timing:
    model, task, backend, status = (
        _member(record, name, str, place).strip() for name in ("model", "task", "backend", "status")
    )
    cell = Cell(model, task, backend)
    if status != OK:
        reason = _member(record, "reason", str, place, optional=True)
        return Timing(model, cell.label, math.nan, math.nan, 0, f"{status}: {reason or '?'}")

    cell.samples = [_seconds(x, place) for x in _member(record, "samples", list, place)]
    if not cell.samples:
        raise InputError(f"{place}: the status is 'ok', but 'samples' is empty")
    profile = _member(record, "kernels", dict, place, optional=True)
    kernels = profile and {
        name: Kernel(
            _member(kernel, "calls", int, place),
            _seconds(kernel.get("seconds"), place, may_be_zero=True),
        )
        for name, kernel in profile.items()
    }
    return Timing(model, cell.label, cell.mean, cell.variance, len(cell.samples), None, kernels)


def _parsed(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = abridged(text[max(error.pos - 30, 0) : error.pos + 30])
        raise InputError(f"{path}:{error.lineno}: bad JSON ({error.msg}) near {near!r}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: bad JSON (nested too deeply, or a huge number)") from None


def _cell_lines(text: str) -> Iterator[int]:
    """The line on which each element of the list `cells` starts, in a document known to parse."""
    opening = re.search(r'"cells"\s*:\s*\[', text)
    if opening is None:
        return
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    line, counted, end = 1, 0, opening.end()
    while (skipped := gap.match(text, end)) and text[(start := skipped.end())] != "]":
        line, counted = line + text.count("\n", counted, start), start
        yield line
        _, end = decoder.raw_decode(text, start)


def _from_json(text: str, path: Path) -> Run:
    document = _parsed(text, path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path}: this JSON was not written by `jetfold bench --output`")
    version = _member(document, "version", int, str(path))
    if version != VERSION:
        raise InputError(f"{path}: has format version {version}, and this jetfold reads {VERSION}")

    settings = _member(document, "settings", dict, str(path), optional=True) or {}
    machine = _member(document, "environment", dict, str(path), optional=True) or {}
    shared = ("size", "num_threads", "device", "processor", "gpu")
    run = Run(conditions={k: v for k, v in (settings | machine).items() if k in shared})
    lines = _cell_lines(text)
    for record in _member(document, "cells", list, str(path)):
        place = f"{path}:{next(lines, 1)}"
        run.add(_timing(record, place), place)
    return run


def read(path: Path) -> Run:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise InputError(f"{path}: is over {LARGEST_FILE >> 20} MiB, too large to be results")
    text = _INVISIBLE.sub("", _decoded(data))
    if not text.strip():
        raise InputError(f"{path}: is empty")
    unfenced = _FENCE.sub("", text)
    run = _from_json(unfenced, path) if unfenced.lstrip()[:1] == "{" else _from_table(text, path)
    if not run.timings:
        raise InputError(f"{path}: holds no results")
    return run
