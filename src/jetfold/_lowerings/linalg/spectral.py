"""Eigenvalues and singular values.

The first derivative of the values divides by nothing, so it is finite where they tie. That of the
vectors divides by the gaps, and at a tie is NaN: a zero in place of 1 / 0 would make a wrong
Hessian, and so would a gap that is only rounding. Where the function as a whole is smooth,
`_limits` takes its limit, from what this file enters in `DECOMPOSITIONS` and `SPECTRA`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Nodes, Primitive, Tangents, Type
from jetfold._limits.decompositions import DECOMPOSITIONS, Decomposition
from jetfold._limits.quotients import any_near
from jetfold._limits.spectra import SPECTRA, Coupling
from jetfold._limits.ties import tied
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.linalg.lu import inverse
from jetfold._lowerings.pointwise.complex import absolute, squared_modulus
from jetfold._lowerings.reductions.extrema import amax
from jetfold._lowerings.registry import Computed, Kernel, Lowered, aten, decomposition, lowering
from jetfold._rewrites.vanishing import spoilt


def _ratio(x: Node, denominator: Node, left_out: Node) -> Node:
    return x * p.where(left_out, 0, 1 / p.where(left_out, 1, denominator))


def _gaps(values: Node) -> Node:
    return p.unsqueeze(values, -2) - p.unsqueeze(values, -1)


def _ties(values: Node) -> Node:
    """The pairs of different values that are equal up to rounding."""
    sizes = absolute(values)
    ties = tied(absolute(_gaps(values)), sizes, p.unsqueeze(amax(sizes, -1, keep=True), -1))
    return ties & ~m.on_diagonal(ties)


def _over_gaps(x: Node, values: Node, left_out: Node | None = None) -> Node:
    """xᵢⱼ / (valuesⱼ - valuesᵢ), with zeros on the diagonal and for the pairs that are left out."""
    if not x.size:
        return x
    left_out = m.on_diagonal(x) if left_out is None else m.on_diagonal(x) | left_out
    return _ratio(spoilt(x, _ties(values) & ~left_out), _gaps(values), left_out)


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


def _eigh_tangents(parts: Nodes, da: Node, left_out: Node | None = None) -> Tangents:
    """With M = Vᴴ dA V, dλ is the diagonal of M, and dV = V (M / gaps). Gradients are Hermitian."""
    values, vectors = parts
    moved = p.matmul(m.hermitian_part(da), vectors)
    rotation = _over_gaps(p.matmul(m.adjoint(vectors), moved), values, left_out)
    return [m.real(m.column_products(vectors, moved)), p.matmul(vectors, rotation)]


def _rule(tangents_of: Callable[[Nodes, Node], Tangents]) -> Callable[[Node, Tangents], Tangents]:
    def jvp(node: Node, tangents: Tangents) -> Tangents:
        assert tangents[0] is not None
        return tangents_of(node.unpack(), tangents[0])

    return jvp


EIGH = m.matrix_primitive(
    "eigh",
    lambda a, UPLO: [_values_type(a, a.dtype.to_real()), a.type],
    torch.linalg.eigh,
    jvp=_rule(_eigh_tangents),
    flops=m.cubic(9),
)
EIGVALSH = _values_only(EIGH, 0, torch.linalg.eigvalsh)
DECOMPOSITIONS[EIGH] = Decomposition(0, (-1, -1), lambda parts: [_ties(parts[0])], _eigh_tangents)


class _Eigenvalues:
    ascending = True

    def is_near(self, whole: Node, order: int) -> Node:
        return any_near(whole[0], order)

    def expansion(self, fixed: Node, change: Node) -> tuple[Node, list[Coupling]]:
        mixed = p.matmul(m.adjoint(fixed[1]), p.matmul(m.hermitian_part(change), fixed[1]))
        coupling = Coupling(-1, squared_modulus(mixed), ~m.on_diagonal(mixed))
        return m.real(p.DIAGONAL(mixed)), [coupling]


SPECTRA[EIGH] = _Eigenvalues()


@lowering(aten._linalg_eigh)
def _eigh(a: Node, triangle: str, vectors: bool) -> tuple[Node, ...]:
    if vectors:
        return tuple(EIGH(a, UPLO=triangle).unpack())
    return EIGVALSH(a, UPLO=triangle), _nothing(a)


def _eig_tangents(parts: Nodes, da: Node, left_out: Node | None = None) -> Tangents:
    """As for `eigh`, with M = V⁻¹ dA V. The vectors then keep their unit length."""
    values, vectors = parts
    mixed = p.matmul(inverse(vectors), p.matmul(p.like(da, vectors), vectors))
    change = p.matmul(vectors, _over_gaps(mixed, values, left_out))
    stretch = p.unsqueeze(m.real(m.column_products(vectors, change)), -2)
    return [p.DIAGONAL(mixed), change - vectors * stretch]


EIG = m.matrix_primitive(
    "eig",
    lambda a: [_values_type(a, a.dtype.to_complex()), a.type.with_dtype(a.dtype.to_complex())],
    lambda a: torch.linalg.eig(a.contiguous()),
    jvp=_rule(_eig_tangents),
    flops=m.cubic(25),
)


def _eig_ties(parts: Nodes) -> list[Node]:
    """A defective matrix has no basis of eigenvectors, so its ties cannot be parted."""
    values, vectors = parts
    condition = amax(absolute(inverse(vectors)), (-2, -1), keep=True)
    return [_ties(values) & (condition < torch.finfo(condition.dtype).eps ** -0.25)]


DECOMPOSITIONS[EIG] = Decomposition(0, (-1, -1), _eig_ties, _eig_tangents)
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


def _thin(parts: Nodes) -> tuple[Node, Node]:
    """The columns of U and of V that belong to a value."""
    u, values, vh = parts
    return p.narrow(u, -1, 0, values.shape[-1]), p.narrow(m.adjoint(vh), -1, 0, values.shape[-1])


def _svd_tangents(
    parts: Nodes, da: Node, by_gaps: Node | None = None, by_sums: Node | None = None
) -> Tangents:
    """The Hermitian part of Uᴴ dA V turns U and V together, and its skew part turns them apart.

    The masks hold the pairs for which the first, or the second, is left out.
    """
    (u, values, vh), (left, right) = parts, _thin(parts)
    moved = p.matmul(da, right)
    mixed = p.matmul(m.adjoint(left), moved)
    together = _over_gaps(m.hermitian_part(mixed), values, by_gaps)
    sizes, sums = values, p.unsqueeze(values, -2) + p.unsqueeze(values, -1)
    if by_sums is not None:
        sizes, sums = (
            p.where(p.DIAGONAL(by_sums), math.inf, sizes),
            p.where(by_sums, math.inf, sums),
        )
    skew = (mixed - m.adjoint(mixed)) * 0.5
    apart = skew / sums if da.dtype.is_complex else _ratio(skew, sums, m.on_diagonal(skew))
    dv = _basis_tangent(m.adjoint(vh), together - apart, p.matmul(m.adjoint(da), left), sizes)
    return [
        _basis_tangent(u, together + apart, moved, sizes),
        m.real(m.column_products(left, moved)),
        m.adjoint(dv),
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


SVD = m.matrix_primitive(
    "svd", _svd_types, _svd_kernel, jvp=_rule(_svd_tangents), flops=m.cubic(20)
)
SVDVALS = _values_only(SVD, 1, torch.linalg.svdvals, full_matrices=False)


def _svd_ties(parts: Nodes) -> list[Node]:
    """The rule of a square real matrix does not divide by a value's sum with itself."""
    u, values, vh = parts
    zeros = p.eq(p.unsqueeze(values, -2) + p.unsqueeze(values, -1), 0)
    divides = u.shape[-2] != vh.shape[-1] or u.dtype.is_complex
    return [_ties(values), zeros if divides else zeros & ~m.on_diagonal(zeros)]


