"""What each entry of a node is made of, where the node is linear in a derivative.

An entry is a short list of terms, held in NumPy arrays with one more axis than the node. An axis
that a `vmap` added is *collapsed* to size 1, since all of its samples have the same terms.

Terms form one combination only if they have the same `sample`. So whatever sets terms apart
(another sample, a factor that is not constant, a `detach`) gives them a new one, which is safe.

For a Hessian h of shape (2, 2), the one entry of `h[0, 0] - 3 * h[1, 1]` has the terms

    weight [1, -3]    sample [0, 0]    output [0, 0]    first [0, 1]    last [0, 1]
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jetfold import _primitives as p
from jetfold._graph import PART, Kept, Node, Shape, listed, typical
from jetfold._planner.uses.constants import Constants

Array = npt.NDArray[Any]
LIMIT = 1 << 22
"""The most terms that one node may have. Beyond it, its operands count as used."""
_LARGEST_SCALED = 1 << 16
_VIEWS = {
    PART,
    p.DETACH,
    p.NO_GRAD,
    p.CONVERT,
    p.TO_TILES,
    p.FROM_TILES,
    p.RESHAPE,
    p.PERMUTE,
    p.BROADCAST,
}
_VIEWS |= {p.FLIP, p.DIAGONAL, p.SLICE, p.EMBED, p.DIAGONAL_MATRIX}
_ELEMENTWISE = {p.NEG, p.ADD, p.SUB, p.WHERE, p.MUL, p.DIV}
LINEAR = _VIEWS | _ELEMENTWISE | {p.SUM, p.CONCAT, p.CONTRACT, p.TAKE, p.GATHER}


class Terms(NamedTuple):
    """`weight` times one derivative of `output`, for `sample`.

    `last` is the index along a block's last axis, and `first` tells the block and the other axes.
    They are two arrays so that neither need be as large as a Hessian.
    """

    weight: Array
    sample: Array
    output: Array
    first: Array
    last: Array

    @property
    def shape(self) -> Shape:
        return tuple(self.weight.shape[:-1])

    def each(self, f: Callable[[Array], Array]) -> "Terms":
        return Terms(*map(f, self))

    def scaled(self, factor: npt.ArrayLike, shape: Sequence[int]) -> "Terms":
        terms = self.spread(shape)
        return terms._replace(weight=terms.weight * np.asarray(factor)[..., None])

    def spread(self, shape: Sequence[int]) -> "Terms":
        return self.each(lambda a: np.broadcast_to(a, (*shape, a.shape[-1])))

    def summed(self, axes: Sequence[int]) -> "Terms":
        kept = [axis for axis in range(self.weight.ndim - 1) if axis not in axes]
        shape = [self.weight.shape[axis] for axis in kept]
        return self.each(lambda a: a.transpose(*kept, *axes, -1).reshape(*shape, -1))


def block_terms(shapes: Sequence[Sequence[int]], offsets: Sequence[int]) -> Terms:
    """The entries of a block whose axes are those of `output`, `first` and `last`."""
    shape = [size for part in shapes for size in part]
    indices, after = [], len(shape)
    for part, offset in zip(shapes, offsets, strict=True):
        after -= len(part)
        indices.append(np.arange(offset, offset + math.prod(part)).reshape(*part, *[1] * after, 1))
    return Terms(np.ones(1), np.zeros(1, np.int64), *indices).spread(shape)


def _collapsed(terms: Terms, node: Node) -> set[int]:
    """Counted from the end, as broadcasting does."""
    return {a for a in range(-node.ndim, 0) if terms.shape[a] == 1 != node.shape[a]}


def _kept(node: Node, position: int, terms: Terms) -> set[int] | None:
    """Where a node puts an argument's collapsed axes, or `None` if it mixes or sums samples."""
    fates = [node.op.axes(node)[position][a] for a in _collapsed(terms, node.args[position])]
    kept = {fate.axis - node.ndim for fate in fates if isinstance(fate, Kept)}
    return kept if len(kept) == len(fates) else None


def _shape(node: Node, collapsed: set[int]) -> Shape:
    return tuple(1 if a in collapsed else listed(node.shape[a]) for a in range(-node.ndim, 0))


