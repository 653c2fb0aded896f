"""A basis of some sparse rows, in reduced row echelon form.

    reduced([{"a": 1, "b": 1}, {"a": 2, "b": 2, "c": 1}, {"c": 3}])
    == {"a": {"a": 1, "b": 1}, "c": {"c": 1}}

Each row of the basis has weight 1 at its pivot, where all the others have 0. So the coefficients of
any row in the span are simply its weights at the pivots. The arithmetic is exact, so that a small
weight is never taken for zero.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TypeVar

from jetfold._planner import limits

Weight = int | Fraction
Key = TypeVar("Key", int, tuple[int, ...])

_MOST_WORK = 100_000
"""In the unit of `work_of`. More would take longer than the rest of planning."""
_WIDE = 24


def exact(weight: float | Fraction) -> Weight:
    """An integer where that is exact, since fractions are much slower."""
    return int(weight) if weight == int(weight) else Fraction(weight)


def size(weight: Weight) -> Weight:
    return -weight if weight < 0 else weight


def work_of(row: Mapping[Key, Weight]) -> int:
    """Its terms, where a fraction counts for as many integers as take the same time."""
    return sum(1 if isinstance(weight, int) else 16 for weight in row.values())


def add_multiple(row: dict[Key, Weight], factor: Weight, other: Mapping[Key, Weight]) -> None:
    for key, weight in other.items():
        if total := row.get(key, 0) + factor * weight:
            row[key] = total
        else:
            row.pop(key, None)


def scaled(row: Mapping[Key, Weight], divisor: Weight) -> dict[Key, Weight]:
    if divisor == 1:
        return dict(row)
    return {key: exact(Fraction(weight) / divisor) for key, weight in row.items()}


def reduced(rows: Iterable[Mapping[Key, Weight]]) -> dict[Key, dict[Key, Weight]]:
    """The basis by its pivots, in their order. If it is too much work, the span may be larger."""
    distinct = dict.fromkeys(tuple(sorted(row.items())) for row in rows)
    single = {row[0][0] for row in distinct if len(row) == 1}
    rest = [kept for row in distinct if (kept := {k: w for k, w in row if k not in single})]
    columns = {key for row in rest for key in row}
    # As many dense rows as columns nearly always have full rank, which is slow to confirm.
    full = len(rest) >= len(columns) >= _WIDE and 2 * sum(map(len, rest)) >= len(columns) ** 2
    basis = None if full else _eliminated(rest, len(columns))
    if basis is None:
        basis, single = {}, single | columns
    basis.update({key: {key: 1} for key in single})
    return dict(sorted(basis.items()))


def _eliminated(rows: list[dict[Key, Weight]], width: int) -> dict[Key, dict[Key, Weight]] | None:
    basis: dict[Key, dict[Key, Weight]] = {}
    work = 0
    for row in rows:
        for pivot in [key for key in row if key in basis]:
            add_multiple(row, -row[pivot], basis[pivot])
            work += work_of(basis[pivot])
        if row:
            pivot = max(row, key=lambda key: size(row[key]))  # the first of the largest
            row = scaled(row, row[pivot])
            for other in basis.values():
                if pivot in other:
                    add_multiple(other, -other[pivot], row)
                    work += work_of(row)
            basis[pivot] = row
            work += len(basis) // 32
        if len(basis) == width:
            break
        if work > _MOST_WORK:
            limits.note("too many different sums of derivatives to reduce, so each term is a lane")
            return None
    return {pivot: dict(sorted(row.items())) for pivot, row in basis.items()}
