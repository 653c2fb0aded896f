"""The derivatives that give their results at once: `grad`, `jvp`, the Jacobians and their kin."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api import arguments
from jetfold._api.arguments import Argnums, Function, wraps
from jetfold._api.mapping import check_randomness, vmap
from jetfold._autodiff.staged import JACOBIAN, PULL, PUSH
from jetfold._caches.programs import traced
from jetfold._graph import Primitive, Type
from jetfold._tracing import tape
from jetfold._tracing.aliasing.mutation import write
from jetfold._tracing.placeholder import placeholder, stand_in
from jetfold._tracing.references import Ref
from jetfold._tracing.session import flatten, unflatten
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.rules import require_same_draws


class Recorded(NamedTuple):
    """A function that has been traced on variables."""

    variables: list[int]
    inputs: list[Type]
    outputs: list[int]
    types: list[Type]
    spec: Any
    value: Any
    aux: Any
    changed: dict[int, int]
    """By position, the last value of each variable that the function has changed in place."""

    def stage(
        self,
        trace: Trace,
        op: Primitive,
        types: Sequence[Type],
        vectors: Sequence[Tensor] = (),
        **params: Any,
    ) -> list[Tensor]:
        """Record a transform of it, whose results have the given types."""
        if not types:
            return []
        operands = (*self.outputs, *self.variables, *map(trace.value_of, vectors))
        step = tape.Staged(
            op, len(self.outputs), len(self.variables), len(types), tuple(params.items())
        )
        first = trace.record(step, operands, trace.flags_of(operands))
        return [trace.result(first + i, tape.dense(type)) for i, type in enumerate(types)]

    def pull(self, trace: Trace, cotangents: Sequence[Tensor]) -> list[Tensor]:
        return self.stage(trace, PULL, self.inputs, _cast(cotangents, self.types))

    def push(self, trace: Trace, tangents: Sequence[Tensor]) -> list[Tensor]:
        return self.stage(trace, PUSH, self.types, _cast(tangents, self.inputs))


def _cast(vectors: Sequence[Tensor], types: Sequence[Type]) -> list[Tensor]:
    pairs = zip(vectors, types, strict=True)
    return [v if v.dtype == type.dtype else v.to(type.dtype) for v, type in pairs]


def _switched_on(kind: Literal["reverse", "forward"]) -> contextlib.AbstractContextManager[None]:
    """A transform works even where its caller has switched its mode of differentiation off."""
    if kind == "forward":
        return contextlib.nullcontext() if _torch.tangents_are_on() else _torch.set_tangents(True)
    return contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad()


def record(
    trace: Trace,
    api: str,
    kind: Literal["reverse", "forward"],
    f: Callable[[list[Tensor]], Any],
    primals: Sequence[Tensor],
    has_aux: bool,
    lasting: bool = False,
) -> Recorded:
    """Trace `f` on a new variable for each primal."""
    tracked = torch.is_grad_enabled()
    level = trace.open(kind, lasting=lasting)
    try:
        refs, primals = [], [stand_in(primal) for primal in primals]
        for primal in primals:
            value = trace.value_of(primal)
            level.sources.append(trace.record(tape.ALIAS, (value,), trace.flags[value] | level.bit))
            refs.append(Ref(trace, level.sources[-1], trace.ref(primal).meta))
        pairs = zip(refs, primals, strict=True)
        variables = [with_subclass(placeholder(ref), subclass_of(x)) for ref, x in pairs]
        with _switched_on(kind):
            result = f(variables)
        value, aux = arguments.split_aux(api, result, has_aux)
        if api == "grad" and not isinstance(value, Tensor):
            raise RuntimeError(f"grad: Expected f(*args) to return a Tensor, got {type(value)}")
        leaves, spec = arguments.outputs_of(api, value, inexact=kind == "reverse" and api != "grad")
        outputs = [trace.value_of(leaf) for leaf in leaves]
    finally:
        trace.close(level)
    for primal, ref in zip(primals, refs, strict=True):
        if ref.version:
            with torch.no_grad() if kind == "reverse" else contextlib.nullcontext():
                write(trace, trace.ref(primal), ref.value)
    types = [trace.ref(leaf).meta.type for leaf in leaves]
    if (
        kind == "reverse" and not tracked and (trace.levels or trace.differentiable)
    ):  # an outer level must not see it
        value, aux = _torch.tree_map(
            lambda x: (
                trace.result(trace.value_of(x), trace.ref(x).meta) if isinstance(x, Tensor) else x
            ),
            (value, aux),
        )
    inputs = [ref.meta.type for ref in refs]
    changed = {i: ref.value for i, ref in enumerate(refs) if ref.version}
    return Recorded(level.sources, inputs, outputs, types, spec, value, aux, changed)


def record_call(
    trace: Trace, api: str, kind: Any, f: Function, call: Any, argnums: Argnums, has_aux: bool
) -> tuple[Recorded, Any]:
    chosen, replace = arguments.select(call[0], argnums)
    primals, spec = arguments.inputs_of(api, chosen, forward=kind == "forward")
    recorded = record(
        trace, api, kind, lambda xs: f(*replace(unflatten(xs, spec)), **call[1]), primals, has_aux
    )
    return recorded, spec


def _grad(func: Function, argnums: Argnums, has_aux: bool, with_value: bool) -> Function:
    def body(trace: Trace, args: Any, kwargs: Any) -> Any:
        recorded, spec = record_call(
            trace, "grad", "reverse", func, (args, kwargs), argnums, has_aux
        )
        (type,) = recorded.types
        if type.shape:
            raise RuntimeError(
                f"grad: Expected f(*args) to return a scalar Tensor, got tensor with "
                f"{len(type.shape)} dims. Maybe you wanted to use the vjp or jacrev APIs instead?"
            )
        if type.dtype.is_complex:
            raise RuntimeError("grad can be implicitly created only for real scalar outputs")
        blocks = recorded.stage(trace, JACOBIAN, recorded.inputs, forward=False, tiled=False)
        gradient = unflatten(blocks, spec)
        if with_value:
            return gradient, (recorded.value, recorded.aux) if has_aux else recorded.value
        return (gradient, recorded.aux) if has_aux else gradient

    @wraps(func)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return traced(lambda trace: body(trace, args, kwargs))

    return gradient


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function with respect to the arguments `argnums`.

    With `has_aux`, `func` returns `(scalar, aux)` and the result is `(gradient, aux)`.
    """
    return _grad(func, argnums, has_aux, with_value=False)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but gives `(gradient, value)`, or `(gradient, (value, aux))`."""
    return _grad(func, argnums, has_aux, with_value=True)


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> Any:
    """`(func(*primals), its derivative along tangents)`, and `aux` last with `has_aux`.

    With `strict`, an output that does not depend on the primals is an error.
    """
    if not isinstance(primals, tuple):
        raise RuntimeError("jvp: Expected primals to be a tuple, so that f(*primals) is valid.")
    leaves, spec = arguments.inputs_of("jvp", primals, forward=True)
    if not leaves:
        raise RuntimeError("jvp: Expected primals to contain at least one Tensor.")
    vectors = arguments.vectors_for("tangents", tangents, spec, [x.shape for x in leaves])
    if not all(map(arguments.is_inexact, vectors)):
        raise ValueError("jvp: Expected the tangents to be floating point or complex.")

    def body(trace: Trace) -> Any:
        bit = trace.next_bit
        f = lambda xs: func(*unflatten(xs, spec))
        recorded = record(trace, "jvp", "forward", f, leaves, has_aux)
        varied = [trace.flags[value] & bit for value in recorded.outputs]
        if strict and not (all(varied) and all(map(arguments.is_inexact, recorded.types))):
            raise RuntimeError(
                "jvp(f, primals, tangents, strict=True): The output of f is independent of the "
                "inputs. This is not allowed with strict=True."
            )
        changed = {
            i: value
            for i, value in recorded.changed.items()
            if _follows(trace, vectors[i], leaves[i], value)
        }
        outputs, count = [*recorded.outputs, *changed.values()], len(recorded.outputs)
        types = [*recorded.types, *(recorded.inputs[i] for i in changed)]
        pushed = recorded._replace(outputs=outputs, types=types).push(trace, vectors)
        for i, tangent in zip(changed, pushed[count:], strict=True):
            write(trace, trace.ref(vectors[i]), trace.value_of(tangent))
        result = (recorded.value, unflatten(pushed[:count], recorded.spec))
        return (*result, recorded.aux) if has_aux else result

    return traced(body)


def _follows(trace: Trace, tangent: Tensor, primal: Tensor, value: int) -> bool:
    """Whether a tangent changes along with its primal, which has been given a new value.

    As in `torch.func`, that takes a tangent with the primal's layout, which can be written to.
    """
    ref, own = trace.ref(tangent), trace.ref(primal)
    root = ref.root or ref
    if ref.meta is not own.meta or root is (own.root or own):
        return False
    mapped = trace.flags[value] & trace.mapping & ~root.levels
    return not mapped and not (tangent.is_leaf and tangent.requires_grad)


def _jacobian(
    api: str, func: Function, argnums: Argnums, has_aux: bool, chunk: int | None
) -> Function:
    arguments.check_chunk_size(api, chunk)
    forward = api == "jacfwd"

    def body(trace: Trace, args: Any, kwargs: Any) -> Any:
        # Only the outermost mapped axis can be tiled, and a Jacobian's directions are one.
        tiled = not trace.maps and not trace.sweeps
        if tiled and chunk is not None:
            trace.chunk = min(chunk, trace.chunk or chunk)
        kind = "forward" if forward else "reverse"
        trace.sweeps += 1
        try:
            recorded, spec = record_call(trace, api, kind, func, (args, kwargs), argnums, has_aux)
        finally:
            trace.sweeps -= 1
        if any(type.dtype.is_complex for type in recorded.inputs + recorded.types):
            raise RuntimeError(f"{api}: Expected all inputs and outputs to be real, not complex")
        types = [
            (y if forward else x).with_shape(y.shape + x.shape)
            for y in recorded.types
            for x in recorded.inputs
        ]
        swept = recorded.inputs if forward else recorded.types
        many = sum(torch.Size(type.shape).numel() for type in swept) > _UNTILED_DIRECTIONS
        tiled = tiled and (many or chunk is not None)
        blocks = recorded.stage(trace, JACOBIAN, types, forward=forward, tiled=tiled)
        width = len(recorded.inputs)
        rows = [unflatten(blocks[i * width :][:width], spec) for i in range(len(recorded.types))]
        result = unflatten(rows, recorded.spec)
        return (result, recorded.aux) if has_aux else result

    @wraps(func)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        return traced(lambda trace: body(trace, args, kwargs))

    return jacobian


_UNTILED_DIRECTIONS = 2048


def jacrev(
    func: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
) -> Function:
    """The Jacobian as reverse mode defines it: for each output, the output's axes come first.

    The planner may compute it in another way, where that cannot show in the result.
    """
    return _jacobian("jacrev", func, argnums, has_aux, chunk_size)


def jacfwd(
    func: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
    chunk_size: int | None = None,
) -> Function:
    """The Jacobian as forward mode defines it. `randomness` is as for a `vmap` over directions."""
    check_randomness(randomness)

    @wraps(func)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        trace = _torch.state.trace
        trace.directions.append(randomness)
        try:
            return func(*args, **kwargs)
        finally:
            if trace.directions.pop() == "same":
                require_same_draws(trace)

    plain = _jacobian("jacfwd", guarded, argnums, has_aux, chunk_size)
    if randomness != "different":
        return plain
    return wraps(func)(
        lambda *args, **kwargs: _jacfwd_by_columns(func, argnums, has_aux, args, kwargs)
    )


def _jacfwd_by_columns(
    func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    """Each column has its own random draws, so this is a real `vmap` of `jvp`."""
    chosen, replace = arguments.select(args, argnums)
    primals, spec = arguments.inputs_of("jacfwd", chosen, forward=True)
    sizes = [x.numel() for x in primals]
    basis = torch.eye(sum(sizes), device=primals[0].device).split(sizes, 1)
    tangents = tuple(
        e.to(x.dtype).reshape(-1, *x.shape) for e, x in zip(basis, primals, strict=True)
    )

    def column(*vectors: Tensor) -> Any:
        f = lambda *xs: func(*replace(unflatten(xs, spec)), **kwargs)
        return jvp(f, tuple(primals), vectors, has_aux=has_aux)[1:]

    def blocks(columns: Tensor) -> Any:
        pieces = zip(columns.movedim(0, -1).split(sizes, -1), primals, strict=True)
        return unflatten([piece.reshape(piece.shape[:-1] + x.shape) for piece, x in pieces], spec)

    columns, *aux = vmap(column, randomness="different")(*tangents)
    leaves, out_spec = flatten(columns)
    result = unflatten([blocks(leaf) for leaf in leaves], out_spec)
    return (result, _torch.tree_map(lambda x: x[0], aux[0])) if has_aux else result


def hessian(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """`jacfwd(jacrev(func))`. Only the entries that the surrounding transform uses are computed."""
    inner = jacrev(func, argnums, has_aux=has_aux)
    return jacfwd(inner, argnums, has_aux, chunk_size=chunk_size)
