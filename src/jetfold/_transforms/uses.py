"""Use analysis: which linear combinations of a derivative's entries does the program read?

Each entry of a node that is linear in the derivative is a short list of terms, held in NumPy arrays
with one more axis than the node. Where such a node meets anything else, its entries are uses.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import LEAF, PART, Node, Nodes, ancestors, between
from jetfold._transforms.staged import MAPPED

Array = Any
Rows = Sequence[Mapping[int, float]]
"""Combinations of a node's entries: the weight of each, by its place in row-major order."""
_LIMIT = 1 << 22
"""The most terms that one node may have. Beyond it, its operands count as used."""
_LARGEST_CONSTANT = 1 << 18
_LINEAR = {PART, p.STOP, p.FREEZE, p.CONVERT, p.RESHAPE, p.PERMUTE, p.BROADCAST, p.FLIP, p.DIAGONAL}
_LINEAR |= {p.SLICE, p.CONCAT, p.SUM, p.NEG, p.ADD, p.SUB, p.WHERE}
_LINEAR |= {p.MUL, p.DIV, p.CONTRACT, p.TAKE, p.GATHER}


class Terms(NamedTuple):
    """`weight` times the derivative of `output` by inputs `first` and `second`, for `sample`."""

    weight: Array
    sample: Array
    output: Array
    first: Array
    second: Array

    def each(self, f: Callable[[Array], Array]) -> "Terms":
        return Terms(*map(f, self))

    def scaled(self, factor: Array, shape: Sequence[int]) -> "Terms":
        terms = self.spread(shape)
        return terms._replace(weight=terms.weight * np.asarray(factor)[..., None])

    def spread(self, shape: Sequence[int]) -> "Terms":
        return self.each(lambda a: np.broadcast_to(a, (*shape, a.shape[-1])))

    def summed(self, axes: Sequence[int]) -> "Terms":
        kept = [axis for axis in range(self.weight.ndim - 1) if axis not in axes]
        shape = [self.weight.shape[axis] for axis in kept]
        return self.each(lambda a: a.transpose(*kept, *axes, -1).reshape(*shape, -1))


class Constants:
    """Values known at planning time. An input counts only if it is among `given`."""

    def __init__(self, given: Mapping[Node, torch.Tensor]) -> None:
        self.given = given
        self.read: set[Node] = set()

    def __call__(self, node: Node) -> Array | None:
        nodes = ancestors([node])
        if len(nodes) > 64 or not all(map(self._is_known, nodes)):
            return None
        values: dict[Node, Any] = {}
        with _torch.Suspended():
            for x in nodes:
                if x.op is LEAF:
                    values[x] = self.given[x]
                elif x.op.kernel is None:
                    values[x] = values[x.args[0]]
                else:
                    values[x] = x.op.kernel(*(values[arg] for arg in x.args), **x.params)
            result = values[node].detach().to("cpu", torch.float64).numpy()
        self.read.update(x for x in nodes if x.op is LEAF)
        return result if np.isfinite(result).all() else None

    def _is_known(self, x: Node) -> bool:
        if x.size > _LARGEST_CONSTANT or x.dtype.is_complex or x.device.type == "meta":
            return False
        if x.op is LEAF:
            return x in self.given
        return x.op in (p.STOP, p.FREEZE) or (x.op.kernel is not None and x.op.pure)


def block_terms(shapes: Sequence[Sequence[int]], offsets: Sequence[int]) -> Terms:
    """The entries of a block whose axes are those of an output, and of one or two inputs."""
    shape = [size for part in shapes for size in part]
    indices, after = [], len(shape)
    for part, offset in zip(shapes, offsets, strict=True):
        after -= len(part)
        indices.append(np.arange(offset, offset + math.prod(part)).reshape(*part, *[1] * after, 1))
    zero = np.zeros(1, np.int64)
    return Terms(np.ones(1), zero, *indices, *[zero] * (3 - len(indices))).spread(shape)


class _Linear(dict[Node, Any]):
    """The terms of each linear node. A block's are made when they are first needed."""

    def terms(self, node: Node) -> Terms | None:
        if callable(self.get(node)):
            self[node] = self[node]()
        return self.get(node)


def uses(
    blocks: Mapping[Node, Callable[[], Terms]],
    total: int,
    outputs: Nodes,
    constants: Constants,
    outer: Callable[[Node, int], Rows | None],
) -> list[Terms] | None:
    """The nodes through which the outputs see the live blocks, or `None` if they may see all.

    A derivative is linear in the function, so an outer one reads only some combinations of an
    argument's entries: `outer(node, position)`, if they are known.
    """
    linear, used = _Linear(blocks), dict.fromkeys(node for node in outputs if node in blocks)
    combined: list[Terms] = []
    for node in between(blocks, outputs):
        if node.op is MAPPED:
            continue
        args = node.args
        if node.op is PART and args[0].op is MAPPED:
            args = (args[0].args[node.params["index"]],)
        if not any(arg in linear for arg in args):
            continue
        terms = None
        if (
            node.size
            and not node.tagged
            and not node.parts
            and node.op in _LINEAR
            and all(x.size <= 64 * _LIMIT for x in args)
        ):
            terms = _through(node, [linear.terms(arg) for arg in args], constants)
        if terms is not None:
            linear[node] = terms
            continue
        for position, arg in enumerate(args):
            if arg not in linear:
                continue
            rows = outer(node, position) if arg.size <= _LIMIT // 16 else None
            if rows is not None and (terms := linear.terms(arg)) is not None:
                combined += _combinations(terms, rows)
            else:
                used[arg] = None
    used.update(dict.fromkeys(node for node in outputs if node in linear))
    if sum(block in used for block in blocks) == total or sum(x.size for x in used) > _LIMIT // 16:
        return None
    found = combined + [terms for node in used if (terms := linear.terms(node)) is not None]
    return found if sum(terms.weight.size for terms in found) <= _LIMIT else None


