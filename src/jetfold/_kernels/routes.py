"""The contraction planner: how to run a labelled product as views around one `mm` or `bmm`.

A label is a *batch* label if both operands and the result have it, *contracted* if only the
operands have it, and otherwise *free*. A kernel wants each kind folded into a single axis, which is
a view only if the strides form a chain. The planner sees only sizes and strides, so eager calls
and compiled programs share it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Literal, NamedTuple

from jetfold._graph import asymptotic, typical

Labels = tuple[int, ...]

# Costs are in elements that a kernel streams through memory.
_COPY = 3  # read, fault in a page, write
_GATHER = 8  # a copy that changes the innermost axis cannot use whole cache lines
_BATCH_ITEM = 200  # the fixed cost of each matrix of a `bmm`
_MULTIPLIES_PER_LOSS = 256  # `bmm` runs further below the peak rate than one large `mm`


class Operand(NamedTuple):
    """One factor's labels and layout. No label repeats."""

    labels: Labels
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Fold(NamedTuple):
    """The kernel's operand is `operand.permute(permutation).reshape(shape)[.expand(expand)]`.

    `copies` says that the reshape, or BLAS itself, must copy. Make such an operand contiguous
    before expanding it, or BLAS copies it once for each matrix of the batch.
    """

    permutation: tuple[int, ...]
    shape: tuple[int, ...]
    copies: bool
    expand: tuple[int, ...] | None


@dataclass(frozen=True)
class Route:
    """`kernel(first, second).view(unfolded).permute(permutation)` has the result's labels."""

    swap: bool  # the kernel's first operand is `right`
    first: Fold
    second: Fold
    kernel: Literal["mm", "bmm"]
    product: tuple[int, ...]  # the shape of the kernel's contiguous output
    unfolded: tuple[int, ...]
    permutation: tuple[int, ...]

    @property
    def folds(self) -> bool:
        """Whether the whole contraction is one `mm` that copies nothing."""
        return self.kernel == "mm" and not self.first.copies and not self.second.copies


class _Grouping(NamedTuple):
    """The labels, outermost first, of each kernel axis. Labels of size 1 are left out."""

    batch: Labels
    rows: Labels
    inner: Labels
    columns: Labels
    swap: bool


def plan(
    left: Operand,
    right: Operand,
    result: Labels,
    *,
    follow_result: bool = False,
) -> Route:
    """The cheapest route for the contraction of `left` and `right` into the labels `result`.

    One `mm` without a copy wins whenever it exists. No route repeats an operand in memory along an
    axis that the operand lacks. Sizes and strides may be symbolic.

    Where it is free, the output's memory order follows the larger operand's, or with
    `follow_result` the order of `result`. A label of size 1 may occur in one place only.
    """
    sizes = dict.fromkeys(result, 1)
    sizes.update(zip(left.labels + right.labels, left.shape + right.shape, strict=True))
    candidates = []
    for grouping in _groupings(left, right, result, sizes, follow_result):
        route = _route(left, right, result, sizes, grouping)
        if route.folds:
            return route
        candidates.append(route)
    # `min` keeps the earliest of equals, which has the preferred orientation.
    return min(candidates, key=lambda route: _cost(left, right, route))


def _groupings(
    left: Operand, right: Operand, result: Labels, sizes: dict[int, int], follow_result: bool
) -> Iterator[_Grouping]:
    long = [label for label in result if sizes[label] != 1]
    batch = tuple(label for label in long if label in left.labels and label in right.labels)
    inner = tuple(label for label in left.labels if label not in result and sizes[label] != 1)
    left_free = _by_stride(left, tuple(label for label in long if label not in right.labels))
    right_free = _by_stride(right, tuple(label for label in long if label not in left.labels))

    splits = [(order, left_free, right_free) for order in _orders(left, right, batch)]
    if not batch:
        # Free axes that do not fold may become the batch, over which the other operand has stride
        # 0. That operand cannot also have a batch of its own: the two would not fold as a view.
        splits += [(rest, run, right_free) for rest, run in _runs(left, left_free)]
        splits += [(rest, left_free, run) for rest, run in _runs(right, right_free)]

    if follow_result:
        free = [label for label in long if label not in batch]
        swap = bool(free) and free[-1] in left_free and bool(right_free)
    else:
        swap = _prefers_swap(left, right, result, sizes, left_free, inner, right_free)
    for outer, rows, columns in splits:
        for order in _orders(left, right, inner):
            straight = _Grouping(outer, rows, order, columns, swap=False)
            swapped = _Grouping(outer, columns, order, rows, swap=True)
            # With a vector, both give the same layout, and `bmm` is faster with the vector first.
            flips = bool(rows) if outer and not (rows and columns) else swap
            yield from (swapped, straight) if flips else (straight, swapped)


def _stride(operand: Operand, label: int) -> int:
    return operand.strides[operand.labels.index(label)]


