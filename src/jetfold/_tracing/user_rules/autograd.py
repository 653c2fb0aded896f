"""`torch.autograd.grad` inside a transform."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.opaque import opaque
from jetfold._autodiff.staged import PULL
from jetfold._errors import unsupported, user_line
from jetfold._graph import Node, Type
from jetfold._tracing import tape
from jetfold._tracing.batches import sample, stack
from jetfold._tracing.intercept.fallback import Autograd
from jetfold._tracing.replayable import Independence
from jetfold._tracing.signature import Signature
from jetfold._tracing.tape import Staged, Step
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.rules import handle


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
    vectors = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    vectors = list(vectors or [None] * len(outputs))
    if options.get("is_grads_batched"):
        one = lambda vectors: autograd_grad(
            trace, func, outputs, inputs, vectors, create_graph, allow_unused, materialize_grads
        )
        return _for_each(trace, one, vectors)
    for i, (y, vector) in enumerate(zip(outputs, vectors, strict=True)):
        if not y.requires_grad:
            what = f"element {i} of tensors does not require grad and does not have a grad_fn"
            raise RuntimeError(what)
        if vector is None and y.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if vector is not None and vector.shape != y.shape:
            raise RuntimeError(f"Mismatch in shape: grad_output[{i}] and output[{i}] differ")
        vectors[i] = torch.ones_like(y) if vector is None else Tensor.to(vector, y.dtype)
    cts = [trace.value_of(vector) for vector in vectors]
    ys, xs = [trace.value_of(y) for y in outputs], [trace.value_of(x) for x in inputs]
    real = [trace.outside.originals.get(trace.ref(x)) for x in inputs]
    entrances, behind = _outside_paths(trace, ys, real)
    reached = upstream(trace, ys, min(xs))
    used = [x in reached or i in behind for i, x in enumerate(xs)]
    if not all(used) and not (allow_unused or materialize_grads):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. "
            "Set allow_unused=True if this is the desired behavior."
        )
    operands, count = (*ys, *xs, *entrances, *cts), len(xs) + len(entrances)
    first = trace.record(Staged(PULL, len(ys), count, count), operands, trace.flags_of(operands))
    values = list(range(first, first + count))
    if entrances:
        pulled = dict(zip(entrances, values[len(xs) :], strict=True))
        rest = _pull_outside(trace, pulled, list(behind.values()), create_graph)
        for i, value in zip(behind, rest, strict=True):
            values[i] = trace.record(_SUM, (values[i], value), trace.flags_of((values[i], value)))
    # What a custom `forward` computes keeps its derivatives, and so does a gradient there.
    with torch.set_grad_enabled(create_graph or trace.autograd != tape.AUTOGRAD):
        return tuple(
            trace.result(values[i], tape.dense(trace.ref(x).meta.type))
            if use or materialize_grads
            else None
            for i, (x, use) in enumerate(zip(inputs, used, strict=True))
        )


def _for_each(trace: Trace, gradients: Any, vectors: Sequence[Tensor]) -> tuple[Any, ...]:
    """`vmap` over the vectors' first axis."""
    if any(vector is None or vector.shape[:1] != vectors[0].shape[:1] for vector in vectors):
        raise RuntimeError("with is_grads_batched, all grad_outputs need the same first axis")
    level = trace.open("map", size=len(vectors[0]))
    try:
        results = gradients([sample(trace, level, vector) for vector in vectors])
        stacks = iter(stack(trace, level, [trace.value_of(x) for x in results if x is not None]))
    finally:
        trace.close(level)

    def batch(type: Type) -> tape.Meta:
        return tape.dense(type.with_shape((level.size, *type.shape)))

    return tuple(
        None if x is None else trace.result(next(stacks), batch(x.ref.meta.type)) for x in results
    )


def upstream(trace: Trace, values: Sequence[int], since: int) -> set[int]:
    """The values from which a gradient may reach some others."""
    seen, pending = set(values), list(values)
    while pending:
        step, operands = trace.values.producer(pending.pop())[0]
        detached = step in (tape.DETACH, tape.NO_GRAD) or (
            type(step) is Signature and (step.detaches or step.factory)
        )
        for operand in () if detached else operands:
            if operand >= since and operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return seen


