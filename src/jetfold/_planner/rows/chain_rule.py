"""A whole-batch derivative in terms of the rows' own derivatives.

Let Du, D²u, ... be the derivatives of each row of `u = net(x)` by that row of `x`. Then

    grad(u, x, ones)               is  Du
    grad(k(x) * Du[:, 0], x, ones) is  k(x) * D²u[:, 0, :] + Dk * Du[:, 0]

The network is a *base*: it is not differentiated here, but gets a `ROW_DERIVATIVE` one order higher
each time. What lies after it is differentiated in forward mode, along each entry of a point for all
rows at once. The user's slices then become slices of D²u, where use analysis can see them.
"""

from collections.abc import Mapping
from typing import cast

from jetfold import _primitives as p
from jetfold._autodiff.batching import batch, vmapped
from jetfold._autodiff.forward import is_zero, tangents_of
from jetfold._autodiff.reverse import pull
from jetfold._autodiff.staged import MAPPED, PULL
from jetfold._graph import (
    PART,
    Node,
    Nodes,
    Tangents,
    ancestors,
    between,
    leaf,
    listed,
    rebuild,
    rewrite,
    source,
    substitute,
    typical,
)
from jetfold._planner.rows.independence import (
    ROW_DERIVATIVE,
    WIDEST_POINT,
    Flow,
    Obstacle,
    active_path,
    follow,
)
from jetfold._planner.rows.layout import Rows, row_count, row_size, rows_first, rows_like
from jetfold._planner.rows.points import Points, is_mappable
from jetfold._planner.taylor.curvature import crosses_singularity

_MOST_UNROLLED = 8
"""Up to this many entries of a point get a pass each, so that an unused one is dead code."""
_LIGHT = 64
"""Nodes whose rows have this few entries, times a point's, cost too little to be a base."""
_WIDEST_SHARED = 4096
"""Views of a node with rows up to this size share its derivatives, as a network's columns do."""
_LARGEST_DERIVATIVE = 1 << 20
_SELECTIONS = {p.SLICE, p.RESHAPE, p.PERMUTE, p.TAKE}


class ChainRule:
    """Rewrites one `PULL` or `PUSH` at a time, or raises `Obstacle`."""

    def __init__(self) -> None:
        self.singular = False
        """Whether the change of mode could show in some derivative."""
        self._points = Points("uniform")

    def __call__(self, node: Node, args: Nodes) -> list[Node]:
        count = node.params["count"]
        rest = args[count:]
        outputs = _without_vmaps(args[:count], [x for x in rest if x.op is p.VARIABLE])
        if node.op is PULL:
            results = [self._pull(outputs, rest[-count:], x) for x in rest[:-count]]
        else:
            half = len(rest) // 2
            terms = [self._push(outputs, *pair) for pair in zip(rest, rest[half:], strict=False)]
            results = [p.add_all(column) for column in zip(*terms, strict=True)]
        return [p.or_zeros(x, type) for x, type in zip(results, node.parts, strict=True)]

    def _push(self, outputs: Nodes, variable: Node, tangent: Node) -> Tangents:
        flow = follow(variable, outputs)
        return self._forward(flow, outputs).along(self._plain(tangent, flow.rows[variable]))

    def _pull(self, outputs: Nodes, cotangents: Nodes, variable: Node) -> Node | None:
        try:
            return self._gradient(follow(variable, outputs), outputs, cotangents)
        except Obstacle as obstacle:
            if not obstacle.may_restart or not (joints := _joints(variable, outputs)):
                raise
        # Each joint is a batch of points in its own right, and so becomes a variable. Its gradient
        # is a cotangent for what came before it, as in any reverse pass.
        done: dict[Node, Node] = {}
        mark = lambda x, args: p.VARIABLE(rebuild(x, args), name="joint") if x in joints else None
        ys, cts = rewrite(outputs, mark, done), list(cotangents)
        marked = [done[joint] for joint in reversed(joints)]
        for x in marked:
            if (gradient := self._gradient(follow(x, ys, marked), ys, cts)) is not None:
                ys, cts = [*ys, x.args[0]], [*cts, gradient]
        return self._gradient(follow(variable, ys, marked), ys, cts)

    def _gradient(self, flow: Flow, outputs: Nodes, cotangents: Nodes) -> Node | None:
        """Entry i of a row is the row's cotangents, times their tangents along that entry."""
        seeds = _through_tail(flow, outputs, cotangents)
        if any(y.dtype.is_complex for y in seeds):
            raise Obstacle
        x, rows = flow.variable, flow.rows[flow.variable]
        forward, size = self._forward(flow, list(seeds)), row_size(x, rows)
        lane = x.type.with_shape((row_count(x, rows),))
        weights = [self._plain(ct, flow.rows[y]) for y, ct in seeds.items()]

        def entry(direction: Node) -> Node:
            terms = []
            tangents = forward.along(rows_like(direction, x, rows))
            for y, weight, tangent in zip(seeds, weights, tangents, strict=True):
                if tangent is not None:
                    products = rows_first(weight * tangent, flow.rows[y])
                    terms.append(p.like(p.sum_(products, range(1, products.ndim)), x))
            return p.or_zeros(p.add_all(terms), lane)

        directions = p.BASIS(size=size, dtype=x.dtype, device=x.device)
        if size <= _MOST_UNROLLED:
            one = p.full(1, x.type.with_shape((1,)))
            stack = p.stack([entry(p.embed(one, 0, i, size)) for i in range(size)], 1)
        else:
            stack = p.swap(vmapped(entry, [directions], [True], size))
        return rows_like(stack, x, rows) if seeds else None

    def _forward(self, flow: Flow, outputs: Nodes) -> "_Forward":
        listed(row_size(flow.variable, flow.rows[flow.variable]))  # as the planner will
        sources = [flow.variable, *(x for x in flow.rows if x.op is ROW_DERIVATIVE)]
        self.singular = self.singular or crosses_singularity(sources, outputs)
        return _Forward(flow, outputs, self._points)

    def _plain(self, vector: Node, rows: Rows) -> Node:
        """A vector whose rows are all equal as a broadcast of one, however it was filled in."""
        point = self._points.of(vector, rows)
        return vector if point.elements else rows_like(point.value, vector, rows)


