"""Losses. Each is a formula for the entries, followed by a reduction."""

import math
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.activations import SIGMOID
from jetfold._lowerings.indexing import counting, position, with_axis
from jetfold._lowerings.promotion import promote, widened
from jetfold._lowerings.registry import emit, lowering, replacement, require
from jetfold._lowerings.scatter import scatter_reduce, tally
from jetfold._lowerings.softmax import log_softmax
from jetfold._lowerings.special import LOG1P, LOGSIGMOID

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)


def _reduced(losses: Node, reduction: int, count: p.Operand | None = None) -> Node:
    if reduction == NONE:
        return losses
    total = p.sum_(widened(losses))
    return total if reduction == SUM else total / (losses.size if count is None else count)


def _weighted(losses: Node, weight: Node | None) -> Node:
    return losses if weight is None else losses * weight


def _error(x: Node, target: Node) -> Node:
    a, b = promote(x, target, inexact=True)
    return widened(a) - widened(b)


@lowering(aten.mse_loss)
def _mse(x: Node, target: Node, reduction: int) -> Node:
    return _reduced(_error(x, target) ** 2, reduction)


@lowering(aten.l1_loss)
def _l1(x: Node, target: Node, reduction: int) -> Any:
    error = _error(x, target)
    return NotImplemented if error.dtype.is_complex else _reduced(p.ABS(error), reduction)


def _huber_kernel(error: Tensor, delta: float, out: Tensor | None = None) -> Tensor:
    slope = error.clamp(-delta, delta)
    return torch.mul(slope, torch.sub(error, slope, alpha=0.5), out=out)


HUBER_SLOPE = p.pointwise(
    "huber_slope",
    lambda x, delta, out=None: torch.clamp(x, -delta, delta, out=out),
    lambda t, y, x, delta: p.GATE(t, delta - p.ABS(x)),
    kinked=True,
    singular=False,
)
HUBER = p.smooth(
    "huber", _huber_kernel, lambda x, y, delta: HUBER_SLOPE(x, delta=delta), singular=False
)


@lowering(aten.huber_loss)
def _huber(x: Node, target: Node, reduction: int, delta: float) -> Node:
    return _reduced(HUBER(_error(x, target), delta=delta), reduction)


@lowering(aten.smooth_l1_loss)
def _smooth_l1(x: Node, target: Node, reduction: int, beta: float) -> Any:
    return _huber(x, target, reduction, beta) / beta if beta else _l1(x, target, reduction)


@lowering(aten.soft_margin_loss)
def _soft_margin(x: Node, target: Node, reduction: int) -> Node:
    return _reduced(-LOGSIGMOID(x * target), reduction)


# Binary cross entropy

_SMALLEST_VARIANCE, _SMALLEST_LOG = 1e-12, -100
"""PyTorch's bounds, which keep the loss and its gradient finite at probabilities of 0 and 1."""


def _bernoulli_kernel(x: Tensor, target: Tensor, out: Tensor | None = None) -> Tensor:
    losses: Tensor = aten.binary_cross_entropy.default(
        *torch.broadcast_tensors(x, target), None, NONE
    )
    return losses if out is None else out.copy_(losses)


def _bernoulli_by_input(t: Node, loss: Node, x: Node, target: Node) -> Node:
    saturated = x * (1 - x) < _SMALLEST_VARIANCE
    inner = p.where(saturated, 0.5, x)
    exact = (1 - target) / (1 - inner) - target / inner
    slope = p.where(saturated, (x - target) / _SMALLEST_VARIANCE, exact)
    # Reading the loss keeps its kernel, and so its check of the range, in a program of gradients.
    return t * p.where(p.eq(loss, loss), slope, math.nan)


def _bernoulli_by_target(t: Node, loss: Node, x: Node, target: Node) -> Node:
    low, high = p.LOG(x) < _SMALLEST_LOG, x >= 1
    log_no = p.where(high, _SMALLEST_LOG, LOG1P(-p.where(high, 0, x)))
    return t * (log_no - p.where(low, _SMALLEST_LOG, p.LOG(p.where(low, 1, x))))


BERNOULLI_LOSS = p.pointwise(
    "bernoulli_loss", _bernoulli_kernel, _bernoulli_by_input, _bernoulli_by_target
)


@lowering(aten.binary_cross_entropy)
def _binary_cross_entropy(x: Node, target: Node, weight: Node | None, reduction: int) -> Node:
    losses = BERNOULLI_LOSS(widened(x), widened(p.reshape(target, x.shape)))
    return _reduced(_weighted(losses, weight), reduction)


def _logistic_kernel(x: Tensor, total: Tensor, positive: Tensor, out: Tensor | None = None) -> Any:
    return torch.sub((total - positive) * x, total * aten.log_sigmoid.default(x), out=out)


