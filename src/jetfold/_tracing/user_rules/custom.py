"""Custom `autograd.Function`s: `forward` is traced, and the derivative rules are called later."""

import copy
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from jetfold import _torch
from jetfold._autodiff.absence import absent, is_absent
from jetfold._autodiff.opaque import CUSTOM, Flags, spread
from jetfold._errors import AddressError, UnsupportedError, unsupported, user_line
from jetfold._graph import Node, Type
from jetfold._lowerings.registry import REPLACEMENTS
from jetfold._tracing import tape
from jetfold._tracing.aliasing.mutation import assign, write
from jetfold._tracing.batches import from_physical, physical
from jetfold._tracing.placeholder import Placeholder, placeholder, stand_in
from jetfold._tracing.references import Ref
from jetfold._tracing.sparse.tensor import is_sparse, split
from jetfold._tracing.sparse.trees import Packed
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.tape import Step
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.captures import Captures, Forward, Read, read_of
from jetfold._tracing.user_rules.rules import Rule, State, handle

_needing_memory: weakref.WeakSet[type] = weakref.WeakSet()
"""The Functions whose `forward` has been seen to hand addresses to compiled code."""


class _Saved:
    """Stands for the n-th tensor that a rule receives."""

    def __init__(self, index: int) -> None:
        self.index = index


def _converted(item: object, convert: Callable[[object], object]) -> object:
    """Only tuples are entered. A rule must see the very list or object that `forward` kept."""
    return tuple(_converted(x, convert) for x in item) if type(item) is tuple else convert(item)


class Context:
    """The `ctx` of a custom Function, which is also the `grad_fn` of its results."""

    def __init__(self, cls: type[torch.autograd.Function], needs_input_grad: Flags) -> None:
        self._cls, self.needs_input_grad = cls, needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._for_forward: tuple[Any, ...] | None = None
        self._dirty: tuple[Any, ...] = ()
        self._constant: tuple[Any, ...] = ()
        self._materialize = True
        self._types: tuple[Type | None, ...] = ()
        self._hooks: dict[int, Callable[..., Any]] = {}

    @property
    def saved_variables(self) -> tuple[object, ...]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self._for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    def name(self) -> str:
        return f"{self._cls.__name__}Backward"

    def register_hook(self, hook: Callable[..., object]) -> None:
        self._hooks[len(self._hooks)] = hook

    def _with(self, tensors: Sequence[Tensor]) -> "Context":
        def dense(x: object) -> Any:
            return tensors[x.index] if isinstance(x, _Saved) else x

        def restore(x: Any) -> object:
            return x.unpack(dense) if isinstance(x, Packed) else dense(x)

        context = copy.copy(self)
        vars(context).update({name: _converted(x, restore) for name, x in vars(self).items()})
        return context


