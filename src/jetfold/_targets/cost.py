"""What a graph costs, in floating-point operations or their equivalent in time."""

from collections.abc import Callable, Iterable

from jetfold._graph import LEAF, Node, measure
from jetfold._primitives.shape import without_unit_axes

_PER_ENTRY = 12
"""Streaming one entry through memory takes as long as this many operations of a matrix product."""
_PER_CALL = 250_000
"""And so does calling a kernel."""
_PER_ROW = 24
"""The entries' worth that each row costs, where a broadcast keeps a kernel from running flat."""


def node_cost(node: Node) -> float:
    if node.op is LEAF:
        return 0.0
    if node.op.view:
        return _PER_CALL / 2
    entries = measure(node.size) + sum(measure(arg.size) for arg in node.args)
    if node.op.elementwise and any(1 < arg.size < node.size for arg in node.args):
        entries += _PER_ROW * measure(node.size // without_unit_axes(node.shape)[-1])
    return _PER_CALL + _PER_ENTRY * entries + (measure(node.op.flops(node)) if node.op.flops else 0)


def flops(nodes: Iterable[Node], weigh: Callable[[int], float] = measure) -> int:
    """Two for each multiply-add of a heavy kernel, and one for each entry of a light one."""
    total = 0.0
    for node in nodes:
        if node.op.flops is not None:
            total += weigh(node.op.flops(node))
        elif not node.op.view and node.args:
            total += max(weigh(node.size), weigh(node.args[0].size))
    return int(total)