LOGISTIC_LOSS = p.pointwise(
    "logistic_loss",
    _logistic_kernel,
    lambda t, y, x, total, positive: t * (total * SIGMOID(x) - positive),
    lambda t, y, x, total, positive: t * -LOGSIGMOID(-x),
    lambda t, y, x, total, positive: t * -x,
    singular=False,
)
"""`total · softplus(x) - positive · x`, for the weights of both classes and of the positive one."""


@lowering(aten.binary_cross_entropy_with_logits)
def _with_logits(
    x: Node, target: Node, weight: Node | None, pos_weight: Node | None, reduction: int
) -> Node:
    x, target = map(widened, promote(x, target))
    total, positive = p.like(1, x), target
    if pos_weight is not None:
        positive = target * p.like(pos_weight, x)
        total = 1 - target + positive
    return _reduced(_weighted(LOGISTIC_LOSS(x, total, positive), weight), reduction)


# Classes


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
        spread = p.sum_(_weighted(widened(x), _by_class(weight, x)), axis)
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
    return _reduced(losses, reduction, total), p.like(0, x) if unused else p.STOP(total)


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
        return _reduced(losses, reduction, total)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / x.shape[axis]
    terms = _weighted(widened(logs) * target, _by_class(weight, x))
    return _reduced(-p.sum_(terms, axis), reduction)


def _as_rows(x: Node) -> Node:
    return x if x.ndim == 2 else p.reshape(x, (1, x.size))


def _hinge(z: Node, counts: Node) -> Node:
    """A NaN fails the comparison, and adds nothing, as in PyTorch."""
    return p.where(counts & (z > 0), z, 0)


@lowering(aten.multi_margin_loss)
def _multi_margin(
    x: Node, target: Node, power: Number, margin: Number, weight: Node | None, reduction: int
) -> Node:
    scores = _as_rows(x)
    classes = position(p.reshape(target, (scores.shape[0], 1)), x, scores.shape[1])
    excess = scores - p.gather(scores, classes, 1) + margin
    terms = _hinge(excess, p.ne(counting(scores, 1), classes)) ** power
    terms = _weighted(terms, None if weight is None else p.take(with_axis(weight), classes))
    losses = p.sum_(terms, 1) / scores.shape[1]
    return _reduced(losses if target.ndim else p.reshape(losses, ()), reduction)


@lowering(aten.multilabel_margin_loss_forward)
def _multilabel_margin(x: Node, target: Node, reduction: int) -> tuple[Node, Node]:
    scores, labels = _as_rows(x), _as_rows(target)
    size, column = scores.shape[1], counting(scores, 1)
    # A row's labels end at its first negative entry.
    ends = p.full(size, labels.type.with_shape((scores.shape[0], 1)))
    ends = scatter_reduce(ends, p.zeros(labels.type), p.where(labels < 0, column, size), 1, "amin")
    listed = column < ends
    classes = position(p.where(listed, labels, 0), x, size)
    is_target = p.narrow(tally(p.where(listed, classes, size), 1, size + 1), 1, 0, size) > 0
    excess = 1 - p.unsqueeze(p.gather(scores, classes, 1), 2) + p.unsqueeze(scores, 1)
    terms = _hinge(excess, p.unsqueeze(listed, 2) & p.unsqueeze(~is_target, 1))
    rows: Shape = x.shape[:1] if x.ndim == 2 else ()
    losses = p.reshape(p.sum_(terms, (1, 2)), rows) / size
    return _reduced(losses, reduction), p.reshape(is_target, target.shape)


def _floored(variance: Node, floor: float) -> Node:
    """As in PyTorch, the gradient passes as if nothing had been raised to the floor."""
    raised = p.RELABEL(p.full(floor, variance.type), variance, forward=True)
    return p.where(variance < floor, raised, variance)


@replacement(torch.nn.functional.gaussian_nll_loss)
def _gaussian_nll(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """PyTorch's own asks Python whether a variance is negative, which `vmap` cannot answer."""
    if not isinstance(var, Tensor):
        var = torch.full_like(input, var)
    require(~(var < 0), ValueError("var has negative entry/entries"))
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    sizes = list(zip(var.shape, input.shape, strict=False))
    if var.ndim != input.ndim or any(a not in (1, b) for a, b in sizes):
        raise ValueError("var is of incorrect size")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not valid")
    var = emit(_floored, var, eps)
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


if hasattr(torch.nn.functional, "linear_cross_entropy"):

    @replacement(torch.nn.functional.linear_cross_entropy)
    def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
        """`options` pick a chunked kernel for the same loss, whose second derivatives are wrong."""
        return torch.nn.functional.linear_cross_entropy(*args, **kwargs)