DECOMPOSITIONS[SVD] = Decomposition(1, (-1, -1, -2), _svd_ties, _svd_tangents)


class _SingularValues:
    """They are eigenvalues of [[0, A], [Aᴴ, 0]], as are their negatives, and zeros if A is oblong.

    So each has a gap from every other, a sum with every other, and its own distance from zero.
    """

    ascending = False

    def is_near(self, whole: Node, order: int) -> Node:
        return any_near(p.embed(whole[1], -1, 0, whole[1].shape[-1] + 1), order)

    def expansion(self, fixed: Node, change: Node) -> tuple[Node, list[Coupling]]:
        (left, right), (rows, columns) = _thin(fixed.unpack()), change.shape[-2:]
        if rows < columns:
            left, right, change = right, left, m.adjoint(change)
        moved = p.matmul(change, right)
        mixed = p.matmul(m.adjoint(left), moved)
        hermitian, others = m.hermitian_part(mixed), ~m.on_diagonal(mixed)
        skew = squared_modulus(mixed - hermitian)
        if rows != columns:
            outside = squared_modulus(moved - p.matmul(left, mixed))
            skew = skew + p.DIAGONAL_MATRIX(p.sum_(outside, -2))
        is_own = rows != columns or change.dtype.is_complex
        return m.real(p.DIAGONAL(mixed)), [
            Coupling(-1, squared_modulus(hermitian), others),
            Coupling(1, skew, p.full(True, others.type) if is_own else others),
        ]


SPECTRA[SVD] = _SingularValues()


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
