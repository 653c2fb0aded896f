"""Regrouping each contraction or sum whose operands are products themselves.

`vmap(grad)` gives a layer the block J[n, (o, i)] = g[n, o] a[n, i], which is far larger than g and
a. Expanded into those factors and multiplied in another order, its usual uses never form it:

    J.square().sum(1)  =  |g|² |a|²
    J.T @ v            =  (v g)ᵀ a
    J @ v              =  Σₒ g (a Vᵀ),  where V is v as a matrix
    J @ J.T            =  (g gᵀ) ∘ (a aᵀ)

Where blocks are joined, the product is cut along the join, and each part takes its own cheapest
form. The pass also reorders a chain of mapped products, since batching changes what each pair
costs: for many x, (x A) B is dearer than x (A B). Every form is built, and then costed.
"""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._graph import (
    Node,
    Nodes,
    Shape,
    ancestors,
    example,
    graph_pass,
    rebuild,
    rewrite,
    typical,
)
from jetfold._rewrites.reassociation.expansion import (
    MOST_TERMS,
    Expansion,
    Factor,
    Group,
    Joined,
    Term,
    multiplied,
)
from jetfold._rewrites.reassociation.gram import (
    Pair,
    Roles,
    factored_pairs,
    formed_pair,
    gram,
    hidden_cost,
)
from jetfold._rewrites.reassociation.inflation import Inflation, is_square
from jetfold._targets import target_of
from jetfold._targets.cost import flops, node_cost

_CLEAR_GAIN = 1.25
"""Costs are estimates, so the order as written stays unless another is this much cheaper."""
_SMALLEST_OPERAND = 1 << 14
"""Entries. Forming a smaller operand takes no longer than calling one more kernel."""
_LEAST_SHRINKING = 8
_LONGEST_CHAIN = 6
"""Contractions that are ordered together. The search grows quickly with their number."""
_MOST_STRETCHES = 8
"""Two operands that are both cut along the result's axes give the square of this many products."""


class _Product(NamedTuple):
    """One or two operands, summed over the labels that `out` lacks."""

    operands: list[p.Labelled]
    out: p.Labels

    @property
    def sizes(self) -> dict[object, int]:
        return {x: n for node, own in self.operands for x, n in zip(own, node.shape, strict=True)}

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.out)

    @property
    def by_operand(self) -> p.Labels:
        """The result's labels that both operands have, then the first's, then the second's."""
        x, y = self.operands[0][1], self.operands[-1][1]
        return sorted(self.out, key=lambda label: (label not in x, label not in y))


class _Addends(NamedTuple):
    """A product's value is the sum of the nodes and of the pairs' inner products."""

    nodes: list[Node]
    pairs: list[Pair]


@graph_pass()
def reassociate(outputs: Nodes) -> list[Node]:
    nodes = ancestors(outputs)
    search, links = _Search(), _links(nodes, outputs)
    roots = {node for node in nodes if _may_gain(node, search.inflation, links)}
    if not roots:
        return list(outputs)
    needed = set(outputs)  # the nodes that must be formed, whatever becomes of the roots
    for node in reversed(nodes):
        if node not in roots and (node in needed or node not in search.inflation):
            needed.update(node.args)

    def rule(node: Node, args: list[Node]) -> Node:
        new: Node = rebuild(node, args)
        if node in roots and new.op is node.op and typical(new.size):
            new = search.cheapest(new)
        if node in links and new.op in (p.CONTRACT, p.RESHAPE, p.PERMUTE):
            search.chained.add(new)
        elif node in needed or new not in search.inflation:
            search.settled.add(new)
        return new

    # Each choice took an inflated node for saved, but another root may have chosen to keep it.
    results = rewrite(outputs, rule)
    return list(min(outputs, results, key=lambda graph: _cost(ancestors(graph))))


