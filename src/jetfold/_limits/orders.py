"""How often a node will be differentiated. It pays only for the limits of those derivatives."""

from collections.abc import Collection

from jetfold import _primitives as p
from jetfold._autodiff.staged import MAPPED, STAGED
from jetfold._graph import Node, Nodes, ancestors

_TRACKED = 1
"""Among the bits of the variables, that of the tracked inputs."""


class Orders:
    """Beyond its own transforms, the graph is differentiated `later` times by `tracked` inputs."""

    def __init__(self, outputs: Nodes, tracked: Collection[Node], later: int) -> None:
        self._later = later
        self._nodes = ancestors(outputs)
        variables = [node for node in self._nodes if node.op is p.VARIABLE]
        self._bits = {node: 2 << i for i, node in enumerate(variables)}
        self._bits.update(dict.fromkeys(tracked, _TRACKED))
        self._reach: dict[Node, int] = {}
        for node in self._nodes:
            reach = self._bits.get(node, 0)
            for arg in node.args if node.inexact and node.op is not p.DETACH else ():
                reach |= self._reach[arg]
            self._reach[node] = reach
        self._depths: dict[int, dict[Node, int]] = {}

    def is_tracked(self, node: Node) -> bool:
        return bool(self._reach[node] & _TRACKED)

    def of(self, node: Node) -> int:
        """The longest nest of derivatives that are taken of the node, by something it reads."""
        variables = self._reach[node] & ~_TRACKED
        if variables not in self._depths:
            self._depths[variables] = self._nests(variables)
        return self._depths[variables].get(node, 0) + self._later * self.is_tracked(node)

    def _nests(self, variables: int) -> dict[Node, int]:
        depths: dict[Node, int] = {}
        for node in reversed(self._nodes):
            if node.op is p.DETACH or not node.inexact:
                continue
            count = node.params["count"] if node.op in STAGED and node.op is not MAPPED else 0
            taken = count and any(self._bits.get(x, 0) & variables for x in node.args[count:])
            for i, arg in enumerate(node.args):
                depth = depths.get(node, 0) + bool(taken and i < count)
                if depth > depths.get(arg, 0):
                    depths[arg] = depth
        return depths
