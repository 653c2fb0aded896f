"""Where a node holds its rows, and how an operation moves them."""

import itertools
import math

from jetfold import _primitives as p
from jetfold._graph import PART, Kept, Node, Shape, axes_with

Rows = tuple[int, ...]
"""The axes that number the rows, the slowest first. A grid of points has several."""
SomeRows = tuple[int | None, ...]
"""An operand's axis for each row axis of a result, or `None` where it is the same along that."""


def row_count(x: Node, rows: Rows) -> int:
    return math.prod(x.shape[axis] for axis in rows)


def row_shape(x: Node, rows: Rows) -> Shape:
    return p.without(x.shape, rows)


def row_size(x: Node, rows: Rows) -> int:
    return math.prod(row_shape(x, rows))


def rows_first(x: Node, rows: Rows) -> Node:
    """The rows along one leading axis."""
    order = (*rows, *p.without(tuple(range(x.ndim)), rows))
    return p.reshape(p.permute(x, order), (row_count(x, rows), *row_shape(x, rows)))


def rows_like(stack: Node, x: Node, rows: Rows) -> Node:
    """The inverse of `rows_first`. A stack that holds one row for all of them is repeated."""
    order = (*rows, *p.without(tuple(range(x.ndim)), rows))
    shape = x.shape if stack.size == x.size else p.collapsed(x.shape, rows)
    arranged = p.permute(p.reshape(stack, [shape[axis] for axis in order]), p.inverse(order))
    return p.broadcast(arranged, x.shape)


def possible_rows(x: Node) -> list[Rows]:
    """Each run of a variable's axes, apart from those of size 1."""
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    return [tuple(axes[i:j]) for i, j in itertools.combinations(range(len(axes) + 1), 2)]


def in_result(node: Node, position: int, rows: Rows) -> Rows | None:
    """Where an operation puts the rows of one argument, or `None` if it does not keep them."""
    if node.op is PART:
        return rows
    fates = [node.op.axes(node)[position][axis] for axis in rows]
    kept = tuple(fate.axis for fate in fates if isinstance(fate, Kept))
    if len(kept) == len(rows):
        return kept
    return _regrouped(node.args[0].shape, rows, node.shape) if node.op is p.RESHAPE else None


def in_operands(node: Node, rows: Rows) -> list[SomeRows] | None:
    """The inverse of `in_result` for every argument, or `None` if rows are not computed apart."""
    if node.op is PART:
        return [rows]
    columns = [axes_with(node, Kept(axis)) for axis in rows]
    if node.op is p.BROADCAST or all(any(a is not None for a in own) for own in columns):
        return list(zip(*columns, strict=True))
    if node.op is p.RESHAPE and (found := _regrouped(node.shape, rows, node.args[0].shape)):
        return [found]
    return None


def _regrouped(shape: Shape, rows: Rows, other: Shape) -> Rows | None:
    """A reshape may merge or split adjacent row axes, as from (20, 30, 2) to (600, 2)."""
    if rows != tuple(axis for axis in range(rows[0], rows[-1] + 1) if shape[axis] != 1):
        return None
    ends = [math.prod(other[:axis]) for axis in range(len(other) + 1)]
    start, stop = math.prod(shape[: rows[0]]), math.prod(shape[: rows[-1] + 1])
    if start not in ends or stop not in ends:
        return None
    return tuple(axis for axis in range(ends.index(start), ends.index(stop)) if other[axis] != 1)
