"""From a tape to its program, and from the user's function to its results."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._config import config
from jetfold._runtime.executable import Call
from jetfold._runtime.program import Program, compile_graph
from jetfold._tracing.session import Session
from jetfold._tracing.tape import Job, Tape, build
from jetfold._tracing.trace import Trace

_PATIENCE = 2
"""How many sets of numbers a tape is compiled for, before those that differ become inputs."""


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


_families: OrderedDict[Tape, _Family] = OrderedDict()
_lock = threading.RLock()


def program_for(job: Job) -> tuple[Program, list[Tensor]]:
    """A job's program, and the inputs that follow the job's tensors."""
    with _lock:
        family = _families.setdefault(job.tape, _Family())
        _families.move_to_end(job.tape)
        while len(_families) > config.cache_size:
            _families.popitem(last=False)
        constants = family.constants(job.numbers)
        if constants not in family.programs and len(family.programs) >= _PATIENCE:
            columns = zip(constants, *family.programs, strict=True)
            family.changing = [i for i, c in enumerate(columns) if None in c or len(set(c)) > 1]
            family.programs.clear()
            constants = family.constants(job.numbers)
        program = family.programs.get(constants)
        if program is None:
            program = family.programs[constants] = compile_graph(build(job.tape, constants))
        changing = [job.numbers[index] for index in family.changing]
    return program, [
        torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64, device="cpu")
        for x in changing
    ]


def run(job: Job) -> list[Tensor]:
    program, numbers = program_for(job)
    return program([*job.tensors, *numbers], Call(job.size, job.chunk))


def _run_for_values(job: Job) -> list[Tensor]:
    with torch.no_grad():
        return run(job)


def new_trace(once: str | None = None) -> Trace:
    return Trace(_run_for_values, once)


def traced(body: Callable[[Trace], Any]) -> Any:
    """Run a transform's body on the open trace, or on a new one that is then compiled and run."""
    trace = _torch.state.trace
    if trace is not None:
        return body(trace)
    session = Session(new_trace(), body)
    job = session.job
    if session.targets:
        job = job._replace(tensors=session.protected(job.tensors, session.targets))
    return session.finish(run(job), session.targets)
