"""Sizes that a program does not fix: polynomials in symbols. A size that it does fix is an `int`.

There are two kinds of symbol. The outermost `vmap` gives its axis a *mapped* one, n. A size that
has changed from call to call, such as a number of atoms, becomes a *given* one, whose value each
call supplies. Shape rules only add and multiply, so a symbol survives reshapes, strides and group
counts: n samples of shape (3, 64) flatten to 192 n entries. Generated code takes the symbols as
arguments, so one program serves every batch, and every tile of one.

Each symbol has an example value. Whatever needs more than the polynomial is answered from the
example, and leaves a guard on the symbol. With the example 100:

    192 * n // 64    is 3 n                 always, so there is no guard
    3 * n > 4        is true                there is no guard, since symbols count as 2 or more
    n > 16           is true                with the guard n > 16
    range(n)         is range(100)          with the guard n == 100
    typical(3 * n)   is an int, for costs   and guards nothing

A program runs only at sizes that its guards admit, and a mapped symbol with a guard is not cut into
tiles. So a rule that leans on a size costs a plan, and never gives a wrong number. Symbols count as
2 or more because rules set sizes 0 and 1 apart only to simplify: their general case covers both.

Most rules also test two sizes for equality only to simplify. So sizes that are known to have
differed count as unequal with no guard, and a batch of 64 atoms in a layer of width 64 needs no
program of its own. Where a coincidence could change an operation's meaning, its symbols are
`strict`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

T = TypeVar("T")

_TYPICAL_BATCH = 1024
"""Costs assume this length where it is given at run time, so that no plan rests on a first call."""

_serials = itertools.count()


@dataclasses.dataclass(eq=False, slots=True, weakref_slot=True)
class Symbol:
    """One unknown length. It belongs to the program that is built on it, and holds its guards."""

    name: str
    example: int
    typical: int
    index: int | None = None
    """The place of a given symbol among a call's sizes. A mapped symbol has none."""
    earlier: tuple[int, ...] = ()
    """A given symbol's values in earlier calls."""
    length: int | None = None
    """For the mapped symbol of a loop, the length of the whole axis, which may be a `Size`."""
    strict: bool = False
    """A comparison for equality always leaves a guard."""
    taken: bool = False
    """Something has taken it as an `int`."""
    serial: int = dataclasses.field(default_factory=_serials.__next__)
    guards: dict[Guard, None] = dataclasses.field(default_factory=dict)

    @property
    def mapped(self) -> bool:
        """Batching adds a mapped axis to a finished function, so its length can equal another size
        only by coincidence. It equals nothing but itself, and that needs no guard."""
        return self.index is None

    @property
    def size(self) -> Size:
        return Size((((self,), 1),))

    def __repr__(self) -> str:
        return self.name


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

    def holds(self, length: int | None, sizes: Sequence[int]) -> bool:
        return _RELATIONS[self.relation](_at(self.terms, length, sizes), 0)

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

    def __divmod__(self, other: int) -> tuple[int, int]:
        return _divmod(self, other)

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return _divmod(other, self)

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
        if _has_differed(difference) or _sign(difference) or _sign(-difference):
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
        for symbol in self.symbols:
            symbol.taken = True
            _record(Guard(_terms(symbol.size - symbol.example), "=="))
        return example(self)

    def spelt(self, names: Mapping[Symbol, str]) -> str:
        """As Python. A loop's symbol without a name stands for its whole axis."""
        fixed = substituted(self, {s: _whole(s) for s in self.symbols if s not in names})
        words = [
            " * ".join(
                [str(c)] * (c != 1 or not monomial) + [names.get(s, s.name) for s in monomial]
            )
            for monomial, c in _terms(fixed)
        ]
        return " + ".join(words) or "0"

    def __repr__(self) -> str:
        return self.spelt({symbol: symbol.name for symbol in self.symbols})


def run_time_length(example: int) -> Size:
    """The length of a mapped axis that each call gives anew."""
    return Symbol("n", example, _TYPICAL_BATCH).size


_loops: weakref.WeakValueDictionary[int, Symbol] = weakref.WeakValueDictionary()


def loop_length(length: int) -> Size:
    """A mapped axis of a known or a given length, which the schedule may cut into shorter tiles.

    Axes of one length share a symbol, so that their equal work merges and runs in one loop.
    """
    symbol = _loops.get(length)
    if symbol is None:
        name = f"n({length})" if isinstance(length, Size) else f"n{length}"
        symbol = _loops[length] = Symbol(name, example(length), typical(length), length=length)
    return symbol.size


def is_batched(size: int) -> bool:
    """Whether a size, or a product of sizes, includes the outermost mapped axis."""
    return type(size) is Size and any([s.index is None for m, _ in size.terms for s in m])


def example(size: int) -> int:
    """A size in the call that its program was built for. It guards nothing."""
    return _evaluate(size.terms, _example) if type(size) is Size else size


def at_length(size: int, length: int | None, sizes: Sequence[int] = ()) -> int:
    """A size in a call or a tile, given the mapped `length` and the given symbols' `sizes`.

    Without a length, a loop counts in full.
    """
    return _at(size.terms, length, sizes) if type(size) is Size else size


def substituted(size: int, values: Mapping[Symbol, int]) -> int:
    """A size with some of its symbols replaced by other sizes."""
    if type(size) is not Size:
        return size
    return sum(
        c * math.prod(values.get(symbol, symbol.size) for symbol in monomial)
        for monomial, c in size.terms
    )


def symbols_in(value: object) -> list[Symbol]:
    """The symbols of a size, or of all the sizes in a shape or another tuple."""
    if isinstance(value, tuple):
        return [symbol for item in value for symbol in symbols_in(item)]
    return value.symbols if isinstance(value, Size) else []


