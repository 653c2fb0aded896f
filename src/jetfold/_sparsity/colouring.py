"""Which columns of a sparse matrix can be added up, so that one pass computes them all.

Columns that share no row get one colour. The derivative along the sum of their unit vectors then
holds each of their entries, unmixed: a tridiagonal matrix takes three passes, whatever its size.
Rows are alike, with reverse passes. A matrix with some full rows and some full columns needs both.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jetfold._sparsity.sets import Integers, Sets, offsets_of

_AT_ONCE = 1 << 16
"""Sets that are turned into Python lists together."""


class Colouring(NamedTuple):
    matrix: Sets
    columns: Integers
    """The forward pass that seeds each column, or -1 for none."""
    rows: Integers
    """The reverse pass that seeds each row, or -1."""
    sources: Integers
    """Where each entry of the matrix is, in the forward passes' results and then the others'."""

    @property
    def forward(self) -> int:
        return int(self.columns.max(initial=-1)) + 1

    @property
    def reverse(self) -> int:
        return int(self.rows.max(initial=-1)) + 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.forward + self.reverse


def _lists(sets: Sets) -> Iterator[list[int]]:
    for start in range(0, sets.length, _AT_ONCE):
        offsets = sets.offsets[start : start + _AT_ONCE + 1]
        members, ends = (
            sets.members[offsets[0] : offsets[-1]].tolist(),
            (offsets - offsets[0]).tolist(),
        )
        yield from map(members.__getitem__, map(slice, ends, ends[1:]))


def _greedy(sets: Sets) -> Integers:
    """Each set in turn gets the first colour that no set with a common member has.

    Each member keeps the colours of its sets as the bits of a number, so the time is linear in the
    entries. A library's colouring wants the graph of the conflicts, which is far larger.
    """
    if 2 * np.bincount(sets.members, minlength=1).max() > sets.length:
        return np.arange(sets.length)
    taken, colours = [0] * sets.bound, []
    for members in _lists(sets):
        used = 0
        for member in members:
            used |= taken[member]
        bit = ~used & (used + 1)
        for member in members:
            taken[member] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours, np.int64)


def _none(size: int) -> Integers:
    return np.full(size, -1)


def by_both(matrix: Sets, in_reverse: np.ndarray) -> Colouring:
    """Reverse passes for the chosen rows, and forward passes for what is left of the columns."""
    (height, width), owners = (matrix.length, matrix.bound), matrix.owners
    columns, rows, chosen = _none(width), _none(height), in_reverse[owners]
    if not chosen.all():
        columns = _greedy(matrix.take(np.flatnonzero(~in_reverse)).transposed())
    if chosen.any():
        rows[in_reverse] = _greedy(matrix.take(np.flatnonzero(in_reverse)))
    start = (int(columns.max(initial=-1)) + 1) * height
    backwards = start + rows[owners] * width + matrix.members
    sources = np.where(chosen, backwards, columns[matrix.members] * height + owners)
    return Colouring(matrix, columns, rows, sources)


def by_columns(matrix: Sets) -> Colouring:
    return by_both(matrix, np.zeros(matrix.length, bool))


def by_rows(matrix: Sets) -> Colouring:
    return by_both(matrix, np.ones(matrix.length, bool))


def fewest(matrix: Sets, forward: bool, margin: float) -> Colouring:
    """By columns if `forward` and else by rows, unless another way needs `margin` times fewer.

    It judges by bounds: a row takes as many forward passes as it has entries.
    """
    sizes = matrix.sizes
    longest = np.sort(sizes)[::-1]
    tallest = int(np.bincount(matrix.members, minlength=1).max())
    # With the k longest rows in reverse passes, the next one bounds the forward passes.
    mixed = np.arange(len(longest)) + longest
    usual = int(longest[:1].sum()) if forward else tallest
    if len(mixed) and min(mixed.min(), tallest) * margin < usual:
        if tallest <= mixed.min():
            return by_rows(matrix)
        return by_both(matrix, sizes > longest[mixed.argmin()])
    return by_columns(matrix) if forward else by_rows(matrix)


def by_symmetry(matrix: Sets) -> Colouring:
    """Forward passes for a symmetric matrix, of which each pair of entries is read only once.

    This is a star colouring: no column meets two others of the same lower colour, so an entry is
    read from the pass of the lower colour. Long columns come first, and an arrowhead takes two.
    """
    matrix, size = _symmetric_part(matrix), matrix.length
    sizes = matrix.sizes
    order = np.argsort(sizes <= 2 * np.median(sizes), kind="stable") if size else sizes
    colours = np.arange(size)
    if 2 * len(matrix.members) <= size * size:
        colours[order] = _star(matrix.take(order), order.tolist())
    rows, columns = matrix.owners, matrix.members
    direct = colours[columns] <= colours[rows]
    sources = np.where(direct, colours[columns] * size + rows, colours[rows] * size + columns)
    return Colouring(matrix, colours if len(columns) else _none(size), _none(size), sources)


def _star(neighbours: Sets, vertices: list[int]) -> list[int]:
    around, colours = [0] * neighbours.length, []
    """The colours next to each vertex, as bits."""
    guarded = [-1] * neighbours.length
    """The colours that a vertex may not meet twice: all, until it has one, and then the lower."""
    for vertex, members in zip(vertices, _lists(neighbours), strict=True):
        used = around[vertex]
        for member in members:
            used |= around[member] & guarded[member]
        bit = ~used & (used + 1)
        for member in members:
            around[member] |= bit
        guarded[vertex] = bit - 1
        colours.append(bit.bit_length() - 1)
    return colours


def _symmetric_part(matrix: Sets) -> Sets:
    """An entry of a symmetric matrix is zero if its mirror image is."""
    rows, columns, size = matrix.owners, matrix.members, matrix.length
    keys, mirrored = rows * size + columns, np.sort(columns * size + rows)
    if np.array_equal(keys, mirrored):
        return matrix
    kept = np.isin(keys, mirrored, assume_unique=True)
    return Sets(offsets_of(np.bincount(rows[kept], minlength=size)), columns[kept], size)


def blocks(
    colouring: Colouring, heights: list[int], widths: list[int]
) -> Iterator[tuple[Sets, Integers]]:
    """The pattern and the sources of each block of the matrix, row by row."""
    matrix = colouring.matrix
    if len(heights) == len(widths) == 1:
        yield matrix, colouring.sources
        return
    rows, columns = matrix.owners, matrix.members
    for top, height in zip(offsets_of(np.array(heights)), heights, strict=False):
        band = slice(matrix.offsets[top], matrix.offsets[top + height])
        for left, width in zip(offsets_of(np.array(widths)), widths, strict=False):
            inside = band.start + np.flatnonzero(
                (left <= columns[band]) & (columns[band] < left + width)
            )
            offsets = offsets_of(np.bincount(rows[inside] - top, minlength=height))
            yield Sets(offsets, columns[inside] - left, width), colouring.sources[inside]
