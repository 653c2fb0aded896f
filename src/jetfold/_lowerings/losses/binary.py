"""Losses for two classes, on probabilities and on logits."""

import math

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._lowerings.losses.reduction import NONE, reduced, weighted
from jetfold._lowerings.pointwise.activations import SIGMOID
from jetfold._lowerings.pointwise.special import LOG1P, LOGSIGMOID
from jetfold._lowerings.promotion import promote, widened
from jetfold._lowerings.registry import Computed, aten, lowering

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
    return reduced(weighted(losses, weight), reduction)


def _logistic_kernel(
    x: Tensor, total: Tensor, positive: Tensor, out: Tensor | None = None
) -> Computed:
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
    return reduced(weighted(LOGISTIC_LOSS(x, total, positive), weight), reduction)


@lowering(aten.soft_margin_loss)
def _soft_margin(x: Node, target: Node, reduction: int) -> Node:
    return reduced(-LOGSIGMOID(x * target), reduction)