class Tracker:
    """Gives a node's terms from its operands', or `None` if it uses them as they are."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.samples = 1

    def __call__(self, node: Node, operands: Sequence[Terms | None]) -> Terms | None:
        op, x = node.op, operands[0]
        if op in _VIEWS and x is not None:
            return self._view(node, x)
        if any(terms.weight.size > LIMIT for terms in operands if terms):
            return None
        if op is p.SUM and x is not None:
            total = x.summed(node.params["dim"])
            return self._apart(total) if _kept(node, 0, x) is None else total
        if op in _ELEMENTWISE or op is p.CONCAT:
            return self._combined(node, operands)
        side = int(x is None)
        terms = operands[side]
        if terms is None or operands[1 - side] is not None or (side and op is not p.CONTRACT):
            return None
        constant = self.constants(node.args[1 - side])
        if constant is None:
            return None
        if op is p.CONTRACT:
            return _contracted(node, terms, side, constant)
        return _indexed(node, terms, constant.astype(np.int64))

    def _apart(self, terms: Terms, kinds: npt.ArrayLike = 0) -> Terms | None:
        """The terms with samples that no others have, and that differ where `kinds` does."""
        if terms.weight.size > LIMIT:
            return None
        low, high, count = int(terms.sample.min()), int(terms.sample.max()), np.max(kinds) + 1
        start, self.samples = self.samples, self.samples + (high - low + 1) * int(count)
        if self.samples >= 1 << 62:
            return None
        sample = (terms.sample - low) * count + np.asarray(kinds)[..., None] + start
        return terms._replace(sample=sample)

    def _view(self, node: Node, x: Terms) -> Terms | None:
        op, params = node.op, node.params
        if op is PART:  # the result of a `vmap`
            return x.each(lambda a: a[None])
        if op in (p.DETACH, p.NO_GRAD):
            return self._apart(x)
        if op in (p.TO_TILES, p.FROM_TILES, p.CONVERT):
            return x if node.dtype.is_floating_point else None
        axes = _kept(node, 0, x)
        if op is p.FLIP:
            x = x.each(lambda a: np.flip(a, params["dims"]))
            return self._apart(x) if axes is None else x
        if axes is None:  # a slice picks some samples, and the others merge them with other axes
            return self._apart(x) if op is p.SLICE else None
        if op is p.RESHAPE:
            fits = x.weight.size <= 16 * LIMIT
            return x.each(lambda a: a.reshape(*_shape(node, axes), -1)) if fits else None
        if op is p.BROADCAST:
            return x.spread(_shape(node, axes))
        if op in (p.EMBED, p.DIAGONAL_MATRIX):
            return _among_zeros(node, x, _shape(node, axes))
        if op is p.DIAGONAL:
            return x.each(lambda a: a.diagonal(0, -3, -2).swapaxes(-1, -2))
        if op is p.PERMUTE:
            x = x.each(lambda a: a.transpose(*params["dims"], -1))
            return self._apart(x) if len(axes) > 1 else x
        start, step = params["start"], params["step"]
        window = slice(start, start + params["count"] * step, step)
        return x.each(lambda a: a[(*[slice(None)] * params["axis"], window)])

    def _combined(self, node: Node, operands: Sequence[Terms | None]) -> Terms | None:
        present = [(t, x) for t, x in zip(operands, node.args, strict=True) if t is not None]
        sets = [_collapsed(terms, arg) for terms, arg in present]
        axes = set().union(*sets)
        shape = _shape(node, axes)
        if (
            any(t.shape[a] > 1 for t, x in present for a in axes if -a <= x.ndim)
            or math.prod(shape) * sum(terms.weight.shape[-1] for terms, _ in present) > LIMIT
        ):
            return None
        if any(own != axes for own in sets):
            operands = [terms and self._apart(terms) for terms in operands]
            if sum(terms is not None for terms in operands) < len(present):
                return None
        if node.op is p.CONCAT:
            return (
                None if node.params["axis"] - node.ndim in axes else _stacked(node, operands, axes)
            )
        if node.op in (p.MUL, p.DIV):
            return self._scaled(node, operands, shape) if len(present) == 1 else None
        factors: Sequence[npt.ArrayLike] = {p.NEG: [-1], p.ADD: [1, 1], p.SUB: [1, -1]}.get(
            node.op, []
        )
        if node.op is p.WHERE:
            if (mask := self._fitting_constant(node.args[0], shape)) is None:
                return None
            factors = [0, mask, 1 - mask]
        # An operand from elsewhere adds no term.
        parts = [t.scaled(f, shape) for t, f in zip(operands, factors, strict=True) if t]
        return Terms(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))

    def _fitting_constant(self, node: Node, shape: Shape) -> Array | None:
        """Its value, unless it has none yet or varies along a collapsed axis."""
        fits = all(size in (1, shape[a]) for a, size in enumerate(node.shape, -node.ndim))
        return self.constants(node) if fits else None

    def _scaled(self, node: Node, operands: Sequence[Terms | None], shape: Shape) -> Terms | None:
        side = int(operands[0] is None)
        terms, factor = operands[side], node.args[1 - side]
        if terms is None or (side and node.op is p.DIV):
            return None
        constant = self._fitting_constant(factor, shape)
        if constant is not None and (node.op is p.MUL or constant.all()):
            return terms.scaled(constant if node.op is p.MUL else 1 / constant, shape)
        if not 1 < math.prod(shape) <= _LARGEST_SCALED:
            return None
        # `shape` has taken the sizes of the axes that are listed, and a collapsed one needs none.
        own = [min(typical(size), shape[a]) for a, size in enumerate(factor.shape, -factor.ndim)]
        return self._apart(terms.spread(shape), np.arange(math.prod(own)).reshape(own))


def _among_zeros(node: Node, x: Terms, shape: Shape) -> Terms | None:
    if math.prod(shape) * x.weight.shape[-1] > LIMIT:
        return None
    if node.op is p.DIAGONAL_MATRIX:
        return x.each(lambda a: a[..., None, :]).scaled(np.eye(shape[-1]), shape)
    axis, start, step = (node.params[name] for name in ("axis", "start", "step"))
    places = start + step * np.arange(x.shape[axis])
    sources, present = np.zeros(shape[axis], np.int64), np.zeros(shape[axis])
    sources[places], present[places] = np.arange(len(places)), 1
    along = present.reshape(-1, *[1] * (len(shape) - axis - 1))
    return x.each(lambda a: a.take(sources, axis)).scaled(along, shape)


def _contracted(node: Node, x: Terms, side: int, constant: Array) -> Terms | None:
    labels = node.params["labels"]
    if any(labels[side][axis] in labels[1 - side] for axis in _collapsed(x, node.args[side])):
        return None
    order = list(dict.fromkeys([*labels[2], *labels[0], *labels[1]]))

    def arranged(a: Array, own: Sequence[int]) -> Array:
        a = a.transpose(*(own.index(v) for v in order if v in own), *range(len(own), a.ndim))
        return np.expand_dims(a, [i for i, v in enumerate(order) if v not in own])

    terms = x.each(lambda a: arranged(a, labels[side]))
    factor = arranged(constant, labels[1 - side])
    shape = np.broadcast_shapes(terms.shape, factor.shape)
    if math.prod(shape) * x.weight.shape[-1] > LIMIT:
        return None
    return terms.scaled(factor, shape).summed(range(node.ndim, len(order)))


def _indexed(node: Node, x: Terms, index: Array) -> Terms | None:
    axis, arg = node.params["axis"], node.args[0]
    collapsed = _collapsed(x, arg)
    if (
        index.min() < 0
        or index.max() >= arg.shape[axis]
        or _kept(node, 0, x) is None
        or index.size * x.weight.size > LIMIT * (arg.shape[axis] if node.op is p.TAKE else arg.size)
    ):
        return None
    if node.op is p.TAKE:
        return x.each(lambda a: a.take(index, axis))
    if any(index.shape[a] > 1 for a in collapsed):
        return None
    return x.each(lambda a: np.take_along_axis(a, index[..., None], axis))


def _stacked(node: Node, operands: Sequence[Terms | None], collapsed: set[int]) -> Terms:
    width = max(terms.weight.shape[-1] for terms in operands if terms)
    nothing = Terms(np.zeros(1), *[np.zeros(1, np.int64)] * 4)

    def padded(a: Array) -> Array:
        return np.pad(a, [(0, 0)] * node.ndim + [(0, width - a.shape[-1])])

    pairs = zip(operands, node.args, strict=True)
    parts = [(terms or nothing).spread(_shape(x, collapsed)).each(padded) for terms, x in pairs]
    return Terms(*(np.concatenate(a, node.params["axis"]) for a in zip(*parts, strict=True)))
