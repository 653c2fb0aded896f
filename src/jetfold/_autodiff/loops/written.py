"""Python loops that were rolled, and the way back to the graph that the user wrote.

A loop's steps are all alike, so it multiplies zeros that its first or last step could have skipped,
and its body may have a plan in another mode. Either can give NaN where the unrolled loop is finite.
So a program with such a loop checks its results, as it does for any plan that changes mode.
"""

from jetfold._autodiff.loops.body import Body
from jetfold._autodiff.loops.repeat import Steps, repeat
from jetfold._autodiff.loops.scan import unroll
from jetfold._graph import Node, Nodes, ancestors, rewrite


def _rolled_body(node: Node) -> Body | None:
    recipe = node.params.get("recipe")
    body = recipe.body if isinstance(recipe, Steps) else node.params.get("body")
    return body if isinstance(body, Body) and body.written is not None else None


def has_rolled_loops(staged: Nodes) -> bool:
    return any(_rolled_body(node) for node in ancestors(staged))


def unrolled(staged: Nodes, with_limits: bool = True) -> list[Node]:
    """The graph's transforms must still be staged, so that they meet each step by itself.

    A limit is a term that is added, so a caller that takes the limits itself must not get them too.
    """

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        if (body := _rolled_body(node)) is None or body.written is None:
            return None
        if "recipe" in node.params:
            return repeat(Steps(body.written(with_limits), unrolled=True), args[0], args[1:])
        return unroll(body.written(with_limits), args, node.params["length"])

    return rewrite(staged, rule)
