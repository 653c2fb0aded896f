"""The adjoint method: a Hessian from one forward pass of tangents and one reverse pass of adjoints.

    H[i, j] = Σ over nonlinear nodes of ⟨the node's adjoint, D²f[xᵢ, xⱼ]⟩

For u = w · tanh(W x), the one nonlinear node has the adjoint w and the tangents W[:, i], so
H = Wᵀ diag(w tanh″) W. With n inputs and m outputs, that sends 1 + n + m vectors through a layer.
"""

import functools
from collections.abc import Iterator

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import tangents_of
from jetfold._autodiff.reverse import pull
from jetfold._graph import PART, Node, Nodes, Tangents, between, leaf, source, substitute, typical
from jetfold._planner import limits
from jetfold._planner.algebra.lanes import Lanes
from jetfold._planner.derivative import Site
from jetfold._planner.methods.forward import jets_of
from jetfold._planner.methods.method import Declined, Method, Problem
from jetfold._planner.methods.reverse import for_each_row
from jetfold._planner.stacks import Rows, combined
from jetfold._planner.taylor.curvature import Curvature, is_affine, results_of
from jetfold._planner.taylor.jets import Jets
from jetfold._planner.taylor.layouts import Stacked
from jetfold._planner.uses.demand import Demand
from jetfold._targets import target_of

_MOST_DIRECTIONS = 2048


def offer(problem: Problem) -> Iterator[Method]:
    demand, site = problem.demand, problem.demand.site
    if demand.order != 2 or any(site.order(block) > len(block.axes) for block in demand.blocks):
        return
    if (n := len(demand.coordinates)) > _MOST_DIRECTIONS:
        if demand.used is None:
            limits.note(f"the adjoint method takes at most {_MOST_DIRECTIONS:,} directions")
        return
    second = demand.only([i for i in demand.indices if site.order(site.blocks[i]) == 2])
    # Each nonlinear entry adds to all of an n × n matrix, for each row.
    per_entry = target_of(site.variables[0].device).costs.per_entry
    nodes = [x for x in demand.path if not x.op.view]
    vector = sum(
        typical(x.op.flops(x) if x.op.flops else 0) + per_entry * typical(x.size) for x in nodes
    )
    curved = sum(typical(x.size) for x in nodes if x.op.flops is None and not is_affine(x))
    overhead = second.row_count * n * (2 * n + per_entry) * curved / max(vector, 1)
    build = functools.partial(_blocks, demand, second)
    if n:
        yield Method("adjoint", 1 + n + second.row_count, build, overhead)


def _blocks(demand: Demand, second: Demand, site: Site) -> dict[int, Node]:
    outputs = [site.outputs[i] for i in demand.outputs]
    path = between(site.variables, outputs)
    if any(type.dtype.is_complex for node in path for type in node.parts or (node.type,)):
        raise Declined
    lane = {c: k for k, c in enumerate(demand.coordinates)}
    jets = jets_of(site, outputs, Stacked(Lanes([{(c,): 1} for c in lane])), curved=True)

    @functools.cache
    def rows(axis: int) -> Rows:
        operators = (site.operator(axis, entry) for entry in range(site.axes[axis].size))
        return [{lane[c]: float(w) for (c,), w in own.items() if c in lane} for own in operators]

    @functools.cache
    def hessian(output: int) -> Node:
        each = lambda cotangent: [_hessian(jets, site.outputs[output], cotangent, len(lane))]
        return for_each_row(second, site, output, each, [(len(lane), len(lane))])[0]

    found = {}
    for index, block in zip(demand.indices, demand.blocks, strict=True):
        if len(block.axes) == 1:
            value = jets.read(site.outputs[block.output], rows(block.axes[0]))
        else:
            value = combined(hessian(block.output), rows(block.axes[0]), -2)
            value = combined(value, rows(block.axes[1]), -1)
        found[index] = p.reshape(value, site.shape(block))
    return found


def _hessian(jets: Jets, output: Node, cotangent: Node, size: int) -> Node:
    """The second derivatives of ⟨cotangent, output⟩ along the stacked directions of `jets`."""
    # Second-order parts travel linearly. A probe marks where each node adds its own, and
    # transposing gives the adjoint of every probe.
    carried: dict[Node, Node | None] = {}
    probes: dict[Node, list[Node]] = {}
    for node in (x for x in jets.path if x.op is not PART):
        source.line = node.line
        slopes, results = jets.slopes.get(node), results_of(node)
        if slopes is None:
            values = tangents_of(node, [carried.get(arg) for arg in node.args])
        else:
            value = carried.get(slopes.root)
            values = [None if value is None or slopes.first is None else value * slopes.first]
        if not is_affine(node) if slopes is None else slopes.second is not None:
            probes[node] = [leaf(x.type) for x in results]
            values = [p.add_all(pair) for pair in zip(values, probes[node], strict=True)]
        carried.update(zip(results, values, strict=True))

    flat = [probe for own in probes.values() for probe in own]
    adjoints = dict(zip(flat, _transposed([carried.get(output)], [cotangent], flat), strict=True))
    terms = []
    for node, own in reversed(probes.items()):
        source.line = node.line
        if any(adjoints[probe] is not None for probe in own):
            terms += _terms(jets, node, [adjoints[probe] for probe in own], size)
    total = p.add_all(p.like(term, output) for term in terms)
    return p.or_zeros(total, output.type.with_shape((size, size)))


def _terms(jets: Jets, node: Node, adjoints: Tangents, size: int) -> list[Node]:
    if (slopes := jets.slopes.get(node)) is not None:
        (tangents,), (adjoint,) = jets[slopes.root], adjoints
        if tangents is None or adjoint is None or slopes.second is None:
            return []
        return [_gram(tangents * (adjoint * slopes.second), tangents)]

    stacks = [jets[arg][0] for arg in node.args]
    others = [None if t is None else leaf(x.type) for x, t in zip(node.args, stacks, strict=True)]

    def local(*tangents: Node | None) -> list[Node | None]:
        bends = Curvature(node, [t is not None for t in stacks])(others, tangents)
        return _transposed(bends, adjoints, [x for x in others if x is not None])

    products = vmapped(local, stacks, [True] * len(stacks), size)
    pairs = zip(products, [stack for stack in stacks if stack is not None], strict=True)
    return [_gram(product, stack) for product, stack in pairs if product is not None]


def _gram(a: Node, b: Node) -> Node:
    rest = list(range(a.ndim - 1))
    return p.contract(a, ["i", *rest], b, ["j", *rest], "ij")


def _transposed(outputs: Tangents, cotangents: Tangents, inputs: Nodes) -> list[Node | None]:
    """The transpose of a linear map on leaves, as its pullback at zero.

    A JVP may hold tangents in both operands of one product, as that of `cdist` does. Its pullback
    then reads the leaves, which have no values.
    """
    pulled = pull(outputs, cotangents, inputs)
    at_zero = {x: p.zeros(x.type) for x in inputs}
    found = iter(substitute([x for x in pulled if x is not None], at_zero))
    return [None if x is None else next(found) for x in pulled]
