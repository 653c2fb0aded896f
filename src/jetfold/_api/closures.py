"""`vjp` and `linearize`, which give a function that outlives the trace."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._api import arguments
from jetfold._api.arguments import Function
from jetfold._api.derivatives import Recorded, record
from jetfold._autodiff.forward import push
from jetfold._autodiff.reverse import pull
from jetfold._caches.programs import new_trace, prepared, traced
from jetfold._graph import (
    Graph,
    Guard,
    GuardError,
    Node,
    Symbol,
    ancestors,
    at_length,
    leaf,
    pass_on,
    resize,
    substitute,
    symbols_in,
)
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.executable import Call, Executable
from jetfold._runtime.forward_pass import ForwardPass, Resumed
from jetfold._runtime.program import Program
from jetfold._schedule.order import nbytes
from jetfold._tracing import tape
from jetfold._tracing.placeholder import placeholder
from jetfold._tracing.references import escaped
from jetfold._tracing.session import Session, protected, unflatten
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.trace import Trace

LinearMap = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class _Derivative:
    """A finished graph, and what it asks of its given symbols."""

    graph: Graph
    symbols: tuple[Symbol, ...]
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class _Inlined(tape.Step):
    """A derivative as a step of a later tape, with values for its symbols."""

    derivative: _Derivative
    count: int = field()
    values: tuple[int, ...]

    @property
    def family(self) -> Hashable:
        return self.derivative

    @property
    def sizes(self) -> tape.Sizes:
        return self.values

    def resized(self, sizes: Iterator[int]) -> tape.Step:
        return replace(self, values=tuple([next(sizes) for _ in self.values]))

    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        graph = self.derivative.graph
        if self.values:
            for old, size in zip(self.derivative.symbols, self.values, strict=True):
                for new in symbols_in(size):
                    new.strict |= old.strict
            pass_on(self.derivative.guards, self.values)
            graph = resize(graph, self.values)
        return substitute(graph.outputs, dict(zip(graph.inputs, operands, strict=True)))

    def apply(self, trace: Trace, tensors: Sequence[Tensor]) -> list[Tensor]:
        operands = tuple(map(trace.value_of, tensors))
        first = trace.record(self, operands, trace.flags_of(operands))
        types = [
            y.type.with_shape(tuple([at_length(size, None, self.values) for size in y.shape]))
            for y in self.derivative.graph.outputs
        ]
        return [trace.result(first + i, tape.dense(type)) for i, type in enumerate(types)]


class _Split(NamedTuple):
    forward: Executable
    """It gives the residuals after the results."""
    linear: Executable
    resumed: Resumed
    residual_bytes: int


class _Linearised:
    """A program's derivative between its first inputs and outputs, in either direction."""

    def __init__(
        self,
        program: Program,
        symbols: tuple[Symbol, ...],
        inputs: int,
        outputs: int,
        reverse: bool,
    ) -> None:
        self.program = program
        xs, ys = program.graph.inputs[:inputs], program.graph.outputs[:outputs]
        if reverse:
            self.vectors = [leaf(y.type) for y in ys]
            gradients = pull(ys, self.vectors, xs)
            results = [p.or_zeros(g, x.type) for g, x in zip(gradients, xs, strict=True)]
        else:
            self.vectors = [leaf(x.type) for x in xs]
            tangents = push(ys, dict(zip(xs, self.vectors, strict=True)))
            results = [p.or_zeros(t, y.type) for t, y in zip(tangents, ys, strict=True)]
        graph = Graph([*program.graph.inputs, *self.vectors], results)
        guards = tuple([guard for symbol in symbols for guard in symbol.guards])
        self.derivative = _Derivative(graph, symbols, guards)
        self.nodes = ancestors(drop_markers(results))

    @functools.cached_property
    def split(self) -> _Split:
        forward, later = self.program.forward.graph, drop_markers(self.derivative.graph.outputs)
        source = ForwardPass(forward)
        kept = source.residuals(later)
        first = Graph(forward.inputs, [*forward.outputs, *kept])
        second = source.resumed(kept, self.vectors, later)
        size = sum(nbytes(node.type) for node in kept)
        return _Split(
            Executable(first, tiled=False, owned=len(forward.outputs)),
            Executable(second.graph, tiled=False),
            second,
            size,
        )


class _Forward(NamedTuple):
    linearised: _Linearised
    call: Call
    kept: list[Tensor] | None
    """The residuals, unless the linear map is to compute them again."""


