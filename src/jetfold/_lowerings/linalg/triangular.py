"""Triangular solves, and the Cholesky factorisation."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Tangents, Type
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.registry import aten, lowering


def _solve_kernel(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    solver = partial(torch.linalg.solve_triangular, upper=upper, unitriangular=unit)
    return m.by_columns(solver, [a], b).resolve_conj()


def _solve_jvp(x: Node, tangents: Tangents) -> Node:
    """dX = A⁻¹ (dB - dA X), for the part of dA that the kernel reads."""
    (da, db), upper, unit = tangents, x.params["upper"], x.params["unit"]
    change = p.add_all([db, None if da is None else -p.matmul(m.triangle(da, upper, unit), x)])
    assert change is not None
    return solve_triangular(x.args[0], change, upper, unit)


def _solve_pullback(x: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    (a, b), upper, unit = x.args, x.params["upper"], x.params["unit"]
    back = solve_triangular(m.adjoint(a), cotangent, not upper, unit)
    return [
        -m.triangle(m.summed_outer(back, x, a.shape), upper, unit) if wanted[0] else None,
        p.unbroadcast(back, b.shape) if wanted[1] else None,
    ]


SOLVE_TRIANGULAR = m.matrix_primitive(
    "solve_triangular",
    m.last_type,
    _solve_kernel,
    jvp=_solve_jvp,
    pullback=_solve_pullback,
    flops=m.solve_flops(1),
)


def solve_triangular(a: Node, b: Node, upper: bool, unit: bool = False) -> Node:
    """A⁻¹ B. Only one triangle of A is read, and with `unit` its diagonal counts as ones."""
    rank = max(a.ndim, b.ndim)
    return SOLVE_TRIANGULAR(p.align(a, rank), p.align(b, rank), upper=upper, unit=unit)


def divide_triangular(b: Node, a: Node, upper: bool, unit: bool = False) -> Node:
    """B A⁻¹."""
    return p.swap(solve_triangular(p.swap(a), p.swap(b), not upper, unit))


@lowering(aten.linalg_solve_triangular)
def _solve_triangular(a: Node, b: Node, *, upper: bool, left: bool, unitriangular: bool) -> Node:
    if left:
        return solve_triangular(a, b, upper, unitriangular)
    return divide_triangular(b, a, upper, unitriangular)


@lowering(aten.triangular_solve)
def _triangular_solve(
    b: Node, a: Node, upper: bool, transpose: bool, unit: bool
) -> tuple[Node, Node]:
    x = solve_triangular(p.swap(a) if transpose else a, b, upper != transpose, unit)
    return x, p.broadcast(a, x.shape[:-2] + a.shape[-2:])


def status_type(a: Node) -> Type:
    """LAPACK's `info`, for each matrix."""
    return Type(a.shape[:-2], torch.int32, a.device)


def _cholesky_jvp(node: Node, tangents: Tangents) -> Tangents:
    """dL = L Φ(L⁻¹ dA L⁻ᴴ), where Φ keeps the lower triangle and half of the diagonal.

    The argument is Hermitian, so only that part of its tangent counts, and gradients are Hermitian.
    """
    factor, (da,) = node[0], tangents
    assert da is not None
    half = solve_triangular(factor, m.hermitian_part(da), upper=False)
    whitened = solve_triangular(factor, m.adjoint(half), upper=False)
    ones = p.full(1, factor.type.with_shape(factor.shape[-2:]))
    weights = m.triangle(ones, upper=False) - m.identity_like(factor) * 0.5
    return [p.matmul(factor, whitened * weights), None]


CHOLESKY = m.matrix_primitive(
    "cholesky",
    lambda a: [a.type, status_type(a)],
    torch.linalg.cholesky_ex,
    jvp=_cholesky_jvp,
    flops=m.cubic(1 / 3),
)


@lowering(aten.linalg_cholesky_ex)
def _cholesky_ex(a: Node, *, upper: bool, check_errors: bool) -> tuple[Node, Node]:
    factor, info = CHOLESKY(m.adjoint(a) if upper else a).unpack()
    return m.adjoint(factor) if upper else factor, info


@lowering(aten.cholesky_solve)
def _cholesky_solve(b: Node, factor: Node, upper: bool) -> Node:
    lower = m.adjoint(factor) if upper else factor
    return solve_triangular(m.adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)


@lowering(aten.cholesky_inverse)
def _cholesky_inverse(factor: Node, upper: bool) -> Node:
    lower = m.adjoint(factor) if upper else factor
    inverse = solve_triangular(lower, m.identity_like(lower), upper=False)
    return p.matmul(m.adjoint(inverse), inverse)
