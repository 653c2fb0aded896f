"""One outermost call: record the function, hand its tape over, and put the results in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _lowerings, _torch
from jetfold._tracing import custom, functions, sparse
from jetfold._tracing.dispatch import Recorder
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.tape import ALIAS, Job, Tape
from jetfold._tracing.trace import EXTERNAL, Trace
from jetfold._tracing.views import Ref


@functools.cache
def _prepare() -> None:
    _lowerings.load()
    functions.find_short_cuts()
    _torch.hook_functions(custom.apply_function)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """As `tree_flatten`, with a short cut for a lone tensor."""
    return ([tree], None) if isinstance(tree, Tensor) else _torch.tree_flatten(tree)


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    if type(spec) is sparse.trees.SparseSpec:
        leaves, spec = sparse.trees.gather(leaves, spec), spec.spec
    return leaves[0] if spec is None else _torch.tree_unflatten(leaves, spec)


class Session:
    """The tape's outputs are the results, then mutated inputs, checks and escaped tensors."""

    def __init__(self, trace: Trace, body: Callable[[Trace], Any]) -> None:
        _prepare()
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # its cache would keep placeholders
        try:
            with _torch.Recording(trace, functions.Interceptor(trace), Recorder(trace)):
                self.leaves, self.spec, _ = sparse.trees.spread(*flatten(body(trace)))
                self.slots = [
                    i
                    for i, x in enumerate(self.leaves)
                    if type(x) is Placeholder or (trace.once and isinstance(x, Tensor))
                ]
                outputs = [trace.value_of(self.leaves[i]) for i in self.slots]
                for i in self.slots:
                    self.leaves[i] = None
                self.targets = list(trace.mutated.values())
                outputs += [ref.value for ref in trace.mutated]
                self.errors = [error for _, error in trace.checks]
                outputs += [value for value, _ in trace.checks]
                live = [x for reference in trace.issued if (x := reference()) is not None]
                live = [x for x in live if not trace.flags[x.ref.value] & trace.closed]
                real = [_as_input(trace, x.ref) for x in live]
                self.aliases = [(x, t) for x, t in zip(live, real, strict=True) if t is not None]
                self.escaped = [x for x, t in zip(live, real, strict=True) if t is None]
                outputs += [trace.read(x.ref) for x in self.escaped]
                self.escaped_sparse = trace.issued_sparse
                self.sparse_inputs = list(trace.sparse_inputs.values())
            self.job = self._job(trace, outputs)
            self.draws = (
                [(list(trace.tensors).index(v), sampler) for v, sampler in trace.draws]
                if trace.once
                else []
            )
        finally:
            torch.set_autocast_cache_enabled(caching)
            if _torch.autocast_is_on():
                torch.clear_autocast_cache()
            trace.release()

    def _job(self, trace: Trace, outputs: list[int]) -> Job:
        known = () if trace.once else tuple(sorted(trace.values.heavy))
        tensors = [*trace.tensors.values(), *(trace.values.computed[value] for value in known)]
        tape = Tape(tuple(trace.entries), tuple(outputs), known)
        return Job(tape, tensors, tuple(trace.numbers.values()), trace.size, trace.chunk)

    def protected(
        self, tensors: list[Tensor], targets: Sequence[Tensor], always: bool = False
    ) -> list[Tensor]:
        """The inputs, with copies of those about to change, which a backward pass may yet read."""
        if not targets or not (always or torch.is_grad_enabled()):
            return tensors
        changing = {_torch.storage_id(target) for target in targets}
        return [x.clone() if _torch.storage_id(x) in changing else x for x in tensors]

    def finish(self, results: Sequence[Tensor], targets: Sequence[Tensor]) -> Any:
        leaves, remaining = list(self.leaves), iter(results)
        for i in self.slots:
            leaves[i] = next(remaining)
        if len(results) > len(self.slots):
            updates = [next(remaining) for _ in targets]
            for error in self.errors:
                verdict = next(remaining)
                if not verdict.is_meta and not verdict.all():
                    raise type(error)(*error.args)
            for target, update in zip(targets, updates, strict=True):
                tracked = not (target.is_leaf and target.requires_grad)
                with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                    target.copy_(update)
        if self.escaped or self.aliases or self.escaped_sparse:
            self.release_escaped(list(remaining))
        return unflatten(leaves, self.spec)

    def release_escaped(self, values: Sequence[Tensor]) -> None:
        """Turn the placeholders that the function left behind into ordinary tensors."""
        for tensor, value in (*zip(self.escaped, values, strict=True), *self.aliases):
            del tensor.ref
            tensor.__dict__.pop("context", None)
            _torch.become(tensor, value.view_as(value) if value.requires_grad else value.detach())
        self.escaped, self.aliases = [], []
        while self.escaped_sparse:
            if (matrix := self.escaped_sparse.pop()()) is not None:
                matrix.settle()

    def forget(self) -> None:
        """Keep only what `finish` needs for later calls."""
        del self.job, self.targets


def _as_input(trace: Trace, ref: Ref) -> Tensor | None:
    """The real tensor that a placeholder merely stands for, such as a parameter set on a module."""
    value = trace.read(ref)
    while (entry := trace.values.producer(value)[0])[0] is ALIAS:
        (value,) = entry[1]
    tensor = trace.tensors.get(value)
    return (
        tensor
        if tensor is not None and not trace.mutated and trace.flags[value] & EXTERNAL
        else None
    )
