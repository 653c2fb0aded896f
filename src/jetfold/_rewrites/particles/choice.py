"""The pass that tries these rewrites, and keeps each only where the whole graph costs less."""

from jetfold._graph import Node, Nodes, ancestors, graph_pass
from jetfold._rewrites.particles.products import spare_products
from jetfold._rewrites.particles.tying import tie_tangents
from jetfold._targets.cost import node_cost


@graph_pass()
def use_particles(outputs: Nodes) -> list[Node]:
    best = list(outputs)
    for rewritten in (spare_products, tie_tangents):
        if (other := rewritten(best)) != best and _cost(other) < _cost(best):
            best = other
    return best


def _cost(outputs: Nodes) -> float:
    return sum(map(node_cost, ancestors(outputs)))
