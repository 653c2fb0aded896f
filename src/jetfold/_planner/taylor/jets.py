"""The Taylor pass. A node's *jet* holds each lane's operator, applied to that node.

For a Laplacian the lanes are the ∂ᵢ and Δ, and the pass finds

    y = W x       ∂ᵢy = W ∂ᵢx          Δy = W Δx
    y = tanh(x)   ∂ᵢy = f′ ∂ᵢx         Δy = f′ Δx + f″ Σᵢ (∂ᵢx)²
    y = a b       ∂ᵢy = ∂ᵢa b + a ∂ᵢb   Δy = Δa b + a Δb + 2 Σᵢ ∂ᵢa ∂ᵢb

Every lane passes through a node's JVP, and those of degree 2 or more gain products of lower lanes,
by the tables of `Lanes`. At low orders, `regions` gives those for whole elementwise chains. Other
elementwise nodes take the chain rule, which asks for the jet of a slope to one degree less. That
slope is a node like any other, so for tanh, whose slope is 1 - y², the known recurrence comes out
by itself. Any other node takes Faà di Bruno's formula.
"""

import bisect
from collections.abc import Mapping

from jetfold import _primitives as p
from jetfold._autodiff.activity import differentiated
from jetfold._autodiff.forward import tangents_of
from jetfold._graph import PART, Node, Nodes, Tangents, ancestors, source
from jetfold._planner.stacks import Rows
from jetfold._planner.taylor.curvature import Curvature, highest_derivative, results_of
from jetfold._planner.taylor.layouts import Jet, Layout, total
from jetfold._planner.taylor.regions import (
    HIGHEST,
    Slopes,
    bends,
    is_real_elementwise,
    product,
    slopes_of,
)


class Jets:
    def __init__(
        self, seeds: Mapping[Node, Jet], outputs: Nodes, layout: Layout, curved: bool = False
    ) -> None:
        """`seeds` holds the variables' jets. With `curved`, `slopes` has f″ at any order."""
        self.layout, self._order = layout, layout.lanes.order
        self._count = max(self._order, 1 + curved) if self._order <= HIGHEST else 2
        """How many slopes a chain has."""
        self._jets = {x: list(jet) for x, jet in seeds.items()}
        """Of the nodes that vary. A jet that is not finished has only its first groups."""
        self._seen, self._since = set(seeds), min(x.serial for x in seeds)
        self.slopes: dict[Node, Slopes] = {}
        self._curvatures: dict[Node, Curvature] = {}
        self.path = self._admit(outputs)
        self._require(outputs, self._order)

    def __getitem__(self, node: Node) -> Jet:
        return self._jets.get(node) or [None] * len(self.layout.groups)

    def read(self, node: Node, rows: Rows) -> Node:
        """Some combinations of a node's lanes, along a last axis."""
        return self.layout.read(self[node], rows, node.type)

    def _admit(self, nodes: Nodes) -> list[Node]:
        """Find which of these nodes and their ancestors vary, and give those that are new."""
        new = []
        for node in ancestors(nodes, self._seen, self._since):
            if node not in self._seen:
                self._seen.add(node)
                if any(arg in self._jets for arg in differentiated(node, reverse=False)):
                    new.append(node)
                    self._jets.update((x, self._jets.get(x, [])) for x in (node, *node.unpack()))
                    source.line = node.line
                    earlier = self.slopes if self._order <= HIGHEST else {}
                    if slopes := slopes_of(node, self._jets, earlier, self._count):
                        self.slopes[node] = slopes
        return new

    def _operands(self, node: Node) -> Nodes:
        return (self.slopes[node].root,) if node in self.slopes else node.args

    def _require(self, nodes: Nodes, degree: int) -> None:
        """Finish the nodes' lanes up to a degree."""
        count = bisect.bisect_right(self.layout.degrees, degree)
        pending, stack = set[Node](), list(nodes)
        while stack:
            node = stack.pop()
            if node not in pending and node in self._jets and len(self._jets[node]) < count:
                pending.add(node)
                stack += self._operands(node)
        for node in sorted(pending, key=lambda node: node.serial):
            while node.op is not PART and (group := len(self._jets[node])) < count:
                lanes = self._step(node, group)
                for result, lane in zip(results_of(node), lanes, strict=True):
                    self._jets[result].append(lane)
                if node.parts:  # its own list only counts the groups
                    self._jets[node].append(None)

    def _step(self, node: Node, group: int) -> Tangents:
        layout, slopes = self.layout, self.slopes.get(node)
        degree, jets = layout.degrees[group], [self[x] for x in self._operands(node)]
        highest, vector = highest_derivative(node, degree), [jet[group] for jet in jets]
        source.line = node.line
        if slopes is None:
            terms = [layout.linear(lambda t: tangents_of(node, t), vector, group)]
        else:
            terms = [layout.linear(lambda t: product(t, [slopes.first]), vector, group)]

        if slopes is not None and 2 <= degree <= len(slopes.values):
            terms += bends(layout, slopes, jets[0], group)
        elif highest > 2 and is_real_elementwise(node, self._jets):
            terms += self._by_slopes(node, group)
        else:  # a chain has all of its slopes, so the arguments' jets are known here
            for j in range(2, highest + 1):
                factors = [[self[x] for x in node.args]] * j
                table = layout.lanes.products(j)
                terms += layout.products(self._curvature(node), factors, table, group)
        return total(terms, len(results_of(node)))

    def _jet_of(self, slope: Node, degree: int) -> Jet:
        line = source.line
        self._admit([slope])
        self._require([slope], degree)
        source.line = line
        return self[slope]

    def _by_slopes(self, node: Node, group: int) -> list[Tangents]:
        """The chain rule for an elementwise node, whose arguments may broadcast."""

        def spread(u: Tangents, v: Tangents) -> Tangents:
            return [None if y is None else p.broadcast(y, node.shape) for y in product(u, v)]

        layout, terms = self.layout, []
        for k, x in enumerate(node.args):
            ones = [p.full(1, x.type) if i == k else None for i in range(len(node.args))]
            if x in self._jets and (slope := tangents_of(node, ones)[0]) is not None:
                factors = [[self._jet_of(slope, layout.degrees[group] - 1)], [self[x]]]
                terms += layout.products(spread, factors, layout.lanes.chain_rule, group)
        return terms

    def _curvature(self, node: Node) -> Curvature:
        if node not in self._curvatures:
            self._curvatures[node] = Curvature(node, [x in self._jets for x in node.args])
        return self._curvatures[node]
