"""Constant linear maps along one axis of a node, in the cheapest primitives that do them.

    combined(x, [{0: 1, 2: 1}, {}, {1: -2}])   is   stack([x[0] + x[2], 0, -2 * x[1]])

Slices and joins are preferred to gathers, since a later index simplifies through them.
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Type

Rows = Sequence[Mapping[int, float]]
"""For each result, the weight of each entry."""

_SHORT = 16
_SMALL_IDENTITY = 256


def rows_of(x: Node, indices: Sequence[int], axis: int = 0) -> Node:
    start = indices[0] if indices else 0
    if list(indices) == list(range(start, start + len(indices))):
        return p.narrow(x, axis, start, len(indices))
    return p.take(x, p.table(indices, torch.int64, x.device), axis)


def placed(x: Node, sources: Mapping[int, int], size: int, axis: int = 0) -> Node:
    """An axis of `size` entries, with x[sources[i]] at each place i, and zeros elsewhere."""
    axis %= x.ndim
    places = sorted(sources)
    if not places:
        return p.zeros(x.type.with_shape(p.resized(x.shape, axis, size)))
    indices = [sources[place] for place in places]
    in_order = indices == list(range(indices[0], indices[0] + len(indices)))
    adjacent = places[-1] - places[0] == len(places) - 1
    if adjacent and (size > _SHORT or len(places) == 1 or (in_order and len(places) == size)):
        return p.embed(rows_of(x, indices, axis), axis, places[0], size)
    zero = p.zeros(x.type.with_shape(p.resized(x.shape, axis, 1)))
    if size <= _SHORT:
        pieces = (p.narrow(x, axis, sources[i], 1) if i in sources else zero for i in range(size))
        return p.concat(pieces, axis)
    padded = p.concat([x, zero], axis)
    return rows_of(padded, [sources.get(i, x.shape[axis]) for i in range(size)], axis)


def combined(x: Node, rows: Rows, axis: int = 0) -> Node:
    axis %= x.ndim
    size, terms = x.shape[axis], sum(map(len, rows))
    if common := _common_part(rows):
        own = [
            {k: w for k in row if (w := row[k] - common.get(k, 0) * (len(row) > 1))} for row in rows
        ]
        shared = scaled(combined(x, [common], axis), [float(len(row) > 1) for row in rows], axis)
        return combined(x, own, axis) + shared
    if 1 < len(rows) < terms and 2 * terms > len(rows) * size:
        rest = list(range(x.ndim))
        out = ["row" if label == axis else label for label in rest]
        return p.contract(as_matrix(rows, size, x.type), ["row", axis], x, rest, out)
    # Rows with equally many terms are gathered, scaled and summed together.
    order = sorted((k for k, row in enumerate(rows) if row), key=lambda k: len(rows[k]))
    pieces = []
    for length, run in itertools.groupby((rows[k] for k in order), len):
        entries, weights = zip(*(term for row in run for term in row.items()), strict=True)
        piece = scaled(rows_of(x, entries, axis), weights, axis)
        shape = (*x.shape[:axis], len(entries) // length, length, *x.shape[axis + 1 :])
        pieces.append(p.sum_(p.reshape(piece, shape), axis + 1))
    whole = p.concat(pieces, axis) if pieces else x
    return placed(whole, {k: place for place, k in enumerate(order)}, len(rows), axis)


def _common_part(rows: Rows) -> dict[int, float]:
    """A sum that all rows with several terms hold, each with one more term. So it is for the
    products of a bilaplacian, whose rows are xᵢᵢ + c Σ xⱼⱼ. The sum is then made once."""
    long = [row for row in rows if len(row) > 1]
    if len(long) < 3 or any(row.keys() != long[0].keys() for row in long):
        return {}
    common = {k: statistics.mode(row[k] for row in long) for k in long[0]}
    return common if all(sum(row[k] != common[k] for k in row) <= 1 for row in long) else {}


def scaled(x: Node, weights: Sequence[float], axis: int = 0) -> Node:
    if len(set(weights)) == 1:
        return x * weights[0]
    column = p.table(weights, x.dtype, x.device)
    return x * p.reshape(column, (len(weights), *[1] * (x.ndim - 1 - axis)))


def as_matrix(rows: Rows, size: int, like: Type) -> Node:
    """The rows as a constant. A product with rows of the identity folds away."""
    dtype, device = like.dtype, like.device
    if any(len(row) > 1 for row in rows):
        weights = [row.get(entry, 0.0) for row in rows for entry in range(size)]
        return p.reshape(p.table(weights, dtype, device), (len(rows), size))
    terms = [next(iter(row.items()), (-1, 1.0)) for row in rows]
    entries = [entry for entry, _ in terms]
    # A few rows of a large identity must not make all of it.
    by_identity = size <= _SMALL_IDENTITY or len(rows) == 1 or 4 * len(rows) >= size
    if by_identity and -1 not in entries:
        units = rows_of(p.BASIS(size=size, dtype=dtype, device=device), entries)
    else:
        column = p.unsqueeze(p.table(entries, torch.int64, device), 1)
        units = p.convert(p.eq(column, p.iota(size, device)), dtype)
    return scaled(units, [weight for _, weight in terms]) if rows else units
