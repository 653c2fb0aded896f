"""Layers that draw in training. The draws themselves are made by the tracer."""

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node
from jetfold._lowerings.reductions.cumulative import CUMSUM
from jetfold._lowerings.registry import Computed, aten, decomposition
from jetfold._targets import target_of


def _reorders(x: Tensor, rate: float, train: bool) -> bool:
    """Whether `torch.func` lays out the mask otherwise than PyTorch's definition does.

    Under its transforms the mask is contiguous, and elsewhere it follows the strides of `x`. On a
    GPU both reach `native_dropout` instead.
    """
    draws = train and 0 < rate < 1 and bool(_torch.state.trace.levels)
    return draws and not target_of(x.device).kernels.fused_dropout and not x.is_contiguous()


@decomposition(aten.dropout)
def _dropout(x: Tensor, rate: float, train: bool) -> Computed:
    if not _reorders(x, rate, train):
        return NotImplemented
    return x * (x.new_empty(x.shape).bernoulli_(1 - rate) / (1 - rate))


@decomposition(aten.native_dropout)
def _native_dropout(x: Tensor, rate: float, train: bool | None) -> Computed:
    """For a mask that all samples share, `torch.func` passes over a GPU's fused kernel."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    trace = _torch.state.trace
    shared = "same" in (*trace.directions, *(level.randomness for level in trace.maps))
    if not (shared and target_of(x.device).kernels.fused_dropout):
        return NotImplemented
    mask = x.new_empty(x.shape).bernoulli_(1 - rate)
    return x * mask * (1 / (1 - rate) if rate < 1 else 0), mask.bool()


def dealt(stream: Node, x: Node) -> Node:
    """The slopes of `rrelu`: each entry that is not positive takes the stream's next number."""
    takes = p.convert(p.reshape(x <= 0, stream.shape), torch.int64)
    before = p.concat([p.zeros(takes.type.with_shape((1,))), CUMSUM(takes, axis=0)])
    return p.like(p.reshape(p.take(stream, p.narrow(before, 0, 0, x.size)), x.shape), x)


@decomposition(aten.rrelu_with_noise.default)
def _rrelu(
    x: Tensor, noise: Tensor, lower: float, upper: float, train: bool, _: object
) -> Computed:
    return NotImplemented if train else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


@decomposition(aten.rrelu_with_noise_.default)
def _rrelu_in_place(x: Tensor, *args: object) -> Computed:
    return x.copy_(aten.rrelu_with_noise.default(x, *args))
