"""Negative log-likelihood and cross entropy over classes."""

from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._lowerings.indexing.indexing import position
from jetfold._lowerings.losses.reduction import NONE, reduced, weighted
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.softmax import log_softmax
from jetfold._lowerings.registry import aten, lowering, replacement


def _class_axis(x: Node) -> int:
    return int(x.ndim > 1)


def _by_class(weight: Node | None, x: Node) -> Node | None:
    if weight is None:
        return None
    return p.reshape(weight, p.resized((1,) * x.ndim, _class_axis(x), weight.size))


def _picked(x: Node, classes: Node) -> Node:
    axis = _class_axis(x)
    return p.squeeze(p.gather(x, p.unsqueeze(classes, axis), axis), axis)


def _class_losses(
    x: Node, target: Node, weight: Node | None, ignored: int, smoothing: float = 0
) -> tuple[Node, Node]:
    """The losses of log-probabilities, and the total weight of the targets that count."""
    axis = _class_axis(x)
    target = p.reshape(p.convert(target, torch.int64), p.without(x.shape, (axis,)))
    counts = p.ne(target, ignored)
    classes = position(p.where(counts, target, 0), x, x.shape[axis])
    shares = p.full(1, widened(x).type.with_shape(target.shape))
    if weight is not None:
        shares = p.take(widened(weight), classes)
    # The mask comes before the weight, whose derivative must not see an ignored -∞.
    losses = p.where(counts, widened(_picked(x, classes)), 0) * shares
    if smoothing:
        spread = p.sum_(weighted(widened(x), _by_class(weight, x)), axis)
        losses = losses * (1 - smoothing) + spread * (smoothing / x.shape[axis])
    if smoothing or weight is not None:
        losses = p.where(counts, losses, 0)
    return -losses, p.sum_(p.where(counts, shares, 0))


@lowering(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_with_weight(
    x: Node, target: Node, weight: Node | None, reduction: int, ignored: int
) -> tuple[Node, Node]:
    losses, total = _class_losses(x, target, weight, ignored)
    unused = reduction == NONE and x.ndim > 1
    return reduced(losses, reduction, total), p.like(0, x) if unused else p.DETACH(total)


@lowering(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd)
def _nll(x: Node, target: Node, weight: Node | None, reduction: int, ignored: int) -> Node:
    return _nll_with_weight(x, target, weight, reduction, ignored)[0]


@lowering(aten.cross_entropy_loss)
def _cross_entropy(
    x: Node, target: Node, weight: Node | None, reduction: int, ignored: int, smoothing: float
) -> Node:
    axis = _class_axis(x)
    logs = log_softmax(x, axis)
    if x.shape != target.shape or not target.inexact:
        losses, total = _class_losses(logs, target, weight, ignored, smoothing)
        return reduced(losses, reduction, total)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / x.shape[axis]
    terms = weighted(widened(logs) * target, _by_class(weight, x))
    return reduced(-p.sum_(terms, axis), reduction)


if hasattr(torch.nn.functional, "linear_cross_entropy"):

    @replacement(torch.nn.functional.linear_cross_entropy)
    def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
        """`options` pick a chunked kernel for the same loss, whose second derivatives are wrong."""
        return torch.nn.functional.linear_cross_entropy(*args, **kwargs)
