"""Sizes that a program does not fix: polynomials in symbols. A size that it does fix is an `int`.

The outermost `vmap` gives its axis a symbol n. Shape rules only add and multiply, so the symbol
survives reshapes, strides and group counts: n samples of shape (3, 64) flatten to 192 n entries.
Generated code takes n as an argument, so one program serves every batch, and every tile of one.

Each symbol has an example value. Whatever needs more than the polynomial is answered from the
example, and leaves a guard on the symbol. With the example 100:

    192 * n // 64    is 3 n                 always, so there is no guard
    3 * n > 4        is true                there is no guard, since symbols count as 2 or more
    n > 16           is true                with the guard n > 16
    range(n)         is range(100)          with the guard n == 100
    typical(3 * n)   is an int, for costs   and guards nothing

A program runs only at lengths that its guards admit, and a symbol with a guard is not cut into
tiles. So a rule that leans on a size costs a plan, and never gives a wrong number. Symbols count as
2 or more because rules set sizes 0 and 1 apart only to simplify: their general case covers both.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

T = TypeVar("T")

_TYPICAL_BATCH = 1024
"""Costs assume this length where it is given at run time, so that no plan rests on a first call."""

_serials = itertools.count()


class Symbol:
    """One unknown length. It belongs to the program that is built on it, and holds its guards."""

    __slots__ = ("__weakref__", "example", "guards", "mapped", "name", "serial", "typical")

    def __init__(self, name: str, example: int, typical: int, *, mapped: bool) -> None:
        """Batching adds a `mapped` axis to a finished function, so its length can equal another
        size only by coincidence. It equals nothing but itself, and that needs no guard."""
        self.name, self.example, self.typical, self.mapped = name, example, typical, mapped
        self.serial = next(_serials)
        self.guards: dict[Guard, None] = {}

    @property
    def size(self) -> Size:
        return Size((((self,), 1),))


Monomial = tuple[Symbol, ...]
Terms = tuple[tuple[Monomial, int], ...]
"""Products of symbols with their coefficients, none of which is 0, in the order of the serials."""

_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<=": operator.le,
}


class Guard(NamedTuple):
    """A fact that the program rests on: how a polynomial compares with 0."""

    terms: Terms
    relation: str

    def holds(self, values: Mapping[Symbol, int]) -> bool:
        value = _evaluate(self.terms, lambda symbol: values.get(symbol, symbol.example))
        return _RELATIONS[self.relation](value, 0)

    def __str__(self) -> str:
        return f"{Size(self.terms)} {self.relation} 0"


class GuardError(RuntimeError):
    """A program was asked to run at a length that its guards exclude."""


# A size may stand wherever an int does, which is all that the type checker needs to know. It is no
# subclass of int, because `range`, NumPy and PyTorch would then read its value without a guard.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Size(_Integer):
    """A polynomial with at least one symbol. Arithmetic gives an `int` where the symbols cancel."""

    __slots__ = ("_hash", "terms")
    terms: Terms
    _hash: int

    def __new__(cls, terms: Terms) -> Size:
        self = super().__new__(cls)
        self.terms, self._hash = terms, hash(terms)
        return self

    @property
    def symbols(self) -> list[Symbol]:
        return list(dict.fromkeys(symbol for monomial, _ in self.terms for symbol in monomial))

    def __add__(self, other: int) -> int:
        if not isinstance(other, int | Size):
            return _inexact(operator.add, self, other)
        return _collected((*self.terms, *_terms(other)))

    def __mul__(self, other: int) -> int:
        if isinstance(other, int):  # every product of a shape comes this way
            if other in (0, 1):
                return self if other else 0
            return Size(tuple([(monomial, c * other) for monomial, c in self.terms]))
        if not isinstance(other, Size):
            return _inexact(operator.mul, self, other)
        return _collected((a + b, c * d) for a, c in self.terms for b, d in other.terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: int) -> int:
        return _divmod(other, self)[0]

    def __mod__(self, other: int) -> int:
        return _divmod(self, other)[1]

    def __rmod__(self, other: int) -> int:
        return _divmod(other, self)[1]

    def __truediv__(self, other: int) -> float:
        return _inexact(operator.truediv, self, other)

    def __rtruediv__(self, other: int) -> float:
        return _inexact(operator.truediv, other, self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            if self.terms == other.terms:
                return True
        elif not isinstance(other, int) or is_batched(self):
            return False
        difference = self - other
        if not isinstance(difference, Size) or is_batched(difference):
            return False
        if _sign(difference) or _sign(-difference):
            return False
        return _guarded(difference, "==", "!=")

    def __gt__(self, other: int) -> bool:
        return _exceeds(self, other)

    def __lt__(self, other: int) -> bool:
        return _exceeds(other, self)

    def __ge__(self, other: int) -> bool:
        return _exceeds(self + 1, other) if isinstance(other, int | Size) else not self < other

    def __le__(self, other: int) -> bool:
        return _exceeds(other, self - 1) if isinstance(other, int | Size) else not self > other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        value = evaluate(self, {})
        _record(Guard(_terms(self - value), "=="))
        return value

    def spelt(self, names: Mapping[Symbol, str]) -> str:
        """As Python. Symbols without a name take their examples."""
        fixed = _substituted(self, lambda symbol: symbol not in names)
        words = [
            " * ".join([str(c)] * (c != 1 or not monomial) + [names[s] for s in monomial])
            for monomial, c in _terms(fixed)
        ]
        return " + ".join(words) or "0"

    def __repr__(self) -> str:
        return self.spelt({symbol: symbol.name for symbol in self.symbols})


def run_time_length(example: int) -> Size:
    """The length of a mapped axis that each call gives anew."""
    return Symbol("n", example, _TYPICAL_BATCH, mapped=True).size


_loops: weakref.WeakValueDictionary[int, Symbol] = weakref.WeakValueDictionary()


def loop_length(length: int) -> Size:
    """A mapped axis of a known length, which the schedule may cut into shorter tiles.

    Axes of one length share a symbol, so that their equal work merges and runs in one loop.
    """
    symbol = _loops.get(length)
    if symbol is None:
        symbol = _loops[length] = Symbol(f"n{length}", length, length, mapped=True)
    return symbol.size


def is_batched(size: int) -> bool:
    """Whether a size, or a product of sizes, includes the outermost mapped axis."""
    return type(size) is Size and any([s.mapped for monomial, _ in size.terms for s in monomial])


def evaluate(size: int, values: Mapping[Symbol, int]) -> int:
    """A size at some values of its symbols. The others take their examples."""
    if type(size) is not Size:
        return size
    return _evaluate(size.terms, lambda symbol: values.get(symbol, symbol.example))


def at_length(size: int, length: int) -> int:
    """A size in a program or a tile that has one symbol, of the given length."""
    return _evaluate(size.terms, lambda _: length) if type(size) is Size else size


def typical(size: int) -> int:
    """What costs should take a size for. It guards nothing, so no result may depend on it."""
    return _evaluate(size.terms, _typical) if type(size) is Size else size


def asymptotic(size: int) -> int:
    """A key that orders sizes as a long enough batch does. It guards nothing, as `typical`.

    A choice between two right ways uses it where batched values should always count as large.
    """
    return _evaluate(size.terms, lambda s: s.typical << 64) if type(size) is Size else size


def divides(factor: int, size: int) -> bool:
    """Whether a size is a multiple of another at every value of their symbols."""
    if type(factor) is Size or type(size) is Size:
        return _quotient(size, factor) is not None
    return size % factor == 0


def without_loops(value: T) -> T:
    """A node's parameter, with each `loop_length` in it as the known length that it stands for."""
    if isinstance(value, tuple) and type(value) is tuple:  # a named tuple holds no mapped size
        return cast("T", tuple(map(without_loops, value)))
    return cast("T", evaluate(value, {})) if isinstance(value, Size) else value


