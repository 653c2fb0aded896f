"""Predicates, logic and integer arithmetic: operations that have no derivative."""

import math
from collections.abc import Sequence

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Primitive, Shape, axis_rules
from jetfold._lowerings.pointwise.arithmetic import binary
from jetfold._lowerings.pointwise.complex import imag, real
from jetfold._lowerings.promotion import promote
from jetfold._lowerings.reductions.extrema import reduce, reduction
from jetfold._lowerings.registry import aten, decomposition, lowering, require

for _name, _aliases in {
    "bitwise_xor": [],
    "bitwise_left_shift": [aten.__lshift__],
    "bitwise_right_shift": [aten.__rshift__],
    "gcd": [],
    "lcm": [],
}.items():
    lowering(getattr(aten, _name), *_aliases)(binary(p.pointwise(_name, getattr(torch, _name))))


def truth(x: Node) -> Node:
    return p.convert(x, torch.bool)


lowering(aten.logical_not)(lambda x: ~truth(x))
lowering(aten.logical_and)(lambda x, y: truth(x) & truth(y))
lowering(aten.logical_or)(lambda x, y: truth(x) | truth(y))
lowering(aten.logical_xor)(lambda x, y: p.ne(truth(x), truth(y)))
lowering(aten.isnan)(lambda x: p.ne(x, x))
for _name in ("signbit", "isposinf", "isneginf"):
    lowering(getattr(aten, _name))(p.predicate(_name, getattr(torch, _name)))


@lowering(aten.isinf)
def _isinf(x: Node) -> Node:
    if x.dtype.is_complex:
        return _isinf(real(x)) | _isinf(imag(x))
    return p.eq(p.ABS(x), math.inf) if x.inexact else p.full(False, x.type.with_dtype(torch.bool))


ANY, ALL = reduction("any", torch.any), reduction("all", torch.all)


@lowering(aten.any, aten._is_any_true)
def _any(x: Node, dim: int | Shape | None = None, keepdim: bool = False) -> Node:
    return reduce(ANY, truth(x), dim, keepdim)


@lowering(aten.all)
def _all(x: Node, dim: int | Shape | None = None, keepdim: bool = False) -> Node:
    return reduce(ALL, truth(x), dim, keepdim)


@lowering(aten.count_nonzero)
def _count_nonzero(x: Node, dim: int | Shape | None) -> Node:
    return p.sum_(p.convert(truth(x), torch.int64), None if dim == () else dim)


def _batch_isin(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    x, members = args
    if not mapped[1]:
        return ISIN(x, members)
    # Each sample has its own set, so every entry is compared with every member.
    x = p.unsqueeze(x, -1)
    return _any(p.eq(x, p.align_mapped(members, node.ndim + 2)), -1)


ISIN: Primitive = Primitive(
    "isin",
    lambda x, members: x.type.with_dtype(torch.bool),
    torch.isin,
    batch=_batch_isin,
    axes=lambda node: axis_rules.labelled([range(node.ndim), [None]], range(node.ndim)),
)


@lowering(aten.isin)
def _isin(x: p.Operand, members: p.Operand, *, assume_unique: bool, invert: bool) -> Node:
    x, members = promote(x, members)
    found = ISIN(x, p.reshape(members, (members.size,)))
    return ~found if invert else found


@decomposition(aten._assert_async)
def _assert(condition: torch.Tensor, message: str = "an assertion on a tensor failed") -> None:
    require(condition.bool(), RuntimeError(message))
