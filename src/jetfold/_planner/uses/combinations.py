"""The fewest combinations of a derivative's entries from which all of its uses follow.

The basis is in reduced row echelon form. So a stand-in for the derivative, with each combination's
value at its pivot and zeros elsewhere, gives every use its true value. No use needs rewriting.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Type
from jetfold._planner.uses.terms import Array, Terms

Basis = dict[int, dict[int, float]]
"""For each pivot, in order, the weight of each entry in its combination."""

_MOST_WORK = 60_000
"""Rows times weights. Beyond it, elimination would take seconds, so each entry stands alone."""


def units(entries: Sequence[int] | range) -> Basis:
    return {entry: {entry: 1.0} for entry in entries}


def basis_of(used: Sequence[Terms], split: Callable[[Terms], tuple[Array, Array]]) -> Basis:
    """`split` gives each term's entry, and a key for the rest of its position.

    Terms with different keys are separate uses, since the same combinations serve every key.
    """
    single: set[int] = set()
    rows: set[tuple[tuple[int, float], ...]] = set()
    for terms in used:
        live = np.nonzero(terms.weight.reshape(-1, terms.weight.shape[-1]))
        flat = terms.each(lambda a, live=live: a.reshape(-1, a.shape[-1])[live])  # type: ignore[misc]
        entry, key = split(flat)
        order = np.lexsort((entry, key, flat.sample, live[0]))
        table = np.stack([live[0], flat.sample, key, entry])[:, order]
        if not order.size:
            continue
        starts = np.flatnonzero(np.r_[True, (table[:, 1:] != table[:, :-1]).any(0)])
        table, weights = table[:, starts], np.add.reduceat(flat.weight[order], starts)
        bounds = np.flatnonzero(np.r_[True, (table[:3, 1:] != table[:3, :-1]).any(0), True])
        lone = np.diff(bounds) == 1
        single.update(table[3, bounds[:-1][lone]].tolist())
        for start, stop in zip(bounds[:-1][~lone], bounds[1:][~lone], strict=True):
            rows.add(
                tuple(zip(table[3, start:stop].tolist(), weights[start:stop].tolist(), strict=True))
            )
    return _reduced(single, sorted(rows))


def _reduced(single: set[int], rows: Sequence[Sequence[tuple[int, float]]]) -> Basis:
    if len(rows) * sum(map(len, rows)) > _MOST_WORK:
        return units(sorted(single.union(entry for row in rows for entry, _ in row)))
    basis: dict[int, dict[int, Fraction]] = {}  # exact, so that no small weight is lost

    def eliminated(
        row: dict[int, Fraction], pivot: int, by: dict[int, Fraction]
    ) -> dict[int, Fraction]:
        factor = row.get(pivot)
        if not factor:
            return row
        merged = {e: row.get(e, 0) - factor * by.get(e, 0) for e in row.keys() | by.keys()}
        return {entry: weight for entry, weight in merged.items() if weight}

    for pairs in rows:
        row = {entry: Fraction(weight) for entry, weight in pairs if weight and entry not in single}
        for pivot, other in basis.items():
            row = eliminated(row, pivot, other)
        if row:
            pivot = max(row, key=lambda entry: (abs(row[entry]), -entry))
            row = {entry: weight / row[pivot] for entry, weight in row.items()}
            basis = {k: eliminated(other, pivot, row) for k, other in basis.items()} | {pivot: row}
    found = units(sorted(single))
    found.update({k: {e: float(row[e]) for e in sorted(row)} for k, row in basis.items()})
    return dict(sorted(found.items()))


def is_units(basis: Basis) -> bool:
    return all(len(row) == 1 for row in basis.values())


def as_matrix(basis: Basis, size: int, like: Type) -> Node:
    """The combinations as the rows of a constant."""
    identity = p.BASIS(size=size, dtype=like.dtype, device=like.device)
    if is_units(basis):
        return rows_of(identity, list(basis))
    weights = [row.get(entry, 0.0) for row in basis.values() for entry in range(size)]
    return p.reshape(p.table(weights, like.dtype, like.device), (len(basis), size))


def rows_of(x: Node, indices: Sequence[int], axis: int = 0) -> Node:
    start = indices[0] if indices else 0
    if list(indices) == list(range(start, start + len(indices))):
        return p.narrow(x, axis, start, len(indices))
    return p.take(x, p.table(indices, torch.int64, x.device), axis)


def at_pivots(values: Node, axis: int, places: Sequence[Sequence[int]], size: int) -> Node:
    """An axis of `size` entries, with the k-th of `values` at `places[k]` and zeros elsewhere."""
    axis %= values.ndim
    if len(places) == size and all(list(where) == [k] for k, where in enumerate(places)):
        return values
    if len(places) == 1 and len(places[0]) == 1:
        return p.embed(values, axis, places[0][0], size)
    source = [len(places)] * size
    for k, where in enumerate(places):
        for place in where:
            source[place] = k
    zero = p.zeros(values.type.with_shape(p.resized(values.shape, axis, 1)))
    if size <= 16:  # a later index then finds its entry without this node
        pieces = [*(p.narrow(values, axis, k, 1) for k in range(len(places))), zero]
        return p.concat([pieces[k] for k in source], axis)
    return rows_of(p.concat([values, zero], axis), source, axis)
