"""Determinants, and cofactors, which are their gradients. Cross products are the smallest case.

The logarithm's derivatives are products with one inverse. The determinant itself is a polynomial,
so its rules divide by nothing and hold at singular matrices.
"""

import itertools
import string
from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._autodiff.fused import fused
from jetfold._graph import Node, Tangents, Type, axis_rules
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.linalg.lu import INVERSE, factored, inverse_kernel
from jetfold._lowerings.registry import aten, lowering


def _pairing(a: Node, b: Node) -> Node:
    """Σᵢⱼ aᵢⱼ bᵢⱼ for each pair of matrices."""
    labels = range(a.ndim)
    return p.contract(a, labels, b, labels, labels[:-2])


def _signed(diagonal: Tensor, pivots: Tensor) -> Tensor:
    """Each exchange of rows changes the sign of the determinant."""
    unmoved = torch.arange(1, pivots.shape[-1] + 1, dtype=pivots.dtype, device=pivots.device)
    return torch.where(pivots == unmoved, diagonal, -diagonal)


def _slogdet_kernel(a: Tensor, packed: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor]:
    diagonal = packed.diagonal(0, -2, -1)
    return _signed(diagonal.sgn(), pivots).prod(-1), diagonal.abs().log().sum(-1)


def _slogdet_jvp(node: Node, tangents: Tangents) -> Tangents:
    """d log det A = tr(A⁻¹ dA). The imaginary part turns the sign."""
    if tangents[0] is None:
        return [None, None]
    change = _pairing(p.swap(INVERSE(*node.args)), tangents[0])
    return [node[0] * (change - m.real(change)) if node.dtype.is_complex else None, m.real(change)]


SLOGDET = m.matrix_primitive(
    "slogdet",
    lambda a, *_: [Type(a.shape[:-2], dtype, a.device) for dtype in (a.dtype, a.dtype.to_real())],
    _slogdet_kernel,
    jvp=_slogdet_jvp,
)


@lowering(aten.linalg_slogdet)
def _slogdet(a: Node) -> tuple[Node, ...]:
    return tuple(SLOGDET(*factored(a)).unpack())


def _power_of_two(largest: Tensor) -> Tensor:
    return torch.where(largest > 0, largest, 1).log2().floor().exp2()


