"""Batch and instance norm in training, which write to running statistics without declaring it."""

import math
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._lowerings.normalisation.layers import by_batch, by_groups
from jetfold._lowerings.pointwise.activations import RELU
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.reductions import mean as mean_of
from jetfold._lowerings.registry import aten, decomposition, emit


def _running_statistics(
    x: Node, weight: Any, bias: Any, running: Any, momentum: float, eps: float, instances: bool
) -> list[Node | None]:
    """The layer's own node is built again, and merges with the one that gave its result."""
    if instances:
        _, mean, r = by_groups(x, x.shape[1], weight, bias, eps)
    else:
        mean, r = (p.unsqueeze(each, 0) for each in by_batch(x, weight, bias, eps)[1:])
    n = x.size // mean.size
    unbiased = RELU(r**-2 - eps) * (n / (n - 1) if n > 1 else math.nan)
    return [
        None
        if old is None
        else p.DETACH(p.like(widened(old) * (1 - momentum) + mean_of(new, 0) * momentum, old))
        for old, new in zip(running, (mean, unbiased), strict=True)
    ]


def _track(x: Tensor, weight: Any, bias: Any, running: Any, *settings: Any) -> None:
    if x.numel():
        updated = emit(_running_statistics, x, weight, bias, running, *settings)
        for old, new in zip(running, updated, strict=True):
            if old is not None:
                old.copy_(new.detach())


def _tracking(op: Any) -> None:
    @decomposition(op)
    def layer(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
        training, momentum, eps = rest[:3]
        if not training or (mean is None and variance is None):
            return NotImplemented
        y = op(x, weight, bias, None, None, *rest)
        _track(x, weight, bias, (mean, variance), momentum, eps, op is aten.instance_norm.default)
        return y


_tracking(aten.batch_norm.default)
_tracking(aten.instance_norm.default)


@decomposition(aten.native_batch_norm)
def _native_layer(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    training, momentum, eps = rest
    if not training:
        y = torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
        return y, mean.new_zeros(0), mean.new_zeros(0)
    if mean is None and variance is None:
        return NotImplemented
    results = torch.native_batch_norm(x, weight, bias, None, None, *rest)
    _track(x, weight, bias, (mean, variance), momentum, eps, False)
    return results


_native = aten.native_batch_norm.default
decomposition(aten._native_batch_norm_legit.default)(_native)
decomposition(aten._native_batch_norm_legit.no_stats)(
    lambda x, weight, bias, *rest: _native(x, weight, bias, None, None, *rest)
)
decomposition(aten._native_batch_norm_legit_no_training.default)(
    lambda *args: _native(*args[:5], False, *args[5:])
)
decomposition(aten._batch_norm_with_update.default)(
    lambda *args: (
        *_native(*args[:5], True, *args[5:]),
        args[0].new_zeros(0, dtype=torch.uint8),
    )
)
