"""Every spelling of a write at indices or under a mask. Each ends as one `scatter_reduce`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.indexing.indexing import (
    MASKS,
    check_mask,
    clamped,
    corner,
    has_mask,
    position,
    selection,
    with_axis,
    without_masks,
)
from jetfold._lowerings.indexing.scatter import scatter_reduce
from jetfold._lowerings.registry import Computed, aten, decomposition, lowering, require


def _in_corner(x: Node, shape: Shape, update: Callable[[Node], Node]) -> Node:
    """`x`, with its leading entries on each axis updated."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            if size > x.shape[axis]:
                raise ValueError(f"an index of shape {shape} is larger than {x}")
            head = _in_corner(p.narrow(x, axis, 0, size), shape, update)
            return p.concat([head, p.narrow(x, axis, size, x.shape[axis] - size)], axis)
    return update(x)


_SPELLINGS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


@lowering(aten.scatter, aten.scatter_reduce.two)
def _scatter(
    x: Node,
    dim: int,
    index: Node,
    source: p.Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if not index.size:
        return x
    whole, places = with_axis(x), p.convert(with_axis(index), torch.int64)
    axis, how = dim % whole.ndim, reduce and _SPELLINGS.get(reduce, reduce)
    if isinstance(source, Node):
        values = corner(with_axis(source), places.shape)
    else:
        values = p.broadcast(p.like(source, x), places.shape)
    shape = p.resized(places.shape, axis, whole.shape[axis])
    update = lambda part: scatter_reduce(part, places, values, axis, how, include_self)
    return p.reshape(_in_corner(whole, shape, update), x.shape)


@lowering(aten.scatter_add.default)
def _scatter_add(x: Node, dim: int, index: Node, source: Node) -> Node:
    return _scatter(x, dim, index, source, "sum")


def _write_slices(
    x: Node,
    dim: int,
    index: Node,
    source: Node,
    reduce: str | None = None,
    include_self: bool = True,
    wraps: bool = False,
) -> Node:
    whole = with_axis(x)
    axis = dim % whole.ndim
    places = position(index, x, whole.shape[axis], wraps)
    places = p.reshape(places, p.resized((1,) * whole.ndim, axis, index.size))
    values = p.broadcast(source, p.resized(whole.shape, axis, index.size))
    return p.reshape(scatter_reduce(whole, places, values, axis, reduce, include_self), x.shape)


lowering(aten.index_copy.default, aten.index_reduce.default)(_write_slices)


@lowering(aten.index_add.default)
def _index_add(x: Node, dim: int, index: Node, source: Node, *, alpha: Number) -> Node:
    return _write_slices(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@lowering(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, numbers=(3,))
def _index_fill(x: Node, dim: int, index: Node, value: p.Operand) -> Node:
    return _write_slices(x, dim, index, p.like(value, x), wraps=True)


@lowering(aten.put)
def _put(x: Node, index: Node, source: Node, accumulate: bool) -> Node:
    flat, values = p.reshape(x, (x.size,)), p.reshape(source, (source.size,))
    reduce = "sum" if accumulate else None
    return p.reshape(_write_slices(flat, 0, index, values, reduce, wraps=True), x.shape)


def _lone_mask(x: Any, indices: Sequence[Tensor | Node | None]) -> tuple[Any, int, int] | None:
    """A mask that is the only index, with the numbers of axes before and after it."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in MASKS:
        return None
    before, mask = given[0]
    return mask, before, x.ndim - before - mask.ndim


def _trimmed(values: Node, rank: int) -> Node:
    """Assignment ignores leading axes of size 1."""
    return p.align(p.reshape(values, values.shape[max(values.ndim - rank, 0) :]), rank)


@lowering(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    values = p.like(values, x)
    if (lone := _lone_mask(x, indices)) is not None:  # and the values do not vary along it
        mask, before, after = lone
        sizes = _trimmed(values, before + 1 + after).shape
        values = p.reshape(values, sizes[:before] + (1,) * mask.ndim + sizes[before + 1 :])
        mask = p.reshape(p.convert(mask, torch.bool, x.device), mask.shape + (1,) * after)
        return p.where(mask, x + values if accumulate else values, x)
    chosen = selection(x, indices)
    merged, index, axis, order = chosen
    values = p.broadcast(_trimmed(values, len(chosen.shape)), chosen.shape)
    values = p.reshape(values, p.resized(merged.shape, axis, index.size))
    places = p.reshape(index, p.resized((1,) * merged.ndim, axis, index.size))
    result = scatter_reduce(merged, places, values, axis, "sum" if accumulate else None)
    return p.permute(p.reshape(result, [x.shape[a] for a in order]), p.inverse(order))


@decomposition(aten.index_put.default)
def _index_put_by_mask(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Computed:
    if not has_mask(indices):
        return NotImplemented
    if (lone := _lone_mask(x, indices)) is not None:
        mask, before, after = lone
        check_mask(x, mask, before)
        if values.ndim <= after or values.shape[-1 - after] == 1:
            return NotImplemented
        if not _torch.state.trace.is_constant(mask):  # the values say how many entries are true
            count = values.shape[-1 - after]
            message = f"shape mismatch: the mask must select {count} entries, one for each value"
            require((mask != 0).sum() == count, RuntimeError(message))
            places = torch.nonzero_static(mask, size=count, fill_value=0).unbind(1)
            return aten.index_put.default(x, [*[None] * before, *places], values, accumulate)
    return aten.index_put.default(x, without_masks(x, indices), values, accumulate)


@lowering(aten._unsafe_masked_index_put_accumulate)
def _masked_accumulate(x: Node, mask: Node, indices: Sequence[Node | None], values: Node) -> Node:
    return index_put(x, clamped(x, indices), p.where(mask, values, 0), True) if x.size else x


@decomposition(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if mask.dtype is not torch.bool or source.dtype != x.dtype:
        raise RuntimeError(
            "masked_scatter needs a boolean mask, and a source with the dtype of the tensor, but "
            f"got {mask.dtype}, {source.dtype} and {x.dtype}"
        )
    x, mask = torch.broadcast_tensors(x, mask)
    count = source.numel()
    require(
        mask.sum() <= count, RuntimeError("Number of elements of source < number of ones in mask")
    )
    if not count:
        return x.clone()
    rank = (mask.reshape(-1).cumsum(0) - 1).clamp(0, count - 1)
    return torch.where(mask, source.reshape(-1).index_select(0, rank).view(x.shape), x)