def _diagonalise_kernel(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The SVD is accurate only relative to the largest entry, so rows and columns are levelled.
    a = torch.where(a.isfinite(), a, 0)
    rows = _power_of_two(a.abs().amax(-1, keepdim=True))
    columns = _power_of_two((a / rows).abs().amax(-2, keepdim=True))
    u, _, vh = torch.linalg.svd(a / rows / columns)
    scale = torch.linalg.det(u @ vh).sgn() * (rows.mT * columns).prod(-1).squeeze(-1)
    return (u / rows).mH.resolve_conj(), (vh / columns).mH.resolve_conj(), scale


DIAGONALISE = m.matrix_primitive(
    "diagonalise",
    lambda a: [a.type, a.type, a.type.with_shape(a.shape[:-2])],
    _diagonalise_kernel,
    flops=m.cubic(24),
)
"""L and R such that L A R is diagonal, and 1 / det(L R). They are constants to every derivative."""


def _products_of_others(x: Tensor, count: int) -> Tensor:
    """At [i, j, ...], the product of the entries of `x` at no such index; zero if one repeats."""
    same = torch.eye(x.shape[-1], dtype=torch.bool, device=x.device)
    taken, repeats = same.new_zeros(x.shape[-1]), same.new_zeros(x.shape[-1])
    for _ in range(count - 1):
        x = torch.where(same, 1, x.unsqueeze(-2))
        taken = taken.unsqueeze(-2) | same
        repeats = repeats.unsqueeze(-1) | taken
    one = torch.ones_like(x[..., :1])
    before = torch.cat([one, x[..., :-1]], -1).cumprod(-1)
    after = torch.cat([one, x[..., 1:].flip(-1)], -1).cumprod(-1).flip(-1)
    return torch.where(repeats, 0, before * after)


def _cofactor_kernel(diagonal: Tensor, *directions: Tensor) -> Tensor:
    """Leibniz's formula, in which all but the differentiated rows give their diagonal entry."""
    letters = string.ascii_letters[: len(directions) + 1]
    others = _products_of_others(diagonal.diagonal(0, -2, -1), len(letters))
    total = None
    for images in itertools.permutations(letters):
        first, *pairs = (f"...{row}{column}" for row, column in zip(letters, images, strict=True))
        fixed = images[0] == letters[0]
        equation = f"{','.join([f'...{letters}', *pairs])}->{first[:-1] if fixed else first}"
        term = torch.einsum(equation, others, *directions)
        term = term.diag_embed() if fixed else term
        inversions = sum(a > b for a, b in itertools.combinations(images, 2))
        total = term if total is None else total.add(term, alpha=(-1) ** inversions)
    assert total is not None
    return total


def _cofactor_jvp(node: Node, tangents: Tangents) -> Node | None:
    args = node.args
    return p.add_all(
        COFACTOR(*args[:i], t, *args[i + 1 :]) if i else COFACTOR(*args, t)
        for i, t in enumerate(tangents)
        if t is not None
    )


def _cofactor_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    """Derivatives of det are symmetric in their directions, so each is its own transpose."""
    results: list[Node | None] = [None] * len(wanted)
    for i in itertools.compress(range(len(wanted)), wanted):
        others = node.args[:i] + node.args[i + 1 :] if i else node.args
        back = p.conj(COFACTOR(*others, p.conj(cotangent)))
        results[i] = p.unbroadcast(back, node.args[i].shape)
    return results


COFACTOR = m.matrix_primitive(
    "cofactor",
    lambda *args: args[0].type.with_shape(m.batch_shape(*args) + args[0].shape[-2:]),
    _cofactor_kernel,
    jvp=_cofactor_jvp,
    pullback=_cofactor_pullback,
    singular=False,
)
"""`(D, *directions)`: a derivative of the cofactor matrix, at a matrix whose value is diagonal."""


def _rolled(x: Node, axis: int, shift: int) -> Node:
    return p.concat(m.split(x, axis, shift)[::-1], axis)


@lowering(aten.linalg_cross)
def _cross(a: Node, b: Node, *, dim: int) -> Node:
    return _rolled(a, dim, 1) * _rolled(b, dim, 2) - _rolled(a, dim, 2) * _rolled(b, dim, 1)


def _by_diagonalising(a: Node) -> Node:
    """det A = det(L A R) / det(L R) for any constant L and R, so this holds near A too."""
    left, right, scale = DIAGONALISE(a).unpack()
    inner = COFACTOR(p.matmul(p.matmul(left, a), right))
    left = p.swap(left) * p.reshape(scale, (*scale.shape, 1, 1))
    return p.matmul(p.matmul(left, inner), p.swap(right))


def _cofactors_kernel(a: Tensor) -> Tensor:
    """det A · A⁻ᵀ from one factorisation is accurate however ill-conditioned A is, if finite."""
    if type(a) is Tensor and not a.is_meta and not _torch.is_observed():
        packed, pivots, _ = torch.linalg.lu_factor_ex(a)
        det = _signed(packed.diagonal(0, -2, -1), pivots).prod(-1)[..., None, None]
        cofactors = det * inverse_kernel(a, packed, pivots).mT
        if cofactors.sum().isfinite() & (det.abs() >= torch.finfo(a.dtype).tiny).all():
            return cofactors
    left, right, scale = _diagonalise_kernel(a)
    return (left.mT * scale[..., None, None]) @ _cofactor_kernel(left @ a @ right) @ right.mT


COFACTORS = fused(
    "cofactors",
    _cofactors_kernel,
    _by_diagonalising,
    infer=lambda a: a.type,
    batch=p.batch_leading(),
    axes=axis_rules.leading(2),
    flops=m.cubic(3),
    singular=False,
)


def _cofactors(a: Node) -> Node:
    size = a.shape[-1]
    if size < 2:
        return p.full(1, a.type)
    if size == 2:
        return p.flip(a, (-2, -1)) * (m.identity_like(a) * 2 - 1)
    if size == 3:
        return _cross(_rolled(a, -2, 1), _rolled(a, -2, 2), dim=-1)
    return COFACTORS(a)


def _det_jvp(node: Node, tangents: Tangents) -> Node:
    assert tangents[0] is not None
    return _pairing(_cofactors(node.args[0]), tangents[0])


DET = m.matrix_primitive(
    "det",
    lambda a: a.type.with_shape(a.shape[:-2]),
    torch.linalg.det,
    jvp=_det_jvp,
    flops=m.cubic(2 / 3),
    singular=False,
)
lowering(aten.linalg_det)(DET)
