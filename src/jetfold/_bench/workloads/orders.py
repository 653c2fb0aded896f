"""More of the family `operators`: a derivative of high order, and one in many dimensions."""

import itertools

import torch
from torch import Tensor

from jetfold._bench.workloads.equations import Array, Field, Library, Operator, gradient_of
from jetfold._bench.workloads.operators import Problem, operator_workload

ORDER = 8
RANK = 5


def _high_order(F: Library, f: Field, x: Array) -> tuple[Array, ...]:
    def derivative(t: Array) -> Array:
        return f(t[None])[0]

    found: Field = derivative
    for _ in range(ORDER):
        found = F.jacrev(found)
    return (found(x[0]),)


def _high_order_by_autograd(y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    for _ in range(ORDER):
        y = gradient_of(y, x)
    return (y[:, 0],)


def _sigma(x: Array) -> Array:
    """A diffusion matrix with `RANK` columns, at one point or at many."""
    return 1 / (1 + (x[..., :, None] - x[..., None, :RANK]) ** 2)


def _fokker_planck(F: Library, f: Field, x: Array) -> tuple[Array, ...]:
    """The generator of dX = -X dt + σ(X) dW."""
    sigma = _sigma(x)
    return ((sigma @ sigma.T @ F.hessian(f)(x)[0]).trace() / 2 - x @ F.jacrev(f)(x)[0],)


def _fokker_planck_by_autograd(y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    slope, columns = gradient_of(y, x), _sigma(x.detach()).unbind(2)
    curvatures = torch.stack([gradient_of(slope * v, x) * v for v in columns]).sum(0)
    return ((curvatures / 2 - x * slope).sum(1),)


HIGH_ORDER = Operator(_high_order, _high_order_by_autograd, lambda n, m: 1 + ORDER)
FOKKER_PLANCK = Operator(_fokker_planck, _fokker_planck_by_autograd, lambda n, m: 2 + RANK)

PROBLEMS = {
    "order_8": Problem(HIGH_ORDER, (1, *(128,) * 4, 1), "tanh", 2_000),
    "fokker_planck": Problem(FOKKER_PLANCK, (50, *(128,) * 4, 1), "tanh", 1_000),
}

WORKLOADS = tuple(itertools.starmap(operator_workload, PROBLEMS.items()))
