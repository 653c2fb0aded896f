"""Choosing how the staged transforms of a graph are carried out.

A strategy gives each Jacobian and Hessian a method. The planner builds the whole graph for each
strategy, so that work shared between derivatives counts once, and takes the cheapest.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jetfold._autodiff.staged import JACOBIAN, literal
from jetfold._graph import Graph, Node, Nodes, ancestors
from jetfold._planner import derivative, pairing
from jetfold._planner.derivative import HESSIAN, Method
from jetfold._planner.expansion import expand_all
from jetfold._planner.methods.taylor import active_path, is_singular
from jetfold._planner.uses.analysis import Rows, uses
from jetfold._planner.uses.combinations import Basis, basis_of, units
from jetfold._planner.uses.constants import Constants
from jetfold._planner.uses.terms import Terms
from jetfold._primitives import VARIABLE
from jetfold._rewrites.markers import drop_variables
from jetfold._rewrites.sinking import sink_into_loops
from jetfold._targets.cost import node_cost

_MOST_LANES = 12
"""Directions and combinations, together, that are worth a node each."""
_MOST_VECTORS = 20_000
_MOST_ROWS = 256
_LONE_MARGIN = 1.6
_LONGEST_UNROLLED = 4000
"""Lanes times nodes: beyond it, planning would cost more than it could save."""


class Candidate(NamedTuple):
    name: str
    outputs: list[Node]
    cost: float
    checked: bool
    """It departs from the nesting as written across a singular operation."""


class Plan(NamedTuple):
    candidates: list[Candidate]
    """The cheapest is first."""
    assumed: list[Node]
    """The inputs whose values it took for constants."""


class _TooLong(Exception):
    pass


def as_written(outputs: Nodes) -> list[Node]:
    return _candidate("as written", outputs, {}).outputs


def plan(staged: Graph, given: Mapping[Node, torch.Tensor] | None = None) -> Plan:
    """`given` holds the inputs that may be taken for constants, if that gives a cheaper plan."""
    written = _candidate("as written", staged.outputs, {})
    if not any(x.op is JACOBIAN for x in ancestors(staged.outputs)):
        return Plan([written], [])
    nested = pairing.batch_uses(staged.outputs)
    paired, singular = pairing.pair_through(pairing.pair_up(nested))
    constants = Constants({})
    demands = [_demands(outputs, constants) for outputs in (paired, nested)]
    if given:
        assuming = Constants(given)
        fewer = [_demands(outputs, assuming) for outputs in (paired, nested)]
        if assuming.read and sum(d.vectors for d in fewer[0]) < sum(d.vectors for d in demands[0]):
            demands, constants = fewer, assuming

    candidates = [written]
    tried: list[dict[Node, Method]] = [{}]
    for name, outputs, methods in _strategies(paired, nested, *demands):
        if methods is not None and methods not in tried:
            tried.append(methods)
            with contextlib.suppress(_TooLong):
                candidates.append(
                    _candidate(name, outputs, methods, singular and outputs is paired)
                )
    # A lone Jacobian in the other mode comes out transposed, so that has to gain clearly.
    margin = _LONE_MARGIN if len(demands[1]) == 1 and demands[1][0].is_whole else 1
    candidates.sort(key=lambda candidate: candidate.cost * (1 if candidate is written else margin))
    return Plan(candidates, [] if candidates[0] is written else list(constants.read))


def _candidate(
    name: str, outputs: Nodes, methods: Mapping[Node, Method], singular: bool = False
) -> Candidate:
    def expand(node: Node, args: list[Any]) -> list[Node]:
        nonlocal singular
        if node in methods:
            ys, xs = derivative.split(node, args)
            path, active = active_path(xs, ys)
            method = methods[node]
            if (
                method.unrolled
                and len(path) * (len(method.directions) + len(method.second)) > _LONGEST_UNROLLED
            ):
                raise _TooLong
            singular = singular or any(is_singular(x, active) for x in path)
            return derivative.expand(node, args, method)
        return literal(node, args)

    results = sink_into_loops(drop_variables(expand_all(outputs, expand)))
    return Candidate(name, results, sum(map(node_cost, ancestors(results))), singular)


class _Demand:
    """What the program reads of one derivative. A basis that is too long to list is `None`."""

    def __init__(self, node: Node, used: list[Terms] | None) -> None:
        self.node, self.used, self.order = node, used, 2 if node.op is HESSIAN else 1
        self.outputs, self.variables = derivative.split(node, node.args)
        self.n, self.m = (sum(x.size for x in xs) for xs in (self.variables, self.outputs))
        self.site = tuple(map(_point, self.variables))

    @functools.cached_property
    def columns(self) -> Basis | None:
        """Combinations of a Jacobian's inputs."""
        if self.used is None:
            return _all(self.n)
        return basis_of(self.used, lambda t: (t.first, t.output))

    @functools.cached_property
    def rows(self) -> Basis | None:
        """Combinations of the entries of each output."""
        if self.used is None:
            return _all(self.m)
        ends = np.cumsum([y.size for y in self.outputs])

        def entry_and_key(t: Terms) -> tuple[Any, Any]:
            block = ends.searchsorted(t.output, "right")
            return t.output, (t.first * self.n + t.second) * len(ends) + block

        return basis_of(self.used, entry_and_key)

    def rows_of(self, position: int) -> Rows | None:
        """`rows` for one argument, if that is an output and they are fewer than its entries."""
        if self.used is None or position >= len(self.outputs) or self.rows is None:
            return None
        start, size = sum(y.size for y in self.outputs[:position]), self.outputs[position].size
        rows = [
            {entry - start: weight for entry, weight in row.items()}
            for pivot, row in self.rows.items()
            if start <= pivot < start + size
        ]
        return rows if len(rows) < min(size, _MOST_ROWS) else None

    @property
    def is_whole(self) -> bool:
        """Whether no row or column of a Jacobian can be left out."""
        sides = ((self.rows, self.m), (self.columns, self.n))
        return self.used is None or all(basis is None or len(basis) == n for basis, n in sides)

    @property
    def vectors(self) -> int:
        bases = [self.columns, self.rows] if self.order == 1 else [_pairs([self])]
        return min(_MOST_VECTORS if basis is None else len(basis) for basis in bases)

    def inputs(self) -> Sequence[int]:
        """The entries of the variables that any use involves."""
        if self.used is None:
            return range(self.n)
        found = [a[t.weight != 0] for t in self.used for a in (t.first, t.second)[: self.order]]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *found])).tolist()  # type: ignore[no-any-return]


