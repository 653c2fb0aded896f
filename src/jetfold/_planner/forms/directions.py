"""Values that a derivative is contracted with, as its directions.

    (σ @ σ.T @ H).trace() / 2 + b @ ∇u   =   Σᵣ D²u[σᵣ, σᵣ] / 2 + Du[b]

The left side needs all n² entries of H. The right side is a constant combination of derivatives
along the r columns of σ and along b, which is r + 1 lanes whatever n is.

The pass follows each block through products, sums, diagonals and slices, and keeps what it has met
as one einsum. Where an axis of the block has been summed over, the factors that carry this axis are
its directions. A factor such as σ σᵀ, which carries two axes, is taken apart first.
An index tensor is a factor of one-hot rows, so `H[i, i]` costs a lane for each index in `i`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Results, ancestors, carry_over, consumers, rewrite, typical
from jetfold._planner.derivative import ALONG, DERIVATIVE, Single, is_block, may_change_mode, single
from jetfold._planner.forms.lookups import Lookup, as_lookup, one_hot

Labels = tuple[int | None, ...]
"""For each axis. One of size 1 has `None`."""
_MOST_FACTORS = 16


class _Factor(NamedTuple):
    node: Node
    labels: Labels


class _Window(NamedTuple):
    start: int
    size: int
    step: int


class _Einsum(NamedTuple):
    """A node as the product of some windows of a block with factors, summed over other labels."""

    block: Single
    own: Labels
    windows: tuple[_Window, ...]
    factors: tuple[_Factor, ...]
    labels: Labels

    def spans(self) -> list[range]:
        """The dimensions of the block that belong to each of its axes."""
        ranks = (axis.ndim for axis in self.block.axes)
        ends = itertools.accumulate(ranks, initial=self.block.output.ndim)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def is_finished(self) -> bool:
        return _named(self.own[self.block.output.ndim :]).isdisjoint(self.labels)


def _named(labels: Labels) -> set[int]:
    return {label for label in labels if label is not None}


def along_values(outputs: Nodes) -> list[Node]:
    """First derivatives take part where they are by a point that has higher ones."""
    nodes = ancestors(outputs)
    blocks = [x for x in nodes if is_block(x)]
    higher = [single(x) for x in blocks if x.args[0].op is DERIVATIVE]
    points = {_point(x) for block in higher for x in block.variables}
    follow = _Follower()
    einsums = {
        x: follow.start(x)
        for x in blocks
        if all(_point(axis) in points for axis in single(x).axes if axis.op is p.VARIABLE)
        and may_change_mode(x.args[0])
    }
    continued: dict[Node, Node] = {}
    for node in nodes:
        args = node.args if (lookup := as_lookup(node)) is None else (lookup.source,)
        open_args = [x for x in args if x in einsums and not einsums[x].is_finished()]
        if open_args and node not in einsums:
            arg = max(open_args, key=lambda x: len(einsums[x].block.axes))
            if args.count(arg) == 1 and (found := follow(node, arg, einsums[arg])):
                einsums[node], continued[node] = found, arg
    users, done = consumers(nodes), dict[Node, Results]()

    def rule(node: Node, _: list[Node]) -> Node | None:
        if node not in continued:
            return None
        if node not in outputs and all(continued.get(x) is node for x in users[node]):
            return None
        return _rewritten(follow.taken_apart(einsums[node]), node, lambda xs: carry_over(xs, done))

    return rewrite(outputs, rule, done)


def _point(x: Node) -> Node:
    while x.op is p.VARIABLE:
        x = x.args[0]
    return x


class _Follower:
    """Gives a node's einsum from an argument's, or `None`."""

    def __init__(self) -> None:
        self._fresh = itertools.count()

    def _labels(self, shape: Sequence[int]) -> Labels:
        return tuple(None if size == 1 else next(self._fresh) for size in shape)

    def start(self, part: Node) -> _Einsum:
        labels, windows = self._labels(part.shape), tuple(_Window(0, n, 1) for n in part.shape)
        return _Einsum(single(part), labels, windows, (), labels)

    def __call__(self, node: Node, arg: Node, x: _Einsum) -> _Einsum | None:
        op, params = node.op, node.params
        if node.batched or len(x.factors) >= _MOST_FACTORS:
            return None
        if (lookup := as_lookup(node)) is not None and lookup.source is arg:
            return self._looked_up(lookup, x, node)
        if op is p.PERMUTE:
            return x._replace(labels=tuple(x.labels[axis] for axis in params["dims"]))
        if p.is_squeeze(node):
            return x._replace(labels=_spread(x.labels, node.shape))
        if op is p.SUM:
            kept = (label for axis, label in enumerate(x.labels) if axis not in params["dim"])
            return x._replace(labels=tuple(kept))
        if op is p.DIAGONAL:
            return _identified(x._replace(labels=x.labels[:-1]), x.labels[-1], x.labels[-2])
        if op is p.SLICE:
            return _sliced(x, params)
        if op is p.NEG:
            return x._replace(factors=(*x.factors, _Factor(p.like(-1, node), ())))
        if op not in (p.MUL, p.DIV, p.CONTRACT) or (op is p.DIV and arg is node.args[1]):
            return None
        side = node.args.index(arg)
        places, other = _places(node), node.args[1 - side]
        names = dict(zip(places[side], x.labels, strict=True))
        for place, label in zip(places[1 - side], self._labels(other.shape), strict=True):
            names[place] = label if names.get(place) is None else names[place]
        factor = _labelled(1 / other if op is p.DIV else other, places[1 - side], names)
        return x._replace(factors=(*x.factors, factor), labels=tuple(names[k] for k in places[2]))

    def _looked_up(self, lookup: Lookup, x: _Einsum, like: Node) -> _Einsum | None:
        """It declines unless the indices are few, and pick among the directions."""
        span = slice(lookup.axis, lookup.axis + len(lookup.indices))
        rank, new = x.block.output.ndim, self._labels(lookup.shape)
        if not (_named(x.own[rank:]) - _named(x.own[:rank])).issuperset(x.labels[span]):
            return None
        own, factors = list(x.own), list(x.factors)
        picked = zip(lookup.indices, x.labels[span], lookup.source.shape[span], strict=True)
        for index, label, size in picked:
            if not 0 < 2 * typical(index.size) <= typical(size):
                return None
            at = _labelled(index, range(len(new) - index.ndim, len(new)), dict(enumerate(new)))
            factors = [_factor_at(factor, label, at) for factor in factors]
            rows = p.reshape(p.like(one_hot(index, size), like), (*index.shape, size))
            # On a diagonal two dimensions share the label, and each gets the rows.
            for k in (k for k, name in enumerate(x.own) if name == label):
                own[k] = next(self._fresh)
                factors.append(_Factor(rows, (*at.labels, own[k])))
        kept = (*x.labels[: span.start], *new, *x.labels[span.stop :])
        return x._replace(own=tuple(own), factors=tuple(factors), labels=kept)

    def taken_apart(self, x: _Einsum) -> _Einsum:
        axes = [_named(x.own[span.start : span.stop]) for span in x.spans()]

        def count(factor: _Factor) -> int:
            return sum(not own.isdisjoint(factor.labels) for own in axes)

        pending, factors = list(x.factors), list[_Factor]()
        while pending:
            factor = pending.pop()
            parts = self._parts(factor) if len(factors) + len(pending) < _MOST_FACTORS else []
            # A factor with one axis only sheds its scale, so that σ / 2 and σ are one direction.
            scaled = factor.node.op is not p.CONTRACT and sum(map(count, parts)) == 1
            if parts and (count(factor) > 1 or (scaled and _is_scaling(parts))):
                pending += parts
            else:
                factors.append(factor)
        return x._replace(factors=tuple(reversed(factors)))

    def _parts(self, factor: _Factor) -> list[_Factor]:
        node, labels = factor
        if node.op is p.PERMUTE:
            return [_Factor(node.args[0], tuple(labels[k] for k in p.inverse(node.params["dims"])))]
        if p.is_squeeze(node):
            return [_Factor(node.args[0], _spread(labels, node.args[0].shape))]
        if node.op is p.NEG:
            return [_Factor(node.args[0], labels), _Factor(p.like(-1, node), ())]
        if node.op not in (p.MUL, p.DIV, p.CONTRACT):
            return []
        places = _places(node)
        names = {place: next(self._fresh) for place in places[0]} | dict(
            zip(places[2], labels, strict=True)
        )
        a, b = node.args[0], 1 / node.args[1] if node.op is p.DIV else node.args[1]
        return [_labelled(a, places[0], names), _labelled(b, places[1], names)]


def _is_scaling(parts: Sequence[_Factor]) -> bool:
    return len(parts) == 1 or any(part.node.size == 1 for part in parts)


def _places(node: Node) -> Sequence[Sequence[int]]:
    """A product's own labels, for its two arguments and its result."""
    if node.op is p.CONTRACT:
        return list(node.params["labels"])
    return [range(-x.ndim, 0) for x in (*node.args, node)]


