"""Removing the markers that have done their work, so that equal computations merge."""

from jetfold._autodiff.opaque import CUSTOM, operands
from jetfold._graph import Node, Nodes, Results, ancestors, graph_pass, rewrite
from jetfold._primitives import DECOMPOSED, MARKERS, PRECOMPUTED, VARIABLE, WEAK
from jetfold._rewrites.vanishing import fold_vanishing


@graph_pass(removes={VARIABLE, WEAK})
def drop_variables(outputs: Nodes) -> list[Node]:
    """`variable(x) = x`, once no staged transform is left. A level's hooks go with it."""

    def rule(node: Node, args: list[Node]) -> Results | None:
        if node.op is CUSTOM and node.params["owner"] is not None:
            return list(operands(node, args).results)
        return args[0] if node.op in (VARIABLE, WEAK) else None

    return rewrite(outputs, rule)


@graph_pass(removes={*MARKERS, CUSTOM, DECOMPOSED})
def drop_markers(outputs: Nodes) -> list[Node]:
    """Every marker is its value, once no derivative is left to take."""
    vanished: set[Node] = set()

    def rule(node: Node, args: list[Node]) -> Results | None:
        if node.op is CUSTOM:
            return list(operands(node, args).results)
        if node.op is DECOMPOSED:
            return args[1 : 1 + len(node.parts)]
        if node.op in MARKERS:
            return args[node.op is PRECOMPUTED]
        return fold_vanishing(node, args, vanished)

    # A derivative rule reads its own node's result, and so bypasses the marker on that result.
    given = {node.args[0]: node.args[1] for node in ancestors(outputs) if node.op is PRECOMPUTED}
    return rewrite(outputs, rule, given)
