"""A chain of elementwise nodes, as one function of one root.

However `x * torch.sigmoid(1.7 * x)` is spelt, its last node is f(x) for an elementwise f. Its
slopes f′(x), f″(x), ... are worked out once, on a single vector. The lanes then pass through f as
through one node.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.forward import tangents_of
from jetfold._graph import Node, Tangents
from jetfold._planner.algebra.lanes import Lanes, Table
from jetfold._planner.taylor.curvature import Curvature
from jetfold._planner.taylor.layouts import Jet, Layout, total

HIGHEST = 4
"""A chain's k-th slope has about 2ᵏ nodes, so higher orders go node by node."""
_OF_ONE_VARIABLE = Lanes([{(0,) * HIGHEST: 1}])


class Slopes(NamedTuple):
    root: Node
    values: Tangents
    """f′, f″ and so on."""

    @property
    def first(self) -> Node | None:
        return self.values[0]

    @property
    def second(self) -> Node | None:
        return self.values[1]


def is_real_elementwise(node: Node, active: Container[Node]) -> bool:
    """Whether its derivative by each varying argument is a factor for each entry."""
    return (
        node.op.elementwise
        and not node.dtype.is_complex
        and all(x.type[1:] == node.type[1:] for x in node.args if x in active)
    )


def slopes_of(
    node: Node, active: Container[Node], earlier: Mapping[Node, Slopes], count: int
) -> Slopes | None:
    """The first `count` of them. `earlier` holds the chains that the node may continue."""
    varying = [x for x in node.args if x in active]
    if not is_real_elementwise(node, active) or any(x.shape != node.shape for x in varying):
        return None
    identity = [p.full(1, node.type), *[None] * (count - 1)]
    known = {x: earlier.get(x) or Slopes(x, identity) for x in varying}
    if len({slopes.root for slopes in known.values()}) != 1:
        return None
    vectors = [
        [known[x].values[k] if x in known else None for x in node.args] for k in range(count)
    ]
    curvature, values = Curvature(node, [x in known for x in node.args]), []
    for k, vector in enumerate(vectors):  # Faà di Bruno's formula
        terms = tangents_of(node, vector)
        for j in range(2, k + 2):
            for lanes, weight in _OF_ONE_VARIABLE.products(j)[k].items():
                (term,) = curvature(*(vectors[lane] for lane in lanes))
                terms.append(None if term is None else term * float(weight))
        values.append(p.add_all(terms))
    return Slopes(known[varying[0]].root, values)


def product(u: Tangents, v: Tangents) -> Tangents:
    return [None if u[0] is None or v[0] is None else u[0] * v[0]]


def bends(layout: Layout, slopes: Slopes, x: Jet, group: int) -> list[Tangents]:
    """The terms of f(x) beyond f′ x in one group of lanes, whose degree is 2 to `HIGHEST`.

    Write the jet of x by degrees as x₁ + x₂ + x₃, and let q = x₁² / 2. Then the series
    Σ f⁽ʲ⁾ (x₁ + x₂ + x₃)ʲ / j! has these terms, which are grouped so as to take few products:

        2:  f″ q
        3:  x₁ (f″ x₂ + f‴ q / 3)
        4:  f″ x₁ x₃ + x₂ (f″ x₂ / 2 + f‴ q) + f⁗ q q / 6
    """
    lanes, degree = layout.lanes, layout.degrees[group]

    def times(order: int, weight: float, vector: Tangents, group: int) -> Tangents:
        slope = slopes.values[order - 1]
        factor = [None if slope is None else slope * weight]
        return layout.linear(lambda t: product(t, factor), vector, group)

    def multiplied(a: Jet, b: Jet, table: Table, group: int) -> Tangents:
        return total(layout.products(product, [[a], [b]], table, group), 1)

    if degree == 2:
        return [times(2, 1, multiplied(x, x, lanes.products(2), group), group)]
    q = [
        multiplied(x, x, lanes.products(2), g)[0] if own == 2 else None
        for g, own in enumerate(layout.degrees)
    ]

    def mixed(of_x: float, of_q: float) -> Jet:
        return [
            p.add_all([*times(2, of_x, [x[g]], g), *times(3, of_q, [q[g]], g)])
            if own == 2
            else None
            for g, own in enumerate(layout.degrees)
        ]

    terms = [
        times(2, 1 / 2, multiplied(x, x, lanes.leibniz(1, 1), group), group),
        multiplied(x, mixed(1, 1 / 3), lanes.leibniz(1, 2), group),
    ]
    if degree == 4:
        terms += [
            times(2, 1, multiplied(x, x, lanes.leibniz(1, 3), group), group),
            multiplied(mixed(1 / 2, 1), x, lanes.leibniz(2, 2), group),
            times(4, 1 / 6, multiplied(q, q, lanes.leibniz(2, 2), group), group),
        ]
    return terms
