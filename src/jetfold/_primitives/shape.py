"""Primitives that change how entries are arranged: reshape, permute, broadcast and sum.

Sum lives here because it is the transpose of broadcast.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from jetfold._graph import (
    ALL,
    MIXED,
    Fates,
    Kept,
    Node,
    Nodes,
    Number,
    Primitive,
    Shape,
    Size,
    Type,
    axis_rules,
)
from jetfold._primitives.constant import SCALAR, scalar

BatchRule = Callable[[Node, Nodes, Sequence[bool], int], Node]


def without_unit_axes(shape: Shape) -> Shape:
    """A shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def is_squeeze(node: Node) -> bool:
    """Whether a node only adds or removes axes of size 1."""
    return node.op is RESHAPE and without_unit_axes(node.shape) == without_unit_axes(
        node.args[0].shape
    )


def value_of(node: Node) -> Number | None:
    """The value of a constant whose entries are all equal."""
    if node.op is BROADCAST:
        node = node.args[0]
    return node.params["value"] if node.op is SCALAR else None


def _simplify_reshape(x: Node, shape: Shape) -> Node | None:
    if x.shape == shape:
        return x
    if x.op is RESHAPE:
        return reshape(x.args[0], shape)
    if x.op is SCALAR:
        return broadcast(x, shape)
    if x.op is BROADCAST:
        inner = x.args[0]
        if inner.size == 1:
            return broadcast(reshape(inner, ()), shape)
        if without_unit_axes(shape) == without_unit_axes(x.shape):
            sizes = iter([a for a, b in zip(inner.shape, x.shape, strict=True) if b != 1])
            return broadcast(reshape(inner, [1 if n == 1 else next(sizes) for n in shape]), shape)
    return None


def _reshape_axes(node: Node) -> Fates:
    """An axis is neither split nor merged if its size and the product of those before it recur."""
    if 0 in node.shape:
        return axis_rules.mixing(node)
    before, after = (
        [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]
        for shape in (node.args[0].shape, node.shape)
    )
    return [[Kept(after.index(x)) if x in after and x[1] != 1 else MIXED for x in before]]


RESHAPE = Primitive(
    "reshape",
    lambda x, shape: x.type.with_shape(shape),
    torch.reshape,
    linear=ALL,
    transpose=lambda node, ct, _: [reshape(ct, node.args[0].shape)],
    batch=lambda node, args, _, size: reshape(args[0], (size, *node.shape)),
    axes=_reshape_axes,
    simplify=_simplify_reshape,
    view=True,
    singular=False,
)


