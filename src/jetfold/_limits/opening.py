"""A function of a norm or a spectrum may go on inside a `vmap`, or a Python loop that was rolled.

The rewrites must see all of it, so for them such a map is carried out, and such a loop written out.
"""

from jetfold._autodiff.loops.written import has_rolled_loops, unrolled
from jetfold._autodiff.staged import ELEMENT, MAPPED, STAGED, literal
from jetfold._graph import PART, Node, Nodes, between, leaf, rewrite, substitute


def opened(outputs: Nodes, sources: Nodes) -> list[Node]:
    """`sources` are the norms and the decompositions. Only what reads them entrywise is opened."""
    near, readers = set(sources), set()
    for node in between(sources, outputs):
        if near.isdisjoint(node.args):
            continue
        if node.op.elementwise or node.op.view or node.op in (PART, ELEMENT):
            near.add(node)
        elif node.op is MAPPED or "body" in node.params:
            readers.add(node)

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        if node not in readers:
            return None
        if node.op is MAPPED:
            return _carried_out(node, args, near)
        # On fresh leaves, so that the loops before this one stay as they are.
        leaves = [leaf(x.type) for x in args]
        parts = node.op(*leaves, **node.params).unpack()
        if not has_rolled_loops(parts):
            return None
        body = node.params["body"]
        results = unrolled(parts[: len(body.following) + len(body.stacked)], with_limits=False)
        return substitute(results, dict(zip(leaves, args, strict=True)))

    return rewrite(outputs, rule) if readers else list(outputs)


def _carried_out(node: Node, args: Nodes, near: set[Node]) -> list[Node] | None:
    count = node.params["count"]
    if (
        near.isdisjoint(x.args[0] for x in node.args[count:])
        or type(node.params["size"]) is not int
    ):
        return None
    if any(x.op in STAGED for x in between(args[count:], args[:count])):
        return None
    return literal(Node.merged(MAPPED, node.args, {**node.params, "tiled": False}), args)
