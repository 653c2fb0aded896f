"""One outermost call: record the function, hand its tape over, and put the results in place."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jetfold import _lowerings, _torch
from jetfold._errors import unsupported
from jetfold._tracing import sparse, subclasses
from jetfold._tracing.loops.rolling import rolled
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.signature import Signature
from jetfold._tracing.tape import ALIAS, EXTERNAL, FAILURES, Job, Tape, dense
from jetfold._tracing.trace import Trace, index_lowerings


@functools.cache
def _prepare() -> tuple[Callable[[Trace], object], Callable[[Trace], object]]:
    """The two modes. The first trace loads them and the rules, so `import jetfold` stays quick."""
    from jetfold._tracing.intercept import dispatch, functions, scripts
    from jetfold._tracing.user_rules import custom

    _lowerings.load()
    index_lowerings()
    subclasses.install()
    functions.find_short_cuts()
    _torch.patched.function = custom.apply_function
    _torch.patched.reroute = scripts.reroute
    return functions.Interceptor, dispatch.Recorder


def flatten(tree: object) -> tuple[list[Any], Any]:
    """As `tree_flatten`, with a short cut for a lone tensor."""
    return ([tree], None) if isinstance(tree, Tensor) else _torch.tree_flatten(tree)


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    if type(spec) is sparse.trees.SparseSpec:
        leaves, spec = sparse.trees.gather(leaves, spec), spec.spec
    return leaves[0] if spec is None else _torch.tree_unflatten(leaves, spec)


class Outputs(NamedTuple):
    """Where each kind of output lies among those of a tape."""

    results: slice
    updates: slice
    """The new values of the inputs that the function has changed."""
    checks: slice
    escaped: slice
    """The placeholders that outlive the function."""


class Session:
    def __init__(self, trace: Trace, body: Callable[[Trace], Any]) -> None:
        function_mode, dispatch_mode = _prepare()
        if _torch.is_inside_func():
            what = "being called inside a transform of torch.func"
            raise unsupported(what, "Use jetfold's transform for the outer one too.")
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            remedy = "Trace with jetfold.make_fx, and give its module to TorchScript."
            raise unsupported("torch.jit.trace of a transform", remedy)
        self._is_captured = _torch.is_capturing() and not trace.exported
        if self._is_captured:  # PyTorch's graph will run without the function, as an exported one
            trace.unrepeatable("PyTorch's make_fx or fake tensors are following it")
            trace.exported = True
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # its cache would keep placeholders
        try:
            with (
                _torch.patched,
                _torch.Recording(trace, function_mode(trace), dispatch_mode(trace)),
            ):
                outputs = self._results(trace, body(trace))
            self._conclude(trace, outputs)
        except BaseException:
            with contextlib.suppress(Exception):
                self._salvage(trace)
            raise
        finally:
            torch.set_autocast_cache_enabled(caching)
            if _torch.autocast_is_on():
                torch.clear_autocast_cache()
            trace.release()

    def _results(self, trace: Trace, tree: object) -> list[int]:
        self.leaves, self.spec, _ = sparse.trees.spread(*flatten(tree))
        self.slots = [
            i
            for i, x in enumerate(self.leaves)
            if isinstance(x, Placeholder) or (trace.exported and isinstance(x, Tensor))
        ]
        outputs = [trace.value_of(self.leaves[i]) for i in self.slots]
        for i in self.slots:
            self.leaves[i] = subclasses.subclass_of(self.leaves[i])
        return outputs

    def _conclude(self, trace: Trace, outputs: list[int]) -> None:
        trace.reclaim()
        self.targets = list(trace.outside.mutated.values())
        ends = [0, len(outputs)]
        for values in ([ref.value for ref in trace.outside.mutated], self._checks(trace)):
            outputs += values
            ends.append(len(outputs))
        live = [x for reference in trace.issued if (x := reference()) is not None]
        live = [x for x in live if not trace.flags[x.ref.value] & trace.closed]
        holders = {x.ref: x for x in live}
        bases = [_base_of(trace, x.ref, holders) for x in live]
        self.aliases = [(x, *base) for x, base in zip(live, bases, strict=True) if base]
        self.escaped = [x for x, base in zip(live, bases, strict=True) if not base]
        outputs += [trace.read(x.ref) for x in self.escaped]
        self.outputs = Outputs(*(slice(*pair) for pair in pairwise([*ends, len(outputs)])))
        self.escaped_sparse = trace.issued_sparse
        self.sparse_inputs = list(trace.sparse_inputs.values())
        self.job = self._job(trace, outputs)
        self.notes = trace.replay
        self.inputs = list(trace.tensors)
        """The value of each of the job's tensors."""
        self.tracked = trace.differentiable and not torch.is_grad_enabled()
        """The call is made under `no_grad`, but the function has used `enable_grad`."""

    def _checks(self, trace: Trace) -> list[int]:
        """The outputs that tell whether the checks held, and how each assumption turned out."""
        self.errors = [error for _, error in trace.checks]
        expected = [(value, True) for value, _ in trace.checks] + trace.replay.assumed
        self.verdicts = [not verdict for _, verdict in expected]
        """For each condition, whether some entry of it should be false."""
        conditions = tuple(value for value, _ in expected)
        remote = conditions and not all(x.is_cpu for x in trace.tensors.values())  # each read waits
        self.checked_together = (
            bool(conditions and (trace.replayable or remote)) and not trace.exported
        )
        return [trace.record(FAILURES, conditions, 0)] if self.checked_together else [*conditions]

    def _salvage(self, trace: Trace) -> None:
        """The function failed. Its writes so far still happen, and what it cached stays usable."""
        trace.checks.clear()
        trace.replay.assumed.clear()
        if trace.exported:
            trace.outside.mutated.clear()
        self._conclude(trace, self._results(trace, ()))
        job = self.job._replace(tensors=protected(self.job.tensors, self.targets))
        self.finish(trace.run(job) if job.tape.outputs else [], self.targets)

    def _job(self, trace: Trace, outputs: list[int]) -> Job:
        # A replay has no values from the recording, so its program must not count on them.
        whole = trace.exported or (trace.replayable and not trace.replay.has_read)
        if self._is_captured:
            _show_inputs(trace)
        tape = Tape(tuple(trace.entries), tuple(outputs))
        read = () if whole else tuple(sorted(trace.values.heavy))
        if read:
            tape = tape._replace(known=tuple(sorted(tape.live().intersection(read))))
        tensors = [*trace.tensors.values(), *(trace.values.computed[value] for value in tape.known)]
        job = Job(tape, tensors, tuple(trace.numbers.values()), trace.size, trace.chunk, read)
        return job if trace.exported else rolled(job, bool(trace.values.computed), trace.lines)

    def finish(self, results: Sequence[Tensor], targets: Sequence[Tensor]) -> object:
        leaves, outputs = list(self.leaves), self.outputs
        for i, result in zip(self.slots, results[outputs.results], strict=True):
            leaves[i] = subclasses.with_subclass(result, leaves[i])
        failures: list[bool] = []
        if self.errors and self.checked_together:
            failures = results[outputs.checks][0].tolist()[: len(self.errors)]
        elif self.errors:
            failures = [not (x.is_meta or x.all()) for x in results[outputs.checks]]
        if targets and True not in failures:
            write_back(targets, results[outputs.updates])
        if self.escaped or self.aliases or self.escaped_sparse:
            self.release_escaped(results[outputs.escaped])
        if True in failures:
            error = self.errors[failures.index(True)]
            raise type(error)(*error.args)
        return unflatten(leaves, self.spec)

    def drop_unused(self) -> list[int]:
        """Let go of the placeholders that nothing else holds, and give the others' places."""
        aliases = [(weakref.ref(x), base, views) for x, base, views in self.aliases]
        self.aliases = []
        self.aliases = [(x, base, views) for r, base, views in aliases if (x := r()) is not None]
        del aliases
        escaped = list(map(weakref.ref, self.escaped))
        self.escaped = []
        self.escaped = [x for ref in escaped if (x := ref()) is not None]
        return [i for i, ref in enumerate(escaped) if ref() is not None]

    def release_escaped(self, values: Sequence[Tensor]) -> None:
        """Turn the placeholders that the function left behind into ordinary tensors."""
        for tensor, value in zip(self.escaped, values, strict=True):
            _turn_into(tensor, value)
        for tensor, base, views in self.aliases:
            _turn_into(tensor, follow(base, views))
        self.escaped, self.aliases = [], []
        while self.escaped_sparse:
            if (matrix := self.escaped_sparse.pop()()) is not None:
                matrix.settle()