def typical(size: int) -> int:
    """What costs should take a size for. It guards nothing, so no result may depend on it."""
    return _evaluate(size.terms, _typical) if type(size) is Size else size


def listed(size: int) -> int:
    """A size for an analysis that lists entries. It takes given symbols, and a typical batch."""
    taken = {symbol: int(symbol.size) for symbol in symbols_in(size) if not symbol.mapped}
    return typical(substituted(size, taken) if taken else size)


def asymptotic(size: int) -> int:
    """A key that orders sizes as a long enough batch does. It guards nothing, as `typical`.

    A choice between two right ways uses it where batched values should always count as large.
    """
    return _evaluate(size.terms, lambda s: s.typical << 64) if type(size) is Size else size


def equate(a: int, b: int) -> bool:
    """Whether two sizes are equal, with a guard whatever earlier calls have shown."""
    difference = a - b
    return _guarded(difference, "==", "!=") if isinstance(difference, Size) else not difference


def divides(factor: int, size: int) -> bool:
    """Whether a size is a multiple of another at every value of their symbols."""
    if type(factor) is Size or type(size) is Size:
        return _quotient(size, factor) is not None
    return size % factor == 0


def without_loops(value: T) -> T:
    """A node's parameter, with each `loop_length` in it as the length that it stands for."""
    if isinstance(value, tuple) and type(value) is tuple:  # a named tuple holds no mapped size
        return cast("T", tuple(map(without_loops, value)))
    if not isinstance(value, Size):
        return value
    return cast("T", substituted(value, {s: _whole(s) for s in value.symbols}))


def is_guarded(size: int) -> bool:
    return isinstance(size, Size) and any(symbol.guards for symbol in size.symbols)


def broken_guard(
    symbols: Iterable[Symbol], length: int | None, sizes: Sequence[int] = ()
) -> Guard | None:
    """A guard of some symbols that fails in a call, whose sizes are as for `at_length`."""
    guards = (guard for symbol in symbols for guard in list(symbol.guards))
    return next((guard for guard in guards if not guard.holds(length, sizes)), None)


def pass_on(guards: Iterable[Guard], sizes: Sequence[int]) -> None:
    """Make the guards of some given symbols hold for the sizes that take their places."""
    for guard in guards:
        old = Size(guard.terms)
        new = substituted(old, {s: sizes[s.index] for s in old.symbols if s.index is not None})
        if isinstance(new, Size) and not is_batched(new):  # a loop's has fallen on its length too
            _record(Guard(new.terms, guard.relation))


def require_guards(symbolic: Size, length: int, sizes: Sequence[int] = ()) -> None:
    """Raise unless what was built on a mapped symbol is right at this length."""
    if (guard := broken_guard(symbolic.symbols, length, sizes)) is not None:
        raise GuardError(
            f"this program holds only where {guard}, but {symbolic} is {length}. "
            "Call the transform again: it will then be planned for this length."
        )


_typical, _example = operator.attrgetter("typical"), operator.attrgetter("example")


def _whole(symbol: Symbol) -> int:
    """What a symbol stands for outside every loop."""
    if not symbol.mapped:
        return symbol.size
    return symbol.example if symbol.length is None else symbol.length


def _at(terms: Terms, length: int | None, sizes: Sequence[int]) -> int:
    def value(symbol: Symbol) -> int:
        if symbol.index is not None:
            return sizes[symbol.index]
        if length is not None:
            return length
        return symbol.typical if symbol.length is None else at_length(symbol.length, None, sizes)

    return _evaluate(terms, value)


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


def _degree(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [symbol.serial for symbol in term[0]]


def _quotient(size: int, divisor: int) -> int | None:
    """The exact quotient of two polynomials, if there is one, by long division."""
    if not _terms(divisor):
        return None
    (factors, scale), quotient = max(_terms(divisor), key=_degree), 0
    while _terms(size):
        monomial, coefficient = max(_terms(size), key=_degree)
        if coefficient % scale or any(monomial.count(s) < factors.count(s) for s in factors):
            return None
        rest = list(monomial)
        for symbol in factors:
            rest.remove(symbol)
        term = _collected([(tuple(rest), coefficient // scale)])
        quotient, size = quotient + term, size - term * divisor
    return quotient


def _divmod(size: int, divisor: int) -> tuple[int, int]:
    quotient = _quotient(size, divisor)
    if quotient is not None:
        return quotient, 0
    if -divisor <= size < divisor:  # an index, which may count from the end
        return (0, size) if size >= 0 else (-1, size + divisor)
    return divmod(int(size), int(divisor))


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


def _has_differed(difference: Size) -> bool:
    """Whether two sizes have differed in some call, and no rule minds if they are equal."""
    symbols = difference.symbols
    if any(symbol.strict for symbol in symbols):
        return False
    calls = zip(*((symbol.example, *symbol.earlier) for symbol in symbols), strict=True)
    values = (dict(zip(symbols, call, strict=True)) for call in calls)
    return any(_evaluate(difference.terms, each.__getitem__) for each in values)


def _guarded(difference: Size, relation: str, opposite: str) -> bool:
    """Whether the examples stand in a relation to 0. The answer becomes a guard."""
    answer = _RELATIONS[relation](example(difference), 0)
    _record(Guard(difference.terms, relation if answer else opposite))
    return answer


def _record(guard: Guard) -> None:
    size = Size(guard.terms)
    for symbol in size.symbols:
        symbol.guards[guard] = None
    # A loop with a guard runs whole, so the guard falls on the given symbols of its length.
    if any(isinstance(symbol.length, Size) for symbol in size.symbols):
        whole = substituted(size, {s: s.length for s in size.symbols if s.length is not None})
        if isinstance(whole, Size):
            _record(Guard(whole.terms, guard.relation))