def _point(x: Node) -> Node:
    while x.op is VARIABLE:
        x = x.args[0]
    return x


def _all(size: int) -> Basis | None:
    return units(range(size)) if size <= _MOST_VECTORS else None


def _pairs(hessians: Sequence[_Demand]) -> Basis | None:
    """Combinations of second derivatives, each symmetric pair counted once."""
    n = hessians[0].n
    if any(demand.used is None for demand in hessians):
        return units([i * n + j for i in range(n) for j in range(i, n)]) if n <= 100 else None
    used = [terms for demand in hessians for terms in demand.used or ()]
    return basis_of(
        used,
        lambda t: (np.minimum(t.first, t.second) * n + np.maximum(t.first, t.second), t.output),
    )


def _demands(outputs: Nodes, constants: Constants) -> list[_Demand]:
    nodes = ancestors(outputs)
    staged = [x for x in nodes if x.op is HESSIAN or (x.op is JACOBIAN and derivative.is_free(x))]
    live = set(nodes)
    # Each analysis walks the graph, so a long loop of derivatives would take quadratic time.
    affordable = len(staged) <= 32 or len(staged) * len(nodes) <= 30_000
    demands: dict[Node, _Demand] = {}
    outer = lambda node, position: demands[node].rows_of(position) if node in demands else None
    for node in reversed(staged):
        blocks = {part: make for part, make in derivative.entries(node).items() if part in live}
        used = uses(blocks, len(node.parts), outputs, constants, outer) if affordable else None
        demands[node] = _Demand(node, used)
    return [demands[node] for node in staged]


