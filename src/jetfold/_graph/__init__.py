"""The immutable, typed, stride-free graph that every later stage reads and writes."""

from jetfold._graph.node import (
    LEAF,
    OPERATORS,
    PART,
    Graph,
    Node,
    Number,
    Shape,
    Type,
    leaf,
    source,
)
from jetfold._graph.primitive import ALL, Nodes, Primitive, Tangents
from jetfold._graph.size import NOMINAL, TAG, is_tagged, measure
from jetfold._graph.walk import (
    ancestors,
    between,
    carry_over,
    consumers,
    owner,
    rebuild,
    rewrite,
    substitute,
)

__all__ = [
    "ALL",
    "LEAF",
    "NOMINAL",
    "OPERATORS",
    "PART",
    "TAG",
    "Graph",
    "Node",
    "Nodes",
    "Number",
    "Primitive",
    "Shape",
    "Tangents",
    "Type",
    "ancestors",
    "between",
    "carry_over",
    "consumers",
    "is_tagged",
    "leaf",
    "measure",
    "owner",
    "rebuild",
    "rewrite",
    "source",
    "substitute",
]