def _may_gain(node: Node, inflation: Inflation, links: Container[Node]) -> bool:
    if node.op not in (p.CONTRACT, p.SUM) or node.dtype not in (torch.float32, torch.float64):
        return False  # in half precision, another order could overflow
    large = [x for x in node.args if typical(x.size) >= _SMALLEST_OPERAND]
    inflated = [x for x in large if x in inflation]
    # A layer's product with a stack of tangents is as large as that stack, so nothing is saved.
    shrinks = any(typical(x.size) >= _LEAST_SHRINKING * typical(node.size) for x in inflated)
    return shrinks or len(inflated) == 2 or any(x in links for x in large)


def _links(nodes: Nodes, outputs: Nodes) -> dict[Node, int]:
    """The mapped contractions that only the next one reads, each with its place in their chain."""
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    links: dict[Node, int] = {}
    for x in (arg for node in nodes if node.op is p.CONTRACT for arg in node.args):
        link = [x, x.args[0]] if x.op is p.RESHAPE else [x]
        if link[-1].op is p.CONTRACT and x.batched and all(uses[y] == 1 for y in link):
            place = 1 + sum(links.get(y, 0) for y in link[-1].args)
            if place < _LONGEST_CHAIN:
                links.update(dict.fromkeys(link, place))
    return links


def _cost(nodes: Nodes) -> float:
    return sum(node_cost(x) + hidden_cost(x) for x in nodes)


