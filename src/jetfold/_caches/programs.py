"""From a tape to its program, and from the user's function to its results."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _collector, _torch
from jetfold._config import config
from jetfold._runtime.executable import Call, Compiler
from jetfold._runtime.program import Program, compile_graph
from jetfold._tracing.session import Session, protected
from jetfold._tracing.tape import Job, build
from jetfold._tracing.trace import Trace

_PATIENCE = 2
"""How many sets of numbers a tape is compiled for, before those that differ become inputs."""
_LONG_TAPE = 2000


class _Family:
    """The programs of one tape. They differ in the Python numbers that they hold as constants."""

    def __init__(self) -> None:
        self.changing: list[int] = []
        self.programs: dict[tuple[float | None, ...], Program] = {}

    def constants(self, numbers: tuple[float, ...]) -> tuple[float | None, ...]:
        if not self.changing:
            return numbers
        masked: list[float | None] = list(numbers)
        for index in self.changing:
            masked[index] = None
        return tuple(masked)


class _Key:
    """A tape is long, so it is hashed only once."""

    def __init__(self, *parts: Any) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


_families: dict[_Key, _Family] = {}
"""The most recently used is last."""
_lock = threading.RLock()


def program_for(job: Job, compiler: Compiler | None = None) -> tuple[Program, list[Tensor]]:
    """A job's program, and the inputs that follow the job's tensors."""
    with _lock:
        key = _Key(job.tape, _torch.is_faking(), compiler)
        found = _families.pop(key, None)
        family = _families[key] = found or _Family()
        while len(_families) > config.cache_size:
            del _families[next(iter(_families))]
        constants = family.constants(job.numbers)
        if constants not in family.programs and len(family.programs) >= _PATIENCE:
            columns = zip(constants, *family.programs, strict=True)
            family.changing = [i for i, c in enumerate(columns) if None in c or len(set(c)) > 1]
            family.programs.clear()
            constants = family.constants(job.numbers)
        program = family.programs.get(constants)
        if program is None:
            program = family.programs[constants] = compile_graph(
                build(job.tape, constants), job.tensors, compiler
            )
        changing = [job.numbers[index] for index in family.changing]
    return program, [
        torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64, device="cpu")
        for x in changing
    ]


def held_program(job: Job, compiler: Compiler | None = None) -> Program | None:
    """What `program_for` would find. The cache does not change."""
    with _lock:
        family = _families.get(_Key(job.tape, _torch.is_faking(), compiler))
        return None if family is None else family.programs.get(family.constants(job.numbers))


def prepared(job: Job, compiler: Compiler | None = None) -> Callable[[list[Tensor]], list[Tensor]]:
    """A job as a function of other tensors like its own. It does not hold those."""
    program, numbers = program_for(job, compiler)
    call = Call(job.size, job.chunk)
    return lambda tensors: program(tensors + numbers, call)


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
