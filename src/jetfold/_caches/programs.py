"""From a tape to its program, and from the user's function to its results."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from jetfold import _collector, _torch
from jetfold._caches.sizes import Constants, General, generalise, planning
from jetfold._config import config
from jetfold._runtime.executable import Call, Compiler
from jetfold._runtime.program import Program, compile_graph, trains
from jetfold._tracing.session import Session, protected
from jetfold._tracing.tape import Job, Sizes, build
from jetfold._tracing.trace import Trace

T = TypeVar("T")

_PATIENCE = 2
"""How many sets of numbers, or of sizes, a tape is planned for before those that differ become
inputs and symbols."""
_REMEMBERED = 16
"""How many sets of sizes a tape keeps, to see which of them change."""
_LONG_TAPE = 2000


class Prepared(NamedTuple):
    """A program, and what it needs to run one job besides that job's tensors."""

    program: Program
    numbers: list[Tensor]
    """The inputs that follow the job's tensors."""
    call: Call
    general: General | None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Run the job, or another with the same recording, on its tensors."""
        inputs = [*tensors, *self.numbers]
        if self.general is None:
            return self.program(inputs, self.call)
        return self.attempt(lambda program, call: program(inputs, call))

    def attempt(self, run: Callable[[Program, Call], T]) -> T:
        """Use the program, or one for just these sizes if a later guard excludes them."""
        try:
            result = run(self.program, self.call)
            self.call.require_guards()
            return result
        except Exception as error:
            if self.general is None or not self.call.is_excluded(error):
                raise
            cause = str(error)
        return run(self.general.at(self.call.sizes, cause), self.call.plain)


@dataclasses.dataclass(eq=False)
class _Entry:
    program: Program
    constants: Constants
    changing: list[int]
    sizes: Sizes | General
    used: int = 0
    """When it last served a job."""

    def bind(self, numbers: tuple[float, ...], sizes: Sizes) -> Sizes | None:
        """The values of the program's symbols, or `None` if it does not serve a job."""
        if _masked(numbers, self.changing) != self.constants:
            return None
        if isinstance(self.sizes, General):
            return self.sizes.pattern.bind(sizes)
        return () if sizes == self.sizes else None


def _masked(numbers: tuple[float, ...], changing: list[int]) -> Constants:
    if not changing:
        return numbers
    masked: list[float | None] = list(numbers)
    for index in changing:
        masked[index] = None
    return tuple(masked)


