"""The choices that a staged graph offers: each point of differentiation, with its methods.

In a loss that holds a Laplacian by 50 inputs, under `grad` by the weights, there are two:

    the Laplacian    Taylor, stacked (52 vectors), adjoint (52), Taylor over reverse (102)
    the gradient     as written (2)
"""

from typing import NamedTuple

from jetfold._autodiff.staged import JACOBIAN
from jetfold._graph import Node, Nodes, ancestors
from jetfold._planner import limits, wide
from jetfold._planner.derivative import DERIVATIVE, is_block, may_change_mode, site_of
from jetfold._planner.methods import OFFERS, Method, Problem
from jetfold._planner.stacks import Rows
from jetfold._planner.uses.constants import Constants
from jetfold._planner.uses.demand import Demand

AS_WRITTEN = "as written"
_MOST_ANALYSED = 32
_MOST_VISITS = 30_000
"""Each analysis walks the graph, so a long loop of derivatives would take quadratic time."""


class Choice(NamedTuple):
    problem: Problem
    methods: list[Method]
    """By their estimates, the least first."""


def choices_of(outputs: Nodes, constants: Constants) -> list[Choice]:
    nodes = ancestors(outputs)
    staged = [x for x in nodes if x.op in (JACOBIAN, DERIVATIVE) and may_change_mode(x)]
    parts: dict[Node, dict[int, Node]] = {node: {} for node in staged}
    for part in (x for x in nodes if is_block(x) and x.args[0] in parts):
        parts[part.args[0]][part.params["index"]] = part
    affordable = len(staged) <= _MOST_ANALYSED or len(staged) * len(nodes) <= _MOST_VISITS
    if not affordable:
        limits.note(f"there are too many derivatives ({len(staged):,}) to follow their uses")
    demands: dict[Node, Demand] = {}

    def outer(node: Node, position: int) -> Rows | None:
        return demands[node].few_rows(position) if node in demands else None

    for node in reversed(staged):
        followed = outputs if affordable else None
        demands[node] = Demand.of(site_of(node), parts[node], followed, constants, outer)
    outermost = wide.outermost(nodes)
    problems = [
        Problem(node, demand, node in outermost, len(staged) == 1)
        for node in staged
        for demand in _divided(demands[node])
    ]
    return [Choice(problem, _methods(problem)) for problem in problems]


def _divided(demand: Demand) -> list[Demand]:
    """A gradient by many inputs is better off alone than beside a few second derivatives."""
    count = len(demand.site.variables)
    pairs = zip(demand.indices, demand.blocks, strict=True)
    first = [i for i, block in pairs if len(block.axes) == 1 and block.axes[0] < count]
    if len(first) in (0, len(demand.indices)):
        return [demand]
    alone, rest = demand.only(first), demand.only(sorted(set(demand.indices) - set(first)))
    extra = len(set(alone.coordinates).difference(rest.coordinates))
    if extra > max(alone.row_count, 2) and alone.is_listable:
        extra = min(extra, len(alone.wanted))
    return [rest, alone] if extra > max(alone.row_count, 2) else [demand]


def _methods(problem: Problem) -> list[Method]:
    node, methods = problem.node, []
    if node.op is JACOBIAN:
        tiled = node.params["tiled"] or (
            problem.outermost and wide.is_wide_jacobian(node, node.args)
        )
        methods.append(Method(AS_WRITTEN, 1 + wide.directions_of(node), None, tiled=tiled))
        if node.params["tiled"] and problem.demand.used is None:  # `chunk_size` may bind it
            return methods
    methods += [method for offer in OFFERS for method in offer(problem)]
    return sorted(methods, key=lambda method: method.vectors + method.overhead)
