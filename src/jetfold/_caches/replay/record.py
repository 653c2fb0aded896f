"""One call of a function under `jit` that runs its Python."""

import contextlib
import gc
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _collector, _torch
from jetfold._caches.programs import finish, new_trace
from jetfold._caches.replay.reachable import UnvouchedError
from jetfold._caches.replay.replay import Replay
from jetfold._caches.replay.watching import Watcher
from jetfold._errors import user_line
from jetfold._runtime.executable import Compiler
from jetfold._tracing import tape
from jetfold._tracing.placeholder import Placeholder, placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.session import Session, flatten, unflatten
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.trace import Trace

_log = logging.getLogger("jetfold.trace")

Function = Callable[..., Any]
Keywords = dict[str, Any]


def traced_call(
    trace: Trace, f: Function, args: tuple[Any, ...], kwargs: Keywords, watcher: Watcher | None
) -> tuple[Session, Any]:
    """Record a call on its real arguments. The result holds placeholders until the session ends.

    Those then turn into tensors where they stand, so the result may be any object at all.
    """
    results: list[Any] = []

    def body(trace: Trace) -> None:
        with watcher or contextlib.nullcontext():
            results.append(f(*args, **kwargs))
        results.append(_unshared(trace, results.pop()))
        gc.collect(0)  # a placeholder in a dead cycle would count as a result, by chance

    with _collector.paused():
        return Session(trace, body), results.pop()


def _unshared(trace: Trace, result: object) -> object:
    """A result whose tensors share no memory with each other, nor with any from outside.

    One from outside that requires gradients stays itself, since a copy is in nobody's graph.
    """
    leaves, spec = flatten(result)
    seen: set[int] = set()
    copies: dict[int, Tensor] = {}
    for i, x in enumerate(leaves):
        if isinstance(x, Placeholder):
            is_shared = x.ref.root is not None or id(x) in seen
            seen.add(id(x))
        else:
            is_shared = isinstance(x, Tensor) and x.layout is torch.strided and not x.requires_grad
        if is_shared and not trace.flags[trace.read(ref := trace.ref(x))] & trace.closed:
            value = trace.read(ref)
            if not trace.requires_grad(ref):
                value = trace.record(tape.DETACH, (value,), trace.flags[value])
            copy = placeholder(Ref(trace, value, tape.dense(ref.meta.type)))
            copies[i] = with_subclass(copy, subclass_of(x))
    return unflatten([copies.get(i, x) for i, x in enumerate(leaves)], spec) if copies else result


def record(
    f: Function,
    args: tuple[Any, ...],
    kwargs: Keywords,
    compiler: Compiler,
    cause: str,
    keep: Callable[[Replay | str], None] | None = None,
) -> Any:
    """Run the function's Python, and then its compiled program.

    With `keep` the call is watched, and that is given a replay, or the reason why there is none.
    """
    start, trace, watcher = time.perf_counter(), new_trace(replayable=True), None
    if keep is not None:
        name = "self" if hasattr(f, "__self__") else getattr(f, "__name__", type(f).__name__)
        roots = {"args": (args, "args"), "kwargs": (kwargs, "kwargs"), "f": (f, name)}
        watcher = Watcher(trace, roots)
    modes = watcher and _torch.thread_modes()
    session, result = traced_call(trace, f, args, kwargs, watcher)
    if watcher and _torch.thread_modes() != modes:
        session.notes.obstacle = "it leaves the grad mode, autocast or a default changed"
    if _log.isEnabledFor(logging.INFO):
        seconds = time.perf_counter() - start
        _log.info("%s: recorded in %.3g s, because %s", user_line(), seconds, cause)
    try:
        if keep is not None and watcher is not None:
            keep(session.notes.obstacle or _replay(session, watcher, result, compiler))
    finally:
        finish(session, compiler)
    return result


def _replay(session: Session, watcher: Watcher, result: object, compiler: Compiler) -> Replay | str:
    try:
        with _torch.Unobserved():
            return Replay(session, watcher, result, compiler)
    except UnvouchedError as error:
        return str(error)
    except RecursionError:
        return "what it returns or stores is nested too deeply"
