"""`jit`: trace once for each input signature, and fuse with Inductor."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import Function, wraps
from jetfold._backends.inductor.compile import compile_with_inductor
from jetfold._caches.guards import Guards, describe
from jetfold._caches.programs import new_trace, program_for, run_only
from jetfold._caches.reachable import Surroundings, read, watching_modules
from jetfold._config import config
from jetfold._runtime.executable import Call
from jetfold._tracing import sparse
from jetfold._tracing.session import Session
from jetfold._tracing.sparse.tensor import split
from jetfold._tracing.trace import Trace

_TRACES_PER_SIGNATURE = 4
"""Room for `train()` and `eval()`, say, which the arguments do not tell apart."""


def _signature(item: Any, tensors: list[Tensor], objects: list[Any]) -> Any:
    """A hashable description of an argument. Its tensors and its other objects are collected."""
    kind = type(item)
    if isinstance(item, Tensor):
        if item.layout is not torch.strided:
            structure, values = split(item)
            return (structure.kind, _signature((values, *structure.indices), tensors, objects))
        tensors.append(item)
        return describe(item)
    if kind is tuple or kind is list:
        return (kind, *[_signature(x, tensors, objects) for x in item])
    if kind is dict:
        return (kind, *[(key, _signature(x, tensors, objects)) for key, x in item.items()])
    if kind in (int, bool, str, type(None), torch.dtype, torch.device, float, complex, slice):
        return (kind, repr(item))
    leaves, spec = _torch.tree_flatten(item)
    if len(leaves) != 1 or leaves[0] is not item:
        return (repr(spec), _signature(leaves, tensors, objects))
    if hasattr(item, "__array__"):  # NumPy's values are constants, so they are part of the key
        array = item.__array__()
        return (kind, array.shape, array.dtype.str, array.tobytes())
    objects.append(item)
    return id(item)


def _modes() -> tuple[Any, ...]:
    autocast = _torch.autocast_is_on() and [
        (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
    ]
    return (torch.is_grad_enabled(), torch.get_default_dtype(), *(autocast or ()))


def trace_call(f: Function, args: Any, kwargs: Any, trace: Trace) -> tuple[Session, int]:
    """Trace `f` on placeholders for its arguments, which are the tape's first inputs."""
    leaves, rebuild = sparse.trees.arguments(*_torch.tree_flatten((args, kwargs)))
    own = [x.view_as(x) if isinstance(x, Tensor) else x for x in leaves]

    def body(trace: Trace) -> Any:
        filled = [trace.argument(x) if isinstance(x, Tensor) else x for x in own]
        args, kwargs = rebuild(filled)
        return f(*args, **kwargs)

    return Session(trace, body), sum(isinstance(x, Tensor) for x in leaves)


class _Traced:
    """One trace, and how to find its tensors and its random numbers in a later call."""

    def __init__(self, f: Function, args: Any, kwargs: Any, objects: list[Any]) -> None:
        self.objects = objects  # their ids are in the signature
        surroundings = Surroundings([f, *objects])
        with watching_modules(surroundings.visit):
            session, self.count = trace_call(f, args, kwargs, new_trace("jit"))
        job, self.session = session.job, session
        self.guards = Guards(surroundings, job.tensors)
        drawn = [i for i, _ in session.draws]
        ours = {*drawn, *session.literals}  # nobody else can change these
        self.guards.described = [
            (i, d) for i, d in self.guards.described[self.count :] if i not in ours
        ]
        positions = {id(tensor): i for i, tensor in enumerate(job.tensors)}
        self.readers = [sparse.trees.Reader(source, positions) for source in session.sparse_inputs]
        session.sparse_inputs = []
        self.targets = [positions[id(target)] for target in session.targets]

        # Tensors that escape are computed on this call only, unless they replace an input's place.
        escaped = {id(tensor): i for i, tensor in enumerate(session.escaped)}
        self.stores = [place for place in self.guards.rebound if id(read(*place)) in escaped]
        cut = len(job.tape.outputs) - len(escaped)
        kept, rest = job.tape.outputs[:cut], job.tape.outputs[cut:]
        stored = tuple(rest[escaped[id(read(*place))]] for place in self.stores)
        session.release_escaped(run_only(job, rest))
        job = job._replace(tape=job.tape._replace(outputs=kept + stored))
        self.program, self.numbers = program_for(job, compile_with_inductor)
        self.call = Call(None, job.chunk)

        self.first: list[Any] = job.tensors
        found = {*range(self.count), *self.guards.sources, *drawn}
        self.frozen = [None if i in found else x for i, x in enumerate(job.tensors)][self.count :]
        session.forget()

    def fetch(self, arguments: list[Tensor]) -> list[Any] | None:
        tensors = [*arguments, *self.frozen]
        if self.readers and not all(reader(tensors) for reader in self.readers):
            return None
        if not self.guards.fetch(tensors):
            return None
        for i, sampler in self.session.draws:
            with _torch.bare_kernels():
                tensors[i] = sampler()
        return tensors

    def __call__(self, tensors: list[Tensor]) -> Any:
        targets = [tensors[i] for i in self.targets]
        if targets:
            tensors = self.session.protected(tensors, targets)
        results = self.program(tensors + self.numbers, self.call)
        for container, key in reversed(self.stores):
            container[key] = results.pop()
        return self.session.finish(results, targets)


def jit(f: Function) -> Function:
    """Trace `f` once for each input signature, and compile its program with Inductor.

    `f`'s Python then runs only when something that it read has changed. Tensors' values are always
    read afresh and random numbers drawn afresh; a branch on a tensor's value raises.

    Put the loss inside: its gradient then comes from the same pass over each tile.
    """
    traces: dict[Any, Sequence[_Traced]] = {}
    lock = threading.RLock()

    @wraps(f)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if _torch.state.trace is not None:  # the outer transform compiles it with the rest
            return f(*args, **kwargs)
        arguments: list[Tensor] = []
        objects: list[Any] = []
        key = (
            _signature((args, kwargs) if kwargs else args, arguments, objects),
            bool(kwargs),
            _modes(),
        )
        for traced in traces.get(key, ()):
            if (tensors := traced.fetch(arguments)) is not None:
                return traced(tensors)
        with lock:
            traced = _Traced(f, args, kwargs, objects)
            traces[key] = [traced, *traces.pop(key, ())][:_TRACES_PER_SIGNATURE]
            while len(traces) > config.cache_size:
                del traces[next(iter(traces))]
        tensors, traced.first = [*arguments, *traced.first[traced.count :]], []
        return traced(tensors)

    return compiled