def _without_vmaps(outputs: Nodes, variables: Nodes) -> Nodes:
    """Carry out each `vmap` of a plain function, as in `vmap(net)(x)`, so that its rows show."""
    path = between(variables, outputs)
    if not any(node.op is MAPPED for node in path):
        return outputs
    done: dict[Node, Node | list[Node]] = {}
    for node in path:
        args = [done.get(arg, arg) for arg in node.args]
        done[node] = new = rebuild(node, args)
        if node.op is MAPPED and not node.batched:
            ys, elements = new.args[: node.params["count"]], new.args[node.params["count"] :]
            if all(is_mappable(x) for x in between(elements, ys)):
                done[node] = batch(ys, {x: x.args[0] for x in elements}, node.params["size"])
    return [cast(Node, done.get(y, y)) for y in outputs]


def _joints(variable: Node, outputs: Nodes) -> list[Node]:
    """Where points are cut from a batch or joined into one, before any heavy work on them."""
    late: set[Node] = set()
    path = active_path(variable, outputs)
    for node in path:
        if node.op.flops is not None or node.op is ROW_DERIVATIVE or not late.isdisjoint(node.args):
            late.add(node)
    feeding = set(ancestors([x for x in late if x.op.flops is not None], since=variable.serial))
    early = [x for x in path if x in feeding and x not in late]
    return [x for x in early if x.op in (p.SLICE, p.CONCAT) and x.params["axis"] == 0]


def _through_tail(flow: Flow, outputs: Nodes, cotangents: Nodes) -> dict[Node, Node]:
    """The cotangents of the last nodes that keep the rows, by reverse mode as it was written."""
    last = [x for node in flow.tail for x in node.args] + list(outputs)
    local = {x: leaf(x.type) for x in dict.fromkeys(last) if x in flow.rows}
    pairs = zip(outputs, cotangents, strict=True)
    seeds = [(y, ct) for y, ct in pairs if y in flow.tail or y in flow.rows]
    # Only the tail may read the leaves: a row that `detach` gave is a constant, and stays one.
    others = {x: x for node in flow.tail for x in node.args if x not in flow.tail}
    ys = substitute([y for y, _ in seeds], others | local)
    pulled = pull(ys, [ct for _, ct in seeds], list(local.values()))
    found = {x: ct for x, ct in zip(local, pulled, strict=True) if ct is not None}
    restored = substitute(list(found.values()), {new: x for x, new in local.items()})
    return dict(zip(found, restored, strict=True))


