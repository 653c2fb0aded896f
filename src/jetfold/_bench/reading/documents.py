"""Reads the JSON document that `jetfold bench` writes."""

import json
import math
from pathlib import Path
from typing import TypeVar

from jetfold._bench.errors import InputError, abridged
from jetfold._bench.reading.run import LONGEST_TIME, Run, Timing
from jetfold._bench.results import FORMAT, OK, STATUSES, VERSION, Cell, Kernel

T = TypeVar("T")

_CONDITIONS = ("size", "num_threads", "device", "processor", "gpu")
_KINDS = {
    str: "a string",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def _shown(value: object) -> str:
    return abridged(json.dumps(value))


class _Record:
    """A JSON object, whose members are checked as they are read. `place` starts each message."""

    def __init__(self, value: object, place: str) -> None:
        if not isinstance(value, dict):
            raise InputError(f"{place}: expected an object, found {_shown(value)}")
        self.members: dict[str, object] = value
        self.place = place

    def required(self, name: str, kind: type[T]) -> T:
        value = self.members.get(name)
        if type(value) is kind:
            return value
        found = _shown(value) if name in self.members else "missing"
        raise InputError(f"{self.place}: {name!r} must be {_KINDS[kind]}, but is {found}")

    def optional(self, name: str, kind: type[T]) -> T:
        """An absent or null member gives the empty value of its kind."""
        return kind() if self.members.get(name) is None else self.required(name, kind)

    def name(self, name: str) -> str:
        if text := " ".join(self.required(name, str).split()):
            return text
        raise InputError(f"{self.place}: {name!r} is empty")


def _seconds(value: object, place: str, may_be_zero: bool = False) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        large_enough = value >= 0 if may_be_zero else value > 0
        if large_enough and value <= LONGEST_TIME:
            return float(value)
    raise InputError(f"{place}: {_shown(value)} is not a time in seconds")


def _kernel(record: _Record) -> Kernel:
    seconds = _seconds(record.members.get("seconds"), record.place, may_be_zero=True)
    return Kernel(record.required("calls", int), seconds)


def _timing(record: _Record) -> Timing:
    place = record.place
    cell = Cell(record.name("model"), record.name("task"), record.name("backend").casefold())
    status = record.name("status").casefold()
    if status not in STATUSES:
        found, known = _shown(record.members["status"]), ", ".join(map(_shown, STATUSES))
        raise InputError(f"{place}: unknown status {found}. The known ones are {known}")
    if status != OK:
        failure = f"{status}: {record.optional('reason', str) or '?'}"
        return Timing(cell.model, cell.label, math.nan, math.nan, 0, failure)

    cell.samples = [_seconds(x, place) for x in record.required("samples", list)]
    if not cell.samples:
        raise InputError(f"{place}: the status is 'ok', but 'samples' is empty")
    profile = record.optional("kernels", dict)
    kernels = {name: _kernel(_Record(kernel, place)) for name, kernel in profile.items()} or None
    count = len(cell.samples)
    return Timing(cell.model, cell.label, cell.mean, cell.variance, count, None, kernels)


def _parsed(text: str, path: Path) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = abridged(text[max(error.pos - 30, 0) : error.pos + 30])
        raise InputError(f"{path}:{error.lineno}: bad JSON ({error.msg}) near {near!r}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: bad JSON (nested too deeply, or a huge number)") from None


def from_json(text: str, path: Path) -> Run:
    document = _Record(_parsed(text, path), str(path))
    if str(document.members.get("format")).strip().casefold() != FORMAT:
        raise InputError(f"{path}: this JSON was not written by `jetfold bench --output`")
    version = document.required("version", int)
    if version != VERSION:
        raise InputError(f"{path}: has format version {version}, and this jetfold reads {VERSION}")

    facts = document.optional("settings", dict) | document.optional("environment", dict)
    run = Run(
        conditions={name: value for name, value in facts.items() if name in _CONDITIONS},
        partial=document.optional("partial", bool),
    )
    for number, cell in enumerate(document.required("cells", list), 1):
        place = f"{path}: cell {number}"
        run.add(_timing(_Record(cell, place)), place)
    return run
