"""Work on gathered values that have been joined, done part by part.

A message is often cut into parts, so its cotangent is a join of parts, each gathered from the
atoms. Compiled code fuses a gather with what follows it, but writes a join to memory. So the join
moves later, past the work that treats its parts alike:

    [a, b] ∘ x            = [a ∘ x₁, b ∘ x₂]     for any elementwise ∘
    take_add([a, b], i)   = [take_add(a, i), take_add(b, i)]
    Σ [a, b]              = Σ a + Σ b

What is left to write is a row for each atom, or the operand of a matrix product.
"""

import functools
import operator

from jetfold import _primitives as p
from jetfold._graph import Kept, Node, Nodes, ancestors, axes_with, graph_pass, rewrite

_MOST_PARTS = 8
"""Each part repeats the work that the join passes, in code if not in time."""


def gathered(nodes: Nodes) -> set[Node]:
    """The values that fused code computes from a gather."""
    found: set[Node] = set()
    for x in nodes:
        fuses = x.op.elementwise or x.op.view or x.op in (p.SUM, p.CONCAT)
        if x.op is p.TAKE or (fuses and not found.isdisjoint(x.args)):
            found.add(x)
    return found


@graph_pass()
def delay_joins(outputs: Nodes) -> list[Node]:
    on_edges = gathered(ancestors(outputs))

    def rule(node: Node, args: list[Node]) -> Node | None:
        if not (node.op.elementwise or node.op in (p.SUM, p.TAKE_ADD)):
            return None
        for i, x in enumerate(args):
            if x.op is p.CONCAT and len(x.args) <= _MOST_PARTS and node.args[i] in on_edges:
                return _by_parts(node, args, i)
        return None

    return rewrite(outputs, rule)


def _by_parts(node: Node, args: list[Node], position: int) -> Node | None:
    join = args[position]
    axis = join.params["axis"]
    if node.op is p.SUM and axis in node.params["dim"]:
        return functools.reduce(operator.add, (p.SUM(x, **node.params) for x in join.args))
    fate = node.op.axes(node)[position][axis]
    if not isinstance(fate, Kept) or (node.op.elementwise and join.shape != node.shape):
        return None
    results, start = [], 0
    for part in join.args:
        count, pairs = part.shape[axis], zip(args, axes_with(node, fate), strict=True)
        cut = [x if own is None else p.narrow(x, own, start, count) for x, own in pairs]
        results.append(node.op(*cut, **node.params))
        start += count
    return p.concat(results, fate.axis)
