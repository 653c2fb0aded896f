"""Thin conveniences. The planner does their work, so writing one out by hand costs the same."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold._api import arguments
from jetfold._api.arguments import Argnums, Function, wraps
from jetfold._api.closures import vjp
from jetfold._api.derivatives import grad_and_value, hessian, jacfwd, jvp
from jetfold._caches.programs import traced
from jetfold._tracing.session import unflatten
from jetfold._tracing.trace import Trace

_MOST_VARIABLES = 8
"""A Hessian has a block for each pair of variables, so more tensors than this become one vector."""


class _Field:
    """The user's function of some tensors, as one from a few real variables to real outputs.

    A complex output counts as its two parts, along a new first axis. That is all that a derivative
    by real variables needs, since it is linear.
    """

    def __init__(self, f: Callable[[Sequence[Tensor]], Any], primals: list[Tensor]) -> None:
        """`f` gives its value and its `aux`."""
        self.f, self.primals = f, primals
        self.joined = len(primals) > _MOST_VARIABLES and not any(x.is_complex() for x in primals)
        self.starts = list(itertools.accumulate((x.numel() for x in primals), initial=0))
        self.variables = primals
        if self.joined:
            self.variables = [torch.cat([x.reshape(-1).to(primals[0].device) for x in primals])]
        self.argnums = tuple(range(len(self.variables)))

    def __call__(self, *variables: Tensor) -> tuple[list[Tensor], Any]:
        value, aux = self.f(self.tensors(variables))
        outputs, self.spec = arguments.outputs_of("jacrev", value, inexact=False)
        self.complex = [y.is_complex() for y in outputs]
        return [torch.stack([y.real, y.imag]) if y.is_complex() else y for y in outputs], aux

    def tensors(self, variables: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.joined:
            return variables
        pieces = zip(self.primals, self.starts, strict=False)
        return [variables[0].narrow(0, i, x.numel()).view(x.shape).to(x) for x, i in pieces]

    def by(self, k: int, blocks: Sequence[Tensor]) -> Tensor:
        """From a block for each variable, the part by the k-th tensor, as one last axis."""
        size = self.primals[k].numel()
        if self.joined:
            return blocks[0].narrow(-1, self.starts[k], size)
        return _flattened(blocks[k], self.primals[k])

    def result(self, i: int, parts: Tensor) -> Tensor:
        """A derivative of the i-th output, complex if that is."""
        return torch.complex(parts[0], parts[1]) if self.complex[i] else parts


def _flattened(block: Tensor, x: Tensor) -> Tensor:
    return block.reshape(*block.shape[: block.dim() - x.dim()], x.numel())


def _operator(
    f: Function, argnums: Argnums, has_aux: bool, apply: Callable[[_Field, Any], tuple[Any, Any]]
) -> Function:
    """`apply(field, spec of the chosen arguments)` gives the operator's value and `aux`."""

    def body(trace: Trace, args: Any, kwargs: Any) -> Any:
        chosen, replace = arguments.select(args, argnums)
        primals, spec = arguments.inputs_of("jetfold", chosen)

        def call(tensors: Sequence[Tensor]) -> tuple[Any, Any]:
            result = f(*replace(unflatten(tensors, spec)), **kwargs)
            return arguments.split_aux("jetfold", result, has_aux)

        field = _Field(call, primals)
        value, aux = apply(field, spec)
        if field.joined and trace.ref(field.variables[0]).version:  # f wrote into its arguments
            with torch.no_grad():
                for x, written in zip(primals, field.tensors(field.variables), strict=True):
                    x.copy_(written)
        return (value, aux) if has_aux else value

    return wraps(f)(lambda *args, **kwargs: traced(lambda trace: body(trace, args, kwargs)))


def _diagonals(field: _Field) -> tuple[list[list[Tensor]], Any]:
    """For each output and variable the Hessian's diagonal, as one last axis; and `aux`."""

    def diagonal(block: Tensor, x: Tensor) -> Tensor:
        lead = block.shape[: block.dim() - 2 * x.dim()]
        return block.reshape(*lead, x.numel(), x.numel()).diagonal(0, -2, -1)

    hessians, aux = hessian(field, field.argnums, has_aux=True)(*field.variables)
    return [[diagonal(h[k][k], x) for k, x in enumerate(field.variables)] for h in hessians], aux


def hessian_diagonal(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The second derivatives by each entry of the arguments, shaped like the Jacobian."""

    def apply(field: _Field, spec: Any) -> tuple[Any, Any]:
        def shaped(i: int, diagonals: list[Tensor], k: int) -> Tensor:
            x = field.primals[k]
            flat = field.by(k, diagonals).to(x) if field.joined else diagonals[k]
            return field.result(i, flat.reshape(flat.shape[:-1] + x.shape))

        found, aux = _diagonals(field)
        rows = [
            unflatten([shaped(i, diagonals, k) for k in range(len(field.primals))], spec)
            for i, diagonals in enumerate(found)
        ]
        return unflatten(rows, field.spec), aux

    return _operator(f, argnums, has_aux, apply)


def _total(diagonals: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, [diagonal.sum(-1) for diagonal in diagonals])


def laplacian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The sum of the second derivatives by all entries of the arguments, shaped like the output."""

    def apply(field: _Field, _: object) -> tuple[Any, Any]:
        found, aux = _diagonals(field)
        totals = [field.result(i, _total(diagonals)) for i, diagonals in enumerate(found)]
        return unflatten(totals, field.spec), aux

    return _operator(f, argnums, has_aux, apply)


def divergence(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The trace of the Jacobian of a field, whose output mirrors the chosen arguments.

    An output may have more axes in front, as a stress tensor does; the result keeps them.
    """
    mismatch = "divergence: f must return one tensor for each chosen argument, ending in its shape"

    def apply(field: _Field, _: object) -> tuple[Any, Any]:
        rows, aux = jacfwd(field, field.argnums, has_aux=True)(*field.variables)
        if len(rows) != len(field.primals):
            raise RuntimeError(mismatch)
        traces = []
        for k, (row, x) in enumerate(zip(rows, field.primals, strict=True)):
            block = field.by(k, row)
            lead = block.dim() - 1 - x.dim()
            if lead < field.complex[k] or block.shape[lead:-1] != x.shape:
                raise RuntimeError(mismatch)
            square = block.reshape(*block.shape[:lead], x.numel(), x.numel())
            traces.append(field.result(k, square.diagonal(0, -2, -1).sum(-1)))
        return functools.reduce(torch.add, traces), aux

    return _operator(f, argnums, has_aux, apply)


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

    def body(_: Trace) -> tuple[Any, Any]:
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
