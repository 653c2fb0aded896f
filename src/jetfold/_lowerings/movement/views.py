"""Views, and their forms that share no memory: `*_copy` reads, and `*_scatter` writes.

The tracer writes through a view by transposing its lowering.
"""

import itertools
from collections.abc import Sequence

from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.movement import windows  # noqa: F401  (its rules are copied)
from jetfold._lowerings.registry import (
    LOWERINGS,
    Computed,
    Overload,
    aten,
    decomposition,
    given_shapes,
    lowering,
)

lowering(aten.view.default, aten._unsafe_view, aten._reshape_copy)(p.reshape)
lowering(aten.permute)(p.permute)
lowering(aten.unsqueeze)(p.unsqueeze)
lowering(aten.flip)(p.flip)
lowering(aten.detach)(p.DETACH)
lowering(aten._conj, aten._conj_physical)(p.conj)


@given_shapes(aten.view.default, aten._unsafe_view, aten._reshape_copy)
def _view_as(shapes: Sequence[Shape], x: Node, shape: Shape) -> Node:
    return p.reshape(x, shapes[0])


@lowering(aten.alias, aten.clone, aten.lift)
def _same(x: Node, **_: object) -> Node:
    return x


@lowering(aten._reshape_alias)
def _reshape_alias(x: Node, shape: Shape, strides: Shape) -> Node:
    return p.reshape(x, shape)


@lowering(aten._neg_view)
def _neg_view(x: Node) -> Node:
    return -x


@lowering(aten.t)
def _t(x: Node) -> Node:
    return p.swap(x) if x.ndim == 2 else x


@lowering(aten.transpose.int)
def _transpose(x: Node, first: int, second: int) -> Node:
    return p.swap(x, first, second) if x.ndim else x


@lowering(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Node, dim: int | Shape | None = None) -> Node:
    return p.reshape(x, p.without(x.shape, [a for a in p.axes_of(x, dim) if x.shape[a] == 1]))


@lowering(aten.expand)
def _expand(x: Node, size: Shape, *, implicit: bool) -> Node:
    old = p.align(x, len(size)).shape
    return p.broadcast(x, [a if b == -1 else b for a, b in zip(old, size, strict=True)])


lowering(aten.select.int)(p.select)
lowering(aten.unbind.int)(p.unbind)


def _window(x: Node, dim: int, start: int, count: int, step: int = 1) -> Node:
    """An empty slice would fold to a constant, but PyTorch backpropagates zeros through it."""
    if count == 0 and x.inexact and 0 not in x.shape:
        return p.take(x, p.iota(0, x.device), dim)
    return p.narrow(x, dim, start, count, step)


@lowering(aten.slice.Tensor)
def _slice(x: Node, dim: int, start: int | None, end: int | None, step: int) -> Node:
    entries = range(x.shape[dim])[start:end:step]
    return _window(x, dim, entries.start, len(entries), step)


@given_shapes(aten.slice.Tensor)
def _slice_to(
    shapes: Sequence[Shape], x: Node, dim: int, start: int | None, end: int | None, step: int
) -> Node:
    first, count = start or 0, shapes[0][dim]
    first = max(first + x.shape[dim], 0) if first < 0 else first
    return _window(x, dim, first if count else 0, count, step)


@lowering(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split_with_sizes(x: Node, sizes: Shape, dim: int) -> list[Node]:
    starts = itertools.accumulate(sizes, initial=0)
    return [_window(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowering(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Node, size: int, dim: int) -> list[Node]:
    length = x.shape[dim]
    sizes = tuple(min(size, length - start) for start in range(0, length, max(size, 1)))
    return _split_with_sizes(x, sizes or (0,), dim)


@given_shapes(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split_into(shapes: Sequence[Shape], x: Node, size: int, dim: int) -> list[Node]:
    return _split_with_sizes(x, tuple(shape[dim] for shape in shapes), dim)


@lowering(aten.diagonal.default)
def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    first, second = first % x.ndim, second % x.ndim
    x = p.permute(x, [*(a for a in range(x.ndim) if a not in (first, second)), first, second])
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(x.shape[-2] - row, x.shape[-1] - column), 0)
    return p.DIAGONAL(p.narrow(p.narrow(x, -2, row, count), -1, column, count))


@lowering(aten.diag_embed)
def _diag_embed(x: Node, offset: int, first: int, second: int) -> Node:
    size = x.shape[-1] + abs(offset)
    matrix = p.embed(p.DIAGONAL_MATRIX(x), -2, max(-offset, 0), size)
    matrix = p.embed(matrix, -1, max(offset, 0), size)
    first, second = first % matrix.ndim, second % matrix.ndim
    others = [axis for axis in range(matrix.ndim) if axis not in (first, second)]
    return p.permute(matrix, p.inverse([*others, first, second]))


@decomposition(aten.detach_.default)
def _detach_in_place(x: Tensor) -> Computed:
    """`torch.tensor` ends with this on the meta device, for a tensor that has no history."""
    return NotImplemented if x.requires_grad or _torch.state.trace.varies(x) else x


_COPIED = """_conj _neg_view _reshape_alias alias detach diagonal expand permute select slice split
split_with_sizes squeeze t transpose unbind unfold unsqueeze view"""
for _name in _COPIED.split():
    for _copy_op in _torch.overloads(getattr(aten, f"{_name}_copy")):
        _view = getattr(getattr(aten, _name), _copy_op.name().partition(".")[2] or "default", None)
        if _view in LOWERINGS:
            LOWERINGS[_copy_op] = LOWERINGS[_view]


@lowering(aten.narrow_copy)
def _narrow_copy(x: Node, dim: int, start: int, count: int) -> Node:
    return p.narrow(x, dim, start + x.shape[dim] * (start < 0), count)


def _register_scatter(op: Overload, view: Overload) -> None:
    @decomposition(op)
    def scatter(x: Tensor, source: Tensor, *args: int | None) -> Tensor:
        result = x.clone()
        overwrite(view(result, *args), source)
        return result


def overwrite(window: Tensor, source: Tensor) -> None:
    """`copy_`, without broadcasting."""
    if window.shape != source.shape:
        raise RuntimeError(
            "expected src to have a size equal to the slice of self. "
            f"src size = {list(source.shape)}, slice size = {list(window.shape)}"
        )
    window.copy_(source)


_register_scatter(aten.slice_scatter, aten.slice.Tensor)
_register_scatter(aten.select_scatter, aten.select.int)
_register_scatter(aten.diagonal_scatter, aten.diagonal.default)


@decomposition(aten.fill_diagonal_.default)
def _fill_diagonal(x: Tensor, value: Number, wrap: bool) -> Tensor:
    """PyTorch's own goes through `as_strided`, which hides the diagonal from the planner."""
    if x.ndim < 2:
        raise RuntimeError("dimensions must larger than 1")
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise RuntimeError("all dimensions of input must be of equal length")
    for start in range(0, len(x) if wrap else 1, x.shape[1] + 1):
        entries = x[start:]
        while entries.ndim > 1:
            entries = entries.diagonal()
        entries.fill_(value)
    return x
