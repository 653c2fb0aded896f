"""Sums, means, variances and vector norms."""

import math
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Primitive, Shape
from jetfold._limits.squares import KINKS, Kink, whole
from jetfold._lowerings.pointwise.complex import absolute, squared_modulus
from jetfold._lowerings.promotion import promote, widened
from jetfold._lowerings.reductions.extrema import Axes, amax, amin, clamp
from jetfold._lowerings.registry import Dtype, aten, lowering


@lowering(aten.sum.default, aten.sum.dim_IntList)
def _sum(x: Node, dim: Shape | None = None, keepdim: bool = False, *, dtype: Dtype) -> Node:
    x = p.convert(x, dtype or (x.dtype if x.inexact else torch.int64))
    return p.sum_(x, dim or None, keepdim)


@lowering(aten.nansum)
def _nansum(x: Node, dim: Shape | None, keepdim: bool, *, dtype: Dtype) -> Node:
    return _sum(p.where(p.ne(x, x), 0, x), dim, keepdim, dtype=dtype)


def mean(x: Node, axes: int | Shape | None = None, keep: bool = False) -> Node:
    """For lowerings, which never see a symbolic size."""
    count = math.prod(x.shape[axis] for axis in p.axes_of(x, axes))
    return p.like(p.sum_(widened(x), axes, keep) / count, x)


@lowering(aten.mean.default, aten.mean.dim)
def _mean(x: Node, dim: Shape | None = None, keepdim: bool = False, *, dtype: Dtype) -> Node:
    return mean(p.convert(x, dtype), dim or None, keepdim)


def _inverse_kernel(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.reciprocal(x, out=out).nan_to_num_(math.nan, 0, 0)


INVERSE: Primitive = p.smooth("inverse", _inverse_kernel, lambda x, y: -(y * y))
"""1 / x for a length x, and 0 at 0."""

LENGTH = p.smooth("length", torch.sqrt, lambda x, y: INVERSE(y) * 0.5)
"""The root of a sum of squares. At 0 its derivatives are 0, the least subgradient of a norm."""
KINKS[LENGTH] = Kink(lambda node: whole(node.args[0]))


@lowering(aten.var_mean.correction)
def _var_mean(
    x: Node, dim: Shape | None, *, correction: float | None, keepdim: bool
) -> tuple[Node, Node]:
    x, axes = widened(x), p.axes_of(x, dim or None)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    squares = squared_modulus(x - mean(x, axes, keep=True))
    return p.sum_(squares, axes, keepdim) / max(freedom, 0), mean(x, axes, keepdim)


@lowering(aten.std_mean.correction)
def _std_mean(x: Node, dim: Shape | None, **options: Any) -> tuple[Node, Node]:
    variance, centre = _var_mean(x, dim, **options)
    return LENGTH(variance), centre


lowering(aten.var.correction)(lambda x, dim, **options: _var_mean(x, dim, **options)[0])
lowering(aten.std.correction)(lambda x, dim, **options: _std_mean(x, dim, **options)[0])


def _masked_power(x: Node, power: float, flat: Node, value: float) -> Node:
    """x ** power, but the constant `value` where `flat` holds."""
    return p.where(flat, value, p.where(flat, 1, x) ** power)


def _power_sum(x: Node, order: float, axes: Axes, keep: bool) -> Node:
    """Σ |x| ** order. An entry that is 0 has a slope of 0, even where the power has a cusp."""
    if order > 0 == order % 2:
        return p.sum_(squared_modulus(x) ** (order / 2), axes, keep)
    size = absolute(x)
    if order >= 1:
        return p.sum_(size**order, axes, keep)
    at_zero = math.inf if order < 0 else 0
    return p.sum_(_masked_power(size, order, p.eq(size, 0), at_zero), axes, keep)


def vector_norm(x: Node, order: float = 2, axes: Axes = None, keep: bool = False) -> Node:
    """In float32 if `x` has half precision."""
    x = widened(x)
    if order == 0:
        return p.sum_(p.convert(p.ne(x, 0), x.dtype.to_real()), axes, keep)
    if math.isinf(order):
        return (amax if order > 0 else amin)(absolute(x), axes, keep)
    total = _power_sum(x, order, axes, keep)
    if order in (1, 2):
        return total if order == 1 else LENGTH(total)
    return _masked_power(total, 1 / order, p.eq(total, 0 if order > 0 else math.inf), 0)


@lowering(aten.linalg_vector_norm)
def _vector_norm(x: Node, order: float, dim: Shape | None, keepdim: bool, *, dtype: Dtype) -> Node:
    return vector_norm(p.convert(x, dtype), order, dim or None, keepdim)


@lowering(aten.norm.Scalar, aten.norm.ScalarOpt_dtype)
@lowering(aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def _norm(
    x: Node, order: float | None, dim: Shape = (), keepdim: bool = False, *, dtype: Dtype = None
) -> Node:
    return _vector_norm(x, 2 if order is None else order, dim, keepdim, dtype=dtype)


@lowering(aten.dist)
def _dist(x: Node, y: Node, order: float) -> Node:
    x, y = promote(x, y)
    return vector_norm(x - y, order)


@lowering(aten.cosine_similarity)
def _cosine_similarity(x: Node, y: Node, dim: int, eps: float) -> Node:
    """PyTorch's own clamps the norms under `no_grad`, which spoils mixed higher derivatives."""
    x, y = map(widened, promote(x, y))
    shape = p.broadcast_shapes(x.shape, y.shape)
    axis = dim % len(shape) if shape else None

    def unit(v: Node) -> Node:
        if axis is not None:
            v = p.align(v, len(shape))
            v = p.broadcast(v, p.resized(v.shape, axis, shape[axis]))
        return v / clamp(vector_norm(v, 2, axis, keep=True), low=eps)

    return p.sum_(unit(x) * unit(y), axis)


@lowering(aten.renorm)
def _renorm(x: Node, order: float, dim: int, limit: Number) -> Node:
    norm = vector_norm(x, order, p.without(tuple(range(x.ndim)), [dim % x.ndim]), keep=True)
    over = norm > limit
    return x * p.where(over, limit / (p.where(over, norm, 1) + 1e-7), 1)
