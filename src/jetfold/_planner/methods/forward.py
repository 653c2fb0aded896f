"""Forward mode of any order: one Taylor pass, whose lanes are a basis of what is used.

For `u_t + u * u_x - ν * u_xx`, the wanted operators are ∂x and ∂t - ν ∂x², and the derivatives of
their polynomials add nothing new. So the variable (x, t) gets the jet

    [∂x] = (1, 0)      [∂x² - ∂t / ν] = (0, -1 / ν)

and three vectors pass through the network, the value included. A lane's first-order terms are its
seed, so a drift costs no vector of its own.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from jetfold import _primitives as p
from jetfold._autodiff.staged import JACOBIAN, through_unit_rows
from jetfold._graph import Node, Nodes, between, typical
from jetfold._planner import limits
from jetfold._planner.algebra.lanes import Lanes
from jetfold._planner.algebra.polynomials import Polynomial
from jetfold._planner.derivative import ALONG, OPERATORS, Site
from jetfold._planner.methods.method import Declined, Method, Problem
from jetfold._planner.stacks import combined
from jetfold._planner.taylor.jets import Jets
from jetfold._planner.taylor.layouts import Layout, Stacked, Tiled, Unrolled
from jetfold._planner.uses.demand import Demand
from jetfold._planner.uses.stand_in import stand_in
from jetfold._planner.wide import can_tile, is_wide

_MOST_UNROLLED = 12
"""Directions and products of them, together, that are worth a node each up to the second order."""
_MOST_UNROLLED_LANES = 20
"""Likewise for the lanes alone, at higher orders."""
_LONGEST_UNROLLED = 4000
"""Lanes times nodes."""
_FEW_ENTRIES = 256
_CLEAR = 8
"""With this many times as many lanes as rows, reverse mode is all but sure to win."""


def offer(problem: Problem) -> Iterator[Method]:
    demand, site = problem.demand, problem.demand.site
    name = "forward" if demand.order == 1 else "Taylor"
    lanes = functools.cache(lambda: lanes_for(site, demand.wanted))

    def method(how: str, layout: Callable[[Lanes], Layout], vectors: float) -> Method:
        build = lambda site: _blocks(demand, site, layout(lanes()))
        return Method(f"{name}, {how}", vectors, build, tiled=layout is Tiled)

    if not demand.is_listable:
        if demand.used is not None and demand.order > 1:
            limits.note("a derivative is read through too many terms for the Taylor pass")
        return
    if demand.used is None and demand.listed > _FEW_ENTRIES:  # they are listed only if it may win
        vectors = demand.listed / math.factorial(demand.order)
        if not _is_as_written(problem, demand.listed):
            yield method("stacked", Stacked, 1 + max(vectors, len(demand.coordinates)))
        return
    if demand.order == 1 and demand.read_alone > max(_FEW_ENTRIES, _CLEAR * demand.row_count):
        # Each entry of a gradient by a network's weights is a lane, and listing them takes seconds.
        yield method("stacked", Stacked, 1 + demand.read_alone)
        return
    count = len(lanes())
    if _suits_unrolling(problem, lanes()):
        yield method("unrolled", Unrolled, 1 + count)
    if _is_as_written(problem, count):
        return
    yield method("stacked", Stacked, 1 + count)
    wide = problem.outermost and len(site.axes) == 1 and is_wide(count, demand.path)
    if wide and Tiled.suits(lanes(), site.axes[0].size):
        yield method("tiled", Tiled, 1 + count)


def _is_as_written(problem: Problem, count: int) -> bool:
    node = problem.node
    return node.op is JACOBIAN and node.params["forward"] and count >= problem.demand.entries


def _suits_unrolling(problem: Problem, lanes: Lanes) -> bool:
    demand = problem.demand
    if lanes.order > 2:
        return len(lanes) <= _MOST_UNROLLED_LANES
    if demand.order == 1 and (problem.alone and demand.used is None):
        return False
    if demand.order == 1 and len(lanes) > demand.row_count + 4:
        return False
    products = sum(len(monomial) > 1 for lane in lanes.polynomials for monomial in lane)
    return lanes.degrees.count(1) + products <= _MOST_UNROLLED


def lanes_for(site: Site, wanted: Sequence[Polynomial]) -> Lanes:
    """A scaled lane may take a quarter of the exponent's range."""
    largest = min(torch.finfo(x.dtype).max for x in (*site.variables, *site.outputs))
    return Lanes(wanted, headroom=min(largest, 1e38) ** 0.25)


def jets_of(site: Site, outputs: Nodes, layout: Layout, curved: bool = False) -> Jets:
    """The pass from a site's variables to some nodes."""
    if isinstance(layout, Unrolled):
        if len(between(site.variables, outputs)) * len(layout.groups) > _LONGEST_UNROLLED:
            limits.note("a function is too long for a node for each lane")
            raise Declined
    elif isinstance(layout, Tiled) and not can_tile(site.variables, outputs):
        raise Declined
    seeds: dict[Node, list[Node | None]] = {x: [None] * len(layout.groups) for x in site.variables}
    for g, group in enumerate(layout.groups):
        lanes = [layout.lanes.polynomials[k] for k in group]
        linear = [{m[0]: float(w) for m, w in lane.items() if len(m) == 1} for lane in lanes]
        for axis, start in zip(site.axes, site.starts, strict=False):
            own = range(start, start + (0 if axis.op is OPERATORS else typical(axis.size)))
            rows = [{c - start: w for c, w in row.items() if c in own} for row in linear]
            if not any(rows):
                continue
            if axis.op is ALONG:
                x, seed = axis.args[0], layout.from_stack(combined(axis.args[1], rows))
            else:
                x, seed = axis, layout.constant(g, rows, axis.type, axis.size)
            seeds[x][g] = p.add_all([seeds[x][g], seed])
    return Jets(seeds, outputs, layout, curved)


def _blocks(demand: Demand, site: Site, layout: Layout) -> dict[int, Node]:
    jets = jets_of(site, [site.outputs[i] for i in demand.outputs], layout)

    def read(output: int, which: Sequence[int]) -> Node:
        return jets.read(site.outputs[output], [layout.lanes.wanted[k] for k in which])

    blocks = [
        stand_in(demand, index, functools.partial(read, block.output))
        for index, block in zip(demand.indices, demand.blocks, strict=True)
    ]
    if isinstance(layout, Tiled):
        blocks = through_unit_rows(blocks, site.variables[0])
    return dict(zip(demand.indices, blocks, strict=True))
