"""Splitting a derivative from its forward pass: what is kept, and which outputs go together."""

from collections.abc import Collection
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import (
    LEAF,
    PART,
    Graph,
    Node,
    Nodes,
    ancestors,
    between,
    leaf,
    owner,
    substitute,
)


def residuals(forward: Nodes, later: Nodes) -> list[Node]:
    """The values of a forward pass that a later one reads: no views, constants or inputs."""
    computed = ancestors(forward)
    varying = set(between([node for node in computed if node.op is LEAF], forward))
    kept = {x for x in varying if not x.parts and owner(x) is x}
    kept.update(part for x in varying for part in x.unpack())
    return [node for node in ancestors(later, kept) if node in kept]


def resumed(inputs: Nodes, kept: Nodes, vectors: Nodes, outputs: Nodes) -> Graph:
    """The later pass, as a graph from the inputs, the kept values and its own vectors."""
    given = {node: leaf(node.type) for node in kept}
    return Graph([*inputs, *given.values(), *vectors], substitute(outputs, given))


class Group(NamedTuple):
    """Outputs that share differentiable work, and the inputs that they depend on, by position."""

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]


def groups(graph: Graph, wanted: Collection[int], touched: list[frozenset[int]]) -> list[Group]:
    """`touched[i]` adds inputs for output i, whose gradient through it is zero but not absent."""
    reach: dict[Node, int] = {graph.inputs[i]: 1 << i for i in wanted}
    path = between(reach, graph.outputs)
    for node in path:
        if (
            node.inexact
            and (node.op.differentiable or node.op is PART)
            and node.op is not p.NO_GRAD
        ):
            mask = 0
            for arg in _differentiated(node):
                mask |= reach.get(arg, 0)
            if mask:
                reach[node] = mask

    parent = list(range(len(graph.outputs)))

    def find(i: int) -> int:
        while parent[i] != i:
            parent[i] = i = parent[parent[i]]
        return i

    claimed: dict[Node, int] = {}

    def claim(node: Node, i: int) -> None:
        if node in reach and owner(node).op is not LEAF:
            parent[find(claimed.setdefault(node, i))] = find(i)

    for i, node in enumerate(graph.outputs):
        claim(node, i)
    for node in reversed(path):
        if node in claimed:
            for arg in _differentiated(node):
                claim(arg, claimed[node])

    members: dict[int, list[int]] = {}
    for i, node in enumerate(graph.outputs):
        if node in reach or (node.inexact and not touched[i].isdisjoint(wanted)):
            members.setdefault(find(i), []).append(i)
    found = []
    for outputs in members.values():
        mask = 0
        for i in outputs:
            mask |= reach.get(graph.outputs[i], 0)
        extra = frozenset().union(*(touched[i] for i in outputs))
        found.append(Group(tuple(outputs), tuple(i for i in wanted if mask >> i & 1 or i in extra)))
    return found


def _differentiated(node: Node) -> Nodes:
    if node.op is p.PRECOMPUTED or node.op is p.GATE:
        return node.args[:1]
    return node.args[1:] if node.op is p.UNTRACKED_WRITE else node.args


def touched_by_kinks(graph: Graph) -> list[frozenset[int]]:
    """For each output of a staged graph, the inputs that reach it by way of a kink.

    Their gradients may simplify to nothing, but PyTorch gives them zeros, and so do we.
    """
    reach = {node: 1 << i for i, node in enumerate(graph.inputs) if node.inexact}
    touched: dict[Node, int] = {}
    for node in between(reach, graph.outputs):
        if not node.inexact or node.op in (p.DETACH, p.NO_GRAD):
            continue
        mask = kinked = 0
        for arg in node.args:
            mask |= reach.get(arg, 0)
            kinked |= touched.get(arg, 0)
        if node.op is PART and "count" in node.args[0].params:  # one result of a transform
            whole = node.args[0]
            if len(whole.parts) == whole.params["count"] and whole.op.name != "pull":
                source = whole.args[node.params["index"]]
                mask, kinked = reach.get(source, 0), touched.get(source, 0)
        reach[node] = mask
        touched[node] = (
            mask if node.op.kinked or (kinked and node.op in (p.CONTRACT, p.MUL)) else kinked
        )
    masks = [touched.get(node, 0) for node in graph.outputs]
    found = {
        mask: frozenset(i for i in range(mask.bit_length()) if mask >> i & 1) for mask in set(masks)
    }
    return [found[mask] for mask in masks]
