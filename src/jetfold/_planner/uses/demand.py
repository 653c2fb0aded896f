"""The fewest combinations of a site's entries from which all of its uses follow.

Burgers' equation, `u_t + u * u_x - ν * u_xx`, reads a gradient and a Hessian in two ways: the
product uses u_x, and the result uses u_t - ν u_xx. So two polynomials are *wanted*, ξ₀ and
ξ₁ - ν ξ₀². Entries with the same polynomial, as on the two sides of a Hessian, count as one.

The same analysis on the outputs' side gives the *rows*: the combinations that reverse mode needs.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jetfold._graph import Node, Nodes, between, typical
from jetfold._planner.algebra.elimination import Weight, exact, reduced
from jetfold._planner.algebra.polynomials import Polynomial, weighted_sum
from jetfold._planner.derivative import OPERATORS, Block, Site
from jetfold._planner.stacks import Rows
from jetfold._planner.uses.analysis import uses
from jetfold._planner.uses.constants import Constants
from jetfold._planner.uses.terms import Array, Terms, block_terms

Basis = dict[int, dict[int, Weight]]
"""For each pivot, in order, the weight of each entry in its combination."""

_MOST_WORK = 1 << 16
"""Terms of the entries' polynomials, which are worked out in Python."""
_FEW_TERMS, _FEW_SUMS, _FEW_WEIGHTS = 256, 8, 16
_MOST_ROWS = 256


class Used(NamedTuple):
    """All terms that have a weight, in a row. Those with one `use` and `sample` are added up."""

    use: Array
    sample: Array
    output: Array
    entry: Array
    weight: Array


