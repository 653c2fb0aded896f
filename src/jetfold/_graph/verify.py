"""What must be true of the graph that a pass returns."""

from collections.abc import Container

from jetfold._graph.node import Node
from jetfold._graph.primitive import LEAF, PART, Nodes, Primitive
from jetfold._graph.walk import ancestors


class InvalidGraph(AssertionError):
    """A fault of the compiler, and never of the user's program."""


def verify(before: Nodes, after: Nodes, removed: Container[Primitive] = ()) -> None:
    """`after` has the types of `before`, reads no other inputs, and holds nothing `removed`."""
    if [(x.type, x.parts) for x in before] != [(x.type, x.parts) for x in after]:
        raise InvalidGraph(f"the outputs {list(before)} have become {list(after)}")
    inputs = {node for node in ancestors(before) if node.op is LEAF}
    for node in ancestors(after):
        if node.op in removed:
            raise InvalidGraph(f"{node} is left")
        if node.op is not LEAF:
            _verify_node(node)
        elif node not in inputs:
            raise InvalidGraph(f"{node} is no input of the graph")


def _verify_node(node: Node) -> None:
    args = list(node.args)
    if any(arg.serial >= node.serial for arg in args):
        raise InvalidGraph(f"{node} is older than one of its arguments")
    if any(bool(arg.parts) != (node.op is PART) for arg in args):
        raise InvalidGraph(f"{node} reads {args}: only `part` reads a node with parts")
    if node.op.commutative and len({arg.dtype for arg in args}) > 1:
        raise InvalidGraph(f"{node} reads {args}, whose dtypes differ")
    if (inferred := node.op.infer(*args, **node.params)) != (list(node.parts) or node.type):
        raise InvalidGraph(f"{node} should have the type {inferred}")
    if [len(fates) for fates in node.op.axes(node)] != [arg.ndim for arg in args]:
        raise InvalidGraph(f"the axis rule of {node} does not fit {args}")
