"""How many points a tile holds."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from jetfold._graph import PART, Nodes, at_length, is_batched, owner, typical
from jetfold._schedule import order
from jetfold._targets import target_of


class Footprint(NamedTuple):
    """In bytes. The first three are for each point."""

    peak: float
    typical: float
    moved: float
    shared: float
    """What every tile reads or adds to, however short it is."""


class Footprints:
    """A graph's footprint at the sizes of each call. Sizes within half an octave share one."""

    def __init__(self, outputs: Nodes, extent: int) -> None:
        self.outputs, self.extent = outputs, extent
        self._found: dict[tuple[int, ...], Footprint] = {}

    def at(self, sizes: Sequence[int]) -> Footprint:
        scale = tuple([(size * size).bit_length() for size in sizes])
        if scale not in self._found:
            measure = functools.partial(at_length, length=None, sizes=sizes) if sizes else typical
            self._found[scale] = footprint(self.outputs, self.extent, measure)
        return self._found[scale]


def footprint(outputs: Nodes, extent: int, measure: Callable[[int], int] = typical) -> Footprint:
    steps = order.schedule(outputs)

    def weigh(size: int) -> float:
        return measure(size) / measure(extent) if is_batched(size) else 0

    # Results go to main memory whatever the tile, and per-sample gradients are mostly results.
    returned = {owner(node) for node in outputs}
    returned.update(x for x in steps if x.op is PART and x.args[0].op.barrier)  # a loop's stacks
    sizes = sorted(weigh(order.allocation(node)) for node in steps if node not in returned)
    moved, total, median = sum(sizes), 0.0, 0.0
    for median in sizes:  # by volume, so that one odd value does not shrink every tile
        total += median
        if total >= moved / 2:
            break
    shared = sum(
        measure(order.nbytes(owner(x).type))
        for node in steps
        if not node.op.view and any(arg.batched for arg in node.args)
        for x in (node, *node.args)
        if not owner(x).batched and not x.batched
    )
    peak = order.peak(steps, outputs, weigh)
    return Footprint(max(peak, 1), max(median, 1), max(moved, 1), shared)


def longest(footprint: Footprint, device: torch.device, budget: int) -> int:
    """The length of the fastest tile that fits the budget. `Tiles` explains the three bounds."""
    best = target_of(device).tiles
    fastest = best.typical_value / footprint.typical
    amortised = best.moved_per_shared * footprint.shared / footprint.moved
    fitting = min(budget // best.share, best.working_set) / footprint.peak
    return max(int(min(max(fastest, amortised), fitting)), 1)


def tiles(count: int, longest: int, equal: bool = False, overlapping: bool = False) -> list[range]:
    """Runs of points that cover `count`.

    With `equal`, all are as long as the first, or else all but a short last one. Only with
    `overlapping` may the last one instead repeat some points.
    """
    number = -(-count // longest)
    if equal:
        number = next((k for k in range(number, 2 * number) if count % k == 0), number)
    length = count // number if equal and not overlapping else -(-count // number)
    last = count - length if equal and overlapping else count
    return [range(min(i, last), min(i + length, count)) for i in range(0, count, length)]
