"""The LU factorisation, and the solves and inverses that rest on it.

`SOLVE` and `INVERSE` take a matrix with its factors. Their kernels read only the factors, and their
derivatives pass only through the matrix, so every order and every tangent shares one factorisation.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Tangents, Type, axis_rules
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.linalg.triangular import divide_triangular, solve_triangular, status_type
from jetfold._lowerings.registry import aten, lowering


def _permutation_kernel(pivots: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    shape = (*pivots.shape[:-1], size, pivots.shape[-1])
    unread = pivots.new_zeros((), dtype=dtype).expand(shape)
    return torch.lu_unpack(unread, pivots.contiguous(), unpack_data=False)[0]


PERMUTATION = m.matrix_primitive(
    "permutation",
    lambda pivots, size, dtype: Type((*pivots.shape[:-1], size, size), dtype, pivots.device),
    _permutation_kernel,
    axes=axis_rules.leading(1),
)
"""The matrix P of A = P L U."""


def _permutation(packed: Node, pivots: Node) -> Node:
    return PERMUTATION(pivots, size=packed.shape[-2], dtype=packed.dtype)


def _factor_jvp(node: Node, tangents: Tangents) -> Tangents:
    """In the leading square, L⁻¹ Pᵀ dA U⁻¹ is the strictly lower L⁻¹ dL plus the upper dU U⁻¹."""
    packed, (da,) = node[0], tangents
    assert da is not None
    rows, columns = packed.shape[-2:]
    axis, size = -2 if rows > columns else -1, min(rows, columns)
    square, rest = m.split(packed, axis, size)
    d_square, d_rest = m.split(p.matmul(p.swap(_permutation(packed, node[1])), da), axis, size)
    half = solve_triangular(square, d_square, upper=False, unit=True)
    # The strictly lower part has no entry in the last column, so the last pivot may be zero.
    count = max(size - 1, 0)
    leading = p.narrow(p.narrow(square, -1, 0, count), -2, 0, count)
    mixed = divide_triangular(p.narrow(half, -1, 0, count), leading, upper=True)
    below = p.embed(m.triangle(mixed, upper=False, strict=True), -1, 0, size)
    d_lower = p.matmul(m.unit_lower(square), below)
    d_upper = m.triangle(half - p.matmul(below, m.triangle(square, upper=True)), upper=True)
    if rows > columns:
        d_rest = divide_triangular(d_rest - p.matmul(rest, d_upper), square, upper=True)
    elif rows < columns:
        d_rest = solve_triangular(square, d_rest - p.matmul(d_lower, rest), upper=False, unit=True)
    return [p.concat([d_lower + d_upper, d_rest], axis), None, None]


def _factor_types(a: Node, pivot: bool) -> list[Type]:
    status = status_type(a)
    return [a.type, status.with_shape((*status.shape, min(a.shape[-2:]))), status]


LU_FACTOR = m.matrix_primitive(
    "lu_factor", _factor_types, torch.linalg.lu_factor_ex, jvp=_factor_jvp, flops=m.cubic(2 / 3)
)


def factored(a: Node) -> tuple[Node, Node, Node]:
    """A matrix, its packed factors and its pivots."""
    factors = LU_FACTOR(a, pivot=True)
    return a, factors[0], factors[1]


def _solve_kernel(a: Tensor, packed: Tensor, pivots: Tensor, b: Tensor, adjoint: bool) -> Tensor:
    return m.by_columns(partial(torch.linalg.lu_solve, adjoint=adjoint), [packed, pivots], b)


def _solve_jvp(x: Node, tangents: Tangents) -> Node | None:
    """dX = A⁻¹ (dB - dA X)."""
    da, _, _, change = tangents
    if da is not None:
        change = p.add_all([change, -p.matmul(m.adjoint(da) if x.params["adjoint"] else da, x)])
    return None if change is None else SOLVE(*x.args[:3], change, **x.params)


def _solve_pullback(x: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    a, b, adjoint = x.args[0], x.args[3], x.params["adjoint"]
    back = SOLVE(*x.args[:3], cotangent, adjoint=not adjoint)
    left, right = (x, back) if adjoint else (back, x)
    return [
        -m.summed_outer(left, right, a.shape) if wanted[0] else None,
        None,
        None,
        p.unbroadcast(back, b.shape) if wanted[3] else None,
    ]


SOLVE = m.matrix_primitive(
    "solve",
    m.last_type,
    _solve_kernel,
    jvp=_solve_jvp,
    pullback=_solve_pullback,
    flops=m.solve_flops(2),
)


def solve(a: Node, packed: Node, pivots: Node, b: Node, left: bool = True) -> Node:
    """A⁻¹ B, or else B A⁻¹."""
    extra = (1,) * (b.ndim - a.ndim)
    matrix = [p.reshape(x, extra + x.shape) for x in (a, packed, pivots)]
    b = p.align(b, max(a.ndim, b.ndim))
    if left:
        return SOLVE(*matrix, b, adjoint=False)
    return m.adjoint(SOLVE(*matrix, m.adjoint(b), adjoint=True))


def solve_system(a: Node, packed: Node, pivots: Node, b: Node, left: bool) -> Node:
    """As `torch.linalg.solve`, which takes vectors too."""
    if m.is_vector(a, b):
        return p.squeeze(solve(a, packed, pivots, p.unsqueeze(b, -1)), -1)
    return solve(a, packed, pivots, b, left)


def inverse_kernel(a: Tensor, packed: Tensor, pivots: Tensor) -> Tensor:
    identity = torch.eye(packed.shape[-1], dtype=packed.dtype, device=packed.device)
    return m.by_columns(torch.linalg.lu_solve, [packed, pivots], identity.expand(packed.shape))


def _inverse_jvp(y: Node, tangents: Tangents) -> Node | None:
    return None if tangents[0] is None else -p.matmul(p.matmul(y, tangents[0]), y)


INVERSE = m.matrix_primitive(
    "matrix_inverse", lambda a, *_: a.type, inverse_kernel, jvp=_inverse_jvp, flops=m.cubic(2)
)


def inverse(a: Node) -> Node:
    return INVERSE(*factored(a))


@lowering(aten.linalg_inv_ex)
def _inv_ex(a: Node, *, check_errors: bool) -> tuple[Node, Node]:
    return inverse(a), LU_FACTOR(a, pivot=True)[2]


@lowering(aten.linalg_solve_ex)
def _solve_ex(a: Node, b: Node, *, left: bool, check_errors: bool) -> tuple[Node, Node]:
    return solve_system(*factored(a), b, left), LU_FACTOR(a, pivot=True)[2]


@lowering(aten.linalg_lu_factor_ex)
def _lu_factor_ex(a: Node, *, pivot: bool, check_errors: bool) -> tuple[Node, ...]:
    return tuple(LU_FACTOR(a, pivot=pivot).unpack())


@lowering(aten.lu_unpack)
def _lu_unpack(packed: Node, pivots: Node, data: bool, permutation: bool) -> tuple[Node, ...]:
    size, empty = min(packed.shape[-2:]), p.zeros(packed.type.with_shape((0,)))
    return (
        _permutation(packed, pivots) if permutation else empty,
        m.unit_lower(p.narrow(packed, -1, 0, size)) if data else empty,
        m.triangle(p.narrow(packed, -2, 0, size), upper=True) if data else empty,
    )


@lowering(aten.linalg_lu)
def _lu(a: Node, *, pivot: bool) -> tuple[Node, ...]:
    packed, pivots, _ = LU_FACTOR(a, pivot=pivot).unpack()
    return _lu_unpack(packed, pivots, True, pivot)


@lowering(aten.linalg_lu_solve)
def _lu_solve(packed: Node, pivots: Node, b: Node, *, left: bool, adjoint: bool) -> Node:
    """Here the factors are the variables, so the solve is spelt out."""
    if not left:
        return m.adjoint(_lu_solve(packed, pivots, m.adjoint(b), left=True, adjoint=not adjoint))
    permutation = _permutation(packed, pivots)
    if adjoint:
        half = solve_triangular(m.adjoint(packed), b, upper=False)
        return p.matmul(permutation, solve_triangular(m.adjoint(packed), half, True, unit=True))
    half = solve_triangular(packed, p.matmul(p.swap(permutation), b), upper=False, unit=True)
    return solve_triangular(packed, half, upper=True)
