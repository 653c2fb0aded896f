"""Writing and reducing at indices.

Where an index repeats, the last write wins, and only that write has a derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Nodes, Number, Primitive, Shape, Tangents, leaf, substitute
from jetfold._lowerings.indexing import (
    MASKS,
    check_mask,
    clamped,
    corner,
    counting,
    has_mask,
    position,
    selection,
    with_axis,
    without_masks,
)
from jetfold._lowerings.padding import pad
from jetfold._lowerings.registry import decomposition, lowering, require
from jetfold._transforms.forward import push

aten = torch.ops.aten

_ORDER = Primitive(
    "index_order",
    lambda index, axis: index.type,
    lambda index, axis: torch.argsort(index, dim=axis, stable=True),
    batch=p.batch_leading("axis"),
)


def _compact(index: Node, axis: int) -> Node:
    """An index without the other axes along which it is only broadcast."""
    if index.op is not p.BROADCAST:
        return index
    inner = p.align(index.args[0], index.ndim)
    return p.broadcast(inner, p.resized(inner.shape, axis, index.shape[axis]))


def tally(index: Node, axis: int, size: int) -> Node:
    """How often each place along an axis is named."""
    return p.scatter_add(p.full(1, index.type), index, axis, size)


def _last_writer(index: Node, axis: int, size: int) -> Node:
    """For each place along an axis, the last entry of the index that names it, or -1."""
    nobody = p.full(-1, index.type.with_shape(p.resized(index.shape, axis, size)))
    return scatter_reduce(
        nobody, index, p.broadcast(counting(index, axis), index.shape), axis, "amax"
    )


def _read(x: Node, index: Node, axis: int) -> Node:
    """`gather`, by whole slices where the index varies only along the axis."""
    if index.size == index.shape[axis]:
        return p.take(x, p.reshape(index, (index.size,)), axis)
    return p.gather(x, index, axis)


def _winners(index: Node, axis: int, size: int) -> Node:
    """For each entry of the index, the last one that names the same place."""
    return p.gather(_last_writer(index, axis, size), index, axis)


def _overwrite_kernel(x: Tensor, index: Tensor, values: Tensor, axis: int) -> Tensor:
    if index.numel() == index.shape[axis]:
        return x.index_copy(axis, index.reshape(-1), values)
    return x.scatter(axis, index.expand(values.shape), values)


def _transpose_overwrite(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    (x, index, values), axis = node.args, node.params["axis"]
    wins = p.eq(_winners(index, axis, x.shape[axis]), counting(index, axis))
    kept = OVERWRITE(cotangent, index, p.zeros(values.type), axis=axis)
    return [kept, None, p.where(wins, _read(cotangent, index, axis), 0)]


def _batch_overwrite(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    x, index, values = p.all_mapped(args, mapped, size)
    index = index if mapped[1] else p.unsqueeze(args[1], 0)
    return OVERWRITE(x, index, values, axis=node.params["axis"] + 1)


OVERWRITE: Primitive = Primitive(
    "overwrite",
    lambda x, index, values, axis: x.type,
    _overwrite_kernel,
    linear=((0, 2),),
    transpose=_transpose_overwrite,
    batch=_batch_overwrite,
    singular=False,
)
"""Values for the same place must be equal, because PyTorch's kernels write in any order."""


def scatter(x: Node, index: Node, values: Node, axis: int) -> Node:
    """As `torch.scatter`. The index broadcasts to `values`, which match `x` on the other axes."""
    if not values.size:
        return x
    index = _compact(index, axis)
    if values.op is not p.BROADCAST or p.align(values.args[0], x.ndim).shape[axis] > 1:
        values = _read(values, _winners(index, axis, x.shape[axis]), axis)
    return OVERWRITE(x, index, values, axis=axis)