def _labelled(node: Node, places: Sequence[int], names: Mapping[int, int | None]) -> _Factor:
    pairs = zip(places, node.shape, strict=True)
    return _Factor(node, tuple(None if size == 1 else names[place] for place, size in pairs))


def _spread(labels: Labels, shape: Sequence[int]) -> Labels:
    named = iter([label for label in labels if label is not None])
    return tuple(None if size == 1 else next(named) for size in shape)


def _identified(x: _Einsum, old: int | None, new: int | None) -> _Einsum:
    def renamed(labels: Labels) -> Labels:
        return tuple(new if label == old else label for label in labels)

    factors = tuple(_Factor(node, renamed(labels)) for node, labels in x.factors)
    return x._replace(own=renamed(x.own), factors=factors)


def _sliced(x: _Einsum, params: Mapping[str, int]) -> _Einsum:
    label = x.labels[params["axis"]]
    start, count, step = params["start"], params["count"], params["step"]
    windows = tuple(
        _Window(w.start + start * w.step, count, w.step * step) if own == label else w
        for w, own in zip(x.windows, x.own, strict=True)
    )
    factors = []
    for node, labels in x.factors:
        for axis in (axis for axis, own in enumerate(labels) if own == label):
            node = p.narrow(node, axis, start, count, step)
        factors.append(_Factor(node, labels))
    x = x._replace(windows=windows, factors=tuple(factors))
    if count > 1:
        return x
    labels = tuple(None if own == label else own for own in x.labels)
    return _identified(x._replace(labels=labels), label, None)


