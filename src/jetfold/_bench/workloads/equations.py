"""Differential operators of a network, written the plain way for any library with JAX's transforms.

An operator takes the library, the network and one point, and returns a tuple of arrays. Beside each
is the same thing on a whole batch by `torch.autograd.grad`, as physics libraries write it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

VISCOSITY = 0.01

Array: TypeAlias = Any  # PyTorch's or JAX's, and JAX need not be installed
Field: TypeAlias = Callable[[Array], Array]


class Library(NamedTuple):
    jacfwd: Callable[..., Field]
    jacrev: Callable[..., Field]
    hessian: Callable[[Field], Field]
    own_laplacian: Callable[[Field], Field] | None = None

    def laplacian(self, f: Field) -> Field:
        if self.own_laplacian is not None:
            return self.own_laplacian(f)
        return lambda x: self.hessian(f)(x).trace()


@dataclass(frozen=True)
class Operator:
    """`vectors(n, m)` is how many vectors the best known plan sends through a layer, per point."""

    at_point: Callable[[Library, Field, Array], tuple[Array, ...]]
    by_autograd: Callable[[Tensor, Tensor], tuple[Tensor, ...]]
    vectors: Callable[[int, int], int]
    is_laplacian: bool = False


def gradient_of(values: Tensor, x: Tensor) -> Tensor:
    """The gradient at each point, which a sum gives because points do not interact."""
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def _divergence(field: Tensor, x: Tensor) -> Tensor:
    terms = [gradient_of(component, x)[:, i] for i, component in enumerate(field.unbind(1))]
    return torch.stack(terms).sum(0)


def _hessian(F: Library, f: Field, x: Array) -> tuple[Array, ...]:
    def predict(x: Array) -> tuple[Array, Array]:
        y = f(x)
        return y, y

    return tuple(F.jacfwd(F.jacrev(predict, has_aux=True), has_aux=True)(x))


def _hessian_by_autograd(y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    rows = [gradient_of(slope, x) for out in y.unbind(1) for slope in gradient_of(out, x).unbind(1)]
    return torch.stack(rows, 1).unflatten(1, (y.shape[1], x.shape[1])), y


def _navier_stokes(F: Library, f: Field, x: Array) -> tuple[Array, ...]:
    """Steady flow in the plane, f = (u, v, p): (u·∇)u + ∇p - ν Δu, and ∇·u."""
    flow, slope, curvature = f(x), F.jacrev(f)(x), F.hessian(f)(x)

    def momentum(i: int) -> Array:
        advection = flow[0] * slope[i, 0] + flow[1] * slope[i, 1]
        return advection + slope[2, i] - VISCOSITY * (curvature[i, 0, 0] + curvature[i, 1, 1])

    return momentum(0), momentum(1), slope[0, 0] + slope[1, 1]


def _navier_stokes_by_autograd(y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    u, v, p = y.unbind(1)
    du, dv, dp = gradient_of(u, x), gradient_of(v, x), gradient_of(p, x)
    return (
        u * du[:, 0] + v * du[:, 1] + dp[:, 0] - VISCOSITY * _divergence(du, x),
        u * dv[:, 0] + v * dv[:, 1] + dp[:, 1] - VISCOSITY * _divergence(dv, x),
        du[:, 0] + dv[:, 1],
    )


def _burgers(F: Library, f: Field, x: Array) -> tuple[Array, ...]:
    """At the point (x, t): u_t + u u_x - ν u_xx."""
    slope = F.jacrev(f)(x)
    return (slope[0, 1] + f(x)[0] * slope[0, 0] - VISCOSITY * F.hessian(f)(x)[0, 0, 0],)


def _burgers_by_autograd(y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    u_x, u_t = gradient_of(y, x).unbind(1)
    return (u_t + y[:, 0] * u_x - VISCOSITY * gradient_of(u_x, x)[:, 0],)


def _laplacian_by_autograd(y: Tensor, x: Tensor) -> Tensor:
    return _divergence(gradient_of(y, x), x)


def _pairs(n: int) -> int:
    return n * (n + 1) // 2


HESSIAN = Operator(_hessian, _hessian_by_autograd, lambda n, m: 1 + n + min(_pairs(n), m))
NAVIER_STOKES = Operator(_navier_stokes, _navier_stokes_by_autograd, lambda n, m: 2 + n)
BURGERS = Operator(_burgers, _burgers_by_autograd, lambda n, m: 1 + n)
LAPLACIAN = Operator(
    lambda F, f, x: (F.laplacian(lambda x: f(x)[0])(x),),
    lambda y, x: (_laplacian_by_autograd(y, x),),
    lambda n, m: 2 + n,
    is_laplacian=True,
)
BILAPLACIAN = Operator(
    lambda F, f, x: (F.laplacian(F.laplacian(lambda x: f(x)[0]))(x),),
    lambda y, x: (_laplacian_by_autograd(_laplacian_by_autograd(y, x), x),),
    lambda n, m: 2 + 2 * n + _pairs(n),
    is_laplacian=True,
)