def _outside_paths(
    trace: Trace, outputs: Sequence[int], inputs: Sequence[Tensor | None]
) -> tuple[list[int], dict[int, Tensor]]:
    """The paths to real inputs through a graph that PyTorch recorded before the transform began.

    Gives the tape's values at which they enter that graph, and the inputs behind them by position.
    """
    real = {i: x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
    derived = {v: x.grad_fn for v, x in trace.tensors.items() if real and x.grad_fn is not None}
    if not (derived or (real and trace.replayable)):
        return [], {}
    reached = upstream(trace, outputs, 0)
    tracked = frozenset(v for v, x in trace.tensors.items() if v in reached and x.requires_grad)
    for value, x in trace.replay.origins.items():
        if any(x is variable for variable in real.values()):
            trace.replay.independent.add(Independence(value, tracked - {value}))
    edges = {i: edge_of(x) for i, x in real.items()} if derived else {}
    entrances, behind = [], {}
    for value in sorted(derived.keys() & reached):
        seen = edges_behind([derived[value]])
        if found := {i: real[i] for i, edge in edges.items() if edge in seen}:
            entrances.append(value)
            behind.update(found)
    return entrances, behind


def edge_of(tensor: Tensor) -> tuple[object, ...]:
    """Where a real tensor's gradient enters PyTorch's graph."""
    with _torch.Suspended(), _torch.ordinary_dispatch(), torch.enable_grad():
        return tuple(torch.autograd.graph.get_gradient_edge(tensor)[:2])


def edges_behind(nodes: Sequence[object]) -> set[tuple[object, int]]:
    seen: set[tuple[object, int]] = set()
    pending = list(nodes)
    while pending:
        following = set(getattr(pending.pop(), "next_functions", ())) - seen
        seen |= following
        pending += (node for node, _ in following)
    return seen


class _Sum(Step):
    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        return [operands[0] + operands[1]]


_SUM = _Sum()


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
        gradients: Sequence[Tensor] = torch.autograd.grad(
            outputs,
            inputs,
            args[1:],
            retain_graph=True,
            create_graph=nested,
            materialize_grads=True,
        )
        return gradients


def _pull_outside(
    trace: Trace, cotangents: dict[int, int], inputs: Sequence[Tensor], create_graph: bool
) -> Sequence[int]:
    """The gradients of real inputs, given the cotangents of some of the tape's own inputs."""
    what = "torch.autograd.grad through a tensor that was computed outside the transform"
    remedy = "Compute that tensor inside the function."
    if trace.exported or trace.flags_of(list(cotangents)) & trace.mapping:
        raise unsupported(what, remedy)
    trace.unrepeatable("torch.autograd.grad passes through a tensor that was computed outside")
    outputs, cts = [trace.tensors[value] for value in cotangents], tuple(cotangents.values())
    if not create_graph:
        kinds = tuple(trace.ref(x).meta.type for x in inputs)
        step = _OutsideGraph(kinds, len(kinds), Autograd("torch.autograd.grad", user_line()))
        first = trace.record(step, (handle(trace, (outputs, inputs)), *cts), trace.flags_of(cts))
        return range(first, first + len(inputs))
    if trace.flags_of(cts) & (trace.mapping | trace.reverse | trace.forward) & ~tape.AUTOGRAD:
        raise unsupported(f"{what}, with create_graph under vmap or a derivative", remedy)
    # The gradients depend on all that lies behind the outside graph, which the tape cannot name.
    # So they are computed now, with a graph of PyTorch's, and join the tape as inputs.
    tensors, numbers = list(trace.tensors.values()), tuple(trace.numbers.values())
    job = tape.Job(tape.Tape(tuple(trace.entries), cts), tensors, numbers, trace.size)
    with _torch.Suspended(), _torch.ordinary_dispatch(), torch.enable_grad():
        gradients = torch.autograd.grad(outputs, inputs, trace.run(job), create_graph=True)
    with _torch.Unobserved():
        return [trace.input(gradient).value for gradient in gradients]
