"""Activity analysis: the nodes through which a derivative can flow, and from which sources."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import PART, Node, Nodes, ancestors


class Activity(NamedTuple):
    path: list[Node]
    """The nodes that receive a derivative from an argument, arguments first."""
    marks: dict[Node, int]
    """For those and the sources, the union of the marks of the sources that reach them."""


def activity(sources: Mapping[Node, int], outputs: Nodes, *, reverse: bool) -> Activity:
    """Each source has a mark, which is a set of bits that is not empty.

    In forward mode a source's tangent is given, so nothing flows into it. In reverse mode one
    source may lie upstream of another, and receives cotangents through it.
    """
    marks = dict(sources)
    path: list[Node] = []
    if not sources:
        return Activity(path, marks)
    oldest = min(node.serial for node in sources)
    for node in ancestors(outputs, () if reverse else sources, oldest):
        if reverse or node not in sources:
            mark = 0
            for arg in differentiated(node, reverse=reverse):
                mark |= marks.get(arg, 0)
            if mark:
                marks[node] = mark | marks.get(node, 0)
                path.append(node)
    return Activity(path, marks)


def differentiated(node: Node, *, reverse: bool) -> Nodes:
    """The arguments by which a node may have a derivative. Reverse mode sees fewer of them."""
    op = node.op
    if not node.inexact or not (op.differentiable or op is PART):
        return ()
    if not reverse:
        return node.args
    if op is p.PRECOMPUTED or op is p.GATE:
        return node.args[:1]
    if op is p.UNTRACKED_WRITE:
        return node.args[1:]
    return () if op is p.NO_GRAD else node.args


def bits(mark: int) -> Iterator[int]:
    """The places of a mark's bits, from the lowest."""
    while mark:
        lowest = mark & -mark
        yield lowest.bit_length() - 1
        mark ^= lowest
