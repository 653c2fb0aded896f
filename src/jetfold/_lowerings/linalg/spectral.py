"""Eigenvalues and singular values.

The first derivative of the values divides by nothing, so it is finite where they tie. That of the
vectors divides by the gaps and is not masked: a zero in place of 1 / 0 would make a wrong Hessian.
"""

from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Primitive, Tangents, Type
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.linalg.lu import inverse
from jetfold._lowerings.registry import Computed, Kernel, Lowered, aten, decomposition, lowering


def _off_diagonal_ratio(x: Node, denominator: Node) -> Node:
    diagonal = m.on_diagonal(x)
    return x * p.where(diagonal, 0, 1 / p.where(diagonal, 1, denominator))


def _over_gaps(x: Node, values: Node) -> Node:
    """xᵢⱼ / (valuesⱼ - valuesᵢ), with a zero diagonal."""
    return _off_diagonal_ratio(x, p.unsqueeze(values, -2) - p.unsqueeze(values, -1))


def _values_type(a: Node, dtype: torch.dtype) -> Type:
    return Type((*a.shape[:-2], min(a.shape[-2:])), dtype, a.device)


def _nothing(a: Node) -> Node:
    return p.zeros(a.type.with_shape((0,)))


def _values_only(whole: Primitive, part: int, kernel: Kernel, **options: Any) -> Primitive:
    """One part of a decomposition, by a cheaper kernel. Its derivative needs the whole."""

    def jvp(node: Node, tangents: Tangents) -> Lowered:
        assert whole.jvp is not None
        return whole.jvp(whole(*node.args, **node.params, **options), tangents)[part]

    infer = lambda a, **params: whole(a, **params, **options).parts[part]
    return m.matrix_primitive(f"{whole.name}_values", infer, kernel, jvp=jvp, flops=m.cubic(4))


def _eigh_jvp(node: Node, tangents: Tangents) -> Tangents:
    """With M = Vᴴ dA V, dλ is the diagonal of M, and dV = V (M / gaps). Gradients are Hermitian."""
    (values, vectors), (da,) = node.unpack(), tangents
    assert da is not None
    moved = p.matmul(m.hermitian_part(da), vectors)
    rotation = _over_gaps(p.matmul(m.adjoint(vectors), moved), values)
    return [m.real(m.column_products(vectors, moved)), p.matmul(vectors, rotation)]


EIGH = m.matrix_primitive(
    "eigh",
    lambda a, UPLO: [_values_type(a, a.dtype.to_real()), a.type],
    torch.linalg.eigh,
    jvp=_eigh_jvp,
    flops=m.cubic(9),
)
EIGVALSH = _values_only(EIGH, 0, torch.linalg.eigvalsh)


@lowering(aten._linalg_eigh)
def _eigh(a: Node, triangle: str, vectors: bool) -> tuple[Node, ...]:
    if vectors:
        return tuple(EIGH(a, UPLO=triangle).unpack())
    return EIGVALSH(a, UPLO=triangle), _nothing(a)


def _eig_jvp(node: Node, tangents: Tangents) -> Tangents:
    """As for `eigh`, with M = V⁻¹ dA V. The vectors then keep their unit length."""
    (values, vectors), (da,) = node.unpack(), tangents
    assert da is not None
    mixed = p.matmul(inverse(vectors), p.matmul(p.like(da, vectors), vectors))
    change = p.matmul(vectors, _over_gaps(mixed, values))
    stretch = p.unsqueeze(m.real(m.column_products(vectors, change)), -2)
    return [p.DIAGONAL(mixed), change - vectors * stretch]


EIG = m.matrix_primitive(
    "eig",
    lambda a: [_values_type(a, a.dtype.to_complex()), a.type.with_dtype(a.dtype.to_complex())],
    lambda a: torch.linalg.eig(a.contiguous()),
    jvp=_eig_jvp,
    flops=m.cubic(25),
)
lowering(aten.linalg_eig)(lambda a: tuple(EIG(a).unpack()))
lowering(aten._linalg_eigvals)(_values_only(EIG, 0, torch.linalg.eigvals))


def _basis_tangent(basis: Node, rotation: Node, moved: Node, values: Node) -> Node:
    """The tangent of U or V, given its rotation within its own span, and dA V or dAᴴ U."""
    thin, extra = m.split(basis, -1, values.shape[-1])
    change = p.matmul(thin, rotation)
    if thin.shape[-2] == thin.shape[-1]:
        return change
    outside = (moved - p.matmul(thin, p.matmul(m.adjoint(thin), moved))) / p.unsqueeze(values, -2)
    # Any basis of the complement would do. This one turns no more than it must to stay orthogonal.
    turned = -p.matmul(thin, p.matmul(m.adjoint(outside), extra))
    return p.concat([change + outside, turned], -1)


def _svd_jvp(node: Node, tangents: Tangents) -> Tangents:
    """The Hermitian part of Uᴴ dA V turns U and V together, and its skew part turns them apart."""
    (u, values, vh), (da,) = node.unpack(), tangents
    assert da is not None
    v = m.adjoint(vh)
    left, right = (p.narrow(x, -1, 0, values.shape[-1]) for x in (u, v))
    moved = p.matmul(da, right)
    mixed = p.matmul(m.adjoint(left), moved)
    together = _over_gaps(m.hermitian_part(mixed), values)
    skew, sums = (mixed - m.adjoint(mixed)) * 0.5, p.unsqueeze(values, -2) + p.unsqueeze(values, -1)
    apart = skew / sums if da.dtype.is_complex else _off_diagonal_ratio(skew, sums)
    return [
        _basis_tangent(u, together + apart, moved, values),
        m.real(m.column_products(left, moved)),
        m.adjoint(_basis_tangent(v, together - apart, p.matmul(m.adjoint(da), left), values)),
    ]


def _svd_types(a: Node, full_matrices: bool, driver: str | None) -> list[Type]:
    *batch, rows, columns = a.shape
    size = min(rows, columns)
    return [
        a.type.with_shape((*batch, rows, rows if full_matrices else size)),
        _values_type(a, a.dtype.to_real()),
        a.type.with_shape((*batch, columns if full_matrices else size, columns)),
    ]


def _svd_kernel(a: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return tuple(part.resolve_conj() for part in torch.linalg.svd(a, **options))


SVD = m.matrix_primitive("svd", _svd_types, _svd_kernel, jvp=_svd_jvp, flops=m.cubic(20))
SVDVALS = _values_only(SVD, 1, torch.linalg.svdvals, full_matrices=False)


@lowering(aten._linalg_svd)
def _svd(a: Node, full: bool, vectors: bool, *, driver: str | None) -> tuple[Node, ...]:
    if vectors:
        return tuple(SVD(a, full_matrices=full, driver=driver).unpack())
    return _nothing(a), SVDVALS(a, driver=driver), _nothing(a)


# Where a derivative will need the vectors, the values come from the same decomposition.


@decomposition(aten.linalg_eigvalsh)
def _eigvalsh(a: Tensor, triangle: str) -> Computed:
    return aten._linalg_eigh(a, triangle, _torch.state.trace.varies(a))[0]


@decomposition(aten.linalg_eigvals)
def _eigvals(a: Tensor) -> Computed:
    return aten.linalg_eig(a)[0] if _torch.state.trace.varies(a) else aten._linalg_eigvals(a)


@decomposition(aten.linalg_svdvals)
def _svdvals(a: Tensor, *, driver: str | None) -> Computed:
    return aten._linalg_svd(a, False, _torch.state.trace.varies(a), driver=driver)[1]
