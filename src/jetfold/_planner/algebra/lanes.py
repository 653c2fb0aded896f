"""The lanes of a Taylor pass: the operators that must be known of every node, and their products.

By Leibniz's rule, p(∂)(f g) needs every derivative of the polynomial p, applied to f and to g. So
the lanes are a basis of the wanted polynomials and all their derivatives:

    wanted          lanes                                  with the value
    ξ₀² + ξ₁²       ξ₀, ξ₁, ξ₀² + ξ₁²                       4 vectors
    ξ₁ - ν ξ₀²      ξ₀, ξ₁ - ν ξ₀²                          3 vectors
    (ξ₀² + ξ₁²)²    2 of degree 1, 3 of 2, 2 of 3, itself   9 vectors

The chain rule for y = f(x) is ∂y = f′(x) ∂x. Apply Leibniz's rule to it, averaged over which of a
monomial's factors is taken first. For a lane b, whose factors are lanes c and d, that gives

    y[b] = f′ x[b] + Σ S[b][c, d] (f′(x))[c] x[d],   S = binomial weight × |d| / (|c| + |d|)

where |d| is a degree. So a lane that is a factor of another must be homogeneous. Expanding f′(x) by
the same rule gives Faà di Bruno's formula, y[b] = Σⱼ Σ Pⱼ[b][c₁, ..., cⱼ] Dʲf[x[c₁], ..., x[cⱼ]].
"""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction

from jetfold._planner.algebra.elimination import Weight, add_multiple, exact, reduced, scaled, size
from jetfold._planner.algebra.polynomials import (
    Monomial,
    Polynomial,
    degree,
    homogeneous_parts,
    partials,
    splits,
)

Table = Sequence[Mapping[tuple[int, ...], Weight]]
"""For each lane, the weight of each product of lanes."""


class Lanes:
    """They are numbered by ascending degree. The wanted polynomials have no constant term."""

    def __init__(self, wanted: Sequence[Polynomial], headroom: float = 1) -> None:
        """A lane may be scaled up by `headroom`, where that saves a product at every node."""
        self.order = max(map(degree, wanted), default=0)
        graded = self._homogeneous(wanted)
        remainders = [_remainder(polynomial, graded) for polynomial in wanted]
        mixed = {pivot: _rescaled(row, headroom) for pivot, row in reduced(remainders).items()}
        lanes = sorted(
            [(degree(row), False, pivot, row) for pivot, row in graded.items()]
            + [(degree(row), True, pivot, row) for pivot, row in mixed.items()],
            key=lambda lane: lane[:3],
        )
        self.degrees = [lane[0] for lane in lanes]
        self.polynomials = [lane[3] for lane in lanes]
        self._factors = {pivot: k for k, (_, late, pivot, _) in enumerate(lanes) if not late}
        others = {pivot: k for k, (_, late, pivot, _) in enumerate(lanes) if late}
        self.wanted: list[dict[int, float]] = [
            {self._factors[m]: float(w) for m, w in polynomial.items() if m in graded}
            | {others[m]: float(w / mixed[m][m]) for m, w in rest.items() if m in mixed}
            for polynomial, rest in zip(wanted, remainders, strict=True)
        ]
        """Each wanted polynomial, as the weights of some lanes."""
        self._leibniz: dict[tuple[int, int], Table] = {}
        self._products: list[Table] = [[{(k,): 1} for k in range(len(lanes))]]

    def __len__(self) -> int:
        return len(self.degrees)

    def _homogeneous(self, wanted: Sequence[Polynomial]) -> dict[Monomial, Polynomial]:
        """A basis of the homogeneous ones and of all derivatives, from the highest degree down."""
        needed: list[list[Polynomial]] = [[] for _ in range(self.order + 1)]
        for polynomial in wanted:
            parts = homogeneous_parts(polynomial)
            for order, part in parts.items():
                if len(parts) == 1:
                    needed[order].append(part)
                else:
                    needed[order - 1] += partials(part)
        lanes: dict[Monomial, Polynomial] = {}
        for order in range(self.order, 0, -1):
            basis = reduced(needed[order])
            lanes.update(basis)
            if order > 1:
                needed[order - 1] += [lower for row in basis.values() for lower in partials(row)]
        return lanes

    @functools.cached_property
    def chain_rule(self) -> Table:
        """S. A product's weight can be read at the pivots of its factors."""
        return [
            {
                (self._factors[c], self._factors[d]): exact(
                    Fraction(weight * binomial * len(d), len(monomial))
                )
                for monomial, weight in polynomial.items()
                for c, d, binomial in splits(monomial)
                if c in self._factors and d in self._factors
            }
            for polynomial in self.polynomials
        ]

    def leibniz(self, left: int, right: int) -> Table:
        """The binomial weights of the products of two lanes that have these degrees."""
        if (left, right) not in self._leibniz:
            self._leibniz[left, right] = [
                {
                    (c, d): exact(Fraction(weight * (left + right), right))
                    for (c, d), weight in terms.items()
                    if (self.degrees[c], self.degrees[d]) == (left, right)
                }
                for terms in self.chain_rule
            ]
        return self._leibniz[left, right]

    def products(self, factors: int) -> Table:
        """Pⱼ, with each set of factors once, in ascending order."""
        while len(self._products) < factors:
            shorter, longer = self._products[-1], []
            for terms in self.chain_rule:
                total: dict[tuple[int, ...], Weight] = {}
                for (c, d), weight in terms.items():
                    extended = {tuple(sorted((*lanes, d))): w for lanes, w in shorter[c].items()}
                    add_multiple(total, weight, extended)
                longer.append(dict(sorted(total.items())))
            self._products.append(longer)
        return self._products[factors - 1]


def _remainder(polynomial: Polynomial, basis: Mapping[Monomial, Polynomial]) -> Polynomial:
    rest = dict(polynomial)
    for monomial, weight in polynomial.items():
        if monomial in basis:
            add_multiple(rest, -weight, basis[monomial])
    return rest


def _rescaled(lane: Polynomial, headroom: float) -> Polynomial:
    """ξ₁ - ν ξ₀² as ξ₀² - ξ₁ / ν: the weight then enters once at the seed, and not at each node."""
    weight = max((w for monomial, w in lane.items() if len(monomial) > 1), key=size, default=1)
    return scaled(lane, weight) if size(weight) * headroom >= 1 else lane