class _Numbering:
    """Numbers the entries of each different tuple of axes among a site's blocks."""

    def __init__(self, site: Site, blocks: Sequence[int]) -> None:
        self.site = site
        self.axes = list(dict.fromkeys(site.blocks[i].axes for i in blocks))
        self.width = max(site.axes[axes[-1]].size for axes in self.axes)
        leading = (math.prod(site.axes[k].size for k in axes[:-1]) for axes in self.axes)
        self.starts = list(itertools.accumulate(leading, initial=0))
        self.start_of = dict(zip(self.axes, self.starts, strict=False))

    def terms(self, block: Block) -> Terms:
        site, last = self.site, self.site.axes[block.axes[-1]].shape
        output, shape = site.outputs[block.output], site.shape(block)
        shapes = [output.shape, shape[output.ndim : len(shape) - len(last)], last]
        return block_terms(shapes, [site.output_starts[block.output], self.start_of[block.axes], 0])

    def decoded(self, number: int) -> tuple[tuple[int, ...], int]:
        """The axes, and the entry among them in row-major order."""
        first, last = divmod(number, self.width)
        k = bisect.bisect_right(self.starts, first) - 1
        axes = self.axes[k]
        return axes, (first - self.starts[k]) * self.site.axes[axes[-1]].size + last

    def belong(self, numbers: Array, blocks: Sequence[Block]) -> Array:
        wanted = {block.axes for block in blocks}
        owners = np.searchsorted(self.starts, numbers // self.width, "right") - 1
        return np.array([axes in wanted for axes in self.axes])[owners]


class Demand:
    """What the program reads of some blocks of a site. Without `used`, it may read them all."""

    def __init__(
        self, site: Site, indices: Sequence[int], used: Used | None, numbering: _Numbering
    ):
        self.site, self.indices, self.used, self._numbering = site, indices, used, numbering
        self.blocks = [site.blocks[i] for i in indices]
        self.order = max(map(site.order, self.blocks))
        self.outputs = sorted({block.output for block in self.blocks})
        self._axes = {block.axes: math.prod(site.sizes(block)) for block in self.blocks}
        self.entries = sum(self._axes.values())
        """How many operators its blocks list."""

    @staticmethod
    def of(
        site: Site,
        parts: Mapping[int, Node],
        outputs: Nodes | None,
        constants: Constants,
        outer: Callable[[Node, int], Rows | None] = lambda node, position: None,
    ) -> "Demand":
        """`parts` has the nodes of the live blocks. Without `outputs`, no use is followed."""
        numbering = _Numbering(site, list(parts))
        blocks = {x: functools.partial(numbering.terms, site.blocks[i]) for i, x in parts.items()}
        found = None if outputs is None else uses(blocks, outputs, constants, outer)
        used = None if found is None else _in_a_row(found, numbering.width)
        return Demand(site, list(parts), used, numbering)

    def only(self, indices: Sequence[int]) -> "Demand":
        """Of some blocks, which share no axes with the others. Those count as unrelated terms."""
        used = self.used
        if used is not None:
            kept = self._numbering.belong(used.entry, [self.site.blocks[i] for i in indices])
            used = Used(*(array[kept] for array in used))
        return Demand(self.site, indices, used, self._numbering)

    @functools.cached_property
    def path(self) -> list[Node]:
        return between(self.site.variables, [self.site.outputs[i] for i in self.outputs])

    @functools.cached_property
    def listed(self) -> int:
        """How many different entries are read."""
        return self.entries if self.used is None else len(np.unique(self.used.entry))

    @functools.cached_property
    def read_alone(self) -> int:
        """How many different entries are read by themselves, and not only in sums with others."""
        if self.used is None:
            return self.entries
        order = np.lexsort((self.used.output, self.used.sample, self.used.use))
        keys = np.stack([self.used.use, self.used.sample, self.used.output])[:, order]
        starts = np.r_[True, (keys[:, 1:] != keys[:, :-1]).any(0), True][: len(order) + 1]
        return len(np.unique(self.used.entry[order][starts[:-1] & starts[1:]]))

    @functools.cached_property
    def is_listable(self) -> bool:
        """Whether `wanted` may be asked for."""
        if self.used is not None and len(self.used.weight) > _FEW_TERMS:
            # Dense constants are slow to reduce, and better taken as directions. One sum is quick.
            of_one = self.used.output == self.used.output[0]
            many = self.order > 2 or len(np.unique(self.used.use[of_one])) > _FEW_SUMS
            weights = np.unique(self.used.weight)
            if many and np.count_nonzero(weights != weights.round()) > _FEW_WEIGHTS:
                return False
        longest = max(math.prod(map(self.site.work, axes)) for axes in self._axes)
        return self.listed * longest <= _MOST_WORK

    def _read(self) -> Iterator[tuple[tuple[int, ...], int]]:
        if self.used is not None:
            return map(self._numbering.decoded, np.unique(self.used.entry).tolist())
        return ((axes, entry) for axes, size in self._axes.items() for entry in range(size))

    @functools.cached_property
    def _symbols(self) -> tuple[list[Polynomial], dict[tuple[int, ...], dict[int, int]], list[int]]:
        """The different polynomials, and which one each entry has: by its axes, and in a row."""
        numbers: dict[frozenset[object], int] = {}
        polynomials, in_a_row = list[Polynomial](), list[int]()
        by_axes: dict[tuple[int, ...], dict[int, int]] = {axes: {} for axes in self._axes}
        for axes, entry in self._read():
            polynomial = self.site.polynomial(axes, entry)
            number = numbers.setdefault(frozenset(polynomial.items()), len(numbers))
            polynomials += [polynomial] * (number == len(polynomials))
            by_axes[axes][entry] = number
            in_a_row.append(number)
        return polynomials, by_axes, in_a_row

    @functools.cached_property
    def _basis(self) -> Basis:
        polynomials, _, in_a_row = self._symbols
        if self.used is None:
            return {k: {k: 1} for k in range(len(polynomials))}
        ranks = np.unique(self.used.entry, return_inverse=True)[1]
        return _basis_of(self.used, np.array(in_a_row, np.int64)[ranks], self.used.output)

    @functools.cached_property
    def wanted(self) -> list[Polynomial]:
        return [
            weighted_sum((weight, self._symbols[0][k]) for k, weight in row.items())
            for row in self._basis.values()
        ]

    def pivots(self, block: Block) -> dict[int, int]:
        """The entries of a block that hold a pivot, each with its place in `wanted`."""
        place = {pivot: k for k, pivot in enumerate(self._basis)}
        own = self._symbols[1][block.axes]
        return {entry: place[symbol] for entry, symbol in own.items() if symbol in place}

    @functools.cached_property
    def coordinates(self) -> Sequence[int]:
        """Those that any use involves."""
        if self.used is not None and self.is_listable:
            return sorted({c for polynomial in self._symbols[0] for m in polynomial for c in m})
        site, axes = self.site, {axis for own in self._axes for axis in own}
        if any(site.axes[axis].op is OPERATORS for axis in axes):
            return range(site.starts[-1])
        if len(axes) == 1:
            return range(site.starts[min(axes)], site.starts[min(axes) + 1])
        return [c for axis in sorted(axes) for c in range(*site.starts[axis : axis + 2])]

    @functools.cached_property
    def _row_basis(self) -> Basis | None:
        if self.used is None:
            return None
        owners = np.searchsorted(self.site.output_starts, self.used.output, "right")
        ranks = np.unique(self.used.entry, return_inverse=True)[1]
        return _basis_of(self.used, self.used.output, ranks * len(self.site.output_starts) + owners)

    def rows(self, output: int) -> dict[int, dict[int, float]] | None:
        """For each pivot, a combination of one output's entries. `None` means each on its own."""
        if self._row_basis is None:
            return None
        start, stop = self.site.output_starts[output : output + 2]
        rows = {
            pivot - start: {entry - start: float(weight) for entry, weight in row.items()}
            for pivot, row in self._row_basis.items()
            if start <= pivot < stop
        }
        return None if len(rows) == stop - start else rows

    @functools.cached_property
    def row_count(self) -> int:
        if self._row_basis is not None:
            return len(self._row_basis)
        return sum(typical(self.site.outputs[i].size) for i in self.outputs)

    @property
    def is_whole(self) -> bool:
        """Whether no row and no operator can be left out."""
        if self.used is None or not self.is_listable:
            return True
        every_row = all(self.rows(output) is None for output in self.outputs)
        return every_row and len(self.wanted) == self.entries

    def few_rows(self, position: int) -> Rows | None:
        """For an inner derivative's analysis: all that is read of one of the site's arguments."""
        rows = self.rows(position) if position < len(self.site.outputs) else None
        return None if rows is None or len(rows) >= _MOST_ROWS else list(rows.values())


def _in_a_row(found: Sequence[Terms], width: int) -> Used:
    none = np.zeros(0, np.int64)
    pieces, start = [Used(none, none, none, none, np.zeros(0))], 0
    for terms in found:
        flat = Terms(*(array.reshape(-1, array.shape[-1]) for array in terms))
        live = np.nonzero(flat.weight)
        weight, sample, output, first, last = (array[live] for array in flat)
        pieces.append(Used(live[0] + start, sample, output, first * width + last, weight))
        start += len(flat.weight)
    return Used(*map(np.concatenate, zip(*pieces, strict=True)))


def _basis_of(used: Used, entry: Array, key: Array) -> Basis:
    """Terms with different keys are separate uses, since the same combinations serve every key."""
    order = np.lexsort((entry, key, used.sample, used.use))
    if not order.size:
        return {}
    table = np.stack([used.use, used.sample, key, entry])[:, order]
    starts = np.flatnonzero(np.r_[True, (table[:, 1:] != table[:, :-1]).any(0)])
    table, weights = table[:, starts], np.add.reduceat(used.weight[order], starts)
    bounds = np.flatnonzero(np.r_[True, (table[:3, 1:] != table[:3, :-1]).any(0), True])
    lone = np.diff(bounds) == 1
    sums = {
        tuple(zip(table[3, start:stop].tolist(), weights[start:stop].tolist(), strict=True))
        for start, stop in zip(bounds[:-1][~lone], bounds[1:][~lone], strict=True)
    }
    rows: list[dict[int, Weight]] = [
        {k: 1} for k in np.unique(table[3, bounds[:-1][lone]]).tolist()
    ]
    return reduced(rows + [{k: exact(w) for k, w in terms if w} for terms in sorted(sums)])
