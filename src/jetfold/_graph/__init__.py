"""The immutable, typed, stride-free graph that every later stage reads and writes."""

from jetfold._graph import axis_rules
from jetfold._graph.axis_rules import MIXED, Fates, Kept, Summed, axes_with
from jetfold._graph.node import (
    OPERATORS,
    Graph,
    Node,
    Number,
    Shape,
    Type,
    source,
)
from jetfold._graph.primitive import ALL, LEAF, PART, Nodes, Primitive, Results, Tangents, leaf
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
    "MIXED",
    "NOMINAL",
    "OPERATORS",
    "PART",
    "TAG",
    "Fates",
    "Graph",
    "Kept",
    "Node",
    "Nodes",
    "Number",
    "Primitive",
    "Results",
    "Shape",
    "Summed",
    "Tangents",
    "Type",
    "ancestors",
    "axes_with",
    "axis_rules",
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
