"""Tracing a call in order to look at it, as `explain` and `make_fx` do."""

from typing import NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import Function
from jetfold._caches.programs import new_trace, run_only
from jetfold._caches.replay.record import traced_call
from jetfold._errors import unsupported
from jetfold._graph import Graph, ancestors
from jetfold._tracing import sparse
from jetfold._tracing.session import Session
from jetfold._tracing.tape import Job, build
from jetfold._tracing.trace import Trace


class Inspected(NamedTuple):
    session: Session
    job: Job
    staged: Graph
    arguments: int
    """How many of the job's tensors are the call's arguments. They come first."""
    fallbacks: tuple[str, ...]


def inspect_call(f: Function, args: tuple[object, ...]) -> Inspected:
    """Record a call as `jit` does, but compute only the tensors that the function keeps."""
    _check_outermost("explain")
    trace = new_trace(replayable=True)
    trace.lines = []
    own = _torch.tree_map(_alias, args)  # the function may switch their `requires_grad`
    session = traced_call(trace, f, own, {}, None)[0]
    job = session.job
    values = job.tape.outputs[session.outputs.escaped]
    kept = session.drop_unused()
    session.release_escaped(run_only(job, tuple(values[i] for i in kept)))
    job = _from_inputs(job)
    staged = build(job.tape, job.numbers, trace.lines)
    return Inspected(session, job, staged, 0, tuple(dict.fromkeys(trace.fallbacks)))


def trace_call(f: Function, args: tuple[object, ...], trace: Trace) -> tuple[Session, int]:
    """Trace `f` on placeholders for its arguments, which are the tape's first inputs."""
    leaves, rebuild = sparse.trees.arguments(*_torch.tree_flatten(args))
    own = list(map(_alias, leaves))

    def body(trace: Trace) -> object:
        return f(*rebuild([trace.argument(x) if isinstance(x, Tensor) else x for x in own]))

    return Session(trace, body), sum(isinstance(x, Tensor) for x in leaves)


def export_call(f: Function, args: tuple[object, ...]) -> Inspected:
    _check_outermost("make_fx")
    session, count = trace_call(f, args, new_trace(exported=True))
    job = session.job
    split = session.outputs.escaped.start
    session.release_escaped(run_only(job, job.tape.outputs[split:]))
    job = job._replace(tape=job.tape._replace(outputs=job.tape.outputs[:split]))
    return Inspected(session, job, build(job.tape, job.numbers), count, ())


def _alias(item: object) -> object:
    return item.view_as(item) if isinstance(item, Tensor) and item.layout is torch.strided else item


def _check_outermost(api: str) -> None:
    if _torch.is_tracing():
        raise unsupported(f"{api} inside a transform", f"Apply {api} to the outermost function.")


def _from_inputs(job: Job) -> Job:
    """A job that does all of its call's work, and takes no value that recording has computed.

    `solve` checks its factors at once, so a call's own program would begin after them. A value
    that only Python reads, as a branch does, becomes an output.
    """
    tape = job.tape
    if not job.read:
        return job
    whole = tape._replace(outputs=tape.outputs + job.read, known=())
    nodes, count = build(whole, job.numbers).outputs, len(tape.outputs)
    needed = set(ancestors(nodes[:count]))
    rest = [value for value, x in zip(job.read, nodes[count:], strict=True) if x not in needed]
    return job._replace(
        tape=whole._replace(outputs=(*tape.outputs, *rest)),
        tensors=job.tensors[: len(job.tensors) - len(tape.known)],
    )
