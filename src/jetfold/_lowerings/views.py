"""Views, copies and joins. The tracer writes through a view by transposing its lowering."""

import itertools
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import ALL, Node, Primitive, Shape
from jetfold._lowerings.promotion import promote
from jetfold._lowerings.registry import LOWERINGS, decomposition, lowering

aten = torch.ops.aten

lowering(aten.view.default, aten._unsafe_view, aten._reshape_copy)(p.reshape)
lowering(aten.permute)(p.permute)
lowering(aten.unsqueeze)(p.unsqueeze)
lowering(aten.flip)(p.flip)
lowering(aten.detach)(p.STOP)
lowering(aten._conj, aten._conj_physical)(p.conj)


@lowering(aten.alias, aten.clone, aten.lift)
def _same(x: Node, **_: Any) -> Node:
    return x


@lowering(aten._reshape_alias)
def _reshape_alias(x: Node, shape: Shape, strides: Shape) -> Node:
    return p.reshape(x, shape)


@lowering(aten._neg_view)
def _neg_view(x: Node) -> Node:
    return -x


@lowering(aten._to_copy)
def _to_copy(x: Node, *, dtype: Any, layout: Any, device: Any, **_: Any) -> Any:
    if layout not in (None, torch.strided):
        return NotImplemented
    return p.convert(x, dtype, None if device is None else resolved(device))


def resolved(device: Any) -> torch.device:
    """The device, with its index, on which a factory would put a tensor."""
    return p.CPU if device is None else torch.empty(0, device=device).device


@lowering(aten.copy.default, aten.fill.Tensor, aten.fill.Scalar, numbers=(1,))
def _copy(x: Node, source: p.Operand, non_blocking: bool = False) -> Node:
    value = p.like(source, x)
    return p.broadcast(p.reshape(value, value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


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


@lowering(aten.slice.Tensor)
def _slice(x: Node, dim: int, start: int | None, end: int | None, step: int) -> Node:
    entries = range(x.shape[dim])[start:end:step]
    return p.narrow(x, dim, entries.start, len(entries), step)


@lowering(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split_with_sizes(x: Node, sizes: Shape, dim: int) -> list[Node]:
    starts = itertools.accumulate(sizes, initial=0)
    return [p.narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowering(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Node, size: int, dim: int) -> list[Node]:
    length = x.shape[dim]
    sizes = tuple(min(size, length - start) for start in range(0, length, max(size, 1)))
    return _split_with_sizes(x, sizes or (0,), dim)


def _windows(shape: Shape, axis: int, size: int, step: int) -> Shape:
    return (*p.resized(shape, axis, (shape[axis] - size) // step + 1), size)


UNFOLD: Primitive = Primitive(
    "unfold",
    lambda x, axis, size, step: x.type.with_shape(_windows(x.shape, axis, size, step)),
    lambda x, axis, size, step: x.unfold(axis, size, step),
    linear=ALL,
    transpose=lambda node, ct, _: [
        FOLD(ct, length=node.args[0].shape[node.params["axis"]], **node.params)
    ],
    batch=p.batch_leading("axis"),
    view=True,
    singular=False,
)
FOLD: Primitive = Primitive(
    "fold",
    lambda x, axis, length, **_: x.type.with_shape(p.resized(x.shape[:-1], axis, length)),
    lambda x, axis, size, step, length: aten.unfold_backward.default(
        x, p.resized(x.shape[:-1], axis, length), axis, size, step
    ),
    linear=ALL,
    transpose=lambda node, ct, _: [
        UNFOLD(ct, **{k: node.params[k] for k in ("axis", "size", "step")})
    ],
    batch=p.batch_leading("axis"),
    singular=False,
)
"""Windows added up where they overlap: the transpose of `UNFOLD`."""


@lowering(aten.unfold.default)
def unfold(x: Node, axis: int, size: int, step: int) -> Node:
    """An axis becomes the windows that start `step` apart, and a new last axis their entries."""
    if not x.ndim:
        return p.narrow(p.reshape(x, (1,)), 0, 0, size)
    return UNFOLD(x, axis=axis % x.ndim, size=size, step=step)


@lowering(aten.unfold_backward)
def _unfold_backward(x: Node, shape: Shape, axis: int, size: int, step: int) -> Node:
    if not shape:
        return p.sum_(x)
    axis %= len(shape)
    return FOLD(x, axis=axis, size=size, step=step, length=shape[axis])


@lowering(aten.as_strided.default)
def _as_strided(storage: Node, shape: Shape, strides: Shape, offset: None) -> Node:
    """Of a contiguous vector, to which the tracer reduces every other case."""
    if 0 in shape:
        return p.zeros(storage.type.with_shape(shape))
    places = p.scalar(0, torch.int64, storage.device)
    for size, step in zip(shape, strides, strict=True):
        places = p.unsqueeze(places, -1) + p.iota(size, storage.device) * step
    return p.take(storage, places)


def _recast_shape(x: Node, dtype: torch.dtype) -> Shape:
    return x.shape and (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize)


BITCAST = Primitive(
    "bitcast",
    lambda x, dtype: x.type.with_dtype(dtype).with_shape(_recast_shape(x, dtype)),
    lambda x, dtype: x.clone(memory_format=torch.contiguous_format).view(dtype),
    batch=p.batch_leading(),
)
"""The same bytes as another dtype. As in PyTorch, no derivative passes."""


@lowering(aten.view.dtype)
def _view_as_dtype(x: Node, dtype: torch.dtype) -> Node:
    return p.STOP(x) if dtype is x.dtype else BITCAST(x, dtype=dtype)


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


@lowering(aten.cat.default)
def _cat(parts: tuple[Node, ...], dim: int) -> Node:
    promoted = promote(*parts)
    return p.concat([part for part in promoted if part.shape != (0,)] or promoted[:1], dim)


@lowering(aten.stack.default)
def _stack(parts: tuple[Node, ...], dim: int) -> Node:
    return _cat(tuple(p.unsqueeze(part, dim) for part in parts), dim)


@lowering(aten.repeat)
def _repeat(x: Node, repeats: Shape) -> Node:
    pairs = list(zip(repeats, p.align(x, len(repeats)).shape, strict=True))
    spaced = p.reshape(x, [n for _, size in pairs for n in (1, size)])
    return p.reshape(p.broadcast(spaced, itertools.chain(*pairs)), [a * b for a, b in pairs])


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


def _register_scatter(op: Any, view: Any) -> None:
    @decomposition(op)
    def scatter(x: Tensor, source: Tensor, *args: Any) -> Tensor:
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
def _fill_diagonal(x: Tensor, value: Any, wrap: bool) -> Tensor:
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


@decomposition(aten.detach_.default)
def _detach_in_place(x: Tensor) -> Any:
    """`torch.tensor` ends with this on the meta device, for a tensor that has no history."""
    return NotImplemented if x.requires_grad or _torch.state.trace.varies(x) else x
