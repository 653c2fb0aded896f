"""A chain of elementwise nodes, as one function of one root.

However `x * torch.sigmoid(1.7 * x)` is spelt, its last node is f(x) for an elementwise f. Its
slopes f′(x) and f″(x) are worked out once, on a single vector. Each lane then costs one product,
and not one for each node of the chain.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.forward import tangents_of
from jetfold._graph import Node
from jetfold._planner.taylor.curvature import Curvature


class Slopes(NamedTuple):
    root: Node
    first: Node | None
    second: Node | None


def is_real_elementwise(node: Node, active: Container[Node]) -> bool:
    """Whether its derivative by each varying argument is a factor for each entry."""
    return (
        node.op.elementwise
        and not node.dtype.is_complex
        and all(x.type[1:] == node.type[1:] for x in node.args if x in active)
    )


def slopes_of(
    node: Node, active: Container[Node], earlier: Mapping[Node, Slopes], curved: bool
) -> Slopes | None:
    """`earlier` holds the chains that it may continue. Without `curved`, f″ is left out."""
    varying = [x for x in node.args if x in active]
    if not is_real_elementwise(node, active) or any(x.shape != node.shape for x in varying):
        return None
    known = {x: earlier.get(x) or Slopes(x, p.full(1, x.type), None) for x in varying}
    if len({slopes.root for slopes in known.values()}) != 1:
        return None
    first = [known[x].first if x in known else None for x in node.args]
    bend = None
    if curved:
        second = [known[x].second if x in known else None for x in node.args]
        own = Curvature(node, [slope is not None for slope in first])(first, first)
        bend = p.add_all([*tangents_of(node, second), *own])
    return Slopes(known[varying[0]].root, tangents_of(node, first)[0], bend)
