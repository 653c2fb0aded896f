"""Strides, as the scheduler predicts them. They only steer it: code is right for any strides."""

from collections.abc import Sequence

from jetfold import _primitives as p
from jetfold._graph import Node, Shape, asymptotic, divides

Strides = tuple[int, ...]


def packed(shape: Shape, like: Sequence[int] | None = None) -> Strides:
    """Strides without gaps: contiguous, or in the order of the strides `like`."""
    axes = list(range(len(shape)))
    if like is not None:
        moving = [axis for axis in axes if shape[axis] > 1 and like[axis]]
        for place, axis in zip(
            moving, sorted(moving, key=lambda a: -asymptotic(like[a])), strict=True
        ):
            axes[place] = axis
    strides, step = [1] * len(shape), 1
    for axis in reversed(axes):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def same(shape: Shape, a: Sequence[int], b: Sequence[int]) -> bool:
    return 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b, strict=True))


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    return same(shape, strides, packed(shape))


def descends(shape: Shape, strides: Strides) -> bool:
    """Whether the axes that move through memory do so in their logical order."""
    steps = [
        asymptotic(step) for size, step in zip(shape, strides, strict=True) if size > 1 and step
    ]
    return steps == sorted(steps, reverse=True)


def reshaped(shape: Shape, strides: Strides, new: Shape) -> Strides | None:
    """The strides of a reshape, or `None` if it has to copy."""
    if 0 in shape:
        return packed(new)
    old = [(size, step) for size, step in zip(shape, strides, strict=True) if size != 1]
    result, room, step = [], 1, 1
    for size in reversed(new):
        while not divides(size, room):
            if not old:  # the symbolic sizes agree only under a guard
                return None
            outer, outer_step = old.pop()
            if room == 1:
                step = outer_step
            elif outer_step != step * room:
                return None
            room *= outer
        result.append(step)
        room, step = room // size, step * size
    return tuple(reversed(result))


def of_view(node: Node, strides: Strides) -> Strides | None:
    """The strides of a view of a tensor with the given ones, or `None` if it has to copy."""
    x, params = node.args[0], node.params
    if node.op is p.RESHAPE:
        return reshaped(x.shape, strides, node.shape)
    if node.op is p.PERMUTE:
        return tuple(strides[axis] for axis in params["dims"])
    if node.op is p.BROADCAST:
        pairs = zip(x.shape, strides, strict=True)
        return tuple(step if size > 1 else 0 for size, step in pairs) or (0,) * node.ndim
    if node.op is p.SLICE:
        return p.resized(strides, params["axis"], strides[params["axis"]] * params["step"])
    if node.op is p.DIAGONAL:
        return (*strides[:-2], strides[-2] + strides[-1])
    return packed(node.shape, strides if node.ndim == x.ndim else None)