def is_guarded(size: int) -> bool:
    return isinstance(size, Size) and any(symbol.guards for symbol in size.symbols)


def require_guards(symbolic: Size, length: int) -> None:
    """Raise unless what was built on a symbol is right at this length."""
    (symbol,) = symbolic.symbols
    for guard in list(symbol.guards):
        if not guard.holds({symbol: length}):
            raise GuardError(
                f"this program holds only where {guard}, but {symbol.name} is {length}. "
                "Call the transform again: it will then be planned for this length."
            )


_typical = operator.attrgetter("typical")


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else (((), size),) if size else ()


def _collected(terms: Iterable[tuple[Monomial, int]]) -> int:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        monomial = tuple(sorted(monomial, key=lambda symbol: symbol.serial))
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [(monomial, c) for monomial, c in totals.items() if c]
    if not any(monomial for monomial, _ in kept):
        return totals.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: [symbol.serial for symbol in term[0]])))


def _evaluate(terms: Terms, value: Callable[[Symbol], int]) -> int:
    total = 0
    for monomial, product in terms:
        for symbol in monomial:
            product *= value(symbol)
        total += product
    return total


def _substituted(size: Size, takes_example: Callable[[Symbol], bool]) -> int:
    return _collected(
        (
            tuple(symbol for symbol in monomial if not takes_example(symbol)),
            c * math.prod(symbol.example for symbol in monomial if takes_example(symbol)),
        )
        for monomial, c in size.terms
    )