class _Search:
    def __init__(self) -> None:
        self.inflation = Inflation()
        self.chained: set[Node] = set()
        self.settled: set[Node] = set()
        """The nodes that every form may read for free."""

    def cheapest(self, node: Node) -> Node:
        if node.op is p.SUM:
            axes = tuple(range(node.args[0].ndim))
            product = _Product([(node.args[0], axes)], p.without(axes, node.params["dim"]))
        else:
            *labels, out = node.params["labels"]
            product = _Product(list(zip(node.args, labels, strict=True)), out)
        regrouped = _value(product, self._addends(product))
        old, new = self._needed(node), self._needed(regrouped)
        # A length that is given at run time is costed as long. Work on the weights alone pays for
        # itself only then, so the first call must not be much too short for it.
        before, after = flops(old, example), flops(new, example)
        return regrouped if _cost(new) * _CLEAR_GAIN < _cost(old) and after <= 2 * before else node

    def _needed(self, node: Node) -> list[Node]:
        return [x for x in ancestors([node], self.settled) if x not in self.settled]

    def _addends(self, product: _Product) -> _Addends:
        expansion = Expansion(self.inflation, self.chained)
        groups = {label: expansion.new(size) for label, size in product.sizes.items()}
        operands = [Factor(x, tuple(groups[label] for label in own)) for x, own in product.operands]
        out = [groups[label] for label in product.out]
        operands = operands if len(operands) == 2 else self._squared(expansion, operands[0])
        expansion.outer = list(groups.values())
        sums: list[list[Term]] = []
        joins: list[Joined] = []
        for x in operands:
            try:
                sums.append(expansion.terms(x))
            except Joined as joined:
                joins.append(joined)
        forms = list(
            self._forms(expansion, operands, [[(x,)] for x in operands] if joins else sums, out)
        )

        # Rows are cut before columns, so that all the layers of one stretch of rows share a node.
        # A label that the other operand has split since can no longer be cut.
        fine = _Product([expansion.labelled(x) for x in operands], expansion.finest(out))
        joins = [join for join in joins if join.label in fine.sizes]
        join = max(joins, key=lambda join: join.label in fine.out, default=None)
        if join is not None and (cut := self._cut(fine, join.label, join.lengths)) is not None:
            forms.append(_Addends([p.reshape(x, product.shape) for x in cut.nodes], cut.pairs))
        return min(forms, key=lambda form: _cost(self._needed(_value(product, form))))

    def _squared(self, expansion: Expansion, operand: Factor) -> list[Factor]:
        """A sum's operand as two, if it is the entrywise product of two inflated nodes."""
        factor = operand
        while factor.node in self.inflation:
            node = self.inflation.unwrapped(factor.node)
            if is_square(node):
                return [Factor(node.args[0], factor.axes)] * 2
            if node.op is p.MUL and all(
                x in self.inflation and x.shape == node.shape for x in node.args
            ):
                return [Factor(x, factor.axes) for x in node.args]
            if node.op not in (p.RESHAPE, p.PERMUTE):
                break
            if (args := expansion.arguments(Factor(node, factor.axes))) is None:
                break
            (factor,) = args
        return [operand]

    def _cut(self, product: _Product, label: int, lengths: Sequence[int]) -> _Addends | None:
        inflated = sum(x in self.inflation for x, _ in product.operands)
        shared = all(label in own for _, own in product.operands)
        if inflated > 1 and not shared and len(lengths) > _MOST_STRETCHES:
            return None
        parts = []
        for start, length in zip(itertools.accumulate([0, *lengths]), lengths, strict=False):
            operands = [
                (p.narrow(x, own.index(label), start, length) if label in own else x, own)
                for x, own in product.operands
            ]
            parts.append(_Product(operands, product.out))
        if label in product.out:
            return _Addends([p.concat(map(self._oriented, parts), product.out.index(label))], [])
        found = [self._addends(part) for part in parts]
        return _Addends([x for f in found for x in f.nodes], [x for f in found for x in f.pairs])

    def _oriented(self, product: _Product) -> Node:
        """The value, built from the older operand first, so that A Bᵀ and B Aᵀ are one node."""
        turned = _Product(sorted(product.operands, key=lambda x: x[0].serial), product.out)
        turned = turned._replace(out=turned.by_operand)
        return p.arrange(_value(turned, self._addends(turned)), turned.out, product.out)

    def _forms(
        self, expansion: Expansion, operands: list[Factor], sums: list[list[Term]], out: list[Group]
    ) -> Iterator[_Addends]:
        formed = [expansion.formed(x, terms) for x, terms in zip(operands, sums, strict=True)]
        yield _Addends([expansion.total(multiplied(formed), out)], [])

        roles = _roles(expansion, operands, out)
        is_matrix = roles is not None and all(roles.rows)
        both = sum(x.node in self.inflation for x in operands) == 2
        if roles is not None and is_matrix:
            left, right = formed_pair(expansion, sums, roles)
            if left == right:
                yield _Addends([], [(left, right)])
        cancels = expansion.could_cancel(operands, sums)
        if roles is not None and both and (is_matrix or cancels):
            for pair, shared in factored_pairs(expansion, sums, roles):
                if not shared:
                    yield _Addends([], [pair])
                    continue
                order = [roles.batch, shared, *roles.rows]
                products = p.reshape(gram([pair]), map(expansion.size, order))
                yield _Addends([expansion.product((Factor(products, tuple(order)),), out)], [])
        elif not cancels and len(terms := multiplied(sums)) <= MOST_TERMS:
            like = operands[0].node
            if both and target_of(like.device).kernels.float64:
                # |g|² or |a|² could leave float32's range where their product does not.
                terms = [
                    tuple(Factor(p.convert(x, torch.float64), axes) for x, axes in term)
                    for term in terms
                ]
            yield _Addends([p.convert(expansion.total(terms, out), like.dtype)], [])


def _roles(expansion: Expansion, operands: list[Factor], out: list[Group]) -> Roles | None:
    if len(operands) != 2:
        return None
    (x, y), kept = (expansion.finest(operand.axes) for operand in operands), expansion.finest(out)
    rows = tuple(k for k in kept if k not in y), tuple(k for k in kept if k not in x)
    batch = tuple(k for k in kept if k in x and k in y)
    return Roles(batch, rows, tuple(k for k in x if k not in kept))


def _value(product: _Product, addends: _Addends) -> Node:
    nodes = list(addends.nodes)
    if addends.pairs:
        order = product.by_operand
        products = p.reshape(gram(addends.pairs), [product.sizes[label] for label in order])
        nodes.append(p.arrange(products, order, product.out))
    return sum(nodes[1:], nodes[0])
