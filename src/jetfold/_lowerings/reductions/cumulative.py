"""Running sums, products and extrema, and the product itself.

The tangent of each smooth one obeys a first-order linear recurrence. Solving that, in place of
dividing by the entries, keeps every order right where entries are zero.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import ALL, Node, Primitive, Shape, Tangents, axis_rules
from jetfold._lowerings.pointwise.special import gap
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.extrema import picked
from jetfold._lowerings.registry import Dtype, Kernel, Target, aten, lowering

_WRITTEN_OUT = 4
"""A product of up to this many factors is cheaper, at every order, as plain multiplications."""


def _scan(name: str, kernel: Kernel, **rules: Any) -> Primitive:
    """A primitive `(x, axis=...)` whose first entry along the axis is that of its last argument."""
    return Primitive(
        name,
        lambda *args, axis: args[-1].type,
        kernel,
        batch=p.batch_leading("axis"),
        axes=axis_rules.along("axis"),
        simplify=lambda *args, axis: args[-1] if args[-1].shape[axis] <= 1 else None,
        **rules,
    )


def _delayed(x: Node, axis: int, first: float) -> Node:
    """Entry i is entry i - 1 of `x`."""
    head = p.full(first, x.type.with_shape(p.resized(x.shape, axis, 1)))
    return p.concat([head, p.narrow(x, axis, 0, x.shape[axis] - 1)], axis)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    """Along the first axis. Joining neighbours halves the problem, so the work is linear."""
    if b.shape[0] < 2:
        return b
    odd = _solve(a[1::2] * a[:-1:2], torch.addcmul(b[1::2], a[1::2], b[:-1:2]))
    result = b.clone()
    result[1::2] = odd
    result[2::2] = torch.addcmul(b[2::2], a[2::2], odd[: (b.shape[0] - 1) // 2])
    return result


def _recurrence_kernel(a: Tensor, b: Tensor, axis: int) -> Tensor:
    a, b = (x.movedim(axis, 0).contiguous() for x in (a, b))
    return _solve(a, b).movedim(0, axis).contiguous()


def _recurrence_jvp(node: Node, tangents: Tangents) -> Node:
    (da, db), axis = tangents, node.params["axis"]
    forcing = p.add_all([None if da is None else da * _delayed(node, axis, 0), db])
    assert forcing is not None
    return RECURRENCE(node.args[0], forcing, axis=axis)


def _recurrence_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    # The adjoint runs backwards: λᵢ = conj(aᵢ₊₁) λᵢ₊₁ + cotangentᵢ.
    axis = node.params["axis"]
    factors = _delayed(p.flip(p.conj(node.args[0]), [axis]), axis, 0)
    adjoint = p.flip(RECURRENCE(factors, p.flip(cotangent, [axis]), axis=axis), [axis])
    return [adjoint * p.conj(_delayed(node, axis, 0)) if wanted[0] else None, adjoint]


RECURRENCE: Primitive = _scan(
    "recurrence", _recurrence_kernel, jvp=_recurrence_jvp, pullback=_recurrence_pullback
)
"""`(a, b)` gives y with y₀ = b₀ and yᵢ = aᵢ yᵢ₋₁ + bᵢ."""


def _cumsum_transpose(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    axis = node.params["axis"]
    return [p.flip(CUMSUM(p.flip(cotangent, [axis]), axis=axis), [axis])]


def _cumprod_jvp(node: Node, tangents: Sequence[Node]) -> Node:
    axis = node.params["axis"]
    return RECURRENCE(node.args[0], tangents[0] * _delayed(node, axis, 1), axis=axis)


def _logcumsumexp_jvp(node: Node, tangents: Sequence[Node]) -> Node:
    """Each tangent is a weighted mean of the one before and the new entry's, so none overflows."""
    axis, length = node.params["axis"], node.shape[node.params["axis"]]
    before, after = (p.narrow(node, axis, start, length - 1) for start in (0, 1))
    kept = p.embed(p.EXP(gap(before, after)), axis, 1, length)
    return RECURRENCE(kept, tangents[0] * p.EXP(gap(node.args[0], node)), axis=axis)


CUMSUM: Primitive = _scan(
    "cumsum",
    lambda x, axis: torch.cumsum(x, axis, dtype=x.dtype),
    linear=ALL,
    transpose=_cumsum_transpose,
    singular=False,
)
CUMPROD = _scan(
    "cumprod",
    lambda x, axis: torch.cumprod(x, axis, dtype=x.dtype),
    jvp=_cumprod_jvp,
    singular=False,
)
LOGCUMSUMEXP = _scan(
    "logcumsumexp", lambda x, axis: torch.logcumsumexp(x, axis), jvp=_logcumsumexp_jvp
)


def _accumulated(x: Node, dtype: torch.dtype | None) -> Node:
    return widened(p.convert(x, dtype or (x.dtype if x.inexact else torch.int64)))


def _register(op: Primitive, *targets: Target) -> None:
    @lowering(*targets)
    def lower(x: Node, dim: int, *, dtype: Dtype = None) -> Node:
        x = _accumulated(x, dtype)
        return op(x, axis=dim % x.ndim) if x.ndim else x


_register(CUMSUM, aten.cumsum)
_register(CUMPROD, aten.cumprod)
_register(LOGCUMSUMEXP, aten.logcumsumexp, aten._logcumsumexp)


def _prod_jvp(node: Node, tangents: Tangents) -> Node:
    """An entry's slope is the product of those before it, times the product of those after it."""
    x, axis = node.args[0], node.args[0].ndim - 1

    def before(x: Node) -> Node:
        return _delayed(CUMPROD(x, axis=axis), axis, 1)

    return p.sum_(
        p.or_zeros(tangents[0], x.type) * (before(x) * p.flip(before(p.flip(x, [axis])), [axis])),
        axis,
    )


PROD = Primitive(
    "prod",
    lambda x: x.type.with_shape(x.shape[:-1]),
    # Inductor cannot compile a product whose result is a boolean.
    lambda x: x.all(-1) if x.dtype is torch.bool else torch.prod(x, -1, dtype=x.dtype),
    jvp=_prod_jvp,
    batch=p.batch_leading(),
    axes=axis_rules.leading(1),
    singular=False,
)


def prod(x: Node, axes: int | Shape | None = None, keep: bool = False) -> Node:
    """For lowerings, which never see a symbolic size."""
    dim = p.axes_of(x, axes)
    shape, count = p.without(x.shape, dim), math.prod(x.shape[axis] for axis in dim)
    rows = p.reshape(p.permute(x, p.without(tuple(range(x.ndim)), dim) + dim), (*shape, count))
    if count > _WRITTEN_OUT:
        result = PROD(rows)
    else:
        factors = p.unbind(rows, -1) or [p.full(1, x.type.with_shape(shape))]
        result = functools.reduce(operator.mul, factors)
    return p.reshape(result, p.collapsed(x.shape, dim)) if keep else result


@lowering(aten.prod)
def _prod(x: Node, dim: int | None = None, keepdim: bool = False, *, dtype: Dtype) -> Node:
    return prod(_accumulated(x, dtype), dim, keepdim)


def _register_running(name: str) -> None:
    kernel = getattr(torch, name)
    leader = Primitive(
        f"{name}_index",
        lambda x, axis: x.type.with_dtype(torch.int64),
        lambda x, axis: kernel(x, axis).indices,
        batch=p.batch_leading("axis"),
        axes=axis_rules.along("axis"),
    )
    find = lambda x, axis: leader(x, axis=axis)
    lowering(getattr(aten, name))(lambda x, dim: picked(x, dim, True, find))


_register_running("cummax")
_register_running("cummin")