def _combinations(terms: Terms, rows: Rows) -> list[Terms]:
    flat = terms.each(lambda a: a.reshape(-1, a.shape[-1]))
    return [
        Terms(*(a[list(row)] for a in flat)).scaled(list(row.values()), [len(row)]).summed([0])
        for row in rows
    ]


def _through(node: Node, operands: Sequence[Terms | None], constants: Constants) -> Terms | None:
    op, params, x = node.op, node.params, operands[0]
    if x is not None and (view := _view(node, x)) is not None:
        return view
    present = [terms for terms in operands if terms is not None]
    size = max(node.size, *(arg.size for arg in node.args if not arg.parts), 0)
    if size * sum(terms.weight.shape[-1] for terms in present) > _LIMIT:
        return None
    if op in (p.ADD, p.SUB):  # an operand from elsewhere adds no term
        signs = (1, 1 if op is p.ADD else -1)
        return _joined([t.scaled(s, node.shape) for t, s in zip(operands, signs, strict=True) if t])
    if op is p.CONCAT:
        return _concatenated(node, operands)
    if op is p.WHERE and (mask := constants(node.args[0])) is not None:
        pairs = zip(operands[1:], (mask, 1 - mask), strict=True)
        return _joined([terms.scaled(factor, node.shape) for terms, factor in pairs if terms])
    if len(node.args) == 1 and x is not None:
        if op is p.SUM:
            return x.summed(params["dim"])
        return x.scaled(-1, node.shape) if op is p.NEG else None
    if len(present) > 1 or op not in (p.MUL, p.DIV, p.CONTRACT, p.TAKE, p.GATHER):
        return None
    side = int(x is None)
    if (side and op not in (p.MUL, p.CONTRACT)) or (c := constants(node.args[1 - side])) is None:
        return None
    return _with_constant(node, present[0], side, c)


def _view(node: Node, x: Terms) -> Terms | None:
    op, params = node.op, node.params
    if op in (p.STOP, p.FREEZE) or (op is p.CONVERT and node.dtype.is_floating_point):
        return x
    if op is p.RESHAPE and (node.size <= _LIMIT or x.weight.strides[0] == 0):
        return x.each(lambda a: a.reshape(*node.shape, -1))
    if op is p.PERMUTE:
        return x.each(lambda a: a.transpose(*params["dims"], -1))
    if op is p.BROADCAST:
        return x.spread(node.shape)
    if op is p.FLIP:
        return x.each(lambda a: np.flip(a, params["dims"]))
    if op is p.DIAGONAL:
        return x.each(lambda a: a.diagonal(0, -3, -2).swapaxes(-1, -2))
    if op is p.SLICE:
        start, step = params["start"], params["step"]
        window = slice(start, start + params["count"] * step, step)
        return x.each(lambda a: a[(*[slice(None)] * params["axis"], window)])
    if op is PART and node.size <= 16 * _LIMIT and not x.sample.any():  # the result of a `vmap`
        samples = np.arange(node.shape[0]).reshape(-1, *[1] * node.ndim)
        return x._replace(sample=samples + np.zeros(x.weight.shape[-1], np.int64)).spread(
            node.shape
        )
    return None


def _with_constant(node: Node, x: Terms, side: int, constant: Array) -> Terms | None:
    op = node.op
    if op is p.MUL:
        return x.scaled(constant, node.shape)
    if op is p.DIV:
        return x.scaled(1 / constant, node.shape) if constant.all() else None
    if op is p.CONTRACT:
        labels = node.params["labels"]
        order = list(dict.fromkeys([*labels[2], *labels[0], *labels[1]]))

        def arranged(a: Array, own: Sequence[int]) -> Array:
            a = a.transpose(*(own.index(v) for v in order if v in own), *range(len(own), a.ndim))
            return np.expand_dims(a, [i for i, v in enumerate(order) if v not in own])

        terms, factor = (
            x.each(lambda a: arranged(a, labels[side])),
            arranged(constant, labels[1 - side]),
        )
        shape = np.broadcast_shapes(terms.weight.shape[:-1], factor.shape)
        if math.prod(shape) * x.weight.shape[-1] > _LIMIT:
            return None
        return terms.scaled(factor, shape).summed(range(node.ndim, len(order)))
    index, axis = constant.astype(np.int64), node.params["axis"]
    if index.min() < 0 or index.max() >= node.args[0].shape[axis]:
        return None
    if op is p.TAKE:
        return x.each(lambda a: a.take(index, axis))
    return x.each(lambda a: np.take_along_axis(a, index[..., None], axis))


def _joined(parts: Sequence[Terms]) -> Terms:
    return Terms(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


def _concatenated(node: Node, operands: Sequence[Terms | None]) -> Terms:
    width = max(terms.weight.shape[-1] for terms in operands if terms)
    nothing = Terms(np.zeros(1), *[np.zeros(1, np.int64)] * 4)

    def padded(a: Array) -> Array:
        return np.pad(a, [(0, 0)] * node.ndim + [(0, width - a.shape[-1])])

    pairs = zip(operands, node.args, strict=True)
    parts = [(terms or nothing.spread(arg.shape)).each(padded) for terms, arg in pairs]
    return Terms(*(np.concatenate(a, node.params["axis"]) for a in zip(*parts, strict=True)))