@dataclass(frozen=True)
class FunctionCall(Step):
    """`(handle, *inputs, *results, *saved)`. It also serves as the node's rules.

    The class comes with the handle. A cached program must not hold one that closes over a model.
    """

    has_jvp: bool
    arguments: Flags
    """Which arguments are tensors. The context has their types, since sizes differ among calls."""
    results: Flags
    count: int = field()
    line: str

    @property
    def inputs(self) -> int:
        return sum(self.arguments)

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        options = {"inputs": self.inputs, "outputs": self.count, "maps": (), "owner": None}
        return CUSTOM(*operands, rules=self, **options).unpack()

    def needs(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        return operands[self.inputs + 1 :][: self.count]

    def replay(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return operands

    def backward(self, present: Flags, wanted: Flags) -> Rule:
        return Rule(self, FunctionCall._backward, present, wanted)

    def jvp(self, present: Flags, wanted: Flags) -> Rule:
        rule = FunctionCall._jvp if self.has_jvp else FunctionCall._transposed
        return Rule(self, rule, present, wanted)

    def _backward(
        self, context: Context, saved: Any, cts: Any, wanted: Flags, transposing: bool = False
    ) -> list[Tensor]:
        cls = context._cls
        rule = cls.vjp if _torch.defines(cls, "vjp") else cls.backward
        if _torch.is_once_differentiable(rule):
            fixed = saved if transposing else (*saved, *cts)
            if any(isinstance(x, Placeholder) and _torch.state.trace.varies(x) for x in fixed):
                what = f"a second derivative of {cls.__name__}, which is once_differentiable"
                raise unsupported(what, "Write its backward with tensor operations.", self.line)
            rule = vars(rule)["__wrapped__"]
        if context._materialize:
            cts = [
                torch.zeros_like(y) if ct is None else ct for y, ct in zip(saved, cts, strict=False)
            ]
        else:
            cts = [None if ct is None or is_absent(ct) else ct for ct in cts]
        cts, flags = spread(cts, self.results), self.arguments
        context.needs_input_grad = tuple(map(bool, spread(wanted, flags)))
        gradients = rule(context, *cts)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        if len(gradients) < len(flags) or any(g is not None for g in gradients[len(flags) :]):
            raise RuntimeError(
                f"function {context.name()} returned an incorrect number of gradients "
                f"(expected {len(flags)}, got {len(gradients)})"
            )
        for hook in () if transposing else context._hooks.values():
            gradients = self._run_hook(hook, gradients, tuple(cts)) or gradients
        triples = zip(gradients, context._types, context.needs_input_grad, strict=False)
        return [_conform(gradient, type) for gradient, type, want in triples if want and type]

    def _run_hook(self, hook: Any, gradients: Any, cts: Any) -> object:
        """PyTorch passes a module's `grad_output` from one hook to the next behind our back."""
        try:
            return hook(gradients, cts)
        except UnsupportedError as error:  # a loop over samples would run only the first one's
            remedy = "Use Tensor.register_hook in a forward hook instead."
            raise RuntimeError(f"a module's backward hook failed: {error} {remedy}") from error

    def _jvp(self, context: Context, saved: Any, tangents: Any, wanted: Flags) -> list[Tensor]:
        if context._for_forward is not None:
            context.saved_tensors = context._for_forward
        tangents = spread(tangents, self.arguments)
        if context._materialize:
            tangents = [
                _conform(t, type) if type and _inexact(type) else t
                for t, type in zip(tangents, context._types, strict=True)
            ]
        results = context._cls.jvp(context, *tangents)
        results = results if isinstance(results, tuple) else (results,)
        results = [t for t, is_tensor in zip(results, self.results, strict=False) if is_tensor]
        triples = zip(results, saved, wanted, strict=False)
        return [
            torch.zeros_like(y) if t is None else t.expand_as(y) for t, y, want in triples if want
        ]

    def _transposed(self, context: Context, saved: Any, tangents: Any, wanted: Flags) -> Any:
        """With no `jvp`, the backward rule is transposed: it is linear in its cotangents."""
        present = tuple(t is not None for t in tangents)
        zeros = [torch.zeros_like(y) for y, want in zip(saved, wanted, strict=False) if want]

        def backward(*cts: Tensor) -> list[Tensor]:
            trace = _torch.state.trace
            level, mark, outer = trace.levels[-1].bit, trace.new_bit(), trace.linear
            marked = [_marked(trace, ct, mark) for ct in cts]
            trace.linear |= mark
            try:
                results = self._backward(context, saved, spread(marked, wanted), present, True)
            finally:
                trace.linear = outer
            if any(trace.flags[trace.value_of(x)] & (mark | level) == mark for x in results):
                name = context._cls.__name__
                what = f"forward mode through {name}, whose backward has no derivative"
                raise unsupported(what, "Give it a jvp, or use reverse mode.", self.line)
            return results

        return Rule.engine.vjp(backward, zeros, [t for t in tangents if t is not None])


def _marked(trace: Trace, x: Tensor, mark: int) -> Tensor:
    """A copy with a flag that all results inherit, even those that have been detached."""
    value = trace.value_of(x)
    value = trace.record(tape.ALIAS, (value,), trace.flags[value] | mark)
    return placeholder(Ref(trace, value, trace.ref(x).meta))


def _inexact(type: Type) -> bool:
    return type.dtype.is_floating_point or type.dtype.is_complex


def _conform(gradient: Tensor | None, type: Type) -> Tensor:
    if gradient is None:
        return absent(torch.zeros(type.shape, dtype=type.dtype, device=type.device))
    if gradient.is_complex() and not type.dtype.is_complex:
        gradient = gradient.real
    return gradient.sum_to_size(type.shape).to(type.dtype)


def _is_dense(x: Any) -> bool:
    """A sparse argument counts as a constant that is no tensor."""
    return isinstance(x, Tensor) and not is_sparse(x)


@_torch.hidden_from_dynamo
def apply_function(
    trace: Trace, cls: type[torch.autograd.Function], *args: Any, **kwargs: object
) -> object:
    if cls is CheckpointFunction:  # it only saves memory, which is the scheduler's job
        return args[0](*args[2:])
    if cls in REPLACEMENTS:
        return REPLACEMENTS[cls](*args, **kwargs)
    if any(is_sparse(arg) and trace.varies(split(arg)[1]) for arg in args):
        what = f"a derivative by a sparse argument of {cls.__name__}"
        raise unsupported(what, "Pass its values, and build the sparse tensor in forward.")
    args = tuple(stand_in(arg) if _is_dense(arg) else arg for arg in args)
    tensors = [arg for arg in args if _is_dense(arg)]
    inputs = [trace.value_of(x) for x in tensors]
    tracked = torch.is_grad_enabled()
    needed = tuple(_is_dense(x) and tracked and trace.requires_grad(trace.ref(x)) for x in args)
    context = Context(cls, needed)
    forward = Forward(len(trace.flags), trace.new_bit())
    result = _forward(trace, cls, context, args, kwargs, forward.bit)
    items = list(result) if isinstance(result, tuple) else [result]
    outputs = [item for item in items if isinstance(item, Tensor)]
    flags = trace.flags_of(inputs)
    if not outputs or not flags & (trace.reverse | trace.forward):
        return result

    dirty, constant = set(map(id, context._dirty)), set(map(id, context._constant))
    context._dirty = context._constant = ()
    positions = {
        id(x): i
        for i, x in enumerate(outputs)
        if id(x) in dirty or not any(x is t for t in tensors)
    }
    saved: list[Read] = []

    def save(x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        return Packed(x, save_dense) if is_sparse(x) else save_dense(x)

    def save_dense(x: Tensor) -> _Saved:
        if id(x) in positions and id(x) not in constant:
            return _Saved(positions[id(x)])
        read = read_of(trace, x)
        if id(x) in constant:
            flags = trace.flags[read.value] & ~(trace.reverse | forward.bit)
            read = read._replace(value=trace.record(tape.DETACH, (read.value,), flags))
        saved.append(read)
        return _Saved(len(outputs) + len(saved) - 1)

    vars(context).update({name: _converted(x, save) for name, x in vars(context).items()})
    roots = [*vars(context).values(), cls.backward, cls.vjp, cls.jvp]
    captures = Captures(trace, roots, saved, forward)
    context._types = tuple(trace.ref(x).meta.type if _is_dense(x) else None for x in args)
    arguments = tuple(map(_is_dense, args))
    kinds = tuple(isinstance(item, Tensor) for item in items)
    step = FunctionCall(_torch.defines(cls, "jvp"), arguments, kinds, len(outputs), user_line())
    values = [trace.value_of(x) for x in outputs]
    values = [trace.record(tape.DETACH, (value,), trace.flags[value]) for value in values]
    operands = (handle(trace, State(context._with, captures)), *inputs, *values, *captures.values)
    first = trace.record(step, operands, flags | trace.flags_of(values))

    def finish(index: int, output: Tensor) -> Tensor:
        if id(output) in constant:
            return output.detach()
        if id(output) in dirty:
            write(trace, trace.ref(output), first + index)
            return output
        meta = trace.ref(output).meta
        new = trace.result(first + index, tape.dense(meta.type, meta.strides))
        new.__dict__["context"] = context
        return with_subclass(new, subclass_of(output))

    finished = iter([finish(index, output) for index, output in enumerate(outputs)])
    items = [next(finished) if isinstance(item, Tensor) else item for item in items]
    return tuple(items) if isinstance(result, tuple) else items[0]


def _forward(
    trace: Trace,
    cls: type[torch.autograd.Function],
    context: Context,
    args: Any,
    kwargs: Any,
    bit: int,
) -> object:
    """Trace `forward` as if under `no_grad`, except that what it saves keeps its derivatives.

    Inside, `bit` stands for PyTorch's autograd, and the open reverse transforms are hidden.
    """
    separate = _torch.defines(cls, "setup_context")
    tensors = [trace.value_of(x) for x in _torch.tree_flatten(args)[0] if _is_dense(x)]
    levels = [level for level in trace.maps if trace.flags_of(tensors) & level.bit]
    requiring = {
        trace.ref(x) for x, need in zip(args, context.needs_input_grad, strict=True) if need
    }
    outer = trace.reverse, trace.requiring
    trace.reverse, trace.requiring = bit, requiring

    def forward(args: Any) -> Any:
        return cls.forward(*(args if separate else (context, *args)), **kwargs)

    try:
        with torch.no_grad(), _torch.set_tangents(True):
            if separate and levels and _torch.defines(cls, "vmap") and not trace.exported:
                result = _by_vmap_rule(trace, cls, args, levels)
            else:
                result = _traced_if_possible(trace, cls, context, forward, args)
            if separate:
                cls.setup_context(context, args, result)
            return result
    finally:
        for ref in requiring:  # leaving `no_grad` has counted as switching gradients on
            trace.flags[ref.value] &= ~bit
        trace.reverse, trace.requiring = outer


def _traced_if_possible(
    trace: Trace, cls: type[torch.autograd.Function], context: Context, forward: Any, args: Any
) -> object:
    """A `forward` that hands memory to compiled code runs on the spot, on real tensors."""
    if cls not in _needing_memory:
        try:
            return forward(args)
        except RuntimeError as error:
            if not isinstance(error, AddressError) and not _torch.lacks_memory(error):
                raise
            _needing_memory.add(cls)
    trace.unrepeatable(f"{cls.__name__}.forward runs on real tensors")
    what = f"giving a tensor's memory to the compiled code of {cls.__name__}"
    values = [trace.value(x, what) if _is_dense(x) else x for x in args]
    with _torch.Suspended():
        copies = [x.clone() if _is_dense(x) else x for x in values]
        result = forward(copies)
    given = {id(real): x for real, x in zip(copies, args, strict=True)}
    for real in context._dirty:
        assign(trace, given[id(real)], real)

    def traced(x: Any) -> object:
        if _is_dense(x) and id(x) not in given:
            given[id(x)] = placeholder(trace.input(x))
            copies.append(x)  # its `id` must stay in use
        return given[id(x)] if _is_dense(x) else x

    vars(context).update({name: _converted(x, traced) for name, x in vars(context).items()})
    return _converted(result, traced)


def _by_vmap_rule(
    trace: Trace, cls: type[torch.autograd.Function], args: Sequence[object], levels: Any
) -> object:
    """Call the user's `vmap` on real tensors, with all mapped axes folded into one."""
    sizes, mask = [level.size for level in levels], sum(level.bit for level in levels)
    trace.unrepeatable(f"{cls.__name__}.vmap runs on real tensors")
    args, structure = _torch.tree_flatten(args)
    dims = tuple(
        0 if isinstance(x, Tensor) and trace.flags[trace.value_of(x)] & mask else None for x in args
    )
    real = [
        physical(trace, x, levels if dim == 0 else [], "a vmap rule")
        if isinstance(x, Tensor)
        else x
        for x, dim in zip(args, dims, strict=True)
    ]
    with _torch.Suspended(), _torch.ordinary_dispatch():
        real = [
            x.flatten(0, len(sizes) - 1).clone() if d == 0 else x
            for x, d in zip(real, dims, strict=True)
        ]
        size = torch.Size(sizes).numel()
        info = types.SimpleNamespace(batch_size=size, randomness=levels[-1].randomness)
        in_dims, real = (_torch.tree_unflatten(x, structure) for x in (dims, real))
        result, out_dims = cls.vmap(info, in_dims, *real)
        leaves, spec = _torch.tree_flatten(result)
        axes = _torch.broadcast_prefix(out_dims, spec)
        if axes is None:
            raise RuntimeError(f"the out_dims of {cls.__name__}.vmap do not match its outputs")
        leaves = [
            x if d is None else x.movedim(d, 0).unflatten(0, sizes)
            for x, d in zip(leaves, axes, strict=True)
        ]
    leaves = [
        x if d is None else from_physical(trace, x, levels)
        for x, d in zip(leaves, axes, strict=True)
    ]
    return _torch.tree_unflatten(leaves, spec)
