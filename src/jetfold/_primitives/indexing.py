"""Reading and accumulating at indices, which must be in range and not negative."""

from collections.abc import Sequence

import torch

from jetfold._graph import Fates, Node, Nodes, Primitive, axis_rules
from jetfold._graph.axis_rules import AxisRule
from jetfold._primitives.constant import IOTA
from jetfold._primitives.shape import (
    BROADCAST,
    all_mapped,
    batch_leading,
    broadcast,
    move,
    reshape,
    unsqueeze,
)
from jetfold._primitives.slicing import resized


def _position_kernel(index: torch.Tensor, size: int, wraps: bool) -> torch.Tensor:
    """A look-up in 0, 1, ..., size - 1 raises IndexError without reading a value in Python."""
    if not wraps:
        index = torch.where(index < 0, size, index)
    flat = index.reshape(-1)
    if type(index) is torch.Tensor and size > max(index.numel(), 1 << 14):  # too long to write out
        found = flat.new_zeros(()).expand(size)[flat] + flat % size
    else:
        found = torch.arange(size, device=index.device)[flat]
    return found.reshape(index.shape)


def _simplify_position(index: Node, size: int, wraps: bool) -> Node | None:
    if index.op is BROADCAST and index.size:
        return broadcast(POSITION(index.args[0], size=size, wraps=wraps), index.shape)
    return index if index.op is IOTA and index.size <= size else None


POSITION: Primitive = Primitive(
    "position",
    lambda index, size, wraps: index.type,
    _position_kernel,
    batch=batch_leading(),
    axes=axis_rules.broadcasting,
    simplify=_simplify_position,
)
"""An index that has been checked against a size, and is not negative."""


def _index_axes(gathers: bool) -> AxisRule:
    """The index's own axis is kept where it gathers, and summed where it scatters.

    An index has all the axes of the other argument, or else that one alone.
    """

    def rule(node: Node) -> Fates:
        (_, index), axis = node.args, node.params["axis"]
        listed = list(range(node.ndim))
        addressed = [None if a == axis else a for a in listed]
        x, result = (addressed, listed) if gathers else (listed, addressed)
        return axis_rules.labelled([x, listed if index.ndim > 1 else [axis]], result)

    return rule


GATHER: Primitive = Primitive(
    "gather",
    lambda x, index, axis: x.type.with_shape(index.shape),
    lambda x, index, axis: torch.gather(x, axis, index),
    linear=((0,),),
    transpose=lambda node, ct, _: [
        scatter_add(ct, node.args[1], node.params["axis"], node.args[0].shape[node.params["axis"]]),
        None,
    ],
    batch=batch_leading("axis"),
    axes=_index_axes(gathers=True),
    singular=False,
)


def gather(x: Node, index: Node, axis: int) -> Node:
    """As `torch.gather`. The int64 index broadcasts to the shape of `x` on the other axes."""
    axis %= x.ndim
    return GATHER(x, broadcast(index, resized(x.shape, axis, index.shape[axis])), axis=axis)


SCATTER_ADD = Primitive(
    "scatter_add",
    lambda x, index, axis, size: x.type.with_shape(resized(x.shape, axis, size)),
    lambda x, index, axis, size: x.new_zeros(resized(x.shape, axis, size)).scatter_add_(
        axis, index, x
    ),
    linear=((0,),),
    transpose=lambda node, ct, _: [gather(ct, node.args[1], node.params["axis"]), None],
    batch=batch_leading("axis"),
    axes=_index_axes(gathers=False),
    singular=False,
)


def scatter_add(x: Node, index: Node, axis: int, size: int) -> Node:
    """Add entries into zeros whose axis has `size` entries: the transpose of `gather`."""
    return SCATTER_ADD(x, broadcast(index, x.shape), axis=axis % x.ndim, size=size)


def _along(index: Node, axis: int, rank: int) -> Node:
    """A mapped index vector, shaped to broadcast along one axis of a mapped operand."""
    return reshape(index, resized((index.shape[0], *[1] * (rank - 1)), axis, index.shape[1]))


def _batch_take(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    (x, index), axis = args, node.params["axis"]
    if not mapped[1]:
        return take(x, index, axis + 1)
    if not mapped[0]:  # a shared table is never broadcast, so neither is its gradient
        return move(take(x, index, axis), axis, 0)
    return gather(x, _along(index, axis + 1, x.ndim), axis + 1)


TAKE: Primitive = Primitive(
    "take",
    lambda x, index, axis: x.type.with_shape(resized(x.shape, axis, index.size)),
    lambda x, index, axis: torch.index_select(x, axis, index),
    linear=((0,),),
    transpose=lambda node, ct, _: [
        take_add(ct, node.args[1], node.params["axis"], node.args[0].shape[node.params["axis"]]),
        None,
    ],
    batch=_batch_take,
    axes=_index_axes(gathers=True),
    singular=False,
)


def take(x: Node, index: Node, axis: int = 0) -> Node:
    """Replace an axis of `x` with the axes of an int64 index."""
    axis %= x.ndim
    taken = TAKE(x, reshape(index, (index.size,)), axis=axis)
    return reshape(taken, x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def _batch_take_add(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    axis, length = node.params["axis"] + 1, node.params["size"]
    if not mapped[1]:
        return take_add(args[0], args[1], axis, length)
    x, index = all_mapped(args, mapped, size)
    return scatter_add(x, _along(index, axis, x.ndim), axis, length)


TAKE_ADD = Primitive(
    "take_add",
    lambda x, index, axis, size: x.type.with_shape(resized(x.shape, axis, size)),
    lambda x, index, axis, size: x.new_zeros(resized(x.shape, axis, size)).index_add_(
        axis, index, x
    ),
    linear=((0,),),
    transpose=lambda node, ct, _: [take(ct, node.args[1], node.params["axis"]), None],
    batch=_batch_take_add,
    axes=_index_axes(gathers=False),
    singular=False,
)


def take_add(x: Node, index: Node, axis: int, size: int) -> Node:
    """The transpose of `take`: the index's axes, from `axis` on, become one of `size` entries."""
    if not index.ndim:
        x, index = unsqueeze(x, axis), unsqueeze(index, 0)
    flat = reshape(x, (*x.shape[:axis], index.size, *x.shape[axis + index.ndim :]))
    return TAKE_ADD(flat, reshape(index, (index.size,)), axis=axis, size=size)
