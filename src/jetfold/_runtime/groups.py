"""Which outputs of a program backpropagate together, and to which inputs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.activity import activity, bits, differentiated
from jetfold._autodiff.staged import JACOBIAN, PULL, PUSH
from jetfold._graph import (
    LEAF,
    PART,
    Graph,
    Node,
    Nodes,
    between,
    owner,
)

_MOST_ZEROS = 8


class Group(NamedTuple):
    """Outputs that share differentiable work, and the inputs that they depend on, by position."""

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]


def groups(graph: Graph, wanted: Collection[int], touched: list[frozenset[int]]) -> list[Group]:
    """`touched[i]` adds inputs for output i, whose gradient through it is zero but not absent."""
    sources = {graph.inputs[i]: 1 << i for i in wanted}
    path, reach = activity(sources, graph.outputs, reverse=True)
    chosen = frozenset(wanted)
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
            for arg in differentiated(node, reverse=True):
                claim(arg, claimed[node])

    # A kink can tie each of n outputs to all of n inputs. Apart, they would pass back n² zeros.
    first_with: dict[frozenset[int], int] = {}
    for i, inputs in enumerate(touched):
        if len(inputs) > _MOST_ZEROS and inputs.issuperset(bits(reach.get(graph.outputs[i], 0))):
            parent[find(i)] = find(first_with.setdefault(inputs, i))

    members: dict[int, list[int]] = {}
    for i, node in enumerate(graph.outputs):
        if node in reach or (node.inexact and not touched[i].isdisjoint(chosen)):
            members.setdefault(find(i), []).append(i)
    found = []
    for outputs in members.values():
        mask = 0
        for i in outputs:
            mask |= reach.get(graph.outputs[i], 0)
        inputs = (chosen & frozenset().union(*{touched[i] for i in outputs})).union(bits(mask))
        found.append(Group(tuple(outputs), tuple(sorted(inputs))))
    return found


def touched_by_kinks(graph: Graph) -> list[frozenset[int]]:
    """For each output of a staged graph, the inputs that reach it by way of a kink.

    Their gradients may simplify to nothing, but PyTorch gives them zeros, and so do we. The same
    goes for the point of a second or higher derivative: that of a polynomial may be a constant.
    """
    reach = {node: 1 << i for i, node in enumerate(graph.inputs) if node.inexact}
    touched: dict[Node, int] = {}
    curved: dict[Node, int] = {}  # the inputs in which a node is not linear
    derived: dict[Node, int] = {}  # those of them that are the point of a derivative before it
    points: dict[Node, int] = {}
    for node in between(reach, graph.outputs):
        if not node.inexact or node.op in (p.DETACH, p.NO_GRAD):
            continue
        args = node.args
        if node.op is PART and _is_by_output(args[0]):
            args = (args[0].args[node.params["index"]],)
        mask, kinked = _union(reach, args), _union(touched, args)
        curved[node] = _union(curved, args) | _curving(node, reach)
        derived[node] = _union(derived, args)
        if node.op is PART and node.args[0].op in (JACOBIAN, PUSH, PULL):
            whole = node.args[0]
            if whole not in points:
                rest = whole.args[whole.params["count"] :]
                points[whole] = _union(reach, [x for x in rest if x.op is p.VARIABLE])
            kinked |= derived[node] & points[whole]
            derived[node] |= curved[node] & points[whole]
        reach[node] = mask
        touched[node] = (
            mask if node.op.kinked or (kinked and node.op in (p.CONTRACT, p.MUL)) else kinked
        )
    masks = [touched.get(node, 0) for node in graph.outputs]
    found = {mask: frozenset(bits(mask)) for mask in set(masks)}
    return [found[mask] for mask in masks]


def _union(masks: Mapping[Node, int], nodes: Nodes) -> int:
    mask = 0
    for node in nodes:
        mask |= masks.get(node, 0)
    return mask


def _curving(node: Node, reach: Mapping[Node, int]) -> int:
    """The inputs that an operation raises to a power. Only those can give constant derivatives."""
    if node.op is p.POW:
        return reach.get(node.args[0], 0)
    if node.op in (p.MUL, p.CONTRACT):
        return reach.get(node.args[0], 0) & reach.get(node.args[1], 0)
    return 0


def _is_by_output(node: Node) -> bool:
    """Whether it is a transform whose k-th part belongs to the function's k-th output alone."""
    return node.op is not PULL and node.params.get("count") == len(node.parts)
