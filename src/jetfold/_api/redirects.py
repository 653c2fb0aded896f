"""Our own transforms, for users' derivative rules, and for code that calls `torch.func`'s."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import select
from jetfold._api.closures import vjp
from jetfold._api.derivatives import grad_and_value, jvp
from jetfold._api.mapping import vmap
from jetfold._autodiff.opaque import Flags, Function
from jetfold._caches.programs import traced
from jetfold._errors import UnsupportedError
from jetfold._tracing.intercept.fallback import loop
from jetfold._tracing.user_rules.rules import Rule


class Transforms:
    def vjp(self, f: Function, xs: Sequence[Tensor], cts: Sequence[Tensor]) -> Any:
        return traced(lambda _: vjp(lambda *ys: list(f(*ys)), *xs)[1](list(cts)))

    def jvp(self, f: Function, xs: Sequence[Tensor], ts: Sequence[Tensor]) -> Any:
        return jvp(lambda *ys: list(f(*ys)), tuple(xs), tuple(ts))[1]

    def vmap(self, f: Function, xs: Sequence[Tensor], mapped: Flags) -> Any:
        try:
            return vmap(f, tuple(0 if m else None for m in mapped), randomness="different")(*xs)
        except UnsupportedError:  # the rule uses NumPy, branches on values or calls `backward`
            if _torch.is_tracing():
                raise
            return loop(f, xs, mapped)


def _func_vmap(
    f: Any, in_dims: Any, out_dims: Any, randomness: str, chunk: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return vmap(f, in_dims, out_dims, randomness, chunk_size=chunk)(*args, **kwargs)


def _func_grad(f: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    return grad_and_value(f, argnums, has_aux)(*args, **kwargs)


def _of_chosen(f: Any, primals: Any, argnums: Any) -> tuple[Any, Any]:
    """A function of the arguments `argnums` alone, and those arguments."""
    if argnums is None:
        return f, primals
    chosen, replace = select(primals, (argnums,) if isinstance(argnums, int) else argnums)
    return lambda *xs: f(*replace(xs)), chosen


def _func_vjp(f: Any, *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    restricted, chosen = _of_chosen(f, primals, argnums)
    value, pullback, *aux = vjp(restricted, *chosen, has_aux=has_aux)
    if isinstance(argnums, int):
        return value, lambda *args, **kwargs: pullback(*args, **kwargs)[0], *aux
    return value, pullback, *aux


def _func_jvp(f: Any, primals: Any, tangents: Any, argnums: Any, **options: Any) -> Any:
    return jvp(*_of_chosen(f, primals, argnums), tangents, **options)


def install() -> None:
    """The tracer lies below the public transforms, so it cannot import them."""
    Rule.engine = Transforms()
    _torch.patched.transforms = (_func_vmap, _func_grad, _func_vjp, _func_jvp)