class _Forward:
    """Forward mode from a variable to some outputs, which steps over each base."""

    def __init__(self, flow: Flow, outputs: Nodes, points: Points) -> None:
        self.flow, self.outputs, self.points = flow, outputs, points
        self.variables = _variables_of_functions(flow)
        self.bases = self._bases()
        needed, self.path = set(outputs), list[Node]()
        for node in sorted({*flow.rows, *flow.tail}, key=lambda x: -x.serial):
            if node in needed and node is not flow.variable:
                self.path.append(node)
                function = self._function(node)
                needed.update(node.args if function is None else self.variables[function])

    def _bases(self) -> set[Node]:
        rows, heavy = self.flow.rows, set[Node]()
        width = typical(row_size(self.flow.variable, rows[self.flow.variable]))
        bases = set()
        for node in self.variables:
            if node.op is p.VARIABLE:
                continue
            selects = node.op in _SELECTIONS and (
                typical(row_size(node.args[0], rows[node.args[0]])) <= _WIDEST_SHARED
            )
            is_wide = not selects and typical(row_size(node, rows[node])) * width > _LIGHT
            if is_wide or node.op.flops is not None or not heavy.isdisjoint(node.args):
                heavy.add(node)
                if not (selects or node.parts or node.dtype.is_complex):
                    bases.add(node)
        return bases

    def _function(self, node: Node) -> Node | None:
        """The base of which a node is a derivative, of order 0 or more."""
        if node.op is not ROW_DERIVATIVE:
            return node if node in self.bases else None
        if node.args[0] not in self.variables:  # it has come to depend on another derivative
            raise Obstacle
        return node.args[0]

    def along(self, tangent: Node) -> Tangents:
        tangents = {self.flow.variable: None if is_zero(tangent) else tangent}
        of_parts: dict[Node, Tangents] = {}
        for node in reversed(self.path):
            source.line = node.line
            if (function := self._function(node)) is not None:
                given = [(x, tangents[x]) for x in self.variables[function]]
                total = p.add_all(self._term(node, x, t) for x, t in given if t is not None)
                rows = self.flow.rows[node]
                tangents[node] = None if total is None else rows_like(total, node, rows)
            elif node.op is PART:
                tangents[node] = of_parts[node.args[0]][node.params["index"]]
            elif node.parts:
                of_parts[node] = tangents_of(node, [tangents.get(arg) for arg in node.args])
            else:
                (tangents[node],) = tangents_of(node, [tangents.get(arg) for arg in node.args])
        return [tangents.get(y) for y in self.outputs]

    def _term(self, node: Node, variable: Node, tangent: Node) -> Node:
        """The next derivative by one variable, times that variable's tangent."""
        rows = self.flow.rows[variable]
        if node.op is ROW_DERIVATIVE:
            by = (*node.params["by"], rows)
            higher = ROW_DERIVATIVE(*node.args, variable, rows=node.params["rows"], by=by)
        else:
            higher = ROW_DERIVATIVE(node, variable, rows=self.flow.rows[node], by=(rows,))
        count, *_, size = higher.shape
        too_wide = typical(size) > WIDEST_POINT or not variable.dtype.is_floating_point
        if too_wide or not 0 < typical(row_size(higher, (0,))) <= _LARGEST_DERIVATIVE:
            raise Obstacle
        point = self.points.of(tangent, rows)
        stack = rows_first(tangent, rows) if point.elements else point.value
        vectors = p.like(p.reshape(stack, (count if point.elements else 1, size)), higher)
        *kept, last = range(higher.ndim)
        return p.contract(higher, [*kept, last], vectors, [0, last], kept)


def _variables_of_functions(flow: Flow) -> Mapping[Node, tuple[Node, ...]]:
    """For each node that holds no derivative, the nearest variables through which it varies."""
    found: dict[Node, tuple[Node, ...]] = {}
    for node in flow.rows:
        args = [arg for arg in node.args if arg in flow.rows]
        if node.op is p.VARIABLE:
            found[node] = (node,)
        elif node.op is not ROW_DERIVATIVE and all(arg in found for arg in args):
            found[node] = tuple(dict.fromkeys(x for arg in args for x in found[arg]))
    return found
