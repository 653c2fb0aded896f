"""The Taylor pass: first derivatives along some directions, and chosen sums of second derivatives.

With tangents xᵢ and a constant S, the second-order part of a node y = f(x) is

    y₂[k] = J x₂[k] + Σᵢⱼ S[k, i, j] D²f[xᵢ, xⱼ]

and D²f comes from the JVP rule applied twice, so there is no second table of rules.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import nonzero, push, tangent_of
from jetfold._graph import PART, Node, Nodes, Tangents, between, leaf, rebuild, source, substitute
from jetfold._planner.methods.symmetry import by_one_triangle
from jetfold._planner.uses.combinations import as_matrix, rows_of

Pairs = Sequence[Mapping[tuple[int, int], float]]
"""S: for each combination, the weight of each pair of directions, with i <= j."""

_AFFINE = {p.ADD, p.SUB, p.NEG, p.WHERE, p.CONJ, p.GATE, PART, *p.MARKERS}


def add(a: Any, b: Any) -> Any:
    """The sum of two tangents, which are lists for a node with parts."""
    if a is None or b is None:
        return b if a is None else a
    return [add(x, y) for x, y in zip(a, b, strict=True)] if isinstance(a, list) else a + b


def is_affine(node: Node) -> bool:
    op = node.op
    return op in _AFFINE or not op.differentiable or (len(op.linear) == 1 and op.jvp is None)


def is_singular(node: Node, active: set[Node]) -> bool:
    """Whether the mode of a derivative can show here, given the nodes that vary."""
    if node.op is p.DIV:
        return node.args[1] in active or not p.value_of(node.args[1])
    if node.op is p.POW:
        return p.value_of(node.args[1]) not in range(64)
    return node.op.singular


def curvature(node: Node, u: Tangents, v: Tangents) -> Any:
    """D²f[u, v]."""
    if is_affine(node):
        return None
    if node.op in (p.MUL, p.CONTRACT):
        pairs = [(a, b) for a, b in ((u[0], v[1]), (v[0], u[1])) if a is not None and b is not None]
        return p.add_all(node.op(a, b, **node.params) for a, b in pairs)
    # On fresh leaves, since a constructor may see through an argument and so bypass its tangent.
    varies = [a is not None or b is not None for a, b in zip(u, v, strict=True)]
    local = [leaf(x.type) if flag else x for x, flag in zip(node.args, varies, strict=True)]
    inner = [None if t is None else leaf(t.type) for t in u]
    results = rebuild(node, local)
    parts = [results[i] for i in range(len(node.parts))] if node.parts else [results]
    first = push(parts, {x: t for x, t in zip(local, inner, strict=True) if t is not None})
    live = [t for t in first if t is not None]
    second = push(live, {x: t for x, t in zip(local, v, strict=True) if t is not None})
    real = {x: arg for x, arg in zip(local, node.args, strict=True) if x is not arg}
    real.update((x, t) for x, t in zip(inner, u, strict=True) if x is not None and t is not None)
    found = iter(substitute([t for t in second if t is not None], real))
    slopes = iter([None if t is None else next(found) for t in second])
    terms = [None if t is None else next(slopes) for t in first]
    return nonzero(terms) if node.parts else terms[0]


class Slopes(NamedTuple):
    """A node that is an elementwise function of one other, with that function's two derivatives.

    An activation, however it is spelt, then costs one product for each tangent.
    """

    root: Node
    first: Node | None
    second: Node | None


def regions(path: Nodes, active: set[Node]) -> dict[Node, Slopes]:
    found: dict[Node, Slopes] = {}
    for node in path:
        varying = [arg for arg in node.args if arg in active]
        if (
            not node.op.elementwise
            or node.dtype.is_complex
            or any(x.type != node.type for x in varying)
        ):
            continue
        source.line = node.line
        known = {x: found.get(x) or Slopes(x, p.full(1, x.type), None) for x in varying}
        if len({slopes.root for slopes in known.values()}) == 1:
            first = [known[x].first if x in known else None for x in node.args]
            second = [known[x].second if x in known else None for x in node.args]
            bend = add(tangent_of(node, second), curvature(node, first, first))
            found[node] = Slopes(known[varying[0]].root, tangent_of(node, first), bend)
    return found


def active_path(variables: Nodes, outputs: Nodes) -> tuple[list[Node], set[Node]]:
    active, path = set(variables), []
    for node in between(variables, outputs):
        flows = node.inexact and (node.op.differentiable or node.op is PART)
        if flows and not active.isdisjoint(node.args):
            active.add(node)
            path.append(node)
    return path, active


class Unrolled:
    """One node for each direction. Unused ones die, and equal ones of other passes merge."""

    def __init__(self, directions: int, pairs: Pairs) -> None:
        self.directions, self.pairs = directions, pairs

    def seeds(self, matrix: Node) -> list[Any]:
        return [nonzero(row) for row in p.unbind(matrix)]

    def blank(self, count: int) -> list[Any]:
        return [None] * count

    def linear(self, f: Callable[[Tangents], Any], args: Sequence[Any], count: int) -> list[Any]:
        return [f([arg[lane] for arg in args]) for lane in range(count)]

    def bilinear(self, f: Callable[[Tangents, Tangents], Any], args: Sequence[Any]) -> list[Any]:
        results = []
        for combination in self.pairs:
            total = None
            for (i, j), weight in combination.items():
                term = f([arg[i] for arg in args], [arg[j] for arg in args])
                total = add(total, _each(term, functools.partial(operator.mul, weight)))
            results.append(total)
        return results

    def stacked(self, lanes: Sequence[Any], count: int, like: Node) -> Node:
        parts = [p.or_zeros(lane, like.type) for lane in lanes]
        return p.stack(parts) if parts else p.zeros(like.type.with_shape((0, *like.shape)))

    def commuted(self, lane: Node) -> Node:
        return lane

    def symmetric(self, lane: Node) -> Node:
        return lane


class Stacked:
    """One node for all directions, along a new first axis."""

    def __init__(self, directions: int, pairs: Pairs) -> None:
        self.directions, self.pairs = directions, pairs
        # Σⱼ S[k, i, j] xⱼ is formed first, so each combination has at most one term a direction.
        terms: dict[tuple[int, int], dict[int, float]] = {}
        for k, combination in enumerate(pairs):
            for (i, j), weight in combination.items():
                terms.setdefault((k, i), {})[j] = weight
        self.owners, self.left = [k for k, _ in terms], [i for _, i in terms]
        self.right = list(terms.values())

    def seeds(self, matrix: Node) -> list[Any]:
        return [matrix if self.directions else None]

    def blank(self, count: int) -> list[Any]:
        return [None]

    def linear(self, f: Callable[[Tangents], Any], args: Sequence[Any], count: int) -> list[Any]:
        stacks = [arg[0] for arg in args]
        return [vmapped(lambda *ts: f(ts), stacks, [True] * len(stacks), count)]

    def bilinear(self, f: Callable[[Tangents, Tangents], Any], args: Sequence[Any]) -> list[Any]:
        if not self.pairs:
            return [None]
        half = len(args)
        sides = [_each(arg[0], lambda x: rows_of(x, self.left)) for arg in args]
        sides += [_each(arg[0], self._weighted) for arg in args]
        both = lambda *ts: f(ts[:half], ts[half:])
        return [_each(vmapped(both, sides, [True] * len(sides), len(self.left)), self._combined)]

    def _weighted(self, x: Node) -> Node:
        if all(list(row.values()) == [1.0] for row in self.right):
            return rows_of(x, [j for row in self.right for j in row])
        return _mixed(self.right, x)

    def _combined(self, x: Node) -> Node:
        if len(self.pairs) == 1:
            return p.sum_(x, 0, keep=True)
        if len(self.pairs) == len(self.owners):
            return x
        rows: list[dict[int, float]] = [{} for _ in self.pairs]
        for term, k in enumerate(self.owners):
            rows[k][term] = 1.0
        return _mixed(rows, x)

    def stacked(self, lanes: Sequence[Any], count: int, like: Node) -> Node:
        return p.or_zeros(lanes[0], like.type.with_shape((count, *like.shape)))

    def commuted(self, lane: Node) -> Node:
        return p.move(lane, 0, 1)

    def symmetric(self, lane: Node) -> Node:
        return by_one_triangle(lane)


Lanes = Unrolled | Stacked


def _mixed(rows: Sequence[dict[int, float]], x: Node) -> Node:
    weights = [row.get(j, 0.0) for row in rows for j in range(x.shape[0])]
    matrix = p.reshape(p.table(weights, x.dtype, x.device), (len(rows), x.shape[0]))
    rest = list(range(x.ndim - 1))
    return p.contract(matrix, "kj", x, ["j", *rest], ["k", *rest])


def _each(value: Any, f: Callable[[Node], Node]) -> Any:
    if isinstance(value, list):
        return [_each(part, f) for part in value]
    return None if value is None else f(value)


def _part(lanes: list[Any], index: int) -> list[Any]:
    return [None if lane is None else lane[index] for lane in lanes]


def _times(a: Node | None, b: Node | None) -> Node | None:
    return None if a is None or b is None else a * b


class Jets:
    """The pass itself. `first[node]` and `second[node]` hold a node's lanes."""

    def __init__(
        self, variables: Nodes, outputs: Nodes, seeds: Sequence[Node], lanes: Lanes
    ) -> None:
        """`seeds` holds, for each variable, its part of every direction, along a first axis."""
        self.lanes, self.count = lanes, len(lanes.pairs)
        self.path, active = active_path(variables, outputs)
        self.slopes = regions(self.path, active)
        self.first = {x: lanes.seeds(seed) for x, seed in zip(variables, seeds, strict=True)}
        self.second: dict[Node, list[Any]] = {}
        self._origins: dict[Node, tuple[Node, int, int]] = {}
        """For each lane: whose it is, of which order, and its place among those."""
        for node in self.path:
            source.line = node.line
            self.first[node], self.second[node] = self._step(node)
            if node in self._origins:
                self._commute(node, *self._origins[node])
            for order, own in enumerate(() if node.parts else self._lanes_of(node)):
                for place, lane in enumerate(own):
                    self._origins.setdefault(lane, (node, order, place))

    def first_of(self, node: Node) -> list[Any]:
        return self.first.get(node) or self.lanes.blank(self.lanes.directions)

    def second_of(self, node: Node) -> list[Any]:
        return self.second.get(node) or self.lanes.blank(self.count)

    def _lanes_of(self, node: Node) -> tuple[list[Any], list[Any]]:
        return self.first_of(node), self.second_of(node)

    def _commute(self, node: Node, origin: Node, order: int, place: int) -> None:
        """Derivatives commute. An inner pass has left `node`, which equals a lane of this one.

        Its lane by D is then its own derivative of D(origin), if this pass has met that already.
        """
        found = [list(lanes) for lanes in self._lanes_of(node)]
        for own, twins in zip(found, self._lanes_of(origin), strict=True):
            for k, twin in enumerate(twins):
                if twin is node:
                    own[k] = _each(own[k], self.lanes.symmetric)
                elif twin in self.first:
                    own[k] = _each(self._lanes_of(twin)[order][place], self.lanes.commuted)
        self.first[node], self.second[node] = found

    def _step(self, node: Node) -> tuple[list[Any], list[Any]]:
        lanes = self.lanes
        if node.op is PART:
            whole, index = node.args[0], node.params["index"]
            return _part(self.first_of(whole), index), _part(self.second_of(whole), index)
        linear: Callable[[Tangents], Any]
        slopes = self.slopes.get(node)
        if slopes is None:
            args, linear = node.args, lambda ts: tangent_of(node, ts)
        else:
            args, linear = (slopes.root,), lambda ts: _times(ts[0], slopes.first)
        firsts, seconds = [self.first_of(x) for x in args], [self.second_of(x) for x in args]
        first, second = (
            lanes.linear(linear, firsts, lanes.directions),
            lanes.linear(linear, seconds, self.count),
        )
        if slopes is not None and slopes.second is not None:
            squares = lanes.bilinear(lambda u, v: _times(u[0], v[0]), firsts)
            bends = lanes.linear(lambda ts: _times(ts[0], slopes.second), [squares], self.count)
        elif slopes is None and not is_affine(node):
            bends = lanes.bilinear(lambda u, v: curvature(node, u, v), firsts)
        else:
            return first, second
        return first, [add(a, b) for a, b in zip(second, bends, strict=True)]


def seeds_for(variables: Nodes, directions: Any) -> list[Node]:
    """Each variable's columns of a basis of directions over all the variables' entries."""
    size, start, seeds = sum(x.size for x in variables), 0, []
    for x in variables:
        columns = p.narrow(as_matrix(directions, size, x.type), 1, start, x.size)
        seeds.append(p.reshape(columns, (len(directions), *x.shape)))
        start += x.size
    return seeds
