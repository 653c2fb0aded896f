"""Carrying tied stacks from a Jacobian's seed through the nodes that are linear in them.

It works on the expanded graph, so it serves every method, and a backward pass is derived from its
result. A node that has no rule here reads the ordinary stack, and the ties end there.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from jetfold import _primitives as p
from jetfold._graph import (
    Kept,
    Node,
    Nodes,
    Primitive,
    ancestors,
    axes_with,
    rewrite,
    typical,
)
from jetfold._rewrites.particles.ties import Term, Tied

_FEWEST_PARTICLES = 4

Operand: TypeAlias = Tied | Node
Rule: TypeAlias = Callable[[Node, Sequence[Operand], Nodes], Operand | None]
"""`(node, operands, dense)`, where `dense` holds each operand as an ordinary node."""


def tie_tangents(outputs: Nodes) -> list[Node]:
    seeds = {x: seed for x in ancestors(outputs) if (seed := _seed(x)) is not None}
    if not seeds:
        return list(outputs)
    tied = dict(seeds)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if tied.keys().isdisjoint(node.args) or node.parts or not node.inexact or 0 in node.shape:
            return None
        operands = [tied.get(old, new) for old, new in zip(node.args, args, strict=True)]
        general = _scaled if node.op.elementwise else _linear
        found = _RULES.get(node.op, general)(node, operands, args)
        if not isinstance(found, Tied):
            return found
        # With half as many terms as particles, the ordinary stack is as cheap.
        if 2 * len(found.terms) <= typical(found.particles):
            tied[node] = found
        return found.dense(node.shape)

    return rewrite(outputs, rule)


def _seed(node: Node) -> Tied | None:
    """An identity whose columns have been given the shape of the particles."""
    if node.op is not p.RESHAPE or node.args[0].op is not p.BASIS:
        return None
    axes = [axis for axis, size in enumerate(node.shape) if size != 1]
    if len(axes) < 2 or node.shape[axes[0]] != node.args[0].shape[0]:
        return None
    (lanes, own), particles = axes[:2], node.shape[axes[1]]
    if typical(particles) < _FEWEST_PARTICLES:
        return None
    width = node.shape[lanes] // particles
    shape = p.resized(p.resized(node.shape, lanes, width), own, 1)
    coordinates = p.iota(width, node.device)
    data = p.reshape(p.like(p.eq(p.unsqueeze(coordinates, 1), coordinates), node), shape)
    owner = p.reshape(p.iota(particles, node.device), p.resized((1,) * node.ndim, own, particles))
    return Tied((Term(data, owner),), lanes, particles, width)


def _aligned(operands: Sequence[Operand], dense: Nodes, rank: int) -> tuple[Tied, list[Operand]]:
    """The first tied operand, and all of them. One that is tied in another way counts as dense."""
    own = [x.aligned(rank) if isinstance(x, Tied) else p.align(x, rank) for x in operands]
    first = next(x for x in own if isinstance(x, Tied))
    return first, [
        p.align(plain, rank) if isinstance(x, Tied) and not x.is_like(first) else x
        for x, plain in zip(own, dense, strict=True)
    ]


def _sum(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    first, (a, b) = _aligned(operands, dense, node.ndim)
    if node.op is p.SUB:
        b = b.holding(Term(-x, owner) for x, owner in b.terms) if isinstance(b, Tied) else -b
    other = b if isinstance(a, Tied) else a
    tied = a if isinstance(a, Tied) else b
    assert isinstance(tied, Tied)
    if isinstance(other, Tied):
        return first.holding(tied.terms + other.terms)
    return tied if p.value_of(other) == 0 else tied.dense(node.shape, other)


def _scaled(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    """An elementwise node that is linear in its tied arguments, and the same in every lane."""
    first, own = _aligned(operands, dense, node.ndim)
    if node.op is p.WHERE:
        linear = [1, 2]
    elif node.op in (p.NEG, p.DIV, p.CONJ, p.CONVERT) or node.op.name.endswith("gate"):
        linear = [0]
    else:
        return None
    for i, x in enumerate(own):
        if isinstance(x, Tied):
            if i not in linear or dense[i].device != node.device:
                return None
        elif p.value_of(x) != 0 if i in linear else x.shape[first.lanes] != 1:
            return None
    zero = p.like(0, node)
    plain = [zero if i in linear else p.align(x, node.ndim) for i, x in enumerate(dense)]
    return first.holding(
        Term(node.op(*plain[:i], data, *plain[i + 1 :], **node.params), owner)
        for i, x in enumerate(own)
        if isinstance(x, Tied)
        for data, owner in x.terms
    )


def _partner(tied: Tied, owner: Node, other: Operand) -> Node:
    """What a term meets in a product: the other factor's lanes of the term's own particle."""
    if isinstance(other, Node):
        return other if other.shape[tied.lanes] == 1 else tied.at_owners(other, owner)
    met = [x if own is owner else x * p.like(p.eq(own, owner), x) for x, own in other.terms]
    return sum(met[1:], met[0])


def _product(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    first, (a, b) = _aligned(operands, dense, node.ndim)
    other = b if isinstance(a, Tied) else a
    return first.holding(Term(x * _partner(first, owner, other), owner) for x, owner in first.terms)


def _contraction(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    """On all labels as axes. A summed one along which an owner changes is summed afterwards."""
    *sides, out = node.params["labels"]
    space = [*out, *dict.fromkeys(label for side in sides for label in side if label not in out)]
    sizes = p.label_sizes(node.args[0], node.args[1], sides[0], sides[1])

    def placed(x: Operand, labels: Sequence[Hashable]) -> Operand:
        if isinstance(x, Node):
            return p.arrange(x, labels, space)
        terms = [Term(*(p.arrange(y, labels, space) for y in term)) for term in x.terms]
        return x.holding(terms, space.index(labels[x.lanes]))

    plain = [p.arrange(x, labels, space) for x, labels in zip(dense, sides, strict=True)]
    own = [placed(x, labels) for x, labels in zip(operands, sides, strict=True)]
    first, (a, b) = _aligned(own, plain, len(space))
    other, axes = b if isinstance(a, Tied) else a, range(len(space))
    late = {axis for term in first.terms for axis in term.varying if axis >= len(out)}
    if first.lanes >= len(out):  # each entry has one owner, so the sum over lanes needs no other
        late = set()
    kept = [axis for axis in axes if axis < len(out) or axis in late]
    shape = tuple(sizes[space[axis]] if axis in kept else 1 for axis in axes)
    whole = first.small(tuple(sizes[label] for label in space))
    terms = []
    for data, owner in first.terms:
        side = plain[0 if isinstance(a, Tied) else 1]
        full = [size if side.shape[axis] != 1 else 1 for axis, size in enumerate(whole)]
        product = p.contract(
            p.broadcast(data, full), axes, _partner(first, owner, other), axes, kept
        )
        terms.append(Term(p.arrange(product, kept, axes), owner))
    if first.lanes >= len(out):
        total = p.add_all(term.data for term in terms)
        assert total is not None
        return p.reshape(p.broadcast(total, shape), node.shape)
    result = first.holding(terms).summed(shape, sorted(late))
    return _without_axes(result, range(len(out), len(space)))


def _without_axes(x: Operand, axes: Sequence[int]) -> Operand:
    """They have size 1."""
    if isinstance(x, Node):
        return p.reshape(x, p.without(x.shape, axes))
    terms = [Term(*(p.reshape(y, p.without(y.shape, axes)) for y in term)) for term in x.terms]
    return x.holding(terms, x.lanes - sum(axis < x.lanes for axis in axes))


def _reduction(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    (tied,), axes = operands, node.params["dim"]
    assert isinstance(tied, Tied)
    return _without_axes(tied.summed(dense[0].shape, axes), axes)


def _linear(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    """Any node that is linear in its tied arguments, and keeps the axes of the lanes and owners."""
    places = [i for i, x in enumerate(operands) if isinstance(x, Tied)]
    group = next((g for g in node.op.groups(len(dense)) if set(places) <= set(g)), None)
    if group is None or any(p.value_of(dense[i]) != 0 for i in group if i not in places):
        return None
    first, fates = operands[places[0]], node.op.axes(node)
    assert isinstance(first, Tied)
    lane = fates[places[0]][first.lanes]
    if not isinstance(lane, Kept):
        return None
    lanes = axes_with(node, lane)
    if any((axis is None) == (i in group) for i, axis in enumerate(lanes)):
        return None
    small = [
        x.shape if axis is None else p.resized(x.shape, axis, first.width)
        for x, axis in zip(dense, lanes, strict=True)
    ]
    by_owner: dict[Node, dict[int, Node]] = {}
    for i in places:
        tied = operands[i]
        assert isinstance(tied, Tied)
        if tied.lanes != lanes[i] or tied[2:] != first[2:]:
            return None
        for term in tied.terms:
            kept = {axis: fates[i][axis] for axis in term.varying}
            moved = [fate.axis for fate in kept.values() if isinstance(fate, Kept)]
            if len(moved) < len(kept):
                return None
            sizes = p.without_unit_axes(term.owner.shape)
            owner = p.arrange(p.reshape(term.owner, sizes), moved, range(node.ndim))
            by_owner.setdefault(owner, {})[i] = p.broadcast(term.data, small[i])
    blank = [p.zeros(x.type.with_shape(small[i])) if i in group else x for i, x in enumerate(dense)]
    shape = p.resized(node.shape, lane.axis, first.width)
    terms = [
        Term(p.on_slices(node, [data.get(i, x) for i, x in enumerate(blank)], shape), owner)
        for owner, data in by_owner.items()
    ]
    return first.holding(terms, lane.axis)


def _picked(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    """A slice or a gather along an axis picks the owners with their data."""
    tied, axis = operands[0], node.params["axis"]
    assert isinstance(tied, Tied)
    if axis == tied.lanes:
        return None

    def pick(x: Node) -> Node:
        if x.shape[axis] == 1:
            return x
        if node.op is p.SLICE and x.dtype is not node.dtype and x.size == x.shape[axis]:
            line = node.op(p.reshape(x, (x.size,)), **{**node.params, "axis": 0})
            return p.reshape(line, p.resized(x.shape, axis, line.size))
        return node.op(x, *dense[1:], **node.params)

    return tied.holding(Term(pick(data), pick(owner)) for data, owner in tied.terms)


def _scattered(node: Node, operands: Sequence[Operand], dense: Nodes) -> Operand | None:
    """Messages are added straight into the lanes of their owners, at their receivers."""
    tied, axis, size = operands[0], node.params["axis"], node.params["size"]
    assert isinstance(tied, Tied)
    if axis == tied.lanes or any(term.varying != [axis] for term in tied.terms):
        return _linear(node, operands, dense)
    data = p.concat([p.broadcast(x, tied.small(dense[0].shape)) for x, _ in tied.terms], axis)
    places = p.concat(
        [p.reshape(owner, (owner.size,)) * size + dense[1] for _, owner in tied.terms]
    )
    sums = p.take_add(data, places, axis, tied.particles * size)
    sums = p.reshape(sums, (*sums.shape[:axis], tied.particles, size, *sums.shape[axis + 1 :]))
    stack = tied._replace(lanes=tied.lanes + (tied.lanes > axis)).spread(sums, axis)
    return p.squeeze(stack, axis)


_RULES: dict[Primitive, Rule] = {
    p.ADD: _sum,
    p.SUB: _sum,
    p.MUL: _product,
    p.CONTRACT: _contraction,
    p.SUM: _reduction,
    p.SLICE: _picked,
    p.TAKE: _picked,
    p.TAKE_ADD: _scattered,
}
