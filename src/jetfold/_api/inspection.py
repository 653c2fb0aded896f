"""Tracing a call in order to look at it, as `explain` and `make_fx` do."""

from typing import NamedTuple

from jetfold import _torch
from jetfold._api.arguments import Function
from jetfold._api.jit import trace_call
from jetfold._caches.programs import new_trace, run_only
from jetfold._errors import unsupported
from jetfold._graph import Graph, ancestors
from jetfold._tracing.session import Session
from jetfold._tracing.tape import Job, build


class Inspected(NamedTuple):
    session: Session
    job: Job
    staged: Graph
    arguments: int
    """How many of the job's tensors are the call's arguments. They come first."""
    fallbacks: tuple[str, ...]


def inspect_call(api: str, f: Function, args: tuple[object, ...], once: bool) -> Inspected:
    """Trace without changing anything: only tensors that escape the function are computed."""
    if _torch.is_tracing():
        raise unsupported(f"{api} inside a transform", f"Apply {api} to the outermost function.")
    trace = new_trace(api if once else None)
    trace.lines = None if once else []
    session, count = trace_call(f, args, {}, trace)
    job = session.job
    split = len(job.tape.outputs) - len(session.escaped)
    session.release_escaped(run_only(job, job.tape.outputs[split:]))
    job = _from_inputs(job._replace(tape=job.tape._replace(outputs=job.tape.outputs[:split])))
    staged = build(job.tape, job.numbers, trace.lines)
    return Inspected(session, job, staged, count, tuple(dict.fromkeys(trace.fallbacks)))


def _from_inputs(job: Job) -> Job:
    """A job that does all of its call's work, and takes no value that recording has computed.

    `solve` checks its factors at once, so a call's own program would begin after them. A value
    that only Python reads, as a branch does, becomes an output.
    """
    tape = job.tape
    if not tape.known:
        return job
    whole = tape._replace(outputs=tape.outputs + tape.known, known=())
    nodes, count = build(whole, job.numbers).outputs, len(tape.outputs)
    needed = set(ancestors(nodes[:count]))
    rest = [value for value, x in zip(tape.known, nodes[count:], strict=True) if x not in needed]
    return job._replace(
        tape=whole._replace(outputs=(*tape.outputs, *rest)), tensors=job.tensors[: -len(tape.known)]
    )
