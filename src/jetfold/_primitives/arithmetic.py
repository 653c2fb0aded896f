"""Arithmetic, comparison and selection: the elementwise primitives that derivatives are made of."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from jetfold._graph import OPERATORS, Node, Primitive
from jetfold._primitives.constant import SCALAR
from jetfold._primitives.elementwise import Operand, convert, like, pointwise, smooth, unify
from jetfold._primitives.shape import broadcast, broadcast_shapes, value_of

aten = torch.ops.aten


def _add_identities(a: Node, b: Node) -> Node | None:
    if a.op is SCALAR:
        return ADD(b, a)
    if a is b and a.inexact and not a.dtype.is_complex:
        return a * 2
    if b.op is NEG:
        return SUB(a, b.args[0])
    return SUB(b, a.args[0]) if a.op is NEG else None


def _is_doubling(x: Node) -> bool:
    """A factor that rounds nothing, so that it can join another constant."""
    return x.op is MUL and x.dtype.itemsize > 2 and value_of(x.args[1]) in (2, -2, 4, -4)


def _mul_identities(a: Node, b: Node) -> Node | None:
    """Signs move outwards, where a sum absorbs them. `x * 0` stays: `x` may be NaN."""
    if a.op is SCALAR and b.op is not SCALAR:
        return MUL(b, a)
    if value_of(b) == 1:
        return a
    if value_of(b) == -1:
        return NEG(a)
    if _is_doubling(a) and b.op is SCALAR and abs(b.params["value"]) < 2**60:
        return MUL(a.args[0], MUL(a.args[1], b))
    if a.op is NEG:
        return MUL(a.args[0], NEG(b)) if b.op is SCALAR else NEG(MUL(a.args[0], b))
    return NEG(MUL(a, b.args[0])) if b.op is NEG else None


def _neg_identities(x: Node) -> Node | None:
    if x.op is MUL and x.args[1].op is SCALAR and x.dtype.itemsize > 2:
        return MUL(x.args[0], NEG(x.args[1]))
    return x.args[0] if x.op is NEG else None


NEG: Primitive = pointwise(
    "neg", torch.neg, lambda t, y, x: -t, identities=_neg_identities, singular=False
)
ADD: Primitive = pointwise(
    "add",
    torch.add,
    lambda t, y, a, b: t,
    lambda t, y, a, b: t,
    identities=_add_identities,
    commutative=True,
    singular=False,
)
SUB: Primitive = pointwise(
    "sub",
    torch.sub,
    lambda t, y, a, b: t,
    lambda t, y, a, b: -t,
    identities=lambda a, b: ADD(a, b.args[0]) if b.op is NEG else None,
    singular=False,
)
MUL: Primitive = pointwise(
    "mul",
    torch.mul,
    lambda t, y, a, b: t * b,
    lambda t, y, a, b: t * a,
    identities=_mul_identities,
    commutative=True,
    singular=False,
)
DIV = pointwise(
    "div",
    torch.div,
    lambda t, y, a, b: t / b,
    lambda t, y, a, b: -(t * (y / b)),
    identities=lambda a, b: a if value_of(b) == 1 else None,
)


def _pow_identities(x: Node, exponent: Node) -> Node | None:
    if value_of(exponent) == 1:
        return x
    return broadcast(like(1, x), x.shape) if value_of(exponent) == 0 else None


def _pow_base(t: Node, y: Node, x: Node, exponent: Node) -> Node:
    if (power := value_of(exponent)) is not None:
        return t * (x ** (power - 1) * power)
    # At x = 0, a zero exponent must give 0 and not 0 · ∞, in the derivatives of this too.
    flat = eq(exponent, 0) & eq(x, 0)
    return t * (exponent * where(flat, 1, x) ** (exponent - 1))


def _pow_exponent(t: Node, y: Node, x: Node, exponent: Node) -> Node:
    vanishes = eq(x, 0) & (convert(exponent, exponent.dtype.to_real()) >= 0)
    return t * (y * LOG(where(vanishes, 1, x)))


POW = pointwise("pow", torch.pow, _pow_base, _pow_exponent, identities=_pow_identities)
EXP = smooth("exp", torch.exp, lambda x, y: y, singular=False)
LOG: Primitive = pointwise("log", torch.log, lambda t, y, x: t / x)
SQRT = pointwise("sqrt", torch.sqrt, lambda t, y, x: t / (y * 2))
RSQRT = smooth("rsqrt", torch.rsqrt, lambda x, y: y**3 * -0.5)
SIGN = pointwise("sign", torch.sign, kinked=True)
ABS = smooth("abs", torch.abs, lambda x, y: SIGN(x), kinked=True, singular=False)
"""Of real numbers only."""


def predicate(name: str, kernel: Callable[..., torch.Tensor], **flags: Any) -> Primitive:
    """An elementwise primitive with a boolean result."""
    return pointwise(name, kernel, dtype=lambda *_, **__: torch.bool, **flags)


EQ, NE = predicate("eq", torch.eq), predicate("ne", torch.ne)
LT, LE = predicate("lt", torch.lt), predicate("le", torch.le)
GT, GE = predicate("gt", torch.gt), predicate("ge", torch.ge)
AND = pointwise("bitwise_and", torch.bitwise_and, commutative=True)
OR = pointwise("bitwise_or", torch.bitwise_or, commutative=True)
NOT = pointwise("bitwise_not", torch.bitwise_not)


def _where_identities(mask: Node, a: Node, b: Node) -> Node | None:
    choice = value_of(mask)
    if choice is None and a is not b:
        return None
    return broadcast(a if choice else b, broadcast_shapes(mask.shape, a.shape, b.shape))


WHERE = pointwise(
    "where",
    torch.where,
    None,
    lambda t, y, mask, a, b: where(mask, t, 0),
    lambda t, y, mask, a, b: where(mask, 0, t),
    dtype=lambda mask, a, b: a.dtype,
    identities=_where_identities,
)
WHERE.jvp = lambda node, t: where(
    node.args[0], *(broadcast(like(0, node), node.shape) if x is None else x for x in t[1:])
)


def _gate_kernel(t: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None = None) -> object:
    if out is None:
        return aten.threshold_backward.default(t, x, 0)
    return aten.threshold_backward.grad_input(t, x, 0, grad_input=out)


GATE: Primitive = pointwise(
    "gate", _gate_kernel, lambda dt, y, t, x: GATE(dt, x), None, kinked=True, singular=False
)
"""`(t, x)` gives 0 where `x <= 0`, and `t` elsewhere."""


def where(mask: Node, a: Operand, b: Operand) -> Node:
    """At least one of `a` and `b` is a node."""
    return WHERE(mask, *unify(a, b))


def eq(a: Operand, b: Operand) -> Node:
    return EQ(*unify(a, b))


def ne(a: Operand, b: Operand) -> Node:
    return NE(*unify(a, b))


def add_all(terms: Iterable[Node | None]) -> Node | None:
    """The sum of tangents, any of which may be a symbolic zero."""
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else total + term
    return total


def _binary(op: Primitive) -> Callable[[Operand, Operand], Node]:
    return lambda a, b: op(*unify(a, b))


OPERATORS.update({op.name: _binary(op) for op in (ADD, SUB, MUL, DIV, POW, LT, LE, GT, GE)})
OPERATORS.update({"and": _binary(AND), "or": _binary(OR), "neg": NEG, "not": NOT})
