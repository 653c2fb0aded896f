"""Maxima, minima and clamps. Entries that tie share the derivative, as PyTorch's do."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive, Shape, Tangents, Type, axis_rules
from jetfold._lowerings.pointwise.arithmetic import binary
from jetfold._lowerings.promotion import promote, widened
from jetfold._lowerings.registry import Kernel, Target, aten, lowering

Axes = int | Iterable[int] | None
_FIRST_WINS_TIES = torch.__version__ < "2.14"
"""In `clamp`, `fmax` and `fmin`. Later releases share a tie of tensors, and give a number all."""


def _selection(name: str, kernel: Kernel, *partials: p.Partial) -> Primitive:
    return p.pointwise(name, kernel, *partials, kinked=True, singular=False)


def _share(t: Node, loses: Node, a: Node, b: Node) -> Node:
    return p.where(loses, 0, t * p.where(p.eq(a, b), 0.5, p.like(1, t)))


MAXIMUM = _selection(
    "maximum",
    torch.maximum,
    lambda t, y, a, b: _share(t, a < b, a, b),
    lambda t, y, a, b: _share(t, b < a, a, b),
)
MINIMUM = _selection(
    "minimum",
    torch.minimum,
    lambda t, y, a, b: _share(t, b < a, a, b),
    lambda t, y, a, b: _share(t, a < b, a, b),
)


def _ignoring_nan(name: str, kernel: Kernel, keeps: Primitive) -> Primitive:
    """`keeps(a, b)` says whether `a` is the result, where `b` is a number."""

    def part(t: Node, a: Node, b: Node) -> Node:
        return t if _FIRST_WINS_TIES else t * p.where(p.eq(a, b), 0.5, p.like(1, t))

    def first(t: Node, y: Node, a: Node, b: Node) -> Node:
        return p.where(keeps(a, b) | p.ne(b, b), part(t, a, b), 0)

    def second(t: Node, y: Node, a: Node, b: Node) -> Node:
        loses = keeps(a, b) if _FIRST_WINS_TIES else keeps(a, b) & p.ne(a, b)
        return p.where(loses | p.ne(b, b), 0, part(t, a, b))

    return _selection(name, kernel, first, second)


FMAX, FMIN = _ignoring_nan("fmax", torch.fmax, p.GE), _ignoring_nan("fmin", torch.fmin, p.LE)
for _op in (MAXIMUM, MINIMUM, FMAX, FMIN):
    lowering(getattr(aten, _op.name))(binary(_op))


def maximum(a: p.Operand, b: p.Operand) -> Node:
    return MAXIMUM(*p.unify(a, b))


def minimum(a: p.Operand, b: p.Operand) -> Node:
    return MINIMUM(*p.unify(a, b))


CLAMP_MIN = _selection(
    "clamp_min",
    torch.clamp_min,
    lambda t, y, x, low: p.where(x >= low, t, 0),
    lambda t, y, x, low: p.where(x < low, t, 0),
)
CLAMP_MAX = _selection(
    "clamp_max",
    torch.clamp_max,
    lambda t, y, x, high: p.where(x <= high, t, 0),
    lambda t, y, x, high: p.where(x > high, t, 0),
)
CLAMP = _selection(
    "clamp",
    torch.clamp,
    lambda t, y, x, low, high: p.where((x >= low) & (x <= high), t, 0),
    lambda t, y, x, low, high: p.where((x < low) & (low <= high), t, 0),
    lambda t, y, x, low, high: p.where((x > high) | (high < low), t, 0),
)


def clamp(x: Node, low: p.Operand | None = None, high: p.Operand | None = None) -> Node:
    """At a bound, the derivative goes to `x`."""
    bounds = [p.like(bound, x) for bound in (low, high) if bound is not None]
    return (CLAMP_MAX if low is None else CLAMP_MIN if high is None else CLAMP)(x, *bounds)


@lowering(aten.clamp, aten.clamp_min, numbers=(1, 2))
def _clamp(x: Node, low: p.Operand | None, high: p.Operand | None = None) -> Node:
    bounds = [bound for bound in (low, high) if bound is not None]
    x = promote(x, *bounds)[0]
    if _FIRST_WINS_TIES or not x.inexact:
        return clamp(x, low, high)
    nodes = [None if bound is None else p.like(bound, x) for bound in (low, high)]
    if not any(isinstance(bound, Node) and bound.op is not p.WEAK for bound in bounds):
        lower, upper = (p.like(math.nan, x) if bound is None else bound for bound in nodes)
        return p.where(p.eq(x, lower) | p.eq(x, upper), p.DETACH(x), clamp(x, low, high))
    return _clamp_by_tensors(x, *nodes)


def _clamp_by_tensors(x: Node, lower: Node | None, upper: Node | None) -> Node:
    raised = x if lower is None else maximum(x, lower)
    result = raised if upper is None else minimum(raised, upper)
    if lower is None or upper is None:
        return result
    return p.where(p.eq(x, lower) & p.eq(x, upper), x, result)


@lowering(aten.clamp_max, numbers=(1,))
def _clamp_max(x: Node, high: p.Operand) -> Node:
    return _clamp(x, None, high)


def mean_of_ties(t: Node, x: Node, chosen: Node, axes: Shape) -> Node:
    """The tangent of a reduction that picks the value `chosen` from `x`: the mean over its ties."""
    chosen = p.reshape(chosen, p.collapsed(x.shape, axes))
    ties = p.eq(x, chosen) | (p.ne(x, x) & p.ne(chosen, chosen))
    count = p.sum_(widened(p.like(ties, t)), axes)
    return p.sum_(p.where(ties, t, 0), axes) / p.like(count, t)


def reduction(name: str, kernel: Kernel, **rules: Any) -> Primitive:
    """A primitive `(x, dim=axes)` that removes some axes and keeps the dtype. See `reduce`."""

    def simplify(x: Node, dim: Shape) -> Node | None:
        trivial = all(x.shape[axis] == 1 for axis in dim)
        return p.reshape(x, p.without(x.shape, dim)) if trivial else None

    return Primitive(
        name,
        lambda x, dim: x.type.with_shape(p.without(x.shape, dim)),
        kernel,
        batch=p.batch_leading("dim"),
        axes=axis_rules.reducing("dim"),
        simplify=simplify,
        **rules,
    )


def reduce(op: Primitive, x: Node, axes: Axes, keep: bool = False) -> Node:
    """Apply a `reduction`. `None` means all axes, and an empty list none."""
    dim = p.axes_of(x, axes)
    result = op(x, dim=dim)
    return p.reshape(result, p.collapsed(x.shape, dim)) if keep else result


def selection_jvp(node: Node, tangents: Tangents) -> Node:
    assert tangents[0] is not None
    return mean_of_ties(tangents[0], node.args[0], node, node.params["dim"])


AMAX = reduction("amax", torch.amax, jvp=selection_jvp, kinked=True, singular=False)
AMIN = reduction("amin", torch.amin, jvp=selection_jvp, kinked=True, singular=False)


def amax(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return reduce(AMAX, x, axes, keep)


def amin(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return reduce(AMIN, x, axes, keep)


lowering(aten.amax)(lambda x, dim, keep: amax(x, dim or None, keep))
lowering(aten.amin)(lambda x, dim, keep: amin(x, dim or None, keep))
lowering(aten.max.default)(amax)
lowering(aten.min.default)(amin)


@lowering(aten.aminmax, aten._aminmax)
def _aminmax(x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _position(
    name: str, kernel: Callable[..., torch.return_types.max | torch.return_types.min]
) -> Primitive:
    return Primitive(
        name,
        lambda x, dim: Type(p.collapsed(x.shape, (dim,)), torch.int64, x.device),
        lambda x, dim: kernel(x, dim, keepdim=True).indices,
        batch=p.batch_leading("dim"),
        axes=axis_rules.along("dim"),
    )


ARGMAX, ARGMIN = _position("argmax", torch.max), _position("argmin", torch.min)
"""The first extreme entry along an axis, which is kept."""


def picked(x: Node, dim: int, keep: bool, find: Callable[[Node, int], Node]) -> tuple[Node, Node]:
    """The entries at the indices `find(x, axis)`, which keep the axis, and those indices."""
    if not x.ndim:
        return x, p.scalar(0, torch.int64, x.device)
    index = find(x, dim % x.ndim)
    value = p.gather(x, index, dim)
    return (value, index) if keep else (p.squeeze(value, dim), p.squeeze(index, dim))


def _register_position(op: Primitive, pair: Target, index: Target) -> None:
    @lowering(pair)
    def with_value(x: Node, dim: int, keep: bool) -> tuple[Node, Node]:
        return picked(x, dim, keep, lambda x, axis: op(x, dim=axis))

    @lowering(index)
    def alone(x: Node, dim: int | None, keep: bool) -> Node:
        if dim is not None:
            return with_value(x, dim, keep)[1]
        return p.reshape(op(p.reshape(x, (x.size,)), dim=0), (1,) * (x.ndim * keep))


_register_position(ARGMAX, aten.max.dim, aten.argmax)
_register_position(ARGMIN, aten.min.dim, aten.argmin)
