"""The dispatch mode: it sees every ATen operation, and picks the way in which it is recorded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported, user_line
from jetfold._lowerings.registry import DECOMPOSITIONS, LOWERINGS
from jetfold._tracing.aliasing.captured import is_shared
from jetfold._tracing.aliasing.mutation import assign, mutate, rebind
from jetfold._tracing.intercept import collectives
from jetfold._tracing.intercept.changing_scalars import SPELLINGS
from jetfold._tracing.placeholder import placeholder
from jetfold._tracing.random.draws import draw
from jetfold._tracing.signature import normalised
from jetfold._tracing.tape import EXTERNAL
from jetfold._tracing.trace import Trace

aten = torch.ops.aten
Arguments = Sequence[Any]
"""An operation's schema, and not Python, says what each is."""
Keywords = dict[str, Any]
Route = Callable[["Recorder", _torch.OpOverload, Arguments, Keywords], object]
_ROUTES: dict[int, tuple[_torch.OpOverload, list[Route]]] = {}
"""By the operation's `id`, because an operation is slow to hash."""


class Recorder(_torch.DispatchMode):
    supports_higher_order_operators = True  # so that those without a rule are refused by name

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    @_torch.hidden_from_dynamo
    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: Arguments = (), kwargs: Any = None
    ) -> object:
        return self.call(op, args, kwargs or {})

    def call(self, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        routes = _ROUTES.get(id(op))
        if routes is None:
            routes = _ROUTES[id(op)] = (op, _routes(op))
        for route in routes[1]:
            result = route(self, op, args, kwargs)
            if result is not NotImplemented:
                return result
        remedy = "Use its out-of-place form, or other operations."
        raise unsupported(f"the operation {op}", remedy)


def _routes(op: _torch.OpOverload) -> list[Route]:
    """The ways to record an operation, best first. Each may decline."""
    if not isinstance(op, _torch.OpOverload):
        remedy = "Write it with vmap, torch.cond, torch.while_loop or a Python loop."
        raise unsupported(f"the higher-order operator {op}", remedy)
    if op in _SPECIAL:
        return [_SPECIAL[op]]
    if op.namespace == collectives.IN_PLACE:
        return [_collective_in_place]
    if op.namespace in collectives.FUNCTIONAL:
        return [_mutate if _torch.schema(op).is_mutable else _functional_collective]
    routes: list[Route] = []
    schema = _torch.schema(op)
    composite = _torch.composite_kernel(op) is not None
    random = torch.Tag.nondeterministic_seeded in op.tags and not composite
    writes_out = any(a.kwarg_only and a.alias_info is not None for a in schema.arguments)
    if op in SPELLINGS:
        routes.append(_respell)
    if op in DECOMPOSITIONS:
        routes.append(_decompose)
    if op in LOWERINGS:
        routes.append(_lower)
    if schema.is_mutable and (writes_out or not random):
        routes.append(_mutate)
    if composite:
        routes.append(_expand)
    elif random:
        routes.append(_draw)
    elif not schema.is_mutable:
        returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        if not returns_tensors or torch.Tag.data_dependent_output in op.tags:
            routes.append(_run_now)
        elif torch.Tag.dynamic_output_shape in op.tags:
            routes.append(_run_for_shape)
        else:
            routes.append(_fall_back)
    return routes


def _lower(recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> object:
    return recorder.trace.apply(op, args, kwargs)


def _decompose(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    return _torch.redispatch(recorder, DECOMPOSITIONS[op], *normalised(op, args, kwargs))


def _respell(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    if not SPELLINGS[op].applies(args, kwargs):
        return NotImplemented
    return _torch.redispatch(recorder, SPELLINGS[op].function, *normalised(op, args, kwargs))


def _expand(recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> object:
    kernel = _torch.composite_kernel(op)
    assert kernel is not None
    try:
        return _torch.redispatch(recorder, kernel, args, kwargs)
    except RuntimeError as error:
        if not _torch.lacks_memory(error):
            raise
    # A few composites, such as the Sobol engine's, loop over memory themselves.
    if not _torch.schema(op).is_mutable:
        return _run_for_shape(recorder, op, args, kwargs)
    target = recorder.call(aten.clone.default, args[:1], {})
    assign(recorder.trace, args[0], _run_for_shape(recorder, op, (target, *args[1:]), kwargs))
    return args[0]


def _mutate(recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> object:
    return mutate(recorder.trace, recorder.call, op, args, kwargs)


def _draw(recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> object:
    if len(_torch.schema(op).returns) != 1 and op is not aten.native_dropout.default:
        return NotImplemented
    return draw(recorder.trace, op, args, kwargs)


def _collective_in_place(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    return collectives.in_place(recorder.trace, op, args, kwargs)


def _functional_collective(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    return _torch.redispatch(recorder, collectives.functional, (recorder.trace, op, args), {})


def _fall_back(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    if op.is_view:  # the fallback would copy, and so lose writes
        return NotImplemented
    return recorder.trace.apply(op, args, kwargs, fall=True)


def _run_now(recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """An operation that gives Python a value, or is there for its side effect."""

    def real(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [real(item) for item in x]
        return (
            recorder.trace.value(x, f"reading a tensor's value by {op}")
            if isinstance(x, Tensor)
            else x
        )

    args, kwargs = real(args), {name: real(x) for name, x in kwargs.items()}
    if op.namespace == "profiler":
        if args and isinstance(args[0], str):
            collectives.refuse_wrapper(args[0])
        return op(*args, **kwargs)
    if not _torch.schema(op).returns:
        recorder.trace.unrepeatable(f"it calls {op} for its effect")
    with _torch.Suspended():
        return op(*args, **kwargs)


def _run_for_shape(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> Any:
    """An operation whose result's shape depends on values. That result becomes an input."""
    trace = recorder.trace
    tensors = [x for x in _torch.tree_flatten((args, kwargs))[0] if isinstance(x, Tensor)]
    flags = trace.flags_of([trace.value_of(x) for x in tensors])
    varying = trace.flags_of(
        [trace.value_of(x) for x in tensors if x.is_floating_point() or x.is_complex()]
    )

    def traced(x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        if (x.is_floating_point() or x.is_complex()) and varying & (trace.reverse | trace.forward):
            raise unsupported(f"derivatives of {op}", "Detach its arguments.")
        return placeholder(trace.input(x, flags & EXTERNAL))

    return _torch.tree_map(traced, _run_now(recorder, op, args, kwargs))


def _literal(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    """`torch.tensor(...)` and its kin. On NumPy's memory, the result stays an outside tensor."""
    with _torch.Suspended():
        if op is aten.lift_fresh.default and is_shared(args[0]) and not recorder.trace.exported:
            recorder.trace.replay.made.append(args[0])
            return args[0]
        return placeholder(recorder.trace.input(args[0].clone(), flags=0))


def _all_true(recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """The argument checks of `torch.distributions`, which become assertions if need be."""
    trace = recorder.trace
    if trace.is_constant(args[0]):
        verdict = _run_now(recorder, op, args, kwargs)
    else:
        message = f"a value is outside its distribution's support or constraint (at {user_line()})"
        trace.require(args[0], ValueError(message))
        with _torch.Suspended():
            verdict = torch.ones((), dtype=torch.bool)
    return placeholder(trace.input(verdict, flags=0))


def _detach_in_place(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    if recorder.trace.varies(args[0]):
        rebind(args[0], recorder.call(aten.detach.default, args, {}).ref, "detach_")
    return args[0]


def _forward_ad(
    recorder: Recorder, op: _torch.OpOverload, args: Arguments, kwargs: Keywords
) -> object:
    raise unsupported("torch.autograd.forward_ad inside a transform", "Use jetfold.jvp.")


_SPECIAL: dict[_torch.OpOverload, Route] = {
    aten.lift_fresh.default: _literal,
    aten.lift_fresh_copy.default: _literal,
    aten._is_all_true.default: _all_true,
    aten._make_dual.default: _forward_ad,
    aten.is_same_size.default: lambda _, op, args, kwargs: args[0].shape == args[1].shape,
    aten.detach_.default: _detach_in_place,
    aten.item.default: _run_now,
    aten.is_nonzero.default: _run_now,
}