def _show_inputs(trace: Trace) -> None:
    """Recording has hidden its draws and constants from PyTorch's modes, so make them again."""
    draws = {draw.value: draw for draw in trace.replay.draws}
    for value, tensor in trace.tensors.items():
        if value in draws:
            trace.tensors[value] = draws[value].sample([])
        elif not trace.flags[value] and not vars(tensor) and type(tensor) is Tensor:
            trace.tensors[value] = torch.ops.aten.lift_fresh_copy.default(tensor)


def protected(
    tensors: list[Tensor], targets: Sequence[Tensor], always: bool = False
) -> list[Tensor]:
    """The inputs, with copies of those about to change, which a backward pass may yet read."""
    if not targets or not (always or torch.is_grad_enabled()):
        return tensors
    changing = {_torch.storage_id(target) for target in targets}
    return [x.clone() if _torch.storage_id(x) in changing else x for x in tensors]


def write_back(targets: Sequence[Tensor], updates: Sequence[Tensor]) -> None:
    for target, update in zip(targets, updates, strict=True):
        tracked = not (target.is_leaf and target.requires_grad)
        with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
            target.copy_(update)


View = tuple[Signature, int, bool]
"""A step, which of its results, and whether gradients were on."""


def follow(base: Tensor, views: Sequence[View]) -> Tensor:
    """Take a chain of recorded views of a real tensor."""
    for step, index, tracked in views:
        with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
            base = step.unpack(step.application.run([base]))[index]
    return base


