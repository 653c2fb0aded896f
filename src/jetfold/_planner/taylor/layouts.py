"""How a node's lanes are held in the graph. Lanes go in groups, and each group is one node.

For a Laplacian in three dimensions, and a node of shape (64,):

    Unrolled   four nodes of shape (64,): ∂₀, ∂₁, ∂₂ and Δ
    Stacked    one for each degree, of shapes (3, 64) and (1, 64)
    Tiled      as Stacked, but the 3 is a loop's length, so that only some directions exist at once

Few lanes are best unrolled, since unused ones die and nothing is gathered. Many are best stacked.
"""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import is_zero
from jetfold._autodiff.staged import unit_rows
from jetfold._graph import Node, Tangents, Type, loop_length
from jetfold._planner.algebra.elimination import Weight
from jetfold._planner.algebra.lanes import Lanes, Table
from jetfold._planner.stacks import Rows, as_matrix, combined, rows_of

Jet = Sequence[Node | None]
"""One node's lanes: a node for each group, or `None` for zeros."""
Rule = Callable[..., Tangents]
"""A multilinear function of some vectors. Each is a list of tangents, and so is the result."""


class Layout(abc.ABC):
    def __init__(self, lanes: Lanes, groups: Sequence[range]) -> None:
        self.lanes, self.groups = lanes, groups
        self.degrees = [lanes.degrees[group[0]] for group in groups]

    @abc.abstractmethod
    def from_stack(self, stack: Node) -> Node | None:
        """A group, from its lanes along a first axis."""

    def constant(self, group: int, rows: Rows, like: Type, size: int) -> Node | None:
        """A group whose lanes are these combinations of the unit vectors."""
        return self.from_stack(p.reshape(as_matrix(rows, size, like), (len(rows), *like.shape)))

    @abc.abstractmethod
    def linear(self, f: Rule, vector: Tangents, group: int) -> Tangents:
        """`f` of one vector, for each lane of a group."""

    @abc.abstractmethod
    def products(
        self, f: Rule, factors: Sequence[Sequence[Jet]], table: Table, group: int
    ) -> list[Tangents]:
        """The terms of Σ table[b][c, d, ...] f(first[c], second[d], ...), for each lane b."""

    @abc.abstractmethod
    def read(self, jet: Jet, rows: Rows, like: Type) -> Node:
        """Some combinations of the lanes, along a last axis."""


def _is_zero(vector: Tangents) -> bool:
    return all(tangent is None for tangent in vector)


def _each(f: Callable[[Node], Node], vector: Tangents) -> Tangents:
    return [None if tangent is None else f(tangent) for tangent in vector]


def total(terms: Sequence[Tangents], count: int) -> list[Node | None]:
    return [p.add_all(term[i] for term in terms) for i in range(count)]


class Unrolled(Layout):
    def __init__(self, lanes: Lanes) -> None:
        super().__init__(lanes, [range(k, k + 1) for k in range(len(lanes))])

    def from_stack(self, stack: Node) -> Node | None:
        return None if is_zero(stack) else p.squeeze(stack, 0)

    def linear(self, f: Rule, vector: Tangents, group: int) -> Tangents:
        return f(vector)

    def products(
        self, f: Rule, factors: Sequence[Sequence[Jet]], table: Table, group: int
    ) -> list[Tangents]:
        by_weight: dict[float, list[Tangents]] = {}
        for lanes, weight in table[group].items():
            vectors = [[jet[k] for jet in jets] for jets, k in zip(factors, lanes, strict=True)]
            if not any(map(_is_zero, vectors)):
                by_weight.setdefault(float(weight), []).append(f(*vectors))
        return [
            [None if x is None else x * weight for x in total(terms, len(terms[0]))]
            for weight, terms in by_weight.items()
        ]

    def read(self, jet: Jet, rows: Rows, like: Type) -> Node:
        sums = [
            p.add_all(lane * weight for k, weight in row.items() if (lane := jet[k]) is not None)
            for row in rows
        ]
        return p.move(p.stack([p.or_zeros(x, like) for x in sums]), 0, -1)


class _Terms(NamedTuple):
    """The products of a table whose factors come from the same groups.

    The last factors that meet the same others are added up first. So a dense quadratic form in n
    directions takes n products, and not n².
    """

    groups: tuple[int, ...]
    leading: list[tuple[int, ...]]
    """For each product, the places of all but its last factor in their groups."""
    last: Rows
    owners: Rows
    """For each lane, its products."""