def _strategies(
    paired: Nodes, nested: Nodes, of_paired: list[_Demand], of_nested: list[_Demand]
) -> Iterator[tuple[str, Nodes, dict[Node, Method] | None]]:
    if any(demand.order == 2 for demand in of_paired):
        yield "Taylor, unrolled", paired, _methods(of_paired, "taylor", unrolled=True)
        yield "Taylor, stacked", paired, _methods(of_paired, "taylor", unrolled=False)
        yield "adjoint", paired, _methods(of_paired, "adjoint", unrolled=False)
    if len(of_nested) > 1 or any(demand.used is not None for demand in of_nested):
        yield (
            "forward at every level, unrolled",
            nested,
            _methods(of_nested, "taylor", unrolled=True),
        )
    yield "the narrower mode at each level", nested, _methods(of_nested, "taylor", unrolled=False)


def _methods(demands: list[_Demand], second: str, unrolled: bool) -> dict[Node, Method] | None:
    """Derivatives at one point get the same directions, so that their propagations merge."""
    sites: dict[Any, list[_Demand]] = {}
    for demand in demands:
        sites.setdefault(demand.site, []).append(demand)
    methods = {}
    for site in sites.values():
        hessians = [demand for demand in site if demand.order == 2]
        if not hessians:
            for demand in site:
                if (method := _first_order(demand, unrolled)) is not None:
                    methods[demand.node] = method
            continue
        if any(demand.used is None and demand.n > 2048 for demand in hessians):
            return None  # as written, so many directions are tiled
        # A wide Jacobian beside a narrow Hessian is better off alone.
        needed = {entry for demand in hessians for entry in demand.inputs()}
        sharing = [d for d in site if d.order == 2 or len(d.inputs()) <= len(needed) + max(d.m, 2)]
        directions = units(sorted(needed.union(*(demand.inputs() for demand in sharing))))
        pairs = _pairs(hessians) if second == "taylor" else {}
        if pairs is None:
            return None
        fits = unrolled and len(directions) + sum(map(len, pairs.values())) <= _MOST_LANES
        for demand in site:
            if demand not in sharing:
                method = _first_order(demand, unrolled)
            elif demand.order == 1:
                method = Method("forward", fits, directions, {})
            elif second == "taylor":
                method = Method("taylor", fits, directions, pairs)
            elif demand.rows is None or _has_complex(demand):
                return None
            else:
                method = Method("adjoint", False, directions, demand.rows)
            if method is not None:
                methods[demand.node] = method
    return None if unrolled and not any(method.unrolled for method in methods.values()) else methods


def _first_order(demand: _Demand, unrolled: bool) -> Method | None:
    """`None` leaves the Jacobian as written."""
    forward = demand.node.params["forward"]
    if demand.used is None and demand.node.params["tiled"]:
        return None
    n, m = (
        size if demand.used is None else len(getattr(demand, side))
        for size, side in ((demand.n, "columns"), (demand.m, "rows"))
    )
    if unrolled and n <= min(m + 4, _MOST_LANES) and demand.columns is not None:
        return Method("forward", True, demand.columns, {})
    if n < m or (n == m and forward):
        changed = not forward or n < demand.n
        return (
            Method("forward", False, demand.columns, {})
            if changed and demand.columns is not None
            else None
        )
    changed = forward or m < demand.m
    return (
        Method("reverse", False, demand.rows, {}) if changed and demand.rows is not None else None
    )


def _has_complex(demand: _Demand) -> bool:
    path = active_path(demand.variables, demand.outputs)[0]
    return any(type.dtype.is_complex for node in path for type in node.parts or (node.type,))
