"""Losses on the difference between a prediction and its target."""

import math

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._lowerings.losses.reduction import reduced
from jetfold._lowerings.promotion import promote, widened
from jetfold._lowerings.registry import (
    Computed,
    Lowered,
    aten,
    emit,
    lowering,
    replacement,
    require,
)


def _error(x: Node, target: Node) -> Node:
    a, b = promote(x, target, inexact=True)
    return widened(a) - widened(b)


@lowering(aten.mse_loss)
def _mse(x: Node, target: Node, reduction: int) -> Node:
    return reduced(_error(x, target) ** 2, reduction)


@lowering(aten.l1_loss)
def _l1(x: Node, target: Node, reduction: int) -> Lowered:
    error = _error(x, target)
    return NotImplemented if error.dtype.is_complex else reduced(p.ABS(error), reduction)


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
    return reduced(HUBER(_error(x, target), delta=delta), reduction)


@lowering(aten.smooth_l1_loss)
def _smooth_l1(x: Node, target: Node, reduction: int, beta: float) -> Lowered:
    return _huber(x, target, reduction, beta) / beta if beta else _l1(x, target, reduction)


def _floored(variance: Node, floor: float) -> Node:
    """As in PyTorch, the gradient passes as if nothing had been raised to the floor."""
    raised = p.UNTRACKED_WRITE(p.full(floor, variance.type), variance, forward=True)
    return p.where(variance < floor, raised, variance)


@replacement(torch.nn.functional.gaussian_nll_loss)
def _gaussian_nll(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Computed:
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
