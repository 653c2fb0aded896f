"""Symmetric functions of eigenvalues or singular values, where those tie.

With M the change of a symmetric matrix in its own eigenbasis, the eigenvalues move to

    λᵢ + Mᵢᵢ + Σⱼ |Mᵢⱼ|² / (λᵢ - λⱼ) + …                                    (j ≠ i)

Each quotient is infinite at a tie. But in a function y(λ) with the gradient g, those of a pair add
up to wᵢⱼ |Mᵢⱼ|², where wᵢⱼ = (gᵢ - gⱼ) / (λᵢ - λⱼ). If y is symmetric in the pair, w has the limit
(Hᵢᵢ + Hⱼⱼ) / 2 - Hᵢⱼ, with H the Hessian of y. For Σ λ² it is 2. So y is computed from values whose
rules leave the tied pairs out, and it gains the term w |M|² for each of them.

Symmetry is judged from g and H when the program runs, so it does not matter how y is spelt. A tied
pair that fails the test has a second derivative of NaN. So has the third derivative at any tie.
"""

from typing import NamedTuple, Protocol

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import push
from jetfold._autodiff.reverse import pull
from jetfold._graph import (
    Kept,
    Node,
    Nodes,
    Primitive,
    Shape,
    ancestors,
    between,
    consumers,
    leaf,
    substitute,
)
from jetfold._limits import regions, ties
from jetfold._limits.decompositions import DECOMPOSITIONS
from jetfold._limits.parting import joined, parted
from jetfold._limits.probes import probe
from jetfold._limits.quotients import needs_limit, quotients_at
from jetfold._limits.squares import is_kink
from jetfold._rewrites.vanishing import CHANGE, undefined_from

_MOST_RESULTS = 8
"""Of a function, for each matrix. Every result costs a Hessian by the values."""
_LONGEST_FUNCTION = 300


class Coupling(NamedTuple):
    """The term Σⱼ squaresᵢⱼ / (λᵢ + sign · λⱼ) of each value's expansion, over some pairs."""

    sign: int
    squares: Node
    """Symmetric."""
    pairs: Node


class Spectrum(Protocol):
    """What else this rewrite needs of a decomposition. `fixed` is that of the detached matrix."""

    ascending: bool

    def is_near(self, whole: Node, order: int) -> Node:
        """For each matrix, whether a pair of any coupling may need its limit."""

    def expansion(self, fixed: Node, change: Node) -> tuple[Node, list[Coupling]]:
        """The values' terms of the first and the second order in a change of the matrix.

        The couplings are in the order of the decomposition's masks.
        """


SPECTRA: dict[Primitive, Spectrum] = {}


def smooth_spectrum(outputs: Nodes, whole: Node, order: int, is_last: bool) -> list[Node]:
    """Treats one decomposition, whose values are differentiated `order` times.

    If `is_last`, nothing can differentiate them more often than that.
    """
    spectrum, rules, (matrix,) = SPECTRA[whole.op], DECOMPOSITIONS[whole.op], whole.args
    values = whole[rules.part]
    found = _functions(outputs, values)
    if not found.results:
        return list(outputs)
    fixed = whole.op(p.DETACH(matrix), **whole.params)
    start, change = fixed[rules.part], CHANGE(matrix)
    shift, couplings = spectrum.expansion(fixed, change)
    point = joined(start)
    if found.kinked:
        point = parted(point, spectrum.ascending)
    slopes = [_slopes(y, values, point) for y in found.results.values()]
    quotients = [
        [quotients_at(start, point, c.sign, *own, order) for own in slopes] for c in couplings
    ]

    # Up to the second order the expansion is exact, and cheaper than the rules of the vectors.
    expanded = is_last and order == 2
    left_out = [
        c.pairs if expanded else c.pairs & needs_limit(own)
        for c, own in zip(couplings, quotients, strict=True)
    ]
    moved = start + shift
    if not expanded:
        moved = rules.uncoupled(matrix, fixed.unpack(), left_out)[rules.part]
    plain = substitute(list(found.results.values()), {values: moved})
    moves, replacements = probe(change), {}
    for i, (node, y) in enumerate(zip(found.results, plain, strict=True)):
        terms, unknown = [], []
        for coupling, pairs, own in zip(couplings, left_out, quotients, strict=True):
            weights = p.where(pairs & own[i].known, own[i].value, 0)
            terms.append(p.sum_(weights * coupling.squares, (-2, -1)) * 0.5)
            unknown.append(ties.any_of(pairs & ~own[i].known, (-2, -1)))
        terms += [undefined_from(2, moves, mask) for mask in unknown]
        if not expanded:
            shape = terms[0].shape
            masks = [
                ties.any_of(p.broadcast(x, start.shape + x.shape[-1:]), (-2, -1)) for x in left_out
            ]
            terms += [p.broadcast(undefined_from(3, moves, mask), shape) for mask in masks]
        replacements[node] = found.restore(node, y + p.like(sum(terms[1:], terms[0]), y))
    return substitute(outputs, replacements)


