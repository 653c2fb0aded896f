"""A differential operator with constant coefficients, as a polynomial in the coordinates.

With coordinates 0 for x and 1 for t, the heat operator ∂t - ν ∂x² is `{(1,): 1, (0, 0): -ν}`.
Applying one operator after another multiplies their polynomials.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from jetfold._planner.algebra.elimination import Weight, add_multiple

Monomial = tuple[int, ...]
"""Coordinates in ascending order, each as often as it is differentiated by."""
Polynomial = dict[Monomial, Weight]


def degree(polynomial: Polynomial) -> int:
    return max(map(len, polynomial), default=0)


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, weight in a.items():
        add_multiple(total, weight, {tuple(sorted(left + right)): w for right, w in b.items()})
    return total


def weighted_sum(terms: Iterable[tuple[Weight, Polynomial]]) -> Polynomial:
    total: Polynomial = {}
    for weight, polynomial in terms:
        add_multiple(total, weight, polynomial)
    return total


def homogeneous_parts(polynomial: Polynomial) -> dict[int, Polynomial]:
    """By their degrees."""
    parts: dict[int, Polynomial] = {}
    for monomial, weight in polynomial.items():
        parts.setdefault(len(monomial), {})[monomial] = weight
    return parts


def without(monomial: Monomial, coordinate: int) -> Monomial:
    """The quotient by one of its coordinates."""
    place = monomial.index(coordinate)
    return monomial[:place] + monomial[place + 1 :]


def partials(polynomial: Polynomial) -> list[Polynomial]:
    """The polynomial's own derivatives, by each coordinate that it has."""
    found: dict[int, Polynomial] = {}
    for monomial, weight in polynomial.items():
        for coordinate in dict.fromkeys(monomial):
            own = found.setdefault(coordinate, {})
            own[without(monomial, coordinate)] = weight * monomial.count(coordinate)
    return list(found.values())


def splits(monomial: Monomial) -> Iterator[tuple[Monomial, Monomial, int]]:
    """Leibniz's rule: each pair of factors but those with a constant, and its binomial weight."""
    powers = Counter(monomial)
    for taken in itertools.product(*(range(power + 1) for power in powers.values())):
        if 0 < sum(taken) < len(monomial):
            shares = list(zip(powers.items(), taken, strict=True))
            yield (
                tuple(c for (c, _), k in shares for _ in range(k)),
                tuple(c for (c, power), k in shares for _ in range(power - k)),
                math.prod(math.comb(power, k) for (_, power), k in shares),
            )
