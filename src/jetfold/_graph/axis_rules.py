"""The axis rule: what a primitive does with each axis of each argument.

In `y[i, k] = Σⱼ a[i, j] b[j, k]`, the axes of `a` are `Kept(0), Summed(0)` and those of `b` are
`Summed(0), Kept(1)`. The axes that share a fate are cut together: cut each of them to the same
slices and leave the other arguments whole, and the operation gives those slices of its result
(`Kept`), or their terms of it (`Summed`). So a kept axis may be tiled, mapped over or sliced early.

That asks more than a diagonal Jacobian. `tril` reads one entry for each result, but treats its
rows differently, so they are `MIXED`.
"""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jetfold._graph.node import Node


@dataclass(frozen=True)
class Kept:
    axis: int
    """Of the result, or of every part of it, counted from the front."""


@dataclass(frozen=True)
class Summed:
    index: int
    """Tells a node's sums apart."""


class Mixed(enum.Enum):
    MIXED = enum.auto()


MIXED = Mixed.MIXED
"""Nothing is promised. An axis of size 1 that is broadcast has this fate too."""

Fate: TypeAlias = Kept | Summed | Mixed
Fates: TypeAlias = Sequence[Sequence[Fate]]
"""For each argument, the fate of each of its axes."""
AxisRule: TypeAlias = Callable[[Node], Fates]


def axes_with(node: Node, fate: Kept | Summed) -> list[int | None]:
    """For each argument, its axis with this fate, or `None` if every slice reads it whole."""
    return [own.index(fate) if fate in own else None for own in node.op.axes(node)]


def mixing(node: Node) -> Fates:
    """The rule that is true of any operation."""
    return [[MIXED] * arg.ndim for arg in node.args]


def _placed(node: Node, place: Callable[[Node, int], int | None]) -> Fates:
    """`place(argument, axis)` gives the result's axis. The two must be equally long."""

    def fate(arg: Node, axis: int) -> Fate:
        kept = place(arg, axis)
        if kept is None or not 0 <= kept < node.ndim or arg.shape[axis] != node.shape[kept]:
            return MIXED
        return Kept(kept)

    return [[fate(arg, axis) for axis in range(arg.ndim)] for arg in node.args]


def broadcasting(node: Node) -> Fates:
    """The rule of an elementwise operation."""
    return _placed(node, lambda arg, axis: axis + node.ndim - arg.ndim)


def first(count: int) -> AxisRule:
    """Every argument and the result begin with `count` batch axes."""
    return lambda node: _placed(node, lambda _, axis: axis if axis < count else None)


def leading(own: int) -> AxisRule:
    """As `first`, for all but the last `own` axes of the first argument."""
    return lambda node: first(node.args[0].ndim - own)(node)


def apart_from(node: Node, axes: Sequence[int]) -> Fates:
    """Every axis but these stays in its place."""
    return _placed(node, lambda _, axis: None if axis in axes else axis)


def _named(node: Node, name: str) -> Sequence[int]:
    axes: int | Sequence[int] = node.params[name]
    return (axes,) if isinstance(axes, int) else axes


def along(name: str) -> AxisRule:
    """The operation works along the axis, or the axes, in its parameter `name`."""
    return lambda node: apart_from(node, _named(node, name))


def reducing(name: str) -> AxisRule:
    """As `along`, where the result lacks those axes."""

    def rule(node: Node) -> Fates:
        gone = _named(node, name)
        return _placed(
            node, lambda _, axis: None if axis in gone else axis - sum(a < axis for a in gone)
        )

    return rule


def labelled(arguments: Sequence[Sequence[Hashable]], result: Sequence[Hashable]) -> Fates:
    """As in `einsum`, a label that the result lacks is summed. An axis labelled `None` is mixed."""
    sums = list(dict.fromkeys(label for own in arguments for label in own if label not in result))

    def fate(label: Hashable) -> Fate:
        if label is None:
            return MIXED
        return Kept(result.index(label)) if label in result else Summed(sums.index(label))

    return [[fate(label) for label in own] for own in arguments]
