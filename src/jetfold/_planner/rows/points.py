"""The computation of one row, taken out of a graph that computes them all.

For `h = tanh(x @ w + t)`, with `x` of shape (N, 2) and `t` of shape (N, 1), one row of `h` is
`tanh(element(x) @ w + element(t))`. The axis rule says which operands have rows, and that `w` is
read whole.
"""

from collections.abc import Hashable
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.staged import ELEMENT
from jetfold._graph import PART, Node, source
from jetfold._planner.rows.layout import Rows, SomeRows, in_operands, row_shape, rows_first


class Point(NamedTuple):
    value: Node
    """It lacks the row axes. A node with parts keeps them, with size 1."""
    elements: tuple[Node, ...]
    """The rows of whole nodes that it reads. With none, all rows are equal."""


def is_mappable(node: Node) -> bool:
    """Whether an operation may run on one row and be batched again, without its showing."""
    op = node.op
    return op is PART or (op.batch is not None and op.pure and not op.barrier)


def _operand_rows(node: Node, rows: Rows) -> list[SomeRows] | None:
    """`None` if the node is computed for the whole batch, and each point reads its row of it."""
    if node.op is PART:
        return None if _operand_rows(node.args[0], rows) is None else [rows]
    if node.op is p.VARIABLE or not is_mappable(node):
        return None
    found = in_operands(node, rows)
    if found is None or node.op is p.BROADCAST:
        return found
    # A lookup by integer rows stays outside, or each tile would write its whole table's gradient.
    varying = [x for x, own in zip(node.args, found, strict=True) if own.count(None) < len(own)]
    return found if any(x.inexact for x in varying) else None


def _complete(own: SomeRows) -> Rows | None:
    axes = tuple(axis for axis in own if axis is not None)
    return axes if len(axes) == len(own) else None


class Points(dict[tuple[Node, Rows], Point]):
    """One row of each node that has been asked for, and of all that went into it."""

    def __init__(self, name: Hashable) -> None:
        self.name = name

    def of(self, node: Node, rows: Rows) -> Point:
        steps: dict[tuple[Node, Rows], list[SomeRows] | None] = {}
        pending = [(node, rows)]
        while pending:
            if (key := pending.pop()) not in self and key not in steps:
                steps[key] = found = _operand_rows(*key)
                for arg, own in zip(key[0].args, found or (), strict=False):
                    pending += [(arg, axes)] if (axes := _complete(own)) else []
        line = source.line
        for key in sorted(steps, key=lambda key: key[0].serial):
            source.line, found = key[0].line, steps[key]
            self[key] = (
                self._element(rows_first(*key)) if found is None else self._step(*key, found)
            )
        source.line = line
        return self[node, rows]

    def _element(self, stack: Node) -> Point:
        element = ELEMENT(stack, name=self.name)
        return Point(element, (element,))

    def _operand(self, arg: Node, own: SomeRows, lengths: list[int]) -> Point:
        if (rows := _complete(own)) is not None:
            return self[arg, rows]
        present = tuple(axis for axis in own if axis is not None)
        if not present:
            return Point(arg, ())
        # It varies along only some axes of a grid of points, so it is repeated along the others.
        sizes = [1 if axis is None else arg.shape[axis] for axis in own]
        rest = row_shape(arg, present)
        spread = p.broadcast(
            p.reshape(rows_first(arg, present), (*sizes, *rest)), (*lengths, *rest)
        )
        return self._element(rows_first(spread, tuple(range(len(own)))))

    def _step(self, node: Node, rows: Rows, found: list[SomeRows]) -> Point:
        lengths = [node.shape[axis] for axis in rows]
        points = [self._operand(x, own, lengths) for x, own in zip(node.args, found, strict=True)]
        elements = tuple(dict.fromkeys(x for point in points for x in point.elements))
        if node.op is PART:
            result = points[0].value[node.params["index"]]
        else:
            operands = []
            for arg, own, point in zip(node.args, found, points, strict=True):
                shape = p.collapsed(arg.shape, [axis for axis in own if axis is not None])
                if node.op.elementwise:  # it needs no unit axis, and so stays next to a product
                    shape = p.without(shape, [axis + arg.ndim - node.ndim for axis in rows])
                operands.append(p.reshape(point.value, shape))
            result = p.on_slices(node, operands, p.collapsed(node.shape, rows))
        return Point(result if node.parts else p.reshape(result, row_shape(node, rows)), elements)