def _factor_at(factor: _Factor, label: int | None, index: _Factor) -> _Factor:
    node, labels = factor
    while label in labels:
        axis = labels.index(label)
        node = p.take(node, index.node, axis)
        labels = (*labels[:axis], *index.labels, *labels[axis + 1 :])
    return _Factor(node, labels)


def _rewritten(x: _Einsum, node: Node, current: Callable[[Nodes], list[Node]]) -> Node | None:
    """`current` gives nodes with the replacements that have been made so far."""
    factors = [_plain(_Factor(current([f.node])[0], f.labels)) for f in x.factors]
    spans, axes = x.spans(), current(x.block.axes)
    rank = x.block.output.ndim
    dimensions = list(zip(x.block.output.shape, x.own, x.windows, strict=False))
    found = False
    for k, span in enumerate(spans):
        own, windows = x.own[span.start : span.stop], x.windows[span.start : span.stop]
        elsewhere = x.own[rank : span.start] + x.own[span.stop :]
        meeting = [f for f in factors if not _named(own).isdisjoint(f.labels)]
        sizes = {a: n for f in meeting for a, n in zip(f.labels, f.node.shape, strict=True)}
        free = [label for label in sizes if label not in own]
        if (
            axes[k].op is p.VARIABLE
            and meeting
            and len(_named(own)) == sum(label is not None for label in own)
            and _named(own).isdisjoint((*x.labels, *x.own[:rank], *elsewhere))
            and _named(elsewhere).isdisjoint(free)
            and math.prod(sizes[label] for label in free) <= axes[k].size
        ):
            axes[k], found = ALONG(axes[k], _directions(meeting, free, own, windows, axes[k])), True
            factors = [f for f in factors if not any(f is other for other in meeting)]
            dimensions += [(sizes[label], label, _Window(0, sizes[label], 1)) for label in free]
        else:
            dimensions += zip(axes[k].shape, own, windows, strict=True)
    if not found:
        return None
    (output,), variables = current([x.block.output]), tuple(current(x.block.variables))
    block = p.like(Single(output, variables, tuple(axes)).node(), node)
    block = p.reshape(block, [size for size, _, _ in dimensions])
    for axis, (_, _, window) in enumerate(dimensions):
        block = p.narrow(block, axis, *window)
    labelled = _plain(_Factor(block, tuple(label for _, label, _ in dimensions)))
    return p.reshape(_contracted([labelled, *factors], x.labels), node.shape)


def _directions(
    factors: Sequence[_Factor],
    free: Sequence[int | None],
    own: Labels,
    windows: Sequence[_Window],
    x: Node,
) -> Node:
    """The product of some factors, with a row shaped like `x` for each value of the free labels."""
    order = [*free, *(object() if label is None else label for label in own)]
    rows = functools.reduce(operator.mul, [p.arrange(*factor, order) for factor in factors])
    rows = p.broadcast(rows, (*rows.shape[: len(free)], *(window.size for window in windows)))
    rows = p.reshape(rows, (-1, *rows.shape[len(free) :]))
    for axis, (window, size) in enumerate(zip(windows, x.shape, strict=True), 1):
        rows = p.embed(rows, axis, window.start, size, window.step)
    return p.like(rows, x)


def _plain(factor: _Factor) -> _Factor:
    """Without axes of size 1, and with the diagonal taken where a label repeats."""
    node = p.reshape(factor.node, p.without_unit_axes(factor.node.shape))
    labels = [label for label in factor.labels if label is not None]
    for first, second in _repeats(labels):
        rest = [axis for axis in range(node.ndim) if axis not in (first, second)]
        node = p.DIAGONAL(p.permute(node, [*rest, first, second]))
        labels[:] = [labels[axis] for axis in (*rest, first)]
    return _Factor(node, tuple(labels))


def _repeats(labels: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Two places with one label, for as long as the caller leaves any."""
    while len(set(labels)) < len(labels):
        second = next(k for k, label in enumerate(labels) if label in labels[:k])
        yield labels.index(labels[second]), second


def _contracted(factors: Sequence[_Factor], result: Labels) -> Node:
    """From left to right. A sum comes as early as it can, where use analysis will see it."""
    node, labels = factors[0]
    for k, (other, own) in enumerate([*factors[1:], _Factor(p.like(1, node), ())], 2):
        later = {*result, *(label for factor in factors[k:] for label in factor.labels)}
        kept = tuple(label for label in dict.fromkeys(labels + own) if label in later)
        node, labels = p.contract(node, labels, other, own, kept), kept
    return p.arrange(node, labels, [label for label in result if label is not None])