def _turn_into(tensor: Placeholder, value: Tensor) -> None:
    subclass = subclasses.subclass_of(tensor)
    del tensor.ref
    tensor.__dict__.pop("context", None)
    if _torch.unmark_parameter(tensor):  # a module was built inside the function
        _torch.become(tensor, nn.Parameter(value.detach(), value.is_floating_point()))
    else:
        _torch.become(tensor, value.view_as(value) if value.requires_grad else value.detach())
    if subclass is not None:
        _torch.set_class(tensor, subclass.cls)


def _base_of(
    trace: Trace, ref: Ref, holders: dict[Ref, Placeholder]
) -> tuple[Tensor, list[View]] | None:
    """The tensor whose memory a placeholder shares after the call, and the views between them."""
    views: list[View] = []
    while ref.root is not None:
        if ref.place or trace.exported:
            return None
        views.insert(0, ref.origin[1:])
        ref = ref.origin[0]
    if (tensor := trace.outside.originals.get(ref)) is not None and not trace.exported:
        return tensor, views
    value = ref.value
    while (entry := trace.values.producer(value)[0])[0] is ALIAS:
        (value,) = entry[1]
    tensor = trace.tensors.get(value)
    if tensor is not None and not trace.outside.mutated and trace.flags[value] & EXTERNAL:
        return (tensor, views) if not views or tensor.stride() == ref.meta.strides else None
    if views and ref in holders and ref.meta is dense(ref.meta.type):
        return holders[ref], views
    return None
