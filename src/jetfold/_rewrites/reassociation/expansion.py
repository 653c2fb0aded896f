"""Writing a node as a sum of products of smaller nodes.

A layer's per-sample gradients, flattened and weighted, reach the graph as

    mul(reshape(from_tiles(mul(g[n, o, 1], a[n, 1, i])), [n, k]), w[n, 1])

Its axes get the labels n and k. The reshape splits k into (o, i), and the expansion is one term
with the factors g[n, o], a[n, i] and w[n]. A label that a term has and the node lacks is summed.

Only an *inflated* node is opened: one with at least twice as many entries as its factors. Any
other is a factor itself, so whatever is not understood here is computed as it was written.
"""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Kept, Node, Shape, Summed, divides, is_batched
from jetfold._rewrites.reassociation.inflation import Inflation, is_square

Group = tuple[int, ...]
"""The labels that are merged into one axis, outermost first. An axis of size 1 has none."""

_MOST_FACTORS = 10
MOST_TERMS = 16


class Factor(NamedTuple):
    node: Node
    axes: tuple[Group, ...]


Term = tuple[Factor, ...]


class Joined(Exception):
    """A node is joined from parts along a label, so each stretch needs an expansion of its own."""

    def __init__(self, label: int, lengths: list[int]) -> None:
        self.label, self.lengths = label, lengths


class Labels:
    """The labels of one product. A reshape may split one that other factors already carry."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._splits: dict[int, Group] = {}

    def new(self, size: int) -> Group:
        if size == 1:
            return ()
        self._sizes.append(size)
        return (len(self._sizes) - 1,)

    def shape(self, labels: Iterable[int]) -> Shape:
        return tuple(self._sizes[label] for label in labels)

    def size(self, labels: Iterable[int]) -> int:
        return math.prod(self.shape(labels))

    def finest(self, axes: Iterable[Group]) -> Group:
        """The labels of some axes in order, with every split carried out."""
        return tuple(
            part
            for label in itertools.chain(*axes)
            for part in (self.finest([self._splits[label]]) if label in self._splits else [label])
        )

    def regrouped(self, axes: Sequence[Group], shape: Shape) -> tuple[Group, ...] | None:
        """The axes after a reshape, or `None` for one such as (2, 3) to (3, 2)."""
        pending, groups = list(reversed(self.finest(axes))), []
        for room in shape:
            group = []
            while room != 1:
                label = pending.pop()
                if divides(size := self._sizes[label], room):
                    group.append(label)
                    room //= size
                elif divides(room, size):
                    self._splits[label] = self.new(room) + self.new(size // room)
                    pending += reversed(self._splits[label])
                else:
                    return None
            groups.append(tuple(group))
        return tuple(groups)

    def labelled(self, factor: Factor) -> tuple[Node, Group]:
        """A factor's node with one axis for each label."""
        labels = self.finest(factor.axes)
        return p.reshape(factor.node, self.shape(labels)), labels

    def product(self, term: Term, out: Sequence[Group]) -> Node:
        """A term in the cheapest order, with these axes. It is repeated along any that it lacks."""
        operands, labels = [self.labelled(factor) for factor in term], self.finest(out)
        present = [label for label in labels if any(label in own for _, own in operands)]
        result = p.einsum(operands, present)
        full = p.broadcast(p.arrange(result, present, labels), self.shape(labels))
        return p.reshape(full, [self.size(group) for group in out])

    def total(self, terms: Sequence[Term], out: Sequence[Group]) -> Node:
        first, *rest = (self.product(term, out) for term in terms)
        return sum(rest, first)