def _quotient(size: int, divisor: int) -> int | None:
    """The exact quotient, where the divisor is the size itself or divides each of its terms."""
    if _terms(size) == _terms(divisor) != ():
        return 1
    if len(_terms(divisor)) != 1:
        return None
    ((factors, scale),) = _terms(divisor)
    terms = []
    for monomial, coefficient in _terms(size):
        if coefficient % scale or any(monomial.count(s) < factors.count(s) for s in factors):
            return None
        rest = list(monomial)
        for symbol in factors:
            rest.remove(symbol)
        terms.append((tuple(rest), coefficient // scale))
    return _collected(terms)


def _divmod(size: int, divisor: int) -> tuple[int, int]:
    quotient = _quotient(size, divisor)
    return divmod(int(size), int(divisor)) if quotient is None else (quotient, 0)


def _inexact(operation: Callable[[float, float], float], a: float, b: float) -> int:
    """Arithmetic that leaves the integers takes exact values. A node takes a size as it is."""
    if not all(isinstance(x, int | float | complex | Size) for x in (a, b)):
        return cast("int", NotImplemented)
    return cast("int", operation(*(int(x) if isinstance(x, Size) else x for x in (a, b))))


def _sign(size: int) -> bool:
    """Whether a size is sure to be positive: it is where its symbols are 2, and grows with each."""
    terms = _terms(size)
    return all(c > 0 for monomial, c in terms if monomial) and _evaluate(terms, lambda _: 2) > 0


def _exceeds(a: int, b: int) -> bool:
    if not (isinstance(a, int | Size) and isinstance(b, int | Size)):
        return bool(_inexact(operator.gt, a, b))
    difference = a - b
    if not isinstance(difference, Size):
        return difference > 0
    if _sign(difference):
        return True
    return not _sign(1 - difference) and _guarded(difference, ">", "<=")


def _guarded(difference: Size, relation: str, opposite: str) -> bool:
    """Whether the examples stand in a relation to 0. The answer becomes a guard."""
    answer = Guard(difference.terms, relation).holds({})
    _record(Guard(difference.terms, relation if answer else opposite))
    return answer


def _record(guard: Guard) -> None:
    for monomial, _ in guard.terms:
        for symbol in monomial:
            symbol.guards[guard] = None
