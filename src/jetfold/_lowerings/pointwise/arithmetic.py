"""Arithmetic, comparisons and selection."""

import math
from collections.abc import Callable

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Primitive
from jetfold._limits.squares import smooth_product
from jetfold._lowerings.promotion import floating, promote, widened
from jetfold._lowerings.registry import aten, lowering


def _scaled(x: Node, factor: Number) -> Node:
    return x if factor == 1 else x * factor


@lowering(aten.add.Tensor, aten.add.Scalar, numbers=(0, 1))
def _add(x: p.Operand, y: p.Operand, alpha: Number = 1) -> Node:
    a, b = promote(x, y)
    return a + _scaled(b, alpha)


@lowering(aten.sub.Tensor, aten.sub.Scalar, numbers=(0, 1))
def _sub(x: p.Operand, y: p.Operand, alpha: Number = 1) -> Node:
    a, b = promote(x, y)
    return a - _scaled(b, alpha)


@lowering(aten.rsub, numbers=(0, 1))
def _rsub(x: p.Operand, y: p.Operand, alpha: Number = 1) -> Node:
    return _sub(y, x, alpha)


def binary(op: Primitive, inexact: bool = False) -> Callable[..., Node]:
    """The lowering of an operation that promotes its operands and applies a primitive."""
    return lambda *operands: op(*promote(*operands, inexact=inexact))


def unary(op: Primitive) -> Callable[..., Node]:
    """The lowering of a function that takes integers as floats."""
    return lambda x: op(floating(x))


lowering(aten.div.Tensor, aten.div.Scalar, numbers=(0, 1))(binary(p.DIV, inexact=True))
lowering(aten.neg)(p.NEG)
lowering(aten.bitwise_not)(p.NOT)
for _op in (p.EQ, p.NE, p.LT, p.LE, p.GT, p.GE, p.AND, p.OR):
    lowering(getattr(aten, _op.name), numbers=(1,))(binary(_op))
for _op in (p.EXP, p.LOG, p.SQRT, p.RSQRT):
    lowering(getattr(aten, _op.name))(unary(_op))


@lowering(aten.mul, numbers=(0, 1))
def _mul(x: p.Operand, y: p.Operand) -> Node:
    a, b = promote(x, y)
    smooth = smooth_product(a, b)
    return a * b if smooth is None else smooth


@lowering(aten.square)
def _square(x: Node) -> Node:
    return _pow(x, 2)


@lowering(aten.pow, numbers=(0, 1))
def _pow(x: p.Operand, exponent: p.Operand) -> Node:
    base, power = promote(x, exponent)
    even = isinstance(exponent, int | float) and exponent > 0 == exponent % 2
    if even and (square := smooth_product(base, base)) is not None:
        return square ** (power * 0.5)
    return p.POW(base, power)


LERP = p.pointwise(
    "lerp",
    torch.lerp,
    lambda t, y, a, b, weight: t * (1 - weight),
    lambda t, y, a, b, weight: t * weight,
    lambda t, y, a, b, weight: t * (b - a),
    singular=False,
)


@lowering(aten.lerp, numbers=(2,))
def _lerp(start: Node, end: Node, weight: p.Operand) -> Node:
    start, end = map(widened, promote(start, end))
    return LERP(start, end, p.like(weight, start))


@lowering(aten.addcmul)
def _addcmul(x: Node, a: Node, b: Node, *, value: Number) -> Node:
    x, a, b = map(widened, promote(x, a, b))
    return x + _scaled(a, value) * b


@lowering(aten.addcdiv)
def _addcdiv(x: Node, a: Node, b: Node, *, value: Number) -> Node:
    x, a, b = map(widened, promote(x, a, b))
    return x + _scaled(a, value) / b


lowering(aten.deg2rad)(lambda x: floating(x) * (math.pi / 180))
lowering(aten.rad2deg)(lambda x: floating(x) * (180 / math.pi))


@lowering(aten.reciprocal)
def _reciprocal(x: Node) -> Node:
    return 1 / floating(x)


@lowering(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, numbers=(1, 2))
def _where(mask: Node, a: p.Operand, b: p.Operand) -> Node:
    a, b = promote(a, b)
    device = a.device if mask.device == p.CPU else mask.device
    mask, a, b = (
        p.convert(mask, torch.bool, device),
        p.convert(a, None, device),
        p.convert(b, None, device),
    )
    return p.WHERE(mask, a, b)


@lowering(aten.masked_fill, numbers=(2,))
def _masked_fill(x: Node, mask: Node, value: p.Operand) -> Node:
    return p.where(mask, p.like(value, x), x)
