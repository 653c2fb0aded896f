"""The matrix exponential. Its derivative along T is the corner of exp([[A, T], [0, A]])."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Tangents
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.registry import aten, lowering


def _frechet_kernel(a: Tensor, direction: Tensor) -> Tensor:
    # The kernel picks its approximation by the norm, so the direction's size must not sway it.
    scale = direction.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    scale = torch.where(scale > 0, scale, 1)
    a, direction = torch.broadcast_tensors(a, direction / scale)
    block = torch.cat([torch.cat([a, direction], -1), torch.cat([torch.zeros_like(a), a], -1)], -2)
    size = a.shape[-1]
    corner: Tensor = torch.linalg.matrix_exp(block)[..., :size, size:]
    return corner * scale


def _block(diagonal: Node, corner: Node) -> Node:
    shape = p.broadcast_shapes(diagonal.shape, corner.shape)
    diagonal, corner = p.broadcast(diagonal, shape), p.broadcast(corner, shape)
    lower = p.embed(diagonal, -1, shape[-1], 2 * shape[-1])
    return p.concat([p.concat([diagonal, corner], -1), lower], -2)


def _second_derivative(a: Node, first: Node, second: Node) -> Node:
    whole = FRECHET(_block(a, first), _block(second, p.zeros(second.type)))
    return p.narrow(p.narrow(whole, -2, 0, a.shape[-1]), -1, a.shape[-1], a.shape[-1])


def _frechet_jvp(node: Node, tangents: Tangents) -> Node | None:
    (a, direction), (da, dt) = node.args, tangents
    bend = None if da is None else _second_derivative(a, direction, da)
    return p.add_all([bend, None if dt is None else FRECHET(a, dt)])


def _frechet_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    """The series has real coefficients, so the adjoint is the derivative at Aᴴ."""
    a, direction = map(m.adjoint, node.args)
    return [
        p.unbroadcast(_second_derivative(a, direction, cotangent), a.shape) if wanted[0] else None,
        p.unbroadcast(FRECHET(a, cotangent), direction.shape) if wanted[1] else None,
    ]


FRECHET = m.matrix_primitive(
    "matrix_exp_derivative",
    m.last_type,
    _frechet_kernel,
    jvp=_frechet_jvp,
    pullback=_frechet_pullback,
    flops=m.solve_flops(96),
    singular=False,
)
MATRIX_EXP = m.matrix_primitive(
    "matrix_exp",
    lambda a: a.type,
    lambda a: torch.linalg.matrix_exp(a.contiguous()),
    jvp=lambda node, tangents: FRECHET(node.args[0], tangents[0]),
    flops=m.cubic(12),
    singular=False,
)


@lowering(aten.linalg_matrix_exp)
def _matrix_exp(a: Node) -> Node:
    return MATRIX_EXP(a) if a.shape[-1] > 1 else p.EXP(a)