class Stacked(Layout):
    def __init__(self, lanes: Lanes) -> None:
        runs = (len(list(run)) for _, run in itertools.groupby(lanes.degrees))
        ends = itertools.accumulate(runs, initial=0)
        super().__init__(lanes, list(itertools.starmap(range, itertools.pairwise(ends))))
        self._group_of = [g for g, group in enumerate(self.groups) for _ in group]
        self._terms: dict[tuple[int, int], list[_Terms]] = {}

    def length(self, group: int) -> int:
        return len(self.groups[group])

    def from_stack(self, stack: Node) -> Node | None:
        return None if is_zero(stack) else stack

    def linear(self, f: Rule, vector: Tangents, group: int) -> Tangents:
        return _mapped(f, [vector], self.length(group))

    def products(
        self, f: Rule, factors: Sequence[Sequence[Jet]], table: Table, group: int
    ) -> list[Tangents]:
        if (key := (id(table), group)) not in self._terms:  # `Lanes` keeps its tables alive
            self._terms[key] = self._sorted(table, group)
        found = []
        for terms in self._terms[key]:
            stacks = [
                [jet[g] for jet in jets] for jets, g in zip(factors, terms.groups, strict=True)
            ]
            if not any(map(_is_zero, stacks)):
                found.append(self._multiplied(f, stacks, terms))
        return found

    def _multiplied(self, f: Rule, stacks: Sequence[Tangents], terms: _Terms) -> Tangents:
        def gathered(slot: int) -> Tangents:
            if slot == len(stacks) - 1:
                return _each(lambda x: combined(x, terms.last), stacks[slot])
            return _each(lambda x: rows_of(x, [own[slot] for own in terms.leading]), stacks[slot])

        count, period = len(terms.leading), len(set(terms.leading))
        if count > period > 1 and terms.leading == [(k,) for k in range(period)] * (
            count // period
        ):
            # Every lane meets the same first factors, so those are broadcast and not gathered.
            first = _each(lambda x: p.narrow(x, 0, 0, period), stacks[0])
            last = _each(lambda x: p.reshape(x, (-1, period, *x.shape[1:])), gathered(1))
            each = _mapped(lambda own: _mapped(f, [first, own], period), [last], count // period)
            products = _each(lambda x: p.reshape(x, (count, *x.shape[2:])), each)
        else:
            products = _mapped(f, list(map(gathered, range(len(stacks)))), count)
        return _each(lambda x: combined(x, terms.owners), products)

    def _place(self, lane: int) -> int:
        return lane - self.groups[self._group_of[lane]].start

    def _sorted(self, table: Table, group: int) -> list[_Terms]:
        by_groups: dict[tuple[int, ...], dict[tuple[int, ...], dict[int, float]]] = {}
        for b in self.groups[group]:
            for lanes, weight in sorted(table[b].items()):
                products = by_groups.setdefault(tuple(self._group_of[k] for k in lanes), {})
                *leading, last = map(self._place, lanes)
                products.setdefault((self._place(b), *leading), {})[last] = float(weight)
        found = []
        for groups, products in by_groups.items():
            owners: list[dict[int, float]] = [{} for _ in self.groups[group]]
            for k, (b, *_) in enumerate(products):
                owners[b][k] = 1.0
            found.append(_Terms(groups, [x[1:] for x in products], [*products.values()], owners))
        return found

    def read(self, jet: Jet, rows: Rows, like: Type) -> Node:
        pieces = []
        for stack, group in zip(jet, self.groups, strict=True):
            own = [{k - group.start: w for k, w in row.items() if k in group} for row in rows]
            if stack is not None and any(own):
                pieces.append(combined(p.move(stack, 0, -1), own, -1))
        return p.or_zeros(p.add_all(pieces), like.with_shape((*like.shape, len(rows))))


def _mapped(f: Rule, vectors: Sequence[Tangents], size: int) -> Tangents:
    def flat(*tangents: Node | None) -> Tangents:
        remaining = iter(tangents)
        return list(f(*([next(remaining) for _ in vector] for vector in vectors)))

    stacks = [stack for vector in vectors for stack in vector]
    return vmapped(flat, stacks, [True] * len(stacks), size)


class Tiled(Stacked):
    """For second derivatives that each involve one coordinate, where no direction meets another.

    A Hessian's diagonal stays in the loop. A few sums of it, such as a Laplacian, are added up by
    the loop, one for each node, and travel through the function afterwards.
    """

    _MOST_SUMS = 4

    @staticmethod
    def suits(lanes: Lanes, size: int) -> bool:
        """`size` is the number of coordinates, all of one variable."""
        first, second = lanes.polynomials[:size], lanes.polynomials[size:]
        if lanes.order > 2 or first != [{(c,): 1} for c in range(size)]:
            return False
        if any(len(set(monomial)) > 1 for lane in second for monomial in lane):
            return False
        return len(second) <= Tiled._MOST_SUMS or second == [{(c, c): 1} for c in range(size)]

    def __init__(self, lanes: Lanes) -> None:
        super().__init__(lanes)
        self.size = len(self.groups[0])
        self._in_loop = [len(group) == self.size for group in self.groups]

    def length(self, group: int) -> int:
        return loop_length(self.size) if self._in_loop[group] else super().length(group)

    def constant(self, group: int, rows: Rows, like: Type, size: int) -> Node | None:
        if group:
            return super().constant(group, rows, like, size)
        return p.reshape(unit_rows(size, like), (self.length(0), *like.shape))

    def products(
        self, f: Rule, factors: Sequence[Sequence[Jet]], table: Table, group: int
    ) -> list[Tangents]:
        stacks = [[jet[0] for jet in jets] for jets in factors]
        if any(map(_is_zero, stacks)):
            return []
        squares = _mapped(f, stacks, self.length(0))
        if self._in_loop[group]:
            return [squares]
        sums = lambda x: p.stack([self._summed(x, table[b]) for b in self.groups[group]])
        return [_each(sums, squares)]

    def _summed(self, x: Node, terms: Mapping[tuple[int, ...], Weight]) -> Node:
        weights = [float(terms.get((c, c), 0)) for c in range(self.size)]
        if len(set(weights)) == 1:
            return p.sum_(x, 0) * weights[0]
        column = p.TO_TILES(p.table(weights, x.dtype, x.device), axis=0, size=self.length(0))
        return p.sum_(x * p.align_mapped(column, x.ndim), 0)

    def read(self, jet: Jet, rows: Rows, like: Type) -> Node:
        whole = [
            p.FROM_TILES(stack, axis=0, size=self.size) if inside and stack is not None else stack
            for stack, inside in zip(jet, self._in_loop, strict=True)
        ]
        return super().read(whole, rows, like)
