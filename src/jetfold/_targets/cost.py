"""What a graph costs, in floating-point operations or their equivalent in time."""

from collections.abc import Callable, Iterable

from jetfold._graph import Node, typical
from jetfold._targets import target_of


def node_cost(node: Node) -> float:
    """The time that a node takes on its own device. See `Target.cost`."""
    return target_of(node.device).cost(node)


def flops(nodes: Iterable[Node], weigh: Callable[[int], float] = typical) -> int:
    """Two for each multiply-add of a heavy kernel, and one for each entry of a light one."""
    total = 0.0
    for node in nodes:
        if node.op.flops is not None:
            total += weigh(node.op.flops(node))
        elif not node.op.view and node.args:
            total += max(weigh(node.size), weigh(node.args[0].size))
    return int(total)
