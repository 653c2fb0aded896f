"""Every spelling of a matrix product."""

import string
from collections.abc import Hashable

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.movement.views import diagonal
from jetfold._lowerings.promotion import promote
from jetfold._lowerings.registry import aten, lowering

Term = tuple[Node, list[Hashable]]

lowering(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)(p.matmul)


@lowering(aten.vdot)
def _vdot(a: Node, b: Node) -> Node:
    return p.matmul(p.conj(a), b)


@lowering(aten.linear)
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    product = p.matmul(x, p.swap(weight) if weight.ndim == 2 else weight)
    return product if bias is None else product + bias


def _scaled_sum(x: Node, product: Node, beta: Number, alpha: Number) -> Node:
    """With beta = 0, `x` is ignored, and so are its NaNs."""
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@lowering(aten.addmm.default, aten.addmv, aten.baddbmm.default)
def _addmm(x: Node, a: Node, b: Node, *, beta: Number, alpha: Number) -> Node:
    return _scaled_sum(x, p.matmul(a, b), beta, alpha)


@lowering(aten.addbmm)
def _addbmm(x: Node, a: Node, b: Node, *, beta: Number, alpha: Number) -> Node:
    return _scaled_sum(x, p.contract(a, "bik", b, "bkj", "ij"), beta, alpha)


@lowering(aten.addr)
def _addr(x: Node, a: Node, b: Node, *, beta: Number, alpha: Number) -> Node:
    x, a, b = promote(x, a, b)
    return _scaled_sum(x, p.unsqueeze(a, 1) * b, beta, alpha)


@lowering(aten.trace)
def _trace(x: Node) -> Node:
    return p.sum_(diagonal(x if x.inexact else p.convert(x, torch.int64), 0, 0, 1))


def _labels(subscripts: str, rank: int) -> list[Hashable]:
    """The axes under an ellipsis get negative numbers, counted from its end, so they broadcast."""
    before, dots, after = subscripts.partition("...")
    return [*before, *(range(len(before) + len(after) - rank, 0) if dots else ()), *after]


def _distinct(x: Node, labels: list[Hashable]) -> Term:
    for label in list(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            x = diagonal(x, 0, first, second)
            labels = [*(v for i, v in enumerate(labels) if i not in (first, second)), label]
    return x, labels


@lowering(aten.einsum)
def _einsum(equation: str, operands: tuple[Node, ...], *, path: Shape | None) -> Node:
    """`path` is only a hint of an order, and one for a single sample."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [
        _distinct(x, _labels(subscripts, x.ndim))
        for x, subscripts in zip(promote(*operands), inputs.split(","), strict=True)
    ]
    if not arrow:
        letters = string.ascii_uppercase + string.ascii_lowercase
        output = "..." + "".join(letter for letter in letters if inputs.count(letter) == 1)
    hidden = len({label for _, labels in terms for label in labels if isinstance(label, int)})
    return p.einsum(terms, _labels(output, len(output.replace("...", "")) + hidden))


@lowering(aten.tensordot)
def _tensordot(a: Node, b: Node, axes_a: Shape, axes_b: Shape) -> Node:
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip(axes_a, axes_b, strict=True):
        right[j] = left[i]
    return p.contract(a, left, b, right, [v for v in left + right if (v in left) != (v in right)])


@lowering(aten.bilinear)
def _bilinear(a: Node, b: Node, weight: Node, bias: Node | None) -> Node:
    batch = range(a.ndim - 1)
    terms: list[Term] = [(a, [*batch, "i"]), (weight, [*"oij"]), (b, [*batch, "j"])]
    product = p.einsum(terms, [*batch, "o"])
    return product if bias is None else product + bias
