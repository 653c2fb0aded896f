"""Our own transforms, for users' derivative rules, and for code that calls `torch.func`'s."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import select
from jetfold._api.closures import vjp
from jetfold._api.derivatives import grad_and_value, jvp
from jetfold._api.mapping import vmap
from jetfold._autodiff.absence import absent, is_absent
from jetfold._autodiff.opaque import Flags, Function
from jetfold._caches.programs import traced
from jetfold._errors import UnsupportedError
from jetfold._tracing.intercept.fallback import loop
from jetfold._tracing.random.chunked_rng import generator_state
from jetfold._tracing.random.draws import DrawInRuleError, draw_in_rule
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.autograd import upstream
from jetfold._tracing.user_rules.rules import Rule, state_of


def _marked(tensors: Sequence[Tensor], absences: Sequence[bool]) -> list[Tensor]:
    """A transform makes new tensors of its arguments and results, which lack their marks."""
    return [absent(x) if flag else x for x, flag in zip(tensors, absences, strict=True)]


def _generators(xs: Sequence[Tensor]) -> Tensor:
    """The states of the default generators that a function of these tensors may draw from."""
    devices = dict.fromkeys([torch.device("cpu"), *(x.device for x in xs)])
    return torch.cat([generator_state(device) for device in devices])


class Transforms:
    traced = staticmethod(traced)

    def vjp(self, f: Function, xs: Sequence[Tensor], cts: Sequence[Tensor]) -> list[Tensor]:
        unused: list[bool] = []

        def watched(*variables: Tensor) -> list[Tensor]:
            trace = _torch.state.trace
            inputs = [trace.value_of(x) for x in variables]
            results = list(f(*_marked(variables, list(map(is_absent, xs)))))
            pairs = zip(results, cts, strict=True)
            outputs = [trace.value_of(y) for y, ct in pairs if not is_absent(ct)]
            reached = upstream(trace, outputs, min(inputs))
            unused.extend(value not in reached for value in inputs)
            return results

        return _marked(traced(lambda _: vjp(watched, *xs)[1](list(cts))), unused)

    def jvp(self, f: Function, xs: Sequence[Tensor], ts: Sequence[Tensor]) -> list[Tensor]:
        def body(_: Trace) -> object:
            # The tangents are copied, since `jvp` changes them if the rule changes its arguments.
            return jvp(lambda *ys: list(f(*ys)), tuple(xs), tuple(t.clone() for t in ts))[1]

        return list(traced(body))

    def vmap(self, f: Function, xs: Sequence[Tensor], mapped: Flags) -> list[Tensor]:
        """`xs[0]` is the rule's handle."""
        absences: list[bool] = []
        same_draws = (state := state_of(xs[0])) is not None and state.same_draws

        def watched(*samples: Tensor) -> Sequence[Tensor]:
            before = _generators(xs) if same_draws and not _torch.is_tracing() else None
            if same_draws and before is None:
                _torch.state.trace.levels[-1].randomness = "refused"
            results = f(*_marked(samples, list(map(is_absent, xs))))
            if before is not None and not torch.equal(before, _generators(xs)):
                raise draw_in_rule()
            flags = map(is_absent, results)
            absences[:] = list(map(operator.and_, flags, absences) if absences else flags)
            return results

        try:
            in_dims = tuple(0 if m else None for m in mapped)
            results = vmap(watched, in_dims, randomness="different")(*xs)
        except UnsupportedError as error:  # the rule uses NumPy, reads values or calls `backward`
            if _torch.is_tracing() or isinstance(error, DrawInRuleError):
                raise
            results = loop(watched, xs, mapped)
        return _marked(results, absences)


def _func_vmap(
    f: Any, in_dims: Any, out_dims: Any, randomness: str, chunk: Any, /, *args: Any, **kwargs: Any
) -> object:
    return vmap(f, in_dims, out_dims, randomness, chunk_size=chunk)(*args, **kwargs)


def _func_grad(f: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> object:
    return grad_and_value(f, argnums, has_aux)(*args, **kwargs)


def _of_chosen(f: Any, primals: Any, argnums: Any) -> tuple[Any, Any]:
    """A function of the arguments `argnums` alone, and those arguments."""
    if argnums is None:
        return f, primals
    chosen, replace = select(primals, (argnums,) if isinstance(argnums, int) else argnums)
    return lambda *xs: f(*replace(xs)), chosen


def _func_vjp(f: object, *primals: object, argnums: object = None, has_aux: bool = False) -> object:
    restricted, chosen = _of_chosen(f, primals, argnums)
    value, pullback, *aux = vjp(restricted, *chosen, has_aux=has_aux)
    if isinstance(argnums, int):
        return value, lambda *args, **kwargs: pullback(*args, **kwargs)[0], *aux
    return value, pullback, *aux


def _func_jvp(f: Any, primals: Any, tangents: Any, argnums: Any, **options: Any) -> object:
    return jvp(*_of_chosen(f, primals, argnums), tangents, **options)


def install() -> None:
    """The tracer lies below the public transforms, so it cannot import them."""
    Rule.engine = Transforms()
    _torch.patched.transforms = (_func_vmap, _func_grad, _func_vjp, _func_jvp)
