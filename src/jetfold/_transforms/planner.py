"""Choosing how the staged transforms of a graph are carried out."""

from typing import Any, NamedTuple

from jetfold._graph import Graph, Node, Nodes, rewrite
from jetfold._rewrites.markers import drop_variables
from jetfold._transforms.staged import STAGED, literal


class Plan(NamedTuple):
    outputs: list[Node]
    checked: bool
    assumed: dict[int, Any]


def as_written(outputs: Nodes) -> list[Node]:
    return drop_variables(
        rewrite(outputs, lambda node, args: literal(node, args) if node.op in STAGED else None)
    )


def plan(staged: Graph) -> Plan:
    return Plan(as_written(staged.outputs), False, {})
