"""Expanding the staged transforms of a graph, from the inside out.

In `vmap(grad(loss))`, the gradient is expanded first, for one sample, and `vmap` then batches the
plain nodes that it has left. So no rule ever meets a transform.
"""

import itertools
from collections.abc import Callable

from jetfold._autodiff.staged import MAPPED
from jetfold._graph import Node, Nodes, Results, ancestors, graph_pass, rewrite, substitute
from jetfold._planner.derivative import TRANSFORMS
from jetfold._primitives import VARIABLE

_DERIVATIVES = TRANSFORMS - {MAPPED}


@graph_pass(removes=TRANSFORMS)
def expand_all(outputs: Nodes, expand: Callable[[Node, Nodes], list[Node]]) -> list[Node]:
    """`expand(node, args)` gives the results of one staged node.

    A variable goes as soon as its last derivative is taken. Until then it keeps `f(x)` and
    `hessian(f)(x)` apart, and an outer `grad` would pay for each of them.
    """
    derivatives = [node for node in ancestors(outputs) if node.op in _DERIVATIVES]
    last_user = {x: node for node in derivatives for x in node.args if x.op is VARIABLE}
    done: dict[Node, Results] = {}

    def rule(node: Node, args: list[Node]) -> Results | None:
        if node.op is VARIABLE and node not in last_user:
            return args[0]
        if node.op not in TRANSFORMS:
            return None
        done[node] = expand(node, args)
        if node.op is not MAPPED and node is not derivatives[-1]:
            _drop([x for x in dict.fromkeys(node.args) if last_user.get(x) is node], done)
        return done[node]

    return rewrite(outputs, rule, done)


def _drop(variables: Nodes, done: dict[Node, Results]) -> None:
    """Take variables out of every replacement that has been made since the first of them."""
    if not variables:
        return
    first = min(x.serial for x in variables)
    recent = list(itertools.takewhile(lambda node: node.serial >= first, reversed(done)))
    marked = {x for variable in variables for x in _listed(done[variable])}
    values = [x for node in recent for x in _listed(done[node])]
    results = iter(substitute(values, {x: x.args[0] for x in marked}))
    for node in recent:
        new = [next(results) for _ in _listed(done[node])]
        done[node] = new if isinstance(done[node], list) else new[0]


def _listed(value: Results) -> list[Node]:
    return value if isinstance(value, list) else [value]
