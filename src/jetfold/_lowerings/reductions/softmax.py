"""Softmax, its logarithm and `logsumexp`. First-order reverse mode runs on the fused kernels."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.fused import fused
from jetfold._graph import Node, Nodes, Primitive, Results, Shape, Tangents, axis_rules
from jetfold._lowerings.promotion import floating, widened
from jetfold._lowerings.registry import Target, aten, lowering


def _softmax_product(t: Node, y: Node, axis: int) -> Node:
    """The Jacobian diag(y) - y yᵀ is symmetric, so this serves both modes."""
    wide, weights = widened(t), widened(y)
    return p.like(weights * (wide - p.sum_(wide * weights, axis, keep=True)), t)


def _log_softmax_jvp(t: Node, y: Node, axis: int) -> Node:
    wide = widened(t)
    return p.like(wide - p.sum_(wide * p.EXP(widened(y)), axis, keep=True), t)


def _log_softmax_vjp(ct: Node, y: Node, axis: int) -> Node:
    wide = widened(ct)
    return p.like(wide - p.EXP(widened(y)) * p.sum_(wide, axis, keep=True), ct)


def _normaliser(name: str, jvp: Callable[..., Node], vjp: Callable[..., Node]) -> Primitive:
    """`jvp` and `vjp` take a vector, the result and the axis."""
    forward_kernel, backward_kernel = getattr(torch, name), getattr(aten, f"_{name}_backward_data")

    def batch_backward(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Results:
        axis = node.params["axis"]
        if mapped[1]:
            return backward(*p.all_mapped(args, mapped, size), axis=axis + 1)
        return vmapped(lambda ct, y: vjp(ct, y, axis), args, mapped, size)  # it would copy `y`

    backward = fused(
        f"{name}_backward",
        lambda ct, y, axis: backward_kernel.default(ct, y, axis, y.dtype),
        vjp,
        infer=lambda ct, y, axis: y.type,
        batch=batch_backward,
        axes=axis_rules.along("axis"),
        singular=False,
    )
    return Primitive(
        name,
        lambda x, axis: x.type,
        lambda x, axis: forward_kernel(x, axis),
        jvp=lambda node, tangents: jvp(tangents[0], node, **node.params),
        pullback=lambda node, ct, _: [backward(ct, node, **node.params)],
        batch=p.batch_leading("axis"),
        axes=axis_rules.along("axis"),
        singular=False,
    )


SOFTMAX = _normaliser("softmax", _softmax_product, _softmax_product)
LOG_SOFTMAX = _normaliser("log_softmax", _log_softmax_jvp, _log_softmax_vjp)


def _along(op: Primitive, x: Node, axis: int) -> Node:
    if not x.ndim:
        return p.reshape(op(p.reshape(x, (1,)), axis=0), ())
    return op(x, axis=axis % x.ndim)


def softmax(x: Node, axis: int) -> Node:
    return _along(SOFTMAX, x, axis)


def log_softmax(x: Node, axis: int) -> Node:
    return _along(LOG_SOFTMAX, x, axis)


def _logsumexp_jvp(node: Node, tangents: Tangents) -> Node:
    (x,), (t,), axis = node.args, tangents, node.params["axis"]
    assert t is not None
    # exp(x - y) would lose the weights wherever y has rounded to the largest x.
    weights = p.EXP(x - p.unsqueeze(node, axis)) if x.dtype.is_complex else softmax(x, axis)
    return p.sum_(t * weights, axis)


LOGSUMEXP = Primitive(
    "logsumexp",
    lambda x, axis: x.type.with_shape(p.without(x.shape, (axis,))),
    lambda x, axis: torch.logsumexp(x, axis),
    jvp=_logsumexp_jvp,
    batch=p.batch_leading("axis"),
    axes=axis_rules.reducing("axis"),
    singular=False,
)


def logsumexp(x: Node, axes: int | Iterable[int] | None = None, keep: bool = False) -> Node:
    """`None` means all axes."""
    dims = p.axes_of(x, axes)
    if not dims:
        return x
    if len(dims) == 1:
        total = LOGSUMEXP(x, axis=dims[0])
    else:
        last = p.permute(x, [*p.without(tuple(range(x.ndim)), dims), *dims])
        kept = p.without(x.shape, dims)
        merged = p.reshape(last, (*kept, math.prod(x.shape[axis] for axis in dims)))
        total = LOGSUMEXP(merged, axis=len(kept))
    return p.reshape(total, p.collapsed(x.shape, dims)) if keep else total


def safe_softmax(x: Node, axis: int) -> Node:
    """Softmax, but a row that is all -∞ gives zeros, and so do its derivatives."""
    alive = p.sum_(p.ne(x, -math.inf), axis, keep=True)
    return p.where(alive, softmax(p.where(alive, x, 0), axis), 0)


def _register(function: Callable[[Node, int], Node], public: Target, private: Target) -> None:
    lowering(public)(lambda x, dim, dtype: function(p.convert(x, dtype), dim))
    lowering(private)(lambda x, dim, widen: function(widened(x) if widen else x, dim))


_register(softmax, aten.softmax.int, aten._softmax)
_register(log_softmax, aten.log_softmax.int, aten._log_softmax)
lowering(aten._safe_softmax)(lambda x, dim, dtype: safe_softmax(p.convert(x, dtype), dim))
lowering(aten._softmax_backward_data)(lambda ct, y, dim, _: _softmax_product(ct, y, dim))
lowering(aten._log_softmax_backward_data)(lambda ct, y, dim, _: _log_softmax_vjp(ct, y, dim))


@lowering(aten.logsumexp.default)
def _logsumexp(x: Node, dim: Shape, keepdim: bool) -> Node:
    return logsumexp(floating(x), dim or None, keepdim)
