"""Autograd's features inside a transform: custom Functions, tensor hooks and `autograd.grad`.

A user's rule is not traced with the function. It runs when the program does, on real tensors and
under our own transforms, so it is never stale and its side effects happen as often as in PyTorch.
"""

import copy
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from jetfold import _torch
from jetfold._errors import unsupported, user_line
from jetfold._graph import Node, Type
from jetfold._lowerings.registry import REPLACEMENTS
from jetfold._primitives import VARIABLE
from jetfold._tracing import tape
from jetfold._tracing.draws import from_physical, physical
from jetfold._tracing.fallback import Autograd
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.sparse.tensor import is_sparse, split
from jetfold._tracing.sparse.trees import Packed
from jetfold._tracing.tape import Retroactive, Staged, Step
from jetfold._tracing.trace import Trace
from jetfold._transforms.opaque import CUSTOM, Engine, Flags, opaque
from jetfold._transforms.staged import PULL


def _handle(trace: Trace, state: Any) -> int:
    """An empty tensor that carries Python state into the program."""
    with _torch.Suspended():
        handle = torch.empty(0, dtype=torch.uint8)
        handle.state = state  # type: ignore[attr-defined]
        return trace.input(handle, flags=0).value


class _Saved:
    """Stands for the n-th tensor that a rule receives."""

    def __init__(self, index: int) -> None:
        self.index = index


def _restore(tree: Any, tensors: Sequence[Tensor]) -> Any:
    def restore(x: Any) -> Any:
        if isinstance(x, Packed):
            return x.unpack(restore)
        return tensors[x.index] if isinstance(x, _Saved) else x

    return _torch.tree_map(restore, tree)


class Context:
    """The `ctx` of a custom Function, which is also the `grad_fn` of its results."""

    def __init__(self, cls: Any, needs_input_grad: Flags) -> None:
        self._cls, self.needs_input_grad = cls, needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._for_forward: tuple[Any, ...] | None = None
        self._dirty: tuple[Any, ...] = ()
        self._constant: tuple[Any, ...] = ()
        self._materialize = True
        self._hooks: dict[int, Callable[..., Any]] = {}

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

    def register_hook(self, hook: Callable[..., Any]) -> None:
        self._hooks[len(self._hooks)] = hook

    def _with(self, tensors: Sequence[Tensor]) -> "Context":
        context = copy.copy(self)
        context.__dict__.update(_restore(self.__dict__, tensors))
        context._hooks = self._hooks
        return context