class Expansion(Labels):
    """`chained` holds the contractions to open although they are not inflated."""

    def __init__(self, inflation: Inflation, chained: Container[Node]) -> None:
        super().__init__()
        self.inflation, self.chained = inflation, chained
        self.outer: list[Group] = []
        """The axes of the product's own operands, along which it can be cut."""

    def terms(self, factor: Factor) -> list[Term]:
        node = self.inflation.unwrapped(factor.node)
        factor = Factor(node, factor.axes)
        if node not in self.inflation and node not in self.chained:
            return [(factor,)]
        if node.op is p.CONCAT:
            self._ask_for_cut(factor)
        if node.op not in _OPENED or (args := self.arguments(factor)) is None:
            return [(factor,)]
        if node.op is p.DIV:
            args[1] = Factor(1 / args[1].node, args[1].axes)
        elif is_square(node):
            args[1] = args[0]
        sums = list(map(self.terms, args))

        if node.op in (p.NEG, p.SUB):
            sums[-1] = [(*term, Factor(p.like(-1, node), ())) for term in sums[-1]]
        if node.op in (p.ADD, p.SUB, p.BROADCAST):
            found = [
                term + self._ones(node, factor.axes, arg.axes)
                for arg, terms in zip(args, sums, strict=True)
                for term in terms
            ]
        else:
            if self.could_cancel(args, sums):
                sums = [self.formed(arg, terms) for arg, terms in zip(args, sums, strict=True)]
            found = multiplied(sums)
        fits = len(found) <= MOST_TERMS and max(map(len, found)) <= _MOST_FACTORS
        return found if fits else [(factor,)]

    def arguments(self, factor: Factor) -> list[Factor] | None:
        node = factor.node
        if node.op is p.RESHAPE:
            axes = self.regrouped(factor.axes, node.args[0].shape)
            return None if axes is None else [Factor(node.args[0], axes)]
        groups: dict[object, Group] = {Kept(i): group for i, group in enumerate(factor.axes)}
        args = []
        for arg, fates in zip(node.args, node.op.axes(node), strict=True):
            for fate, size in zip(fates, arg.shape, strict=True):
                if isinstance(fate, Summed) and fate not in groups:
                    groups[fate] = self.new(size)
            args.append(Factor(arg, tuple(groups.get(fate, ()) for fate in fates)))
        return args

    def could_cancel(self, operands: Sequence[Factor], sums: Sequence[list[Term]]) -> bool:
        """Whether two inflated sums are multiplied, as in (Σ gₛ ⊗ aₛ)².

        If the terms of each nearly cancel, cross terms lose twice the digits that the sums do.
        """

        def is_sum(operand: Factor, terms: list[Term]) -> bool:
            own = self.finest(operand.axes)
            return len(terms) > 1 or any(
                x not in own for f in terms[0] for x in self.finest(f.axes)
            )

        pairs = zip(operands, sums, strict=True)
        return sum(x.node in self.inflation and is_sum(x, terms) for x, terms in pairs) > 1

    def formed(self, operand: Factor, terms: list[Term]) -> list[Term]:
        """The terms as one factor."""
        return [(Factor(self.total(terms, operand.axes), operand.axes),)]

    def _ones(self, like: Node, axes: Sequence[Group], present: Sequence[Group]) -> Term:
        """A sum over a label that a term lacks must still count its entries."""
        return tuple(
            Factor(p.full(1, like.type.with_shape((self.size(group),))), (group,))
            for group in axes
            if group and group not in present
        )

    def _ask_for_cut(self, factor: Factor) -> None:
        axis = factor.node.params["axis"]
        label, *inner = self.finest([factor.axes[axis]])
        lengths, step = [part.shape[axis] for part in factor.node.args], self.size(inner)
        aligned = all(divides(step, n) and not is_batched(n) for n in lengths)
        if aligned and label in self.finest(self.outer):
            raise Joined(label, [n // step for n in lengths])


_OPENED = {p.RESHAPE, p.PERMUTE, p.BROADCAST, p.SUM, p.CONTRACT}
_OPENED |= {p.NEG, p.ADD, p.SUB, p.MUL, p.DIV, p.POW}


def multiplied(sums: Sequence[list[Term]]) -> list[Term]:
    return [tuple(itertools.chain(*terms)) for terms in itertools.product(*sums)]
