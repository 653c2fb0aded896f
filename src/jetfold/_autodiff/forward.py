"""Forward mode."""

from collections.abc import Mapping
from typing import Any

from jetfold._graph import PART, Node, Nodes, Tangents, between, source
from jetfold._primitives import add_all, or_zeros, value_of


def is_zero(tangent: Node) -> bool:
    return value_of(tangent) == 0


def nonzero(tangent: Any) -> Any:
    """Turn constant zeros, which no value can change, into symbolic ones."""
    if isinstance(tangent, list):
        parts = [nonzero(part) for part in tangent]
        return parts if any(part is not None for part in parts) else None
    if tangent is not None and tangent.parts:
        return tangent.unpack()
    return None if tangent is None or is_zero(tangent) else tangent


def tangent_of(node: Node, tangents: Tangents) -> Any:
    """One node's JVP: a node, a list of them for a node with parts, or `None` for zero."""
    op = node.op
    if not node.inexact or all(tangent is None for tangent in tangents):
        return None
    if op is PART:
        whole: Any = tangents[0]
        return whole[node.params["index"]]
    if op.jvp is not None:
        return nonzero(op.jvp(node, tangents))
    terms = []
    for group in op.groups(len(tangents)):
        if any(tangents[i] is not None for i in group):
            args = list(node.args)
            for i in group:
                args[i] = or_zeros(tangents[i], args[i].type)
            terms.append(op(*args, **node.params))
    return nonzero(add_all(terms))


def push(outputs: Nodes, seeds: Mapping[Node, Node | None]) -> list[Node | None]:
    """The outputs' tangents, given those of some leaves or variables."""
    tangents = {node: nonzero(seed) for node, seed in seeds.items()}
    for node in between(seeds, outputs):
        source.line = node.line
        tangents[node] = tangent_of(node, [tangents.get(arg) for arg in node.args])
    return [tangents.get(node) for node in outputs]
