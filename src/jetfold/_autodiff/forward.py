"""Forward mode."""

from collections.abc import Mapping

from jetfold._graph import PART, Node, Nodes, Tangents, between, source
from jetfold._primitives import add_all, or_zeros, value_of


def is_zero(tangent: Node) -> bool:
    return value_of(tangent) == 0


def _nonzero(tangent: Node | None) -> Node | None:
    """A constant zero, which no value can change, becomes a symbolic one."""
    return None if tangent is None or is_zero(tangent) else tangent


def tangents_of(node: Node, tangents: Tangents) -> list[Node | None]:
    """One node's JVP: a tangent for each of its parts, or else the one of its result."""
    op = node.op
    found: Node | Tangents | None = None
    if node.inexact and any(tangent is not None for tangent in tangents):
        found = op.jvp(node, tangents) if op.jvp is not None else _linear(node, tangents)
    if found is None:
        return [None] * (len(node.parts) or 1)
    if isinstance(found, Node):
        found = found.unpack() or [found]
    return [_nonzero(tangent) for tangent in found]


def _linear(node: Node, tangents: Tangents) -> Node | None:
    terms = []
    for group in node.op.groups(len(tangents)):
        if any(tangents[i] is not None for i in group):
            args = list(node.args)
            for i in group:
                args[i] = or_zeros(tangents[i], args[i].type)
            terms.append(node.op(*args, **node.params))
    return add_all(terms)


def push(outputs: Nodes, seeds: Mapping[Node, Node | None]) -> list[Node | None]:
    """The outputs' tangents, given those of some leaves or variables."""
    tangents = {node: _nonzero(seed) for node, seed in seeds.items()}
    of_parts: dict[Node, Tangents] = {}
    for node in between(seeds, outputs):
        source.line = node.line
        if node.op is PART:
            tangents[node] = of_parts[node.args[0]][node.params["index"]]
        elif node.parts:
            of_parts[node] = tangents_of(node, [tangents.get(arg) for arg in node.args])
        else:
            (tangents[node],) = tangents_of(node, [tangents.get(arg) for arg in node.args])
    return [tangents.get(node) for node in outputs]