def reshape(x: Node, shape: Iterable[int]) -> Node:
    """One size may be -1."""
    shape = tuple(shape)
    if -1 in shape:
        known = -math.prod(shape)
        shape = tuple(x.size // max(known, 1) if size == -1 else size for size in shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x} to {shape}")
    return RESHAPE(x, shape=shape)


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.ndim + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Node, axis: int) -> Node:
    axis %= x.ndim
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def _simplify_permute(x: Node, dims: Shape) -> Node | None:
    shape = tuple(x.shape[axis] for axis in dims)
    moved = [axis for axis in dims if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.op is PERMUTE:
        return permute(x.args[0], [x.params["dims"][axis] for axis in dims])
    if x.op is BROADCAST:
        inner = x.args[0]
        return broadcast(permute(inner, dims) if inner.shape else inner, shape)
    if len(moved) < len(dims):  # permute only the longer axes, so that all spellings meet
        order = sorted(moved)
        return reshape(
            permute(reshape(x, without_unit_axes(x.shape)), map(order.index, moved)), shape
        )
    return None


def inverse(dims: Sequence[int]) -> Shape:
    """The permutation that undoes `dims`."""
    return tuple(sorted(range(len(dims)), key=dims.__getitem__))


PERMUTE = Primitive(
    "permute",
    lambda x, dims: x.type.with_shape(tuple(x.shape[axis] for axis in dims)),
    torch.permute,
    linear=ALL,
    transpose=lambda node, ct, _: [permute(ct, inverse(node.params["dims"]))],
    batch=lambda node, args, *_: permute(args[0], (0, *(d + 1 for d in node.params["dims"]))),
    axes=lambda node: [[Kept(axis) for axis in inverse(node.params["dims"])]],
    simplify=_simplify_permute,
    view=True,
    singular=False,
)


def permute(x: Node, dims: Iterable[int]) -> Node:
    return PERMUTE(x, dims=tuple(axis % x.ndim for axis in dims))


def move(x: Node, start: int, end: int) -> Node:
    """Move one axis."""
    dims = list(range(x.ndim))
    dims.insert(end % x.ndim, dims.pop(start))
    return permute(x, dims)


def swap(x: Node, first: int = -2, second: int = -1) -> Node:
    """Exchange two axes; by default, transpose a batch of matrices."""
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def _simplify_broadcast(x: Node, size: Shape) -> Node | None:
    if x.shape == size:
        return x
    if x.op is BROADCAST:
        return broadcast(x.args[0], size)
    if x.op is not SCALAR and x.size == math.prod(size) != 0:
        return reshape(x, size)
    if 0 < x.ndim < len(size):  # the argument has no axes, or all of them
        return broadcast(align(x, len(size)), size)
    return None


BROADCAST = Primitive(
    "broadcast",
    lambda x, size: x.type.with_shape(size),
    torch.broadcast_to,
    linear=ALL,
    transpose=lambda node, ct, _: [unbroadcast(ct, node.args[0].shape)],
    batch=lambda node, args, _, size: broadcast(
        align_mapped(args[0], node.ndim + 1), (size, *node.shape)
    ),
    axes=axis_rules.broadcasting,
    simplify=_simplify_broadcast,
    view=True,
    singular=False,
)


def broadcast(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if x.shape != shape and broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast {x} to {shape}")
    return BROADCAST(x, size=shape)


def on_slices(node: Node, args: Nodes, shape: Shape) -> Node:
    """A node's operation on arguments whose kept axes have other lengths, and so give `shape`."""
    if node.op is RESHAPE:
        return reshape(args[0], shape)
    return broadcast(args[0], shape) if node.op is BROADCAST else node.op(*args, **node.params)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            rank = max(len(shape), len(result))
            pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (result, shape)), strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise ValueError(f"shapes {result} and {shape} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def align(x: Node, rank: int) -> Node:
    """Add leading axes of size 1, as broadcasting does."""
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def align_mapped(x: Node, rank: int) -> Node:
    """As `align`, but behind a mapped first axis."""
    return reshape(x, x.shape[:1] + (1,) * (rank - x.ndim) + x.shape[1:])


def unbroadcast(x: Node, shape: Shape) -> Node:
    """Sum over the axes along which `shape` broadcasts to `x`."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(sum_(x, [i for i, size in enumerate(padded) if size == 1]), shape)


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    """The shape of a reduction that keeps its axes."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _simplify_sum(x: Node, dim: Shape) -> Node | None:
    shape = without(x.shape, dim)
    if all(x.shape[axis] == 1 for axis in dim):
        return reshape(x, shape)
    if x.op is PERMUTE:
        dims = x.params["dims"]
        kept = without(dims, dim)
        return permute(sum_(x.args[0], [dims[i] for i in dim]), map(sorted(kept).index, kept))
    if is_squeeze(x) and x.args[0].ndim < x.ndim and 0 not in x.shape:
        inner = x.args[0]
        axes = iter([axis for axis, size in enumerate(inner.shape) if size != 1])
        origin = {axis: next(axes) for axis, size in enumerate(x.shape) if size != 1}
        return reshape(sum_(inner, [origin[axis] for axis in dim if axis in origin]), shape)
    count = math.prod(x.shape[axis] for axis in dim)
    if (value := value_of(x)) is not None and count and not isinstance(count, Size):
        return full(value * count, x.type.with_shape(shape))
    return None


def _sum_axes(node: Node) -> Fates:
    axes = tuple(range(node.args[0].ndim))
    return axis_rules.labelled([axes], without(axes, node.params["dim"]))


SUM = Primitive(
    "sum",
    lambda x, dim: x.type.with_shape(without(x.shape, dim)),
    # Inductor cannot compile a sum whose result is a boolean.
    lambda x, dim: x.any(dim) if x.dtype is torch.bool else torch.sum(x, dim, dtype=x.dtype),
    linear=ALL,
    transpose=lambda node, ct, _: [
        broadcast(
            reshape(ct, collapsed(node.args[0].shape, node.params["dim"])), node.args[0].shape
        )
    ],
    batch=lambda node, args, *_: sum_(args[0], [axis + 1 for axis in node.params["dim"]]),
    axes=_sum_axes,
    simplify=_simplify_sum,
    singular=False,
)


def axes_of(x: Node, axes: int | Iterable[int] | None) -> Shape:
    """Sorted, non-negative axes. `None` means all; a node with no axes accepts 0 and -1."""
    if axes is None or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(sorted({axis % x.ndim for axis in ([axes] if isinstance(axes, int) else axes)}))


def sum_(x: Node, axes: int | Iterable[int] | None = None, keep: bool = False) -> Node:
    """Sum in the dtype of `x`. An empty list of axes sums nothing."""
    dim = axes_of(x, axes)
    total = SUM(x, dim=dim)
    return reshape(total, collapsed(x.shape, dim)) if keep else total


def full(value: Number, type: Type) -> Node:
    return broadcast(scalar(value, type.dtype, type.device), type.shape)


def zeros(type: Type) -> Node:
    return full(0, type)


def or_zeros(x: Node | None, type: Type) -> Node:
    """Make a symbolic zero real."""
    return zeros(type) if x is None else x


def all_mapped(args: Nodes, mapped: Sequence[bool], size: int) -> list[Node]:
    """For batching rules: give the unmapped arguments the first axis too."""
    return [
        arg if has_axis else broadcast(arg, (size, *arg.shape))
        for arg, has_axis in zip(args, mapped, strict=True)
    ]


def batch_leading(*shifted: str) -> BatchRule:
    """The batching rule of a kernel that accepts more leading axes on all of its arguments.

    `shifted` names the parameters that hold an axis, or a tuple of axes, counted from the front.
    """

    def rule(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
        params = dict(node.params)
        for name in shifted:
            axes = params[name]
            params[name] = axes + 1 if isinstance(axes, int) else tuple(a + 1 for a in axes)
        return node.op(*all_mapped(args, mapped, size), **params)

    return rule