def _size(operand: Operand, label: int) -> int:
    return operand.shape[operand.labels.index(label)]


def _by_stride(operand: Operand, labels: Labels) -> Labels:
    """The only order in which `labels` can fold as a view of `operand`."""
    return tuple(sorted(labels, key=lambda label: -asymptotic(_stride(operand, label))))


def _orders(left: Operand, right: Operand, shared: Labels) -> list[Labels]:
    return list(dict.fromkeys([_by_stride(left, shared), _by_stride(right, shared)]))


def _chained(operand: Operand, outer: int, inner: int) -> bool:
    return _stride(operand, outer) == _stride(operand, inner) * _size(operand, inner)


def _runs(operand: Operand, free: Labels) -> Iterator[tuple[Labels, Labels]]:
    """Each longest run of `free` that folds, after the other labels, if there are any."""
    breaks = [i for i in range(1, len(free)) if not _chained(operand, free[i - 1], free[i])]
    if breaks:
        for start, stop in pairwise([0, *breaks, len(free)]):
            yield free[:start] + free[stop:], free[start:stop]
    if free and _stride(operand, free[-1]) == 0:
        # BLAS cannot read repeated rows, but a batch may have stride 0.
        yield free, ()


def _prefers_swap(
    left: Operand,
    right: Operand,
    result: Labels,
    sizes: dict[int, int],
    left_free: Labels,
    inner: Labels,
    right_free: Labels,
) -> bool:
    """Whether the output should hold `right`'s free axes outside `left`'s.

    The operand with a symbolic batch always counts as the larger.
    """
    if not left_free or not right_free:
        return False
    m, k, n = (
        asymptotic(prod(sizes[label] for label in group))
        for group in (left_free, inner, right_free)
    )
    if m == n or k >= max(m, n) or not inner:
        # As in a weight gradient, the output resembles neither operand.
        return result.index(right_free[0]) < result.index(left_free[0])
    larger, free = (left, left_free) if m > n else (right, right_free)
    innermost = min(asymptotic(_stride(larger, label)) for label in inner)
    free_is_outer = asymptotic(_stride(larger, free[-1])) > innermost
    return free_is_outer == (n > m)


def _route(
    left: Operand, right: Operand, result: Labels, sizes: dict[int, int], grouping: _Grouping
) -> Route:
    batch, rows, inner, columns, swap = grouping
    first, second = (right, left) if swap else (left, right)
    outer = (batch,) if batch else ()
    order = batch + rows + columns
    order += tuple(label for label in result if label not in order)
    return Route(
        swap=swap,
        first=_fold(first, (*outer, rows, inner), sizes),
        second=_fold(second, (*outer, inner, columns), sizes),
        kernel="bmm" if batch else "mm",
        product=tuple(prod(sizes[label] for label in group) for group in (*outer, rows, columns)),
        unfolded=tuple(sizes[label] for label in order),
        permutation=tuple(order.index(label) for label in result),
    )


def _fold(operand: Operand, groups: tuple[Labels, ...], sizes: dict[int, int]) -> Fold:
    full = tuple(prod(sizes[label] for label in group) for group in groups)
    groups = tuple(tuple(label for label in group if label in operand.labels) for group in groups)
    shape = tuple(prod(sizes[label] for label in group) for group in groups)
    axes = [operand.labels.index(label) for group in groups for label in group]
    units = [axis for axis, size in enumerate(operand.shape) if size == 1]
    is_view = all(_chained(operand, *pair) for group in groups for pair in pairwise(group))
    matrix = [
        (asymptotic(size), asymptotic(_stride(operand, group[-1])))
        for size, group in zip(shape[-2:], groups[-2:], strict=True)
        if group
    ]
    copies = 0 not in shape and not (is_view and _blas_reads(matrix))
    return Fold((*units, *axes), shape, copies, None if full == shape else full)


def _blas_reads(axes: list[tuple[int, int]]) -> bool:
    """Whether BLAS can address a matrix, given the (size, stride) of its axes longer than 1."""
    if len(axes) < 2:
        return all(stride > 0 for _, stride in axes)
    (rows, row_stride), (columns, column_stride) = axes
    return (column_stride == 1 and row_stride >= columns) or (
        row_stride == 1 and column_stride >= rows
    )


def _cost(left: Operand, right: Operand, route: Route) -> int:
    m, n = (typical(size) for size in route.product[-2:])
    k = typical(route.first.shape[-1])
    cost = m * k + k * n + m * n
    if route.kernel == "bmm":
        cost += _BATCH_ITEM + m * k * n // _MULTIPLIES_PER_LOSS
        cost *= typical(route.product[0])
    first, second = (right, left) if route.swap else (left, right)
    for operand, fold in (first, route.first), (second, route.second):
        if fold.copies:
            streams = operand.strides[fold.permutation[-1]] in (0, 1)
            cost += (_COPY if streams else _GATHER) * prod(map(typical, fold.shape))
    return cost
