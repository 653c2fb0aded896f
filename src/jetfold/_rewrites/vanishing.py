"""Terms whose values are zero, and which matter only for their derivatives."""

import math

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Primitive


def _zeros_kernel(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.zeros_like(x) if out is None else out.zero_()


CHANGE = p.pointwise("change", _zeros_kernel, lambda t, y, x: t, singular=False)
"""x - x₀, at the point x₀ at which the program runs."""


def _undefined_kernel(
    t: Tensor, x: Tensor, mask: Tensor, order: int, out: Tensor | None = None
) -> Tensor:
    shape = torch.broadcast_shapes(t.shape, x.shape, mask.shape)
    result = t.new_zeros(shape)
    if order == 0:
        result.masked_fill_(mask & (t != 0), math.nan)
    return result if out is None else out.copy_(result)


UNDEFINED: Primitive = p.pointwise(
    "undefined",
    _undefined_kernel,
    lambda dt, y, t, x, mask, order: UNDEFINED(dt, x, mask, order=order),
    lambda dx, y, t, x, mask, order: UNDEFINED(dx * t, x, mask, order=max(order - 1, 0)),
    None,
)
"""`(t, x, mask)` gives t · u(x), where u and its derivatives below `order` are zero, and the others
are NaN where the mask holds. A zero in `t` wins over the NaN, so an entry that nothing reads, whose
cotangent is zero, spoils no other."""


def undefined_from(order: int, x: Node, mask: Node) -> Node:
    return UNDEFINED(p.like(1, x), x, mask, order=order)


def spoilt(t: Node, mask: Node) -> Node:
    """NaN where the mask holds and `t` is not zero, and otherwise `t`."""
    return t + UNDEFINED(t, p.like(0, t), mask, order=0)


def fold_vanishing(node: Node, args: Nodes, vanished: set[Node]) -> Node | None:
    """Once no derivative is left to take, these terms are zero, and so is what is linear in them.

    For a pass that rebuilds `node` on `args`. `vanished` gathers the nodes that have become zero.
    """
    op = node.op
    is_source = op is CHANGE or (op is UNDEFINED and node.params["order"] > 0)
    if not is_source and (not vanished or vanished.isdisjoint(node.args) or node.parts):
        return None
    is_zero = [p.value_of(arg) == 0 for arg in args]
    groups = {p.MUL: ((0,), (1,)), p.DIV: ((0,),), UNDEFINED: ((0,),)}.get(op, op.groups(len(args)))
    if is_source or any(all(is_zero[i] for i in group) for group in groups):
        result = p.zeros(node.type)
    elif op in (p.ADD, p.SUB):
        other = args[0] if is_zero[1] else args[1] if op is p.ADD else -args[1]
        result = p.broadcast(other, node.shape)
    elif op.elementwise:
        result = op(*args, **node.params)
    else:
        return None
    if p.value_of(result) == 0:
        vanished.add(node)
    return result
