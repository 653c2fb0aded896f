"""Two ways in which a wavefunction's products repeat themselves."""

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Shape, rewrite, typical

_LEAST_SAVED = 16
"""Multiply-adds for each entry of the result. A split costs one more pass over it."""


def spare_products(outputs: Nodes) -> list[Node]:
    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op is not p.CONTRACT:
            return None
        left, right, out = node.params["labels"]
        for sides in ((args[0], left, args[1], right), (args[1], right, args[0], left)):
            for rewritten in (_split_off_broadcasts, _reuse_factor):
                if (found := rewritten(*sides, out)) is not None:
                    return found
        return None

    return rewrite(outputs, rule)


def _split_off_broadcasts(a: Node, left: Shape, b: Node, right: Shape, out: Shape) -> Node | None:
    """`[h, broadcast(mean)] @ W` is `h @ W₁ + mean @ W₂`, where the mean is multiplied once."""
    joined = a.args[0] if p.is_squeeze(a) else a
    if joined.op is not p.CONCAT or len(p.without_unit_axes(joined.shape)) != a.ndim:
        return None
    remaining = iter(left)
    labels = [-1 - i if size == 1 else next(remaining) for i, size in enumerate(joined.shape)]
    axis = joined.params["axis"]
    if labels[axis] in out or labels[axis] not in right:
        return None
    groups: dict[Shape, list[tuple[Node, Node]]] = {}
    start, saved, own = 0, 0, right.index(labels[axis])
    for part in joined.args:
        count = part.shape[axis]
        small = p.align(part.args[0], part.ndim) if part.op is p.BROADCAST else part
        key = p.resized(small.shape, axis, 1)
        small = p.broadcast(small, p.resized(key, axis, count))
        groups.setdefault(key, []).append((small, p.narrow(b, own, start, count)))
        saved += typical(count) * (2 * typical(small.size) <= typical(part.size))
        start += count
    if len(groups) < 2 or saved < _LEAST_SAVED:
        return None
    products = []
    for pairs in sorted(groups.values(), key=lambda pairs: typical(pairs[0][0].size)):
        rows = p.concat([x for x, _ in pairs], axis)
        rows = p.broadcast(rows, p.resized(joined.shape, axis, rows.shape[axis]))
        products.append(p.contract(rows, labels, p.concat([w for _, w in pairs], own), right, out))
    return p.add_all(products)


def _reuse_factor(a: Node, left: Shape, b: Node, right: Shape, out: Shape) -> Node | None:
    """`tr(((C B) C) B)` is `tr((C B) (C B))`: a log-determinant's curvature needs one product."""
    if a.op is not p.CONTRACT:
        return None
    *sides, result = a.params["labels"]
    outer = dict(zip(result, left, strict=True))
    sides = [[outer.get(label, ("inner", label)) for label in side] for side in sides]
    for i in (0, 1):
        known, factor = a.args[i], a.args[1 - i]
        if known.op is p.CONTRACT and set(known.args) == {factor, b}:
            used = [x for x in dict.fromkeys([*sides[1 - i], *right]) if x in (*sides[i], *out)]
            # The order of a result's axes decides which operand comes first in the normal form.
            own = [x for x in used if x not in right]
            others = [x for x in used if x in right]
            for order in (own + others, others + own):
                again = p.contract(factor, sides[1 - i], b, right, order)
                if known is (again.args[0] if again.op is p.PERMUTE else again):
                    return p.contract(known, sides[i], again, order, out)
    return None
