"""The proof that each row of a result depends only on that row of a variable.

It follows the variable's row axes through every node that has a derivative by it, with the axis
rule. No value is read. In

    u = net(x);  s = u[100:].sum()

the network keeps the rows of `x`. The slice and the sum do not, but they only choose and add rows
at the end, so the derivative of `s` is the rows' own derivatives times a cotangent. Such nodes are
the *tail*. In `u - u.mean()`, the tail returns to the rows, and so they mix.
"""

from collections.abc import Container
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import PART, Node, Nodes, Primitive, Type, between, symbols_in, typical
from jetfold._planner.rows.layout import (
    Rows,
    in_result,
    possible_rows,
    row_count,
    row_shape,
    row_size,
)
from jetfold._planner.rows.points import is_mappable

WIDEST_POINT = 512
"""The most entries in a row of a variable. A Jacobian by more of them is seldom worth planning."""
_ENDINGS = {p.SUM, p.CONTRACT, p.SLICE, p.CONCAT, p.EMBED, p.TAKE, p.RESHAPE}


def _derivative_type(y: Node, *variables: Node, rows: Rows, by: tuple[Rows, ...]) -> Type:
    widths = [row_size(x, own) for x, own in zip(variables, by, strict=True)]
    return y.type.with_shape((row_count(y, rows), *row_shape(y, rows), *widths))


ROW_DERIVATIVE = Primitive("row_derivative", _derivative_type, None)
"""`(y, *variables)`: for each row, the derivative of its entries of `y` by those of each variable
in turn. It is a partial one: every other variable is held fixed, even if computed from these."""


class Obstacle(Exception):
    """Why a derivative stays as written. Without a node, it is not one of a batch of points."""

    def __init__(self, node: Node | None = None, what: str = "mixes the rows") -> None:
        self.node, self.what = node, what
        self.reached = 0
        """How many nodes had kept the rows."""
        self.may_restart = False
        """Whether the rows were only chosen or joined, before work that may keep the new ones."""


class Flow(NamedTuple):
    """The nodes that have a derivative by a variable, arguments first."""

    variable: Node
    rows: dict[Node, Rows]
    """Those that keep its rows, and the variable itself."""
    tail: dict[Node, Node]
    """The others, each with the node at which the rows ended."""


def active_path(variable: Node, outputs: Nodes, fixed: Container[Node] = ()) -> list[Node]:
    """As activity analysis, but through staged transforms too, which have no rules of their own."""
    active = {variable: None}
    for node in between([variable], outputs):
        op = node.op
        flat = op is p.DETACH or not (op.differentiable or op.kernel is None or op is PART)
        passes = node.inexact and node not in fixed and (op.barrier or not flat)
        if passes and any(arg in active for arg in node.args):
            active[node] = None
    return list(active)[1:]


def _is_a_column_of_the_batch(variable: Node, rows: Rows) -> bool:
    """Whether a few rows would each span a size that changes, and need a plan for each value."""
    size = row_size(variable, rows)
    return bool(symbols_in(size)) and typical(row_count(variable, rows)) < typical(size)


def follow(variable: Node, outputs: Nodes, fixed: Container[Node] = ()) -> Flow:
    """The flow of the row axes that stay apart the longest. Raises `Obstacle` if none do."""
    choices = [
        rows
        for rows in possible_rows(variable)
        if 0 < typical(row_size(variable, rows)) <= WIDEST_POINT and typical(variable.size)
        if not _is_a_column_of_the_batch(variable, rows)
    ]
    if not choices or not variable.dtype.is_floating_point:
        raise Obstacle
    choices.sort(key=lambda rows: -typical(row_count(variable, rows)))
    path, flows, obstacles = active_path(variable, outputs, fixed), [], []
    for rows in choices:
        flow = Flow(variable, {variable: rows}, {})
        try:
            for node in path:
                _extend(flow, node)
            flows.append(flow)
        except Obstacle as obstacle:
            obstacle.reached = len(flow.rows)
            obstacles.append(obstacle.with_traceback(None))
    if not flows:
        raise max(obstacles, key=lambda obstacle: obstacle.reached)
    return max(flows, key=lambda flow: len(flow.rows))


def _extend(flow: Flow, node: Node) -> None:
    ended = next((flow.tail[arg] for arg in node.args if arg in flow.tail), None)
    if node.op is ROW_DERIVATIVE:
        recorded = zip(node.args, (node.params["rows"], *node.params["by"]), strict=True)
        if ended is not None or any(flow.rows.get(x, own) != own for x, own in recorded):
            raise Obstacle(node.args[0] if ended is None else ended)
        flow.rows[node] = (0,)
        return
    if not is_mappable(node):
        raise Obstacle(node, "has a transform, a custom rule, a hook, no_grad or a fallback")
    found = {in_result(node, i, flow.rows[x]) for i, x in enumerate(node.args) if x in flow.rows}
    if ended is None and len(found) == 1 and (rows := found.pop()) is not None:
        flow.rows[node] = rows
        return
    if ended is not None and found:
        raise Obstacle(ended)
    # A product may weigh the rows as it adds them up. One with as many results again mixes them.
    is_heavy = node.op.flops is not None and typical(node.size) > 1
    if ended is None and (is_heavy or len(found) > 1 or node.op not in _ENDINGS):
        raise Obstacle(node)
    if ended is not None and is_heavy:
        obstacle = Obstacle(ended)
        obstacle.may_restart = ended.op in (p.SLICE, p.CONCAT)
        raise obstacle
    flow.tail[node] = node if ended is None else ended