@dataclass(frozen=True)
class FunctionCall(Step):
    """`(handle, *inputs, *results, *saved)`. It also serves as the node's rules."""

    cls: Any
    arguments: tuple[Type | None, ...]
    """The type of each argument that is a tensor."""
    results: Flags
    count: int = field()
    line: str
    engine: ClassVar[Engine]

    @property
    def inputs(self) -> int:
        return sum(type is not None for type in self.arguments)

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        options = {"inputs": self.inputs, "outputs": self.count, "maps": (), "owner": None}
        return CUSTOM(*operands, rules=self, **options).unpack()

    def needs(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        return operands[self.inputs + 1 :][: self.count]

    def replay(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return operands

    def backward(self, present: Flags, wanted: Flags) -> "_Rule":
        return _Rule(self, FunctionCall._backward, present, wanted)

    def jvp(self, present: Flags, wanted: Flags) -> "_Rule":
        rule = FunctionCall._jvp if _torch.defines(self.cls, "jvp") else FunctionCall._transposed
        return _Rule(self, rule, present, wanted)

    def _backward(self, context: Context, saved: Any, cts: Any, wanted: Flags) -> list[Tensor]:
        rule = self.cls.vjp if _torch.defines(self.cls, "vjp") else self.cls.backward
        if rule.__code__.co_filename == torch.autograd.function.__file__ and hasattr(
            rule, "__wrapped__"
        ):
            if any(type(x) is Placeholder and x.ref.trace.varies(x) for x in (*saved, *cts)):
                what = f"a second derivative of {self.cls.__name__}, which is once_differentiable"
                raise unsupported(what, "Write its backward with tensor operations.", self.line)
            rule = rule.__wrapped__
        if context._materialize:
            cts = [
                torch.zeros_like(y) if ct is None else ct for y, ct in zip(saved, cts, strict=False)
            ]
        cts, flags = _among(cts, self.results), [t is not None for t in self.arguments]
        context.needs_input_grad = tuple(map(bool, _among(wanted, flags)))
        gradients = rule(context, *cts)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        if len(gradients) < len(flags) or any(g is not None for g in gradients[len(flags) :]):
            raise RuntimeError(
                f"function {context.name()} returned an incorrect number of gradients "
                f"(expected {len(flags)}, got {len(gradients)})"
            )
        for hook in context._hooks.values():
            gradients = hook(gradients, tuple(cts)) or gradients
        triples = zip(gradients, self.arguments, context.needs_input_grad, strict=False)
        return [_conform(gradient, type) for gradient, type, want in triples if want and type]

    def _jvp(self, context: Context, saved: Any, tangents: Any, wanted: Flags) -> list[Tensor]:
        if context._for_forward is not None:
            context.saved_tensors = context._for_forward
        tangents = _among(tangents, [type is not None for type in self.arguments])
        if context._materialize:
            tangents = [
                _conform(t, type) if type and _inexact(type) else t
                for t, type in zip(tangents, self.arguments, strict=True)
            ]
        results = self.cls.jvp(context, *tangents)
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
        return self.engine.vjp(
            lambda *cts: self._backward(context, saved, _among(cts, wanted), present),
            zeros,
            [t for t in tangents if t is not None],
        )


@dataclass(frozen=True)
class _Rule:
    step: Any
    method: Callable[..., Sequence[Tensor]]
    present: Flags
    wanted: Flags

    @property
    def engine(self) -> Engine:
        return FunctionCall.engine

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        split = len(args) - sum(self.present)
        saved, vectors = args[1:split], _among(args[split:], self.present)
        return self.method(self.step, args[0].state._with(saved), saved, vectors, self.wanted)


def _among(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def _inexact(type: Type) -> bool:
    return type.dtype.is_floating_point or type.dtype.is_complex


def _conform(gradient: Tensor | None, type: Type) -> Tensor:
    if gradient is None:
        return torch.zeros(type.shape, dtype=type.dtype, device=type.device)
    if gradient.is_complex() and not type.dtype.is_complex:
        gradient = gradient.real
    return gradient.sum_to_size(type.shape).to(type.dtype)


def _is_dense(x: Any) -> bool:
    """A sparse argument counts as a constant that is no tensor."""
    return isinstance(x, Tensor) and not is_sparse(x)


def apply_function(trace: Trace, cls: Any, *args: Any, **kwargs: Any) -> Any:
    if cls is CheckpointFunction:  # it only saves memory, which is the scheduler's job
        return args[0](*args[2:])
    if cls in REPLACEMENTS:
        return REPLACEMENTS[cls](*args, **kwargs)
    if any(is_sparse(arg) and trace.varies(split(arg)[1]) for arg in args):
        what = f"a derivative by a sparse argument of {cls.__name__}"
        raise unsupported(what, "Pass its values, and build the sparse tensor in forward.")
    tensors = [arg for arg in args if _is_dense(arg)]
    inputs = [trace.value_of(x) for x in tensors]
    tracked = torch.is_grad_enabled()
    needed = tuple(_is_dense(x) and tracked and trace.requires_grad(trace.ref(x)) for x in args)
    context = Context(cls, needed)
    result = _forward(trace, cls, context, args, kwargs)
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
    saved: list[int] = []

    def save(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if is_sparse(x):
            return Packed(x, save)
        if id(x) in positions and id(x) not in constant:
            return _Saved(positions[id(x)])
        value = trace.value_of(x)
        saved.append(
            trace.record(tape.DETACH, (value,), trace.flags[value]) if id(x) in constant else value
        )
        return _Saved(len(outputs) + len(saved) - 1)

    hooks = context.__dict__.pop("_hooks")
    context.__dict__.update(_torch.tree_map(save, context.__dict__), _hooks=hooks)
    arguments = tuple(trace.ref(x).meta.type if _is_dense(x) else None for x in args)
    kinds = tuple(isinstance(item, Tensor) for item in items)
    step = FunctionCall(cls, arguments, kinds, len(outputs), user_line())
    values = [trace.value_of(x) for x in outputs]
    values = [trace.record(tape.DETACH, (value,), trace.flags[value]) for value in values]
    operands = (_handle(trace, context), *inputs, *values, *saved)
    first = trace.record(step, operands, flags | trace.flags_of(values))

    def finish(index: int, output: Tensor) -> Tensor:
        if id(output) in constant:
            return output.detach()
        if id(output) in dirty:
            trace.write(output, first + index)
            return output
        meta = trace.ref(output).meta
        new = trace.result(first + index, tape.dense(meta.type, meta.strides))
        new.__dict__["context"] = context
        return new

    finished = iter([finish(index, output) for index, output in enumerate(outputs)])
    items = [next(finished) if isinstance(item, Tensor) else item for item in items]
    return tuple(items) if isinstance(result, tuple) else items[0]


def _forward(trace: Trace, cls: Any, context: Context, args: Any, kwargs: Any) -> Any:
    """Trace `forward` as if under `no_grad`, except that what it saves keeps its derivatives."""
    separate = _torch.defines(cls, "setup_context")
    tensors = [trace.value_of(arg) for arg in args if _is_dense(arg)]
    levels = [level for level in trace.maps if trace.flags_of(tensors) & level.bit]
    reverse, trace.reverse = trace.reverse, 0
    try:
        with torch.no_grad():
            if separate and levels and _torch.defines(cls, "vmap") and not trace.once:
                result = _by_vmap_rule(trace, cls, args, levels)
            else:
                result = cls.forward(*(args if separate else (context, *args)), **kwargs)
            if separate:
                cls.setup_context(context, args, result)
            return result
    finally:
        trace.reverse = reverse


def _by_vmap_rule(trace: Trace, cls: Any, args: Any, levels: Any) -> Any:
    """Call the user's `vmap` on real tensors, with all mapped axes folded into one."""
    sizes, mask = [level.size for level in levels], sum(level.bit for level in levels)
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
        result, out_dims = cls.vmap(info, dims, *real)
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


class _HookState:
    """A hook, with the traced tensors that it closes over taken out."""

    def __init__(self, hook: Any) -> None:
        self.hook, self.cells, self.removed = hook, {}, False
        self.captured: list[Tensor] = []
        if isinstance(hook, types.FunctionType):
            for index, cell in enumerate(hook.__closure__ or ()):
                if cell != types.CellType() and type(cell.cell_contents) is Placeholder:
                    self.cells[index] = len(self.captured) + 1
                    self.captured.append(cell.cell_contents)

    def remove(self) -> None:
        self.removed = True

    def _with(self, tensors: Sequence[Tensor]) -> Any:
        hook = self.hook
        if self.removed or not self.cells:
            return (lambda _: None) if self.removed else hook
        cells = tuple(
            types.CellType(tensors[self.cells[i]]) if i in self.cells else cell
            for i, cell in enumerate(hook.__closure__)
        )
        return types.FunctionType(hook.__code__, hook.__globals__, None, hook.__defaults__, cells)


@dataclass(frozen=True)
class Hook(Retroactive):
    """`(tensor, owner, handle, *captured)`. Without `owned`, every reverse pass calls it."""

    owned: bool

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        x, owner, handle, *captured = operands
        while self.owned and owner.op is not VARIABLE:  # behind its own hooks
            owner = owner.args[0] if owner.op is not CUSTOM else owner.args[1]
        options = {"maps": (), "owner": owner.params["name"] if self.owned else None}
        return CUSTOM(handle, x, x, *captured, rules=self, inputs=1, outputs=1, **options).unpack()

    def backward(self, present: Flags, wanted: Flags) -> _Rule:
        return _Rule(self, Hook._call, present, wanted)

    def jvp(self, present: Flags, wanted: Flags) -> None:
        return None

    def _call(self, hook: Any, saved: Any, cotangents: Any, wanted: Flags) -> list[Tensor]:
        result = hook(cotangents[0])
        return [cotangents[0] if result is None else result]


def register_hook(trace: Trace, func: Any, tensor: Tensor, hook: Any) -> Any:
    if type(tensor) is not Placeholder:
        return func(tensor, hook)
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    state, value = _HookState(hook), trace.value_of(tensor)
    captured = [trace.value_of(x) for x in state.captured]
    state.captured = []
    # As in `torch.func`, a hook belongs to the innermost reverse transform.
    level = next((x for x in reversed(trace.levels) if x.kind == "reverse"), None)
    owner = level.sources[0] if level else value
    operands = (value, owner, _handle(trace, state), *captured)
    trace.record(Hook(level is not None), operands, trace.flags_of(operands))
    return state


def autograd_grad(
    trace: Trace,
    func: Any,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, answered by our own reverse pass over the tape."""
    if options.get("is_grads_batched"):
        raise unsupported("is_grads_batched inside a transform", "Use vmap over the vectors.")
    vectors = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    vectors = list(vectors or [None] * len(outputs))
    for i, (y, vector) in enumerate(zip(outputs, vectors, strict=True)):
        if vector is None and y.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if vector is not None and vector.shape != y.shape:
            raise RuntimeError(f"Mismatch in shape: grad_output[{i}] and output[{i}] differ")
        vectors[i] = torch.ones_like(y) if vector is None else vector.to(y.dtype)
    cts = [trace.value_of(vector) for vector in vectors]
    if all(type(y) is not Placeholder for y in outputs):
        first = _outside_graph(trace, outputs, inputs, cts, create_graph)
        used = [True] * len(inputs)
    else:
        ys, xs = [trace.value_of(y) for y in outputs], [trace.value_of(x) for x in inputs]
        upstream = _upstream(trace, ys, min(xs))
        _reject_outside_paths(trace, ys, inputs)
        used = [x in upstream for x in xs]
        if not all(used) and not (allow_unused or materialize_grads):
            raise RuntimeError(
                "One of the differentiated Tensors appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        operands = (*ys, *xs, *cts)
        first = trace.record(
            Staged(PULL, len(ys), len(xs), len(xs)), operands, trace.flags_of(operands)
        )
    with torch.set_grad_enabled(create_graph):
        return tuple(
            trace.result(first + i, tape.dense(trace.ref(x).meta.type))
            if use or materialize_grads
            else None
            for i, (x, use) in enumerate(zip(inputs, used, strict=True))
        )


def _upstream(trace: Trace, values: Sequence[int], since: int) -> set[int]:
    """The values from which a gradient may reach some others."""
    seen, stack = set(values), list(values)
    while stack:
        step, operands = trace.values.producer(stack.pop())[0]
        detached = step in (tape.DETACH, tape.NO_GRAD) or getattr(step, "detaches", False)
        for operand in () if detached else operands:
            if operand >= since and operand not in seen:
                seen.add(operand)
                stack.append(operand)
    return seen


def _reject_outside_paths(trace: Trace, outputs: Sequence[int], inputs: Sequence[Tensor]) -> None:
    """The tape cannot see a path from an input that was recorded before the transform began."""
    real = [x for x in inputs if type(x) is not Placeholder and x.requires_grad]
    derived = {v: x for v, x in trace.tensors.items() if x.grad_fn is not None} if real else {}
    if not derived:
        return
    with _torch.Suspended(), _torch.ordinary_dispatch(), torch.enable_grad():
        targets = {torch.autograd.graph.get_gradient_edge(x).node for x in real}
    upstream = _upstream(trace, outputs, 0)
    stack = [n for v, x in derived.items() if v in upstream for n, _ in x.grad_fn.next_functions]  # type: ignore[union-attr]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if node in targets:
            what = "torch.autograd.grad through a tensor that was computed outside the transform"
            raise unsupported(what, "Compute that tensor inside the function.")
        following = {n for n, _ in getattr(node, "next_functions", ())} - seen
        seen |= following
        stack += following


@dataclass(frozen=True)
class _OutsideGraph(Step):
    """A backward pass through a graph that PyTorch recorded before the transform began."""

    types: tuple[Type, ...]
    count: int = field()
    engine: Autograd

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        return opaque(self, operands, self.types)

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        (outputs, inputs), nested = args[0].state, torch.is_grad_enabled()
        return torch.autograd.grad(
            outputs,
            inputs,
            args[1:],
            retain_graph=True,
            create_graph=nested,
            materialize_grads=True,
        )


def _outside_graph(trace: Trace, outputs: Any, inputs: Any, cts: Any, create_graph: bool) -> int:
    if create_graph or trace.once:
        what = "torch.autograd.grad, with create_graph or jit, of a result computed outside"
        raise unsupported(what, "Compute that result inside the function, or use jetfold.vjp.")
    kinds = tuple(trace.ref(x).meta.type for x in inputs)
    step = _OutsideGraph(kinds, len(kinds), Autograd("torch.autograd.grad", user_line()))
    return trace.record(step, (_handle(trace, (outputs, inputs)), *cts), trace.flags_of(cts))