@_torch.hidden_from_dynamo
def _outermost(
    body: Callable[[Trace, list[Tensor]], Recorded], primals: list[Tensor], reverse: bool
) -> tuple[Recorded, Any, LinearMap]:
    """Run the function now, and keep what the linear map will read."""
    found: list[Recorded] = []

    def run(trace: Trace) -> Any:
        with _torch.Unobserved():  # an argument is not the tensor that the function closes over
            refs = [trace.input(primal) for primal in primals]
        recorded = body(
            trace,
            [
                with_subclass(placeholder(ref), subclass_of(x))
                for ref, x in zip(refs, primals, strict=True)
            ],
        )
        found.append(recorded._replace(value=None, aux=None))
        own = [
            trace.result(v, tape.dense(t))
            for v, t in zip(recorded.outputs, recorded.types, strict=True)
        ]
        return unflatten(own, recorded.spec), recorded.aux

    session = Session(new_trace(), run)
    job = prepared(session.job)
    tensors = [*protected(session.job.tensors, session.targets, always=True), *job.numbers]
    key = (len(primals), len(found[0].outputs), reverse)
    versions = [_torch.version(x) for x in tensors]
    tracked = any(x.requires_grad for x in tensors)

    def forward(program: Program, call: Call) -> tuple[list[Tensor], _Forward]:
        if program.checked or program.assumed:  # a later derivative could not check the plan
            program = program.literal()
        if key not in program.derived:
            program.derived[key] = _Linearised(program, call.symbols, *key)
        linearised, count = cast(_Linearised, program.derived[key]), len(program.graph.outputs)
        call.require_guards()
        if (tracked and torch.is_grad_enabled()) or (
            call.weigh(linearised.split.residual_bytes) > program.forward.budget
        ):
            return program(tensors, call), _Forward(linearised, call, None)
        results = linearised.split.forward(tensors, call)
        return results[:count], _Forward(linearised, call, results[count:])

    def with_limits(program: Program, call: Call) -> tuple[list[Tensor], _Forward]:
        if program.limits is None:
            return forward(program, call)
        varied = {*range(len(primals)), *(i for i, x in enumerate(tensors) if x.requires_grad)}
        attempt = functools.partial(forward, call=call)
        return program.limits.run(attempt, tuple(sorted(varied)), 1 + tracked, tensors)

    results, (linearised, call, kept) = job.attempt(with_limits)

    @_torch.hidden_from_dynamo
    def linear_map(vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        differentiable = torch.is_grad_enabled() and (
            tracked or any(v.requires_grad for v in vectors)
        )
        direct = kept is not None and not differentiable and not _torch.is_tracing()
        read = set(linearised.split.linear.nodes if direct else linearised.nodes)
        for node, tensor, version in zip(
            linearised.program.graph.inputs, tensors, versions, strict=True
        ):
            if node in read and _torch.version(tensor) != version:
                raise RuntimeError(
                    "one of the variables needed for this derivative has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)}."
                )
        if direct and kept is not None:
            with contextlib.suppress(GuardError):  # the tape below gets a program that holds
                call.require_guards()
                given = linearised.split.resumed.arguments(tensors, kept, vectors)
                products = linearised.split.linear(given, call)
                call.require_guards()
                return products
        derivative = linearised.derivative
        step = _Inlined(derivative, len(derivative.graph.outputs), call.sizes)
        results: list[Tensor] = traced(lambda trace: step.apply(trace, [*tensors, *vectors]))
        return results

    return found[0], session.finish(results, session.targets), linear_map


def _linearise(
    api: str, func: Function, primals: tuple[Any, ...], has_aux: bool
) -> tuple[Any, Any, Callable[[Any], Any]]:
    """The value, the aux, and the linear map on trees."""
    reverse, outermost = api == "vjp", not _torch.is_tracing()
    leaves, spec = arguments.inputs_of(api, primals, forward=not reverse)

    def body(trace: Trace, xs: list[Tensor]) -> Recorded:
        f = lambda variables: func(*unflatten(variables, spec))
        return record(trace, api, "reverse" if reverse else "forward", f, xs, has_aux, outermost)

    linear_map: LinearMap
    if (trace := _torch.state.trace) is None:
        recorded, (value, aux), linear_map = _outermost(body, leaves, reverse)
    else:
        recorded = body(trace, leaves)
        value, aux, recorded = recorded.value, recorded.aux, recorded._replace(value=None, aux=None)

        def linear_map(vectors: Sequence[Tensor]) -> Sequence[Tensor]:
            if _torch.state.trace is not trace:
                raise escaped()
            return recorded.pull(trace, vectors) if reverse else recorded.push(trace, vectors)

    sides = [(recorded.types, recorded.spec), (recorded.inputs, spec)]
    (types, given), (_, returned) = sides if reverse else sides[::-1]

    def on_trees(tree: Any) -> Any:
        what = "cotangents" if reverse else "tangents"
        vectors = arguments.vectors_for(what, tree, given, [type.shape for type in types])
        for vector, type in zip(vectors, types, strict=True):
            fits = (
                vector.is_complex() == type.dtype.is_complex
                if reverse
                else vector.dtype == type.dtype
            )
            if vector.device != type.device or not fits:
                raise RuntimeError(
                    f"{api}: the {what} must have the dtypes and devices of their tensors"
                )
        cast = [
            v if v.dtype == t.dtype else v.to(t.dtype) for v, t in zip(vectors, types, strict=True)
        ]
        return unflatten(linear_map(cast), returned)

    return value, aux, on_trees


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`(func(*primals), pullback)`, and `aux` last with `has_aux`.

    `pullback(cotangents)` gives a tuple with a gradient for each primal, as often as it is called.
    """
    value, aux, linear_map = _linearise("vjp", func, primals, has_aux)

    def pullback(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        with torch.set_grad_enabled(
            torch.is_grad_enabled() if create_graph is None else create_graph
        ):
            return linear_map(cotangents)

    return (value, pullback, aux) if has_aux else (value, pullback)


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """`(func(*primals), pushforward)`, where `pushforward(*tangents)` is the JVP at the primals."""
    value, _, linear_map = _linearise("linearize", func, primals, has_aux=False)
    return value, lambda *tangents: linear_map(tangents)
