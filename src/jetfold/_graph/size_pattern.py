"""From a few lists of sizes to the symbols that would cover them all.

Three recordings of one function might hold these sizes, place by place:

    5   3   15   8   4
    7   3   21   8   6
    9   3   27   8   8

Places that never changed stay numbers, and places that always agreed share a symbol, which gives
(s0, 3, s1, 8, s2). No other relation is guessed from the values. If the function flattens its (s0,
3) tensor to s1 entries, building its graph leaves the guard 3 s0 == s1, and `solved` turns that
into (s0, 3, 3 s0, 8, s1). A later list fits only if every place and every guard does.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from jetfold._graph.size import (
    Guard,
    Size,
    Symbol,
    at_length,
    broken_guard,
    divides,
    substituted,
    symbols_in,
)

Sizes = tuple[int, ...]
"""Each is 2 or more: a size of 0 or 1 changes what operations mean, and never becomes a symbol."""

_LEAST_TYPICAL = 128
"""A size that changes may well grow, so costs take it for at least this."""


class SizePattern:
    """A size for each place, in fresh symbols. Each symbol stands alone at one place, its home."""

    def __init__(self, calls: Sequence[Sizes], sizes: Sequence[int], homes: dict[Symbol, int]):
        """`sizes` are in the symbols of `homes`. The last call is the example."""
        self.calls, self.homes = calls, list(homes.values())
        self.symbols = tuple(_symbol(calls, home, i) for i, home in enumerate(self.homes))
        fresh = {old: new.size for old, new in zip(homes, self.symbols, strict=True)}
        numbers: dict[int, int] = {}
        self._numbers = [numbers.setdefault(size, len(numbers)) for size in sizes]
        self._distinct = [substituted(size, fresh) for size in numbers]
        self.sizes = [self._distinct[number] for number in self._numbers]

    @classmethod
    def covering(cls, calls: Sequence[Sizes]) -> SizePattern:
        columns = list(zip(*calls, strict=True))
        found: dict[Sizes, int] = {}
        homes: dict[Symbol, int] = {}
        for place, column in enumerate(columns):
            if column not in found and len(set(column)) > 1:
                homes[symbol := _symbol(calls, place, len(homes))] = place
                found[column] = symbol.size
        return cls(calls, [found.get(column, column[-1]) for column in columns], homes)

    def bind(self, sizes: Sizes) -> Sizes | None:
        """The values of the symbols in a list of sizes, or `None` if that does not fit."""
        values = tuple([sizes[home] for home in self.homes])
        fits = self.at(values) == sizes and broken_guard(self.symbols, None, values) is None
        return values if fits else None

    def objection(self, sizes: Sizes) -> str | None:
        """Why a list of sizes does not fit."""
        values = tuple([sizes[home] for home in self.homes])
        given = ", ".join(f"{s} = {value}" for s, value in zip(self.symbols, values, strict=True))
        for size, expected, found in zip(self.sizes, self.at(values), sizes, strict=True):
            if expected != found:
                return f"a size that has always been {size} is {found}, where {given}"
        guard = broken_guard(self.symbols, None, values)
        return None if guard is None else f"the guard {guard} fails where {given}"

    def at(self, values: Sizes) -> Sizes:
        """The list of sizes in which the symbols have some values."""
        distinct = [at_length(size, None, values) for size in self._distinct]
        return tuple(map(distinct.__getitem__, self._numbers))

    @property
    def taken(self) -> list[int]:
        """The homes of the symbols that were taken as an `int`."""
        return [home for symbol, home in zip(self.symbols, self.homes, strict=True) if symbol.taken]

    def without(self, values: Mapping[Symbol, int]) -> SizePattern:
        """With no guards, and with some symbols replaced by sizes in the others."""
        homes = {
            s: home for s, home in zip(self.symbols, self.homes, strict=True) if s not in values
        }
        distinct = [substituted(size, values) for size in self._distinct]
        calls = [call for call in self.calls if self._agrees(call, values)]
        return SizePattern(calls, [distinct[number] for number in self._numbers], homes)

    def _agrees(self, call: Sizes, values: Mapping[Symbol, int]) -> bool:
        given = [call[home] for home in self.homes]
        pairs = ((symbol.size, size) for symbol, size in values.items())
        return all(at_length(a, None, given) == at_length(b, None, given) for a, b in pairs)

    def limit(self, factor: int) -> None:
        """Admit sizes only up to so many times those that costs assume."""
        for symbol in self.symbols:
            symbol.guards[Guard((((), -factor * symbol.typical), ((symbol,), 1)), "<=")] = None

    @property
    def _equations(self) -> list[Size]:
        """Polynomials that the guards need to be 0."""
        guards = dict.fromkeys(guard for symbol in self.symbols for guard in symbol.guards)
        return [Size(guard.terms) for guard in guards if guard.relation == "=="]

    @property
    def has_relations(self) -> bool:
        return any(len(zero.symbols) > 1 and _solution(zero) for zero in self._equations)

    def solved(self) -> SizePattern | None:
        """With fewer symbols, so that the equalities among the guards hold by themselves.

        A symbol may have been fixed only for want of a relation, so relations go first, and alone.
        It gives `None` if no guard is an equality.
        """
        equations = self._equations
        values: dict[Symbol, int] = {}
        for equation in equations:
            if len(equation.symbols) > 1 and (found := _solution(substituted(equation, values))):
                values = {s: substituted(size, found) for s, size in values.items()} | found
        if not values:
            values = {s: s.example for equation in equations for s in equation.symbols}
        return self.without(values) if values else None


def _symbol(calls: Sequence[Sizes], home: int, index: int) -> Symbol:
    *earlier, example = (sizes[home] for sizes in calls)
    return Symbol(f"s{index}", example, max(example, _LEAST_TYPICAL), index, tuple(earlier))


def _solution(zero: int) -> dict[Symbol, int]:
    """The latest symbol that occurs just once and alone in a polynomial, in terms of the others."""
    if not isinstance(zero, Size):
        return {}
    zero //= math.gcd(*(coefficient for _, coefficient in zero.terms))
    for symbol in symbols_in(zero):  # no symbol is 0, so a common factor can go
        while divides(symbol.size, zero):
            zero //= symbol.size
    terms = zero.terms if isinstance(zero, Size) else ()
    for monomial, sign in reversed(terms):
        if len(monomial) == 1 == abs(sign) and sum(monomial[0] in m for m, _ in terms) == 1:
            return {monomial[0]: monomial[0].size - sign * zero}
    return {}