def _products(x: Node, index: Node, values: Node, axis: int, include_self: bool) -> Node:
    """By multiplications alone, so that every order is right at zeros.

    Sorting makes each group a run. Doubling steps leave its product in its last entry.
    """
    order = _ORDER(index, axis=axis)
    keys, running = p.gather(index, order, axis), p.gather(values, order, axis)
    count, step = index.shape[axis], 1
    while step < count:
        shift = (0, 0) * (x.ndim - 1 - axis) + (step, -step)
        running *= p.where(p.eq(pad(keys, shift, -1), keys), pad(running, shift), 1)
        step *= 2
    if include_self:
        return x * scatter(p.full(1, x.type), keys, running, axis)
    return scatter(x, keys, running, axis)


def _scatter_reduce_jvp(node: Node, tangents: Tangents) -> Node | None:
    (x, index, values), axis = node.args, node.params["axis"]
    include_self, size = node.params["include_self"], x.shape[axis]
    if node.params["reduce"] == "prod":
        a, b = leaf(x.type), leaf(values.type)
        product = _products(a, index, b, axis, include_self)
        (tangent,) = push([product], {a: tangents[0], b: tangents[2]})
        return None if tangent is None else substitute([tangent], {a: x, b: values})[0]
    # Ties share the derivative equally.
    wins = p.eq(values, p.gather(node, index, axis)) | p.ne(values, values)
    winners = p.scatter_add(p.convert(wins, torch.int64), index, axis, size)
    stays = p.eq(x, node) | p.ne(x, x) if include_self else p.eq(winners, 0)
    terms = [None if tangents[0] is None else p.where(stays, tangents[0], 0)]
    if tangents[2] is not None:
        terms.append(p.scatter_add(p.where(wins, tangents[2], 0), index, axis, size))
    total = p.add_all(terms)
    return None if total is None else total / p.like(winners + stays, x)


SCATTER_REDUCE = Primitive(
    "scatter_reduce",
    lambda x, index, values, **_: x.type,
    lambda x, index, values, axis, reduce, include_self: torch.scatter_reduce(
        x.contiguous(), axis, index, values, reduce, include_self=include_self
    ),
    jvp=_scatter_reduce_jvp,
    batch=p.batch_leading("axis"),
)


def _plus(x: Node, added: Node) -> Node:
    return added if p.value_of(x) == 0 else x + added


def _accumulated(x: Node, index: Node, values: Node, axis: int) -> Node:
    index = _compact(index, axis)
    if index.size == index.shape[axis]:
        return _plus(x, p.take_add(values, p.reshape(index, (index.size,)), axis, x.shape[axis]))
    return _plus(x, p.scatter_add(values, index, axis, x.shape[axis]))


def scatter_reduce(
    x: Node, index: Node, values: Node, axis: int, reduce: str | None, include_self: bool = True
) -> Node:
    """As `torch.scatter_reduce`, with arguments as for `scatter`, which `None` asks for."""
    if not values.size:
        return x
    if reduce is None:
        return scatter(x, index, values, axis)
    if reduce == "sum" or (reduce == "mean" and x.inexact):
        count = tally(_compact(index, axis), axis, x.shape[axis])
        kept = x if include_self or p.value_of(x) == 0 else p.where(count > 0, p.like(0, x), x)
        total = _accumulated(kept, index, values, axis)
        if reduce == "sum":
            return total
        return total / p.like(count + 1 if include_self else p.where(count > 0, count, 1), x)
    index = p.broadcast(index, values.shape)
    return SCATTER_REDUCE(x, index, values, axis=axis, reduce=reduce, include_self=include_self)


def _in_corner(x: Node, shape: Shape, update: Callable[[Node], Node]) -> Node:
    """`x`, with its leading entries on each axis updated."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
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


def _lone_mask(x: Any, indices: Sequence[Any]) -> tuple[Any, int, int] | None:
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
) -> Any:
    if not has_mask(indices):
        return NotImplemented
    if (lone := _lone_mask(x, indices)) is not None:
        mask, before, after = lone
        check_mask(x, mask, before)
        if values.ndim <= after or values.shape[-1 - after] == 1:
            return NotImplemented
        if not _torch.state.trace.has_value(mask):  # the values say how many entries are true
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
