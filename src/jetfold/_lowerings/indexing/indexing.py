"""Reading at indices. Each form ends as one `take` or `gather`, which the planner can follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.registry import Computed, aten, decomposition, lowering, require

MASKS = (torch.bool, torch.uint8)


def position(index: Node, x: Node, size: int, wraps: bool = False) -> Node:
    """A checked int64 index, on the device of `x`. With `wraps`, negatives count from the end."""
    return p.POSITION(p.convert(index, torch.int64, x.device), size=size, wraps=wraps)


def with_axis(x: Node) -> Node:
    """PyTorch indexes a tensor with no axes as if it had one."""
    return x if x.ndim else p.reshape(x, (1,))


def counting(x: Node, axis: int) -> Node:
    """0, 1, ... along an axis of `x`, shaped to broadcast against it."""
    return p.reshape(p.iota(x.shape[axis], x.device), p.resized((1,) * x.ndim, axis, x.shape[axis]))


def corner(x: Node, shape: Shape, skipped: int | None = None) -> Node:
    """The leading entries on each axis but one."""
    for axis, size in enumerate(shape):
        if axis != skipped:
            if size > x.shape[axis]:
                raise ValueError(f"an index of shape {shape} is larger than {x}")
            x = p.narrow(x, axis, 0, size)
    return x


class Selection(NamedTuple):
    """An advanced index, as `places` on one `axis` of the operand, arranged as `merged`."""

    merged: Node
    places: Node
    axis: int
    order: Shape
    """The permutation that made the indexed axes adjacent."""

    @property
    def shape(self) -> Shape:
        around = self.merged.shape
        return around[: self.axis] + self.places.shape + around[self.axis + 1 :]


def selection(x: Node, indices: Sequence[Node | None]) -> Selection:
    """As in NumPy, the index's axes replace adjacent indexed axes, and otherwise come first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = (*others[:first], *axes, *others[first:])
    shape = p.broadcast_shapes(*(index.shape for index in given.values()))
    flat = p.zeros(p.iota(0, x.device).type.with_shape(shape))
    for axis, index in given.items() if 0 not in shape else ():
        checked = position(index, x, x.shape[axis], wraps=True)
        flat = checked if axis == axes[0] else flat * x.shape[axis] + checked
    sizes = [x.shape[axis] for axis in others]
    sizes.insert(first, math.prod(x.shape[axis] for axis in axes))
    return Selection(p.reshape(p.permute(x, order), sizes), flat, first, order)


@lowering(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Node, indices: Sequence[Node | None]) -> Node:
    chosen = selection(x, indices)
    return p.take(chosen.merged, chosen.places, chosen.axis)


def has_mask(indices: Sequence[Tensor | Node | None]) -> bool:
    return any(index is not None and index.dtype in MASKS for index in indices)


def check_mask(x: Tensor, mask: Tensor, axis: int) -> None:
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(x.shape)} at index {axis}"
        )


def without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Each mask as the coordinates of its true entries, which takes its values."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in MASKS:
            check_mask(x, index, len(expanded))
            expanded += index.nonzero().unbind(1)
        else:
            expanded.append(index)
    return expanded


@decomposition(aten.index.Tensor)
def _index_by_mask(x: Tensor, indices: Sequence[Tensor | None]) -> Computed:
    return aten.index.Tensor(x, without_masks(x, indices)) if has_mask(indices) else NotImplemented


@decomposition(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero().squeeze(1))


def clamped(x: Node, indices: Sequence[Node | None]) -> list[Node | None]:
    """For the operations whose indices may be anything where a mask is false."""
    return [
        None if i is None else p.where(i < -size, -size, p.where(i >= size, size - 1, i))
        for i, size in zip(indices, x.shape, strict=False)
    ]


@lowering(aten._unsafe_masked_index)
def _masked_index(x: Node, mask: Node, indices: Sequence[Node | None], fill: Number) -> Node:
    if not x.size:
        return p.full(fill, x.type.with_shape(selection(x, indices).shape))
    return p.where(mask, index(x, clamped(x, indices)), p.like(fill, x))


@lowering(aten.index_select.default)
def _index_select(x: Node, dim: int, index: Node) -> Node:
    source = with_axis(x)
    taken = p.take(source, position(with_axis(index), x, source.shape[dim]), dim)
    return taken if x.ndim else p.reshape(taken, ())


@lowering(aten.take)
def _take(x: Node, index: Node) -> Node:
    return p.take(p.reshape(x, (x.size,)), position(index, x, x.size, wraps=True))


@lowering(aten.gather.default)
def _gather(x: Node, dim: int, index: Node, *, sparse_grad: bool) -> Node:
    if not index.size:
        return p.zeros(x.type.with_shape(index.shape))
    x, places = with_axis(x), p.convert(with_axis(index), torch.int64)
    axis = dim % x.ndim
    return p.reshape(p.gather(corner(x, places.shape, axis), places, axis), index.shape)


@decomposition(aten.narrow.Tensor)
def _narrow_at(x: Tensor, dim: int, start: Tensor, length: int) -> Computed:
    """A start that differs between samples gives a copy."""
    if _torch.state.trace.has_value(start) or start.ndim or start.is_floating_point():
        return NotImplemented
    size = x.size(dim)
    start = torch.where(start < 0, start + size, start)
    message = f"narrow: a window of {length} entries does not fit in an axis of {size}"
    require((start >= 0) & (start + length <= size), IndexError(message))
    places = start.clamp(0, size - length).to(x.device) + torch.arange(length, device=x.device)
    return x.index_select(dim, places)
