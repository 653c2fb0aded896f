"""The primitives that write and reduce at indices.

Where an index repeats, the last write wins, and only that write has a derivative.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.forward import push
from jetfold._graph import Node, Nodes, Primitive, Tangents, axis_rules, leaf, substitute
from jetfold._lowerings.indexing.indexing import counting
from jetfold._lowerings.movement.padding import pad
from jetfold._sparsity.rules import copies, resembles

_ORDER = Primitive(
    "index_order",
    lambda index, axis: index.type,
    lambda index, axis: torch.argsort(index, dim=axis, stable=True),
    batch=p.batch_leading("axis"),
    axes=axis_rules.along("axis"),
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
    axes=axis_rules.along("axis"),
    singular=False,
)
"""Values for the same place must be equal, because PyTorch's kernels write in any order."""
copies(OVERWRITE)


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
    axes=axis_rules.along("axis"),
)


def _reach(node: Node, args: Nodes) -> Node:
    """For patterns: any value may win a place, or be a factor of it."""
    (x, index, values), axis = args, node.params["axis"]
    return x + p.scatter_add(values, index, axis, x.shape[axis])


resembles(SCATTER_REDUCE, _reach)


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
