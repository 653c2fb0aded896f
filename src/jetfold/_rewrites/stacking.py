"""The vectors that pass through one weight together, as one product.

`[a W, b W] = [a; b] W`, and for the weight's gradient `gᵀa + hᵀb = [g; h]ᵀ [a; b]`. These hold
always. They pay under a compiler, which writes each vector straight into the stack, and where every
product of a vector reads that same stack, since any other would have to copy it out again.
"""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import (
    Node,
    Nodes,
    ancestors,
    carry_over,
    graph_pass,
    is_batched,
    owner,
    typical,
)

_WIDE = 256 * 256
"""Entries. A smaller weight is cheap to read again, and its training step is faster unstacked."""


class _Group(NamedTuple):
    """Products that become one. `stacks` holds their first operands, and any mapped second ones."""

    products: list[Node]
    stacks: list[list[Node]]
    total: Node | None = None
    """Their sum, for a gradient."""


def _is_rows(x: Node) -> bool:
    return x.ndim > 1 and is_batched(x.shape[0])


def _meets_weight(node: Node) -> bool:
    """Whether it is (points, ..., k) times a shared matrix."""
    (rows, weight), (left, right, out) = node.args, node.params["labels"]
    plain = len(right) == 2 and left[-1] in right and out[:-1] == left[:-1] and out[-1] in right
    return plain and not weight.batched and _is_rows(rows)


def _sums_points(node: Node) -> bool:
    """Whether it is (points, ..., m) and (points, ..., n) into (m, n)."""
    left, right, out = node.params["labels"]
    return left[:-1] == right[:-1] and out == (left[-1], right[-1]) and _is_rows(node.args[0])


def _depths(nodes: Nodes) -> dict[Node, tuple[int, int]]:
    """The wide layers before each node, and then the other products since the last of them.

    So a small product in a residual, which only some vectors pass, does not put them out of step.
    """
    depth: dict[Node, tuple[int, int]] = {}
    for node in nodes:
        wide, small = max((depth[x] for x in node.args), default=(0, 0))
        if node.op is p.CONTRACT and _meets_weight(node) and typical(node.args[1].size) >= _WIDE:
            depth[node] = (wide + 1, 0)
        else:
            depth[node] = (wide, small + (node.op is p.CONTRACT))
    return depth


def _pass(products: list[Node]) -> _Group:
    return _Group(products, [[x.args[0] for x in products]])


def _passes(depth: dict[Node, tuple[int, int]]) -> list[_Group]:
    groups: dict[Hashable, list[Node]] = {}
    for node, level in depth.items():
        if node.op is p.CONTRACT and _meets_weight(node):
            # Products of equal depth cannot depend on each other.
            key = (level, node.shape[0], node.args[1], _weight_labels(node))
            groups.setdefault(key, []).append(node)
    return list(map(_pass, groups.values()))


def _weight_labels(product: Node) -> str:
    left, right, _ = product.params["labels"]
    return "kn" if right[0] == left[-1] else "nk"


def _gradients(nodes: Nodes, outputs: Nodes) -> list[_Group]:
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    terms: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op is p.CONTRACT and _sums_points(node) and typical(node.size) >= _WIDE:
            terms[node] = [node]
        elif node.op is p.ADD and all(x in terms and uses[x] == 1 for x in node.args):
            terms[node] = [term for x in node.args for term in terms.pop(x)]
    return [
        _Group(group, [[x.args[side] for x in group] for side in (0, 1)], total)
        for total, group in terms.items()
        if len({x.args[0].shape[0] for x in group}) == 1
    ]


def _groups(outputs: Nodes) -> list[_Group]:
    """Those that copy nothing out of a stack, each after all that it depends on."""
    nodes = ancestors(outputs)
    readers = Counter(owner(arg) for x in nodes if x.op is p.CONTRACT for arg in x.args)
    depth = _depths(nodes)
    groups = _passes(depth) + _gradients(nodes, outputs)
    while True:
        reads = Counter(frozenset(stack) for group in groups for stack in group.stacks)
        kept = []
        for group in groups:
            if all(readers[owner(x)] == reads[frozenset(s)] for s in group.stacks for x in s):
                kept.append(group)
            elif group.total is None:
                kept.append(_pass([x for x in group.products if readers[owner(x.args[0])] == 1]))
        kept = [group for group in kept if len(group.products) > 1]
        if sum(len(x.products) for x in kept) == sum(len(x.products) for x in groups):
            return sorted(kept, key=lambda group: max(depth[x] for x in group.products))
        groups = kept


def _lanes(x: Node) -> int:
    return math.prod(x.shape[1:-1])


def _stack(vectors: Nodes, done: dict[Node, Node]) -> Node:
    pieces = [p.reshape(x, (x.shape[0], _lanes(x), x.shape[-1])) for x in carry_over(vectors, done)]
    return p.concat(pieces, 1)


@graph_pass()
def stack_products(outputs: Nodes) -> list[Node]:
    groups = _groups(outputs)
    # A gradient pairs the lanes of two stacks, so it sets the order in both.
    place = {x: i for g in groups if g.total is not None for s in g.stacks for i, x in enumerate(s)}
    done: dict[Node, Node] = {}
    for products, stacks, total in groups:
        if total is not None:
            left, right = (_stack(vectors, done) for vectors in stacks)
            done[total] = p.contract(left, "plm", right, "pln", "mn")
            continue
        products = sorted(products, key=lambda x: place.get(x.args[0], 0))
        (weight,) = carry_over([products[0].args[1]], done)
        rows = _stack([x.args[0] for x in products], done)
        result, start = p.contract(rows, "plk", weight, _weight_labels(products[0]), "pln"), 0
        for node in products:
            done[node] = p.reshape(p.narrow(result, 1, start, _lanes(node)), node.shape)
            start += _lanes(node)
    return carry_over(outputs, done)
