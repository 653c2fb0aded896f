"""A graph with other sizes in place of its given symbols."""

from collections.abc import Sequence
from typing import TypeVar, cast

from jetfold._graph.node import Graph, Node
from jetfold._graph.primitive import LEAF, Results, leaf
from jetfold._graph.size import Symbol, loop_length, substituted, symbols_in
from jetfold._graph.walk import rewrite

T = TypeVar("T")


def resize(graph: Graph, sizes: Sequence[int]) -> Graph:
    """The guards that the graph was built under must hold for `sizes`. It gets new inputs."""

    def value(symbol: Symbol) -> int:
        if symbol.index is not None:
            return sizes[symbol.index]
        return symbol.size if symbol.length is None else loop_length(resized(symbol.length))

    def resized(item: T) -> T:
        if not (symbols := symbols_in(item)):
            return item
        if isinstance(item, tuple):
            make = getattr(item, "_make", tuple)  # a named tuple keeps its type
            return cast("T", make(map(resized, item)))
        return cast("T", substituted(cast("int", item), {s: value(s) for s in symbols}))

    def rule(node: Node, args: list[Node]) -> Results | None:
        if node.op is LEAF or not symbols_in(tuple(node.params.values())):
            return None
        return node.op(*args, **{name: resized(item) for name, item in node.params.items()})

    inputs = [leaf(resized(x.type)) for x in graph.inputs]
    return Graph(inputs, rewrite(graph.outputs, rule, dict(zip(graph.inputs, inputs, strict=True))))
