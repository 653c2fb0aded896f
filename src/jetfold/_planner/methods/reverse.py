"""Reverse mode for the last order: one pullback for each row, under a Taylor pass for the rest.

The gradient of a Laplacian by n inputs has the operators ∂ᵢΔ. As lanes, they would need every
∂ᵢ∂ⱼ, which is n²/2 vectors. But ∂ᵢ Δu = (Δ ∇u)ᵢ, and a Laplacian of the pullback takes 2 (n + 2).
For a first derivative, no Taylor pass is left, and this is plain reverse mode.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.reverse import pull
from jetfold._autodiff.staged import JACOBIAN
from jetfold._graph import Node, Nodes, Shape
from jetfold._planner.algebra.elimination import Weight
from jetfold._planner.algebra.polynomials import Polynomial, without
from jetfold._planner.derivative import Site
from jetfold._planner.methods.forward import jets_of, lanes_for
from jetfold._planner.methods.method import Method, Problem
from jetfold._planner.stacks import as_matrix, combined, placed
from jetfold._planner.taylor.layouts import Layout, Stacked, Unrolled
from jetfold._planner.uses.demand import Demand
from jetfold._planner.uses.stand_in import stand_in

_MOST_UNROLLED = 4
_MOST_WHOLE = 1 << 13
"""Entries of a whole tensor. Listing more takes longer than the planning that follows."""


def offer(problem: Problem) -> Iterator[Method]:
    demand, site, node = problem.demand, problem.demand.site, problem.node
    count, rows = len(site.variables), demand.row_count
    if demand.order == 1 and all(block.axes[0] < count for block in demand.blocks):
        every = sum(y.size for y in site.outputs)
        if node.op is not JACOBIAN or node.params["forward"] or rows < every:
            yield Method("reverse", 1 + rows, functools.partial(_gradients, demand))
        return
    # The adjoint method does better for a Hessian's own entries, unless they lie in a few rows.
    plain = demand.order == 2 and all(k < count for block in demand.blocks for k in block.axes)
    if not demand.is_listable or (plain and demand.used is None):
        return
    if demand.used is None and demand.listed > _MOST_WHOLE:
        return
    met = Counter(c for polynomial in demand.wanted for c in set().union(*polynomial))
    size = site.starts[count]
    peeled = [_peeled(x, lambda c: (c >= size, met[c], c)) for x in demand.wanted]
    if all(c < size for terms in peeled for c in terms):
        rest = {
            _key(q): q for terms in peeled for whole in terms.values() if (q := _varying(whole))
        }
        lanes = lanes_for(site, list(rest.values()))
        layout = Unrolled(lanes) if len(lanes) <= _MOST_UNROLLED else Stacked(lanes)
        build = functools.partial(_over_gradients, demand, peeled, list(rest), layout)
        vectors = (1 + len(lanes)) * (1 + rows)
        if not plain or vectors <= 1 + len(demand.coordinates) + rows:
            yield Method("Taylor over reverse", vectors, build)


def for_each_row(
    demand: Demand, site: Site, output: int, f: Callable[[Node], Nodes], tails: Sequence[Shape]
) -> list[Node]:
    """Stand-ins that have an output's axes first, from a linear function of its cotangent."""
    y, rows = site.outputs[output], demand.rows(output)
    if rows is None:
        seeds = p.BASIS(size=y.size, dtype=y.dtype, device=y.device)
    elif rows:
        seeds = as_matrix(list(rows.values()), y.size, y.type)
    else:
        return [p.zeros(y.type.with_shape(y.shape + tail)) for tail in tails]
    seeds = p.reshape(seeds, (seeds.shape[0], *y.shape))
    if y.size == 1:
        stacks = [p.unsqueeze(x, 0) for x in f(p.full(1, y.type))]
    elif seeds.shape[0] == 1:
        stacks = [p.unsqueeze(x, 0) for x in f(p.select(seeds, 0, 0))]
    else:
        stacks = vmapped(lambda cotangent: list(f(cotangent)), [seeds], [True], seeds.shape[0])
    if rows is not None:
        stacks = [placed(x, {pivot: k for k, pivot in enumerate(rows)}, y.size) for x in stacks]
    return [p.reshape(x, y.shape + tail) for x, tail in zip(stacks, tails, strict=True)]


def _jacobian(demand: Demand, site: Site, output: int) -> list[Node]:
    """One output's block for each variable."""

    def gradients(cotangent: Node) -> list[Node]:
        pulled = pull([site.outputs[output]], [cotangent], site.variables)
        return [p.or_zeros(g, x.type) for g, x in zip(pulled, site.variables, strict=True)]

    return for_each_row(demand, site, output, gradients, [x.shape for x in site.variables])


def _gradients(demand: Demand, site: Site) -> dict[int, Node]:
    found = {output: _jacobian(demand, site, output) for output in demand.outputs}
    pairs = zip(demand.indices, demand.blocks, strict=True)
    return {index: found[block.output][block.axes[0]] for index, block in pairs}


def _peeled(
    polynomial: Polynomial, rank: Callable[[int], tuple[int, ...]]
) -> dict[int, Polynomial]:
    """The q of p = Σ ξ_c q[c], by one factor for all monomials if they have one in common.

    It is the rarest coordinate, so that a Hessian's row ξ₃ξᵢ leaves the same ξ₃ for every i.
    """
    common = set.intersection(*map(set, polynomial)) if polynomial else set()
    terms: dict[int, Polynomial] = {}
    for monomial, weight in polynomial.items():
        c = min(common or monomial, key=rank)
        terms.setdefault(c, {})[without(monomial, c)] = weight
    return terms


_Key = frozenset[tuple[tuple[int, ...], Weight]]


def _key(polynomial: Polynomial) -> _Key:
    return frozenset(polynomial.items())


def _varying(polynomial: Polynomial) -> Polynomial:
    return {monomial: weight for monomial, weight in polynomial.items() if monomial}


def _over_gradients(
    demand: Demand,
    peeled: Sequence[dict[int, Polynomial]],
    rest: Sequence[_Key],
    layout: Layout,
    site: Site,
) -> dict[int, Node]:
    size, gradients = site.starts[len(site.variables)], {}
    for output in demand.outputs:
        y = site.outputs[output]
        blocks = [p.like(x, y) for x in _jacobian(demand, site, output)]
        gradients[output] = p.concat([p.reshape(x, (*y.shape, -1)) for x in blocks], -1)
    jets = jets_of(site, list(gradients.values()), layout)
    place = {key: k for k, key in enumerate(rest)}

    def read(output: int, which: Sequence[int]) -> Node:
        """Each is a sum of entries of the gradient, and of the operators q applied to it."""
        gradient, terms = gradients[output], [peeled[k] for k in which]
        constant = [{c: float(q[()]) for c, q in own.items() if () in q} for own in terms]
        varying = [
            {place[_key(v)] * size + c: 1.0 for c, q in own.items() if (v := _varying(q))}
            for own in terms
        ]
        sums = [combined(gradient, constant, -1)] if any(constant) or not any(varying) else []
        if any(varying):
            applied = p.swap(jets.read(gradient, layout.lanes.wanted))
            sums.append(combined(p.reshape(applied, (*gradient.shape[:-1], -1)), varying, -1))
        return sum(sums[1:], sums[0])

    return {
        index: stand_in(demand, index, functools.partial(read, block.output))
        for index, block in zip(demand.indices, demand.blocks, strict=True)
    }
