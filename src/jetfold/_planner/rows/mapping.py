"""The pass itself: each `ROW_DERIVATIVE` becomes nested Jacobians of one point, under a `vmap`.

The result is the graph that `vmap(jacfwd(jacrev(f)))` would have traced. Columns that the user kept
as separate variables are joined into one point, so that mixed derivatives share a pass.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._autodiff.staged import ELEMENT, JACOBIAN, MAPPED, PULL, PUSH
from jetfold._graph import (
    PART,
    Node,
    Nodes,
    Results,
    ancestors,
    between,
    carry_over,
    graph_pass,
    rewrite,
    substitute,
    typical,
)
from jetfold._planner.rows.chain_rule import ChainRule
from jetfold._planner.rows.independence import ROW_DERIVATIVE, Obstacle
from jetfold._planner.rows.layout import Rows, rows_like
from jetfold._planner.rows.points import Point, Points


class Mapped(NamedTuple):
    outputs: list[Node] | None
    """`None` if no derivative could be mapped."""
    singular: bool
    """Whether the change of mode could show, so that results need checking."""
    notes: list[str]
    """Why derivatives of a batch stayed as written."""


def map_derivatives(outputs: Nodes) -> Mapped:
    """An equal graph, in which whole-batch derivatives are mapped where the rows are apart."""
    if not any(node.op in (PULL, PUSH) for node in ancestors(outputs)):
        return Mapped(None, False, [])
    chain_rule, notes = ChainRule(), list[str]()
    results = map_rows(outputs, chain_rule, notes)
    changed = results != list(outputs)
    return Mapped(results if changed else None, chain_rule.singular, list(dict.fromkeys(notes)))


@graph_pass()
def map_rows(outputs: Nodes, chain_rule: ChainRule, notes: list[str]) -> list[Node]:
    left: set[Node] = set()
    samples = [node for node in ancestors(outputs) if node.op is ELEMENT]
    of_samples = set(between(samples, outputs))

    def rule(node: Node, args: list[Node]) -> Results | None:
        if node.op not in (PULL, PUSH):
            return None
        try:
            return chain_rule(node, args)
        except Obstacle as obstacle:
            # There is nothing to say of a derivative that the user mapped, nor of one that only
            # meets another which stayed as written.
            cause = obstacle.node
            if cause is not None and cause not in left and node not in of_samples:
                notes.append(f"{cause.line or cause.op.name} {obstacle.what}")
            left.add(node.op(*args, **node.params))
            return None

    results = rewrite(outputs, rule)
    nodes = ancestors(results)
    if not any(node.op is ROW_DERIVATIVE for node in nodes):
        return list(outputs)
    functions = _Functions(nodes)
    return _sharing_values(rewrite(results, functions.rule), functions.values())


class _Functions:
    """The functions of one point, whose derivatives a graph holds."""

    def __init__(self, nodes: Nodes) -> None:
        self.differentiated: set[tuple[object, Rows]] = set()
        """The name and the row axes of each variable that some derivative is by."""
        self.depth: dict[Node, int] = {}
        """The longest chain of derivatives that a node waits for. A function that reads another's
        derivative gets elements of its own, or its variables would reach into that derivative."""
        for node in nodes:
            self.depth[node] = max((self.depth[arg] for arg in node.args), default=0)
            if node.op is ROW_DERIVATIVE:
                self.depth[node] += 1
                names = [x.params["name"] for x in node.args[1:]]
                self.differentiated.update(zip(names, node.params["by"], strict=True))
        self.points: dict[int, Points] = {}
        self._derivative = functools.cache(_derivative)

    def rule(self, node: Node, args: list[Node]) -> Node | None:
        if node.op is not ROW_DERIVATIVE:
            return None
        depth = self.depth[node]
        points = self.points.setdefault(depth, Points(("row", depth)))
        point = points.of(args[0], node.params["rows"])
        # Every function takes all of its variables that any is differentiated by. So they have the
        # same point, and use analysis drops the directions that none of them needs.
        variables = sorted(
            (x.serial, rows, own.value)
            for (x, rows), own in points.items()
            if x.op is p.VARIABLE
            and (x.params["name"], rows) in self.differentiated
            and own.value in point.elements
        )
        columns = tuple(dict.fromkeys(element for *_, element in variables))
        starts = dict(zip(columns, _starts(columns), strict=True))
        whole = self._derivative(point, columns, len(args) - 1)
        for axis, key in enumerate(zip(args[1:], node.params["by"], strict=True), 1 - len(args)):
            column = points.of(*key).value
            whole = p.narrow(whole, axis, starts[column], column.size)
        return p.convert(whole, node.dtype, node.device)

    def values(self) -> dict[Node, Node]:
        """For the nodes that the functions compute on their way, the same values from a `vmap`."""
        return {
            node: rows_like(_stacked(point), node, rows)
            for points in self.points.values()
            for (node, rows), point in points.items()
            if point.elements and point.value not in point.elements
            if not node.parts and (node.op is PART or not node.op.view)
        }


def _starts(columns: Sequence[Node]) -> list[int]:
    return list(itertools.accumulate((x.size for x in columns[:-1]), initial=0))


def _derivative(point: Point, columns: tuple[Node, ...], order: int) -> Node:
    """All derivatives of one order for every row, by the columns as one vector."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in columns))
    flat = [p.convert(p.reshape(x, (x.size,)), dtype, columns[0].device) for x in columns]
    levels = [p.concat(flat)]
    for level in range(order):
        levels.append(p.VARIABLE(levels[-1], name=("point", order, level)))
    inner = {
        x: p.like(p.reshape(p.narrow(levels[-1], 0, start, x.size), x.shape), x)
        for x, start in zip(columns, _starts(columns), strict=True)
    }
    (y,) = substitute([point.value], inner)
    for x in reversed(levels[1:]):
        y = JACOBIAN(y, x, count=1, forward=typical(x.size) <= typical(y.size), tiled=False)[0]
    return _stacked(Point(y, point.elements))


def _stacked(point: Point) -> Node:
    count = point.elements[0].args[0].shape[0]
    return MAPPED(point.value, *point.elements, count=1, size=count, tiled=True)[0]


def _sharing_values(outputs: Nodes, values: dict[Node, Node]) -> list[Node]:
    """Read a network's value from the loop of its derivatives, and not from a pass of its own.

    The variables that are no longer differentiated by go first, since `net(x)` may also have been
    called without them.
    """
    staged = [x for x in ancestors(outputs) if x.op.kernel is None and x.op.batch is None]
    needed = {arg for node in staged if node.parts for arg in node.args}
    drop = lambda node, args: args[0] if node.op is p.VARIABLE and node not in needed else None
    bare: dict[Node, Node] = {}
    results = rewrite([*outputs, *values, *values.values()], drop, bare)[: len(outputs)]
    done: dict[Node, Node] = {}
    for node in sorted(values, key=lambda x: bare[x].serial):
        if bare[node].op is node.op:  # it may have simplified to one of its own arguments
            done[bare[node]] = carry_over([bare[values[node]]], done)[0]
    return carry_over(results, done)
