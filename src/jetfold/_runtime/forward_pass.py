"""Splitting a derivative from its forward pass: what is kept, and what is read again."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from jetfold._graph import Graph, Node, Nodes, ancestors, between, leaf, owner, substitute

T = TypeVar("T")


class Resumed(NamedTuple):
    """A later pass, as a graph from some of the forward pass's inputs, kept values and vectors."""

    graph: Graph
    reads: list[int]
    """The positions of those inputs."""

    def arguments(self, inputs: Sequence[T], kept: Sequence[T], vectors: Sequence[T]) -> list[T]:
        """`inputs` are all of the forward pass's."""
        return [*(inputs[i] for i in self.reads), *kept, *vectors]


class ForwardPass:
    """What a later pass may take from a graph.

    A program may have a later pass for each of its inputs, so the work for one of them must not
    grow with the whole graph.
    """

    def __init__(self, graph: Graph) -> None:
        self._positions = {node: i for i, node in enumerate(graph.inputs)}
        varying = between(graph.inputs, graph.outputs)
        self._stored = {x for x in varying if not x.parts and owner(x) is x}
        self._stored.update(part for x in varying for part in x.unpack())

    def residuals(self, later: Nodes) -> list[Node]:
        """The values that a later pass reads: no views, constants or inputs."""
        return [node for node in ancestors(later, self._stored) if node in self._stored]

    def resumed(self, kept: Nodes, vectors: Nodes, outputs: Nodes) -> Resumed:
        given = {node: leaf(node.type) for node in kept}
        outputs = substitute(outputs, given)
        inputs = [node for node in ancestors(outputs) if node in self._positions]
        graph = Graph([*inputs, *given.values(), *vectors], outputs)
        return Resumed(graph, [self._positions[node] for node in inputs])
