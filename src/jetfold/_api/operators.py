"""Thin conveniences. The planner does their work, so writing one out by hand costs the same."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from jetfold import _torch
from jetfold._api import arguments
from jetfold._api.arguments import Argnums, Function, wraps
from jetfold._api.closures import vjp
from jetfold._api.derivatives import grad_and_value, hessian, jacfwd, jvp
from jetfold._caches.programs import traced
from jetfold._tracing.session import flatten, unflatten


def _by_variable(
    f: Function, argnums: Argnums, has_aux: bool, combine: Callable[..., Any]
) -> Function:
    """Apply an operator to each chosen tensor. `combine` gets the function of those alone."""

    def body(args: Any, kwargs: Any) -> Any:
        chosen, replace = arguments.select(args, argnums)
        primals, spec = arguments.inputs_of("jetfold", chosen)
        call = lambda *xs: f(*replace(unflatten(xs, spec)), **kwargs)
        return combine(call, primals, spec)

    return wraps(f)(lambda *args, **kwargs: traced(lambda _: body(args, kwargs)))


def _diagonal(block: Tensor, x: Tensor) -> Tensor:
    lead = block.shape[: block.dim() - 2 * x.dim()]
    return block.reshape(*lead, x.numel(), x.numel()).diagonal(0, -2, -1)


def _diagonals(f: Function, argnums: Argnums, has_aux: bool, finish: Any) -> Function:
    def combine(call: Function, primals: list[Tensor], spec: Any) -> Any:
        count = len(primals)
        result = hessian(call, tuple(range(count)), has_aux=has_aux)(*primals)
        tree, aux = result if has_aux else (result, None)
        blocks, out_spec = _torch.tree_flatten(tree)
        per_output = [
            finish(
                [_diagonal(blocks[start + i * (count + 1)], x) for i, x in enumerate(primals)],
                primals,
                spec,
            )
            for start in range(0, len(blocks), count * count)
        ]
        # Each output's blocks were a tuple of tuples; one result now stands in their place.
        marks = _torch.tree_unflatten(
            [_Mark(i // (count * count)) for i in range(len(blocks))], out_spec
        )
        is_blocks = lambda x: (
            isinstance(x, tuple)
            and bool(x)
            and all(isinstance(row, tuple) and bool(row) and isinstance(row[0], _Mark) for row in x)
        )
        tree = _torch.tree_map(lambda rows: per_output[rows[0][0].index], marks, is_leaf=is_blocks)
        return (tree, aux) if has_aux else tree

    return _by_variable(f, argnums, has_aux, combine)


class _Mark:
    def __init__(self, index: int) -> None:
        self.index = index


def hessian_diagonal(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The second derivatives by each entry of the arguments, shaped like the Jacobian."""

    def finish(diagonals: list[Tensor], primals: list[Tensor], spec: Any) -> Any:
        pairs = zip(diagonals, primals, strict=True)
        return unflatten([d.reshape(d.shape[:-1] + x.shape) for d, x in pairs], spec)

    return _diagonals(f, argnums, has_aux, finish)


def laplacian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The sum of the second derivatives by all entries of the arguments, shaped like the output."""

    def finish(diagonals: list[Tensor], *_: Any) -> Tensor:
        return sum((d.sum(-1) for d in diagonals[1:]), diagonals[0].sum(-1))

    return _diagonals(f, argnums, has_aux, finish)


def divergence(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The trace of the Jacobian of a field, whose output mirrors the chosen arguments.

    An output may have more axes in front, as a stress tensor does; the result keeps them.
    """

    def combine(call: Function, primals: list[Tensor], spec: Any) -> Any:
        count = len(primals)
        result = jacfwd(call, tuple(range(count)), has_aux)(*primals)
        tree, aux = result if has_aux else (result, None)
        blocks = flatten(tree)[0]
        own = blocks[:: count + 1]
        if len(blocks) != count * count or any(
            block.shape[block.dim() - 2 * x.dim() :] != x.shape * 2
            for block, x in zip(own, primals, strict=True)
        ):
            raise RuntimeError(
                "divergence: f must return one tensor for each chosen argument, ending in its shape"
            )
        traces = [_diagonal(block, x).sum(-1) for block, x in zip(own, primals, strict=True)]
        total = sum(traces[1:], traces[0])
        return (total, aux) if has_aux else total

    return _by_variable(f, argnums, has_aux, combine)


def _gradient_and_value(f: Function, primals: Any) -> Function:
    if not isinstance(primals, tuple):
        raise RuntimeError("Expected primals to be a tuple, so that f(*primals) is valid.")
    return grad_and_value(f, tuple(range(len(primals))))


def hvp(f: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """`(f(*primals), H @ tangents)` for a scalar function, by forward over reverse mode."""
    _, product, value = jvp(_gradient_and_value(f, primals), primals, tangents, has_aux=True)
    return value, product


def vhp(f: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """`(f(*primals), tangents @ H)` for a scalar function, by reverse over reverse mode."""
    gradient = _gradient_and_value(f, primals)

    def body(_: Any) -> tuple[Any, Any]:
        _, pullback, value = vjp(gradient, *primals, has_aux=True)
        return value, pullback(tangents)

    result: tuple[Any, Any] = traced(body)
    return result


def functionalize(func: Function, *, remove: str = "mutations") -> Function:
    """`func` without mutations: those of its arguments become one `copy_` each, at the end.

    Every jetfold transform does this, so it is only ever needed on its own.
    """
    if remove not in ("mutations", "mutations_and_views"):
        raise RuntimeError(
            f"functionalize: remove must be 'mutations' or 'mutations_and_views', not {remove!r}"
        )
    return wraps(func)(lambda *args, **kwargs: traced(lambda _: func(*args, **kwargs)))
