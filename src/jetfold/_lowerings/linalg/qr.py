"""The QR factorisation, and products of Householder reflections."""

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Tangents, Type
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.linalg.lu import factored, solve
from jetfold._lowerings.linalg.triangular import divide_triangular, solve_triangular
from jetfold._lowerings.registry import aten, lowering


def _reduced_tangents(q: Node, r: Node, da: Node) -> tuple[Node, Node]:
    """Qᴴ dA R⁻¹ is the skew-Hermitian Qᴴ dQ, plus dR R⁻¹: upper, and with a real diagonal."""
    size = q.shape[-1]
    scaled = divide_triangular(p.narrow(da, -1, 0, size), p.narrow(r, -1, 0, size), upper=True)
    mixed = p.matmul(m.adjoint(q), scaled)
    growth = m.triangle(mixed + m.adjoint(mixed), upper=True) * (1 - m.identity_like(mixed) * 0.5)
    dq = scaled - p.matmul(q, growth)
    if r.shape[-1] == size:
        return dq, p.matmul(growth, r)
    return dq, m.triangle(p.matmul(m.adjoint(q), da - p.matmul(dq, r)), upper=True)


def _complement_tangent(q: Node, dq: Node) -> Node:
    """Reflections that give Q = [T; B] complete it by [0; I] + ([I; 0] - Q) Zᴴ, Z = B (I - T)⁻¹."""
    (top, bottom), (d_top, d_bottom) = (m.split(x, -2, q.shape[-1]) for x in (q, dq))
    gap = factored(m.identity_like(top) - top)
    z = solve(*gap, bottom, left=False)
    dz = solve(*gap, d_bottom + p.matmul(z, d_top), left=False)
    return p.matmul(m.identity_like(q) - q, m.adjoint(dz)) - p.matmul(dq, m.adjoint(z))


def _qr_jvp(node: Node, tangents: Tangents) -> Tangents:
    (da,), size = tangents, min(node.args[0].shape[-2:])
    assert da is not None
    q, r = p.narrow(node[0], -1, 0, size), p.narrow(node[1], -2, 0, size)
    dq, dr = _reduced_tangents(q, r, da)
    if q is node[0]:
        return [dq, dr]
    return [p.concat([dq, _complement_tangent(q, dq)], -1), p.embed(dr, -2, 0, da.shape[-2])]


def _qr_types(a: Node, mode: str) -> list[Type]:
    *batch, rows, columns = a.shape
    size = rows if mode == "complete" else min(rows, columns)
    return [a.type.with_shape((*batch, *shape)) for shape in ((rows, size), (size, columns))]


QR = m.matrix_primitive("qr", _qr_types, torch.linalg.qr, jvp=_qr_jvp, flops=m.cubic(4))


@lowering(aten.linalg_qr)
def _qr(a: Node, mode: str) -> tuple[Node, Node]:
    q, r = QR(a, mode="reduced" if mode == "r" else mode).unpack()
    return p.zeros(a.type.with_shape((0,))) if mode == "r" else q, r


def _reflect(vectors: Node, tau: Node, x: Node, adjoint: bool = False) -> Node:
    """Q X or Qᴴ X, where Q = Πᵢ (I - τᵢ yᵢ yᵢᴴ) = I - Y (I + τ strictly_upper(Yᴴ Y))⁻¹ τ Yᴴ."""
    y, tau = m.unit_lower(p.narrow(vectors, -1, 0, tau.shape[-1])), p.unsqueeze(tau, -1)
    coupling, overlaps = tau * p.matmul(m.adjoint(y), y), p.matmul(m.adjoint(y), x)
    if adjoint:
        weights = p.conj(tau) * solve_triangular(m.adjoint(coupling), overlaps, False, unit=True)
    else:
        weights = solve_triangular(coupling, tau * overlaps, upper=True, unit=True)
    return x - p.matmul(y, weights)


@lowering(aten.linalg_householder_product)
def _householder_product(vectors: Node, tau: Node) -> Node:
    return _reflect(vectors, tau, m.identity_like(vectors))


@lowering(aten.ormqr)
def _ormqr(vectors: Node, tau: Node, x: Node, left: bool, transpose: bool) -> Node:
    if left:
        return _reflect(vectors, tau, x, transpose)
    return m.adjoint(_reflect(vectors, tau, m.adjoint(x), not transpose))