class _Family:
    """The programs of the tapes that differ only in their Python numbers and their sizes."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        """The most recently used is first."""
        self.numbers: list[tuple[float, ...]] = []
        self.calls: list[Sizes] = []
        """The numbers and the sizes of the latest jobs that found no program."""
        self.changing: list[int] = []
        self.taken: set[int] = set()
        """The places of the sizes that some stage needs as numbers."""

    def find(self, job: Job, sizes: Sizes) -> tuple[_Entry, Sizes] | None:
        for entry in self.entries:
            if (values := entry.bind(job.numbers, sizes)) is not None:
                return entry, values
        return None

    def add(self, job: Job, sizes: Sizes, compiler: Compiler | None) -> tuple[_Entry, Sizes]:
        cause = self._cause(sizes)
        self.numbers = [*(x for x in self.numbers if x != job.numbers), job.numbers][-_REMEMBERED:]
        self.calls = [*(x for x in self.calls if x != sizes), sizes][-_REMEMBERED:]
        if max(len(self.numbers), len(self.calls)) > _PATIENCE:
            columns = enumerate(zip(*self.numbers, strict=True))
            self.changing = [i for i, x in columns if i in self.changing or len(set(x)) > 1]
        constants = _masked(job.numbers, self.changing)
        for entry in self.entries:  # a part that was built late may have taken a size
            self.taken.update(entry.sizes.pattern.taken if isinstance(entry.sizes, General) else ())
        with planning(cause):
            if len(self.calls) > _PATIENCE and (
                found := generalise(job, constants, self.calls, self.taken, compiler)
            ):
                entry = _Entry(found.program, constants, self.changing, found)
                return entry, tuple(symbol.example for symbol in found.pattern.symbols)
            program = compile_graph(
                build(job.tape, constants, size=job.size), job.tensors, compiler
            )
            return _Entry(program, constants, self.changing, sizes), ()

    def _cause(self, sizes: Sizes) -> str:
        if not self.entries:
            return "its recording is new"
        latest = self.entries[0].sizes
        if isinstance(latest, General):
            return latest.pattern.objection(sizes) or "a Python number has changed"
        return "a Python number has changed" if latest == sizes else "its sizes have changed"


class _Key:
    """A tape is long, so it is hashed only once."""

    def __init__(self, *parts: object) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


_families: dict[_Key, _Family] = {}
_clock = itertools.count()
_lock = threading.RLock()


def _key(outline: object, job: Job, compiler: Compiler | None) -> _Key:
    """A training step may get another plan than a call with no backward pass."""
    return _Key(outline, _torch.is_faking(), compiler, trains(job.tensors))


def prepared(job: Job, compiler: Compiler | None = None) -> Prepared:
    """Find a job's program, or plan it. The result does not hold the job's tensors."""
    outline, sizes = job.tape.outline()
    key = _key(outline, job, compiler)
    with _lock:
        family = _families.get(key) or _Family()
        entry, values = family.find(job, sizes) or family.add(job, sizes, compiler)
        entry.used = next(_clock)
        if not family.entries or family.entries[0] is not entry:
            family.entries = [entry, *(x for x in family.entries if x is not entry)]
            _families[key] = family
            _evict()
    numbers = [
        torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64, device="cpu")
        for x in map(job.numbers.__getitem__, entry.changing)
    ]
    found = entry.sizes if isinstance(entry.sizes, General) else None
    call = Call(job.size, job.chunk, found.pattern.symbols if found else (), values)
    return Prepared(entry.program, numbers, call, found)


def _evict() -> None:
    for _ in range(sum(len(family.entries) for family in _families.values()) - config.cache_size):
        key, oldest = min(_families.items(), key=lambda item: item[1].entries[-1].used)
        oldest.entries.pop()
        if not oldest.entries:
            del _families[key]


def held_program(job: Job, compiler: Compiler | None = None) -> Program | None:
    """What `prepared` would find. The cache does not change."""
    outline, sizes = job.tape.outline()
    with _lock:
        family = _families.get(_key(outline, job, compiler))
        found = family and family.find(job, sizes)
        return found[0].program if found else None


def run(job: Job, compiler: Compiler | None = None) -> list[Tensor]:
    with _collector.paused() if len(job.tape.entries) > _LONG_TAPE else contextlib.nullcontext():
        return prepared(job, compiler)(job.tensors)


def run_only(job: Job, outputs: tuple[int, ...]) -> list[Tensor]:
    return run(job._replace(tape=job.tape._replace(outputs=outputs))) if outputs else []


def new_trace(exported: bool = False, replayable: bool = False) -> Trace:
    return Trace(run, exported, replayable)


@_torch.hidden_from_dynamo
def traced(body: Callable[[Trace], Any]) -> Any:
    """Run a transform's body on the open trace, or on a new one that is then compiled and run."""
    trace = _torch.state.trace
    if trace is not None:
        return body(trace)
    return finish(Session(new_trace(), body))


def finish(session: Session, compiler: Compiler | None = None) -> Any:
    """Run a session's program, and give its results."""
    if session.tracked and not torch.is_grad_enabled():
        with torch.enable_grad():
            return finish(session, compiler)
    job = session.job
    if session.targets:
        job = job._replace(tensors=protected(job.tensors, session.targets))
    return session.finish(run(job, compiler), session.targets)