def _slopes(y: Node, values: Node, point: Node) -> tuple[Node, Node]:
    """The gradient and the Hessian of each result, matrix by matrix, at other values."""
    x, count = leaf(values.type), values.shape[-1]
    inside = {values, *between([values], [y])}
    others = {z: z for node in inside for z in node.args if z not in inside}
    y = regions.elsewhere(y, {**others, values: x})

    def along(tangent: Node, results: Node) -> Node:
        (pushed,) = push([results], {x: p.broadcast(tangent, x.shape)})
        return p.or_zeros(pushed, results.type)

    def by_each_value(results: Node) -> Node:
        basis = p.BASIS(size=count, dtype=x.dtype, device=x.device)
        return p.move(vmapped(lambda t: along(t, results), [basis], [True], count), 0, -1)

    gradients = []
    for row in p.unbind(y):
        (gradient,) = pull([row], [p.full(1, row.type)], [x])
        gradients.append(p.or_zeros(gradient, x.type))
    reverse, forward = p.stack(gradients), p.like(by_each_value(y), x)
    # A `where` hides an infinite slope from forward mode only, and a `relu` from reverse mode only.
    gradient = p.where(ties.is_finite(reverse), reverse, forward)
    gradient, hessian = substitute([gradient, by_each_value(reverse)], {x: point})
    return gradient, hessian


class _Functions(NamedTuple):
    """The last small nodes that are functions of one matrix's values at a time."""

    results: dict[Node, Node]
    """For each, its entries as `[results, *matrices]`."""
    layouts: dict[Node, tuple[Node, Shape]]
    """The node itself, or its terms if it also sums over the matrices; and their axes in that."""
    kinked: bool

    def restore(self, node: Node, results: Node) -> Node:
        local, axes = self.layouts[node]
        dims = _matrices_last(local, axes)
        moved = p.reshape(results, [local.shape[axis] for axis in dims])
        restored = p.permute(moved, p.inverse(dims))
        return restored if local is node else p.sum_(restored, node.params["dim"])


def _matrices_last(x: Node, axes: Shape) -> Shape:
    return (*p.without(tuple(range(x.ndim)), axes), *axes)


def _functions(outputs: Nodes, values: Node) -> _Functions:
    users, later = consumers(ancestors(outputs)), set(between(values.args, outputs))
    batch = values.shape[:-1]
    axes = {values: tuple(axis for axis, size in enumerate(batch) if size != 1)}
    """For each node of the region, where the axes that count the matrices lie."""
    totals: dict[Node, Node] = {}

    def admits(node: Node) -> bool:
        is_real = regions.is_plain(node) and not (node.parts or node.dtype.is_complex)
        if not is_real or any(x in later and x not in axes for x in node.args):
            return False
        pairs = zip(node.args, node.op.axes(node), strict=True)
        (fates, *others) = {tuple(own[a] for a in axes[x]) for x, own in pairs if x in axes}
        kept = tuple(fate.axis for fate in fates if isinstance(fate, Kept))
        if not others and len(kept) == len(fates):
            axes[node] = kept
        elif node.op is p.SUM:
            (x,) = node.args
            totals[node] = p.sum_(x, set(node.params["dim"]) - set(axes[x]), keep=True)
        return node in axes

    def is_small(x: Node) -> bool:
        return x.size * values.shape[-1] <= _MOST_RESULTS * values.size

    region = regions.grown(values, users, admits, _LONGEST_FUNCTION)
    # A sum over the matrices too is taken in two steps, of which the first is in the region.
    totals = {node: x for node, x in totals.items() if is_small(x) and x.inexact}
    region.update(dict.fromkeys(totals))
    is_idle = lambda x: (
        x not in totals and (not is_small(x) or not x.inexact or regions.only_scales(x, region))
    )
    regions.trim(region, users, is_idle)
    layouts = {
        node: (totals[node], axes[node.args[0]]) if node in totals else (node, axes[node])
        for node in regions.frontier(region, users, set(outputs))
        if node in totals or is_small(node)
    }
    results = {
        node: p.reshape(p.permute(x, _matrices_last(x, own)), (-1, *batch))
        for node, (x, own) in layouts.items()
        if x.size
    }
    return _Functions(
        results, layouts, any(x.op.kinked or is_kink(x) or not x.inexact for x in region)
    )
