"""Batch, instance, group, layer, RMS and weight normalisation.

In training, batch and instance norm write to their running statistics without declaring it, so
decompositions record those writes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Shape
from jetfold._lowerings.images.channels import channels_first, channels_last
from jetfold._lowerings.normalisation.kernels import COLUMNS, GROUPS, ROWS
from jetfold._lowerings.pointwise.activations import RELU
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.reductions import mean as mean_of
from jetfold._lowerings.registry import Computed, Overload, aten, decomposition, emit, lowering
from jetfold._targets import target_of


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else x * p.like(weight, x)
    return x if bias is None else x + p.like(bias, x)


def _rows(x: Node, count: int, eps: float) -> list[Node]:
    """`x` standardised in `count` equal runs of entries, with the mean and r of each."""
    if not x.size:
        return [x, *[p.zeros(x.type.with_shape((count, 1)))] * 2]
    y, mean, r = ROWS(p.reshape(x, (count, x.size // count)), eps=eps).unpack()
    return [p.reshape(y, x.shape), mean, r]


@lowering(aten.native_layer_norm)
def _native_layer_norm(
    x: Node, shape: Shape, weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    outer = x.shape[: x.ndim - len(shape)]
    y, *statistics = _rows(widened(x), math.prod(outer), eps)
    kept = outer + (1,) * len(shape)
    return [_affine(y, weight, bias), *(p.reshape(each, kept) for each in statistics)]


lowering(aten.layer_norm)(lambda *args: _native_layer_norm(*args[:5])[0])


def by_groups(
    x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    """The result, and the mean and r of each sample and group."""
    x, (count, channels) = widened(x), x.shape[:2]
    if x.ndim == 2 or not x.size or not target_of(x.device).kernels.grouped_channels_last:
        y, *statistics = _rows(x, count * groups, eps)
        y = channels_last(y)
    else:
        image, width = channels_last(x), channels // groups
        y, *statistics = GROUPS(
            p.reshape(image, (count, -1, channels)), width=width, eps=eps
        ).unpack()
        y = p.reshape(y, image.shape)
        statistics = [p.narrow(each, 2, 0, groups, width) for each in statistics]
    y = channels_first(_affine(y, weight, bias))
    return [y, *(p.reshape(each, (count, groups)) for each in statistics)]


@lowering(aten.group_norm)
def _group_norm(
    x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float, cudnn: bool
) -> Node:
    return by_groups(x, groups, weight, bias, eps)[0]


@lowering(aten.native_group_norm)
def _native_group_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    count: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Node]:
    y, mean, r = by_groups(p.reshape(x, (count, channels, area)), groups, weight, bias, eps)
    return [p.reshape(y, x.shape), mean, r]


def by_batch(x: Node, weight: Node | None, bias: Node | None, eps: float) -> list[Node]:
    image = channels_last(widened(x))
    vector = image.type.with_shape(image.shape[-1:])
    if not x.size:
        return [x, p.zeros(vector), p.zeros(vector)]
    scale = p.full(1, vector) if weight is None else p.like(weight, image)
    shift = p.zeros(vector) if bias is None else p.like(bias, image)
    y, mean, r = COLUMNS(p.reshape(image, (-1, x.shape[1])), scale, shift, eps=eps).unpack()
    return [channels_first(p.reshape(y, image.shape)), mean, r]


def _by_given(
    x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, eps: float
) -> Node:
    image = channels_last(widened(x))
    scale = _affine(p.RSQRT(p.like(variance, image) + eps), weight, None)
    shift = _affine(-(p.like(mean, image) * scale), None, bias)
    return channels_first(image * scale + shift)


@lowering(aten.batch_norm)
def _batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    training: bool,
    *rest: float,
) -> Node:
    if training:
        return by_batch(x, weight, bias, rest[1])[0]
    assert mean is not None and variance is not None  # PyTorch says which is missing
    return _by_given(x, weight, bias, mean, variance, rest[1])


@lowering(aten.instance_norm)
def _instance_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    training: bool,
    *rest: float,
) -> Node:
    if training:
        return by_groups(x, x.shape[1], weight, bias, rest[1])[0]
    assert mean is not None and variance is not None  # PyTorch says which is missing
    return _by_given(x, weight, bias, mean, variance, rest[1])


@lowering(aten.native_batch_norm)
def _native_batch_norm(x: Node, weight: Node | None, bias: Node | None, *rest: float) -> list[Node]:
    """Only training without running statistics gets here."""
    return by_batch(x, weight, bias, rest[-1])


@lowering(aten.rms_norm)
def _rms_norm(x: Node, shape: Shape, weight: Node | None, eps: float | None) -> Node:
    x = widened(x)
    power = mean_of(x * x, tuple(range(-len(shape), 0)), keep=True)
    return _affine(
        x * p.RSQRT(power + (torch.finfo(x.dtype).eps if eps is None else eps)), weight, None
    )


@lowering(aten._weight_norm_interface)
def _weight_norm_interface(direction: Node, length: Node, dim: int) -> list[Node]:
    wide = widened(direction)
    others = [axis for axis in range(wide.ndim) if axis != dim % wide.ndim]
    norm = p.SQRT(p.sum_(wide * wide, others, keep=True))
    scale = p.reshape(p.like(length, wide), norm.shape) / norm
    return [wide * scale, p.reshape(norm, length.shape)]


def _running_statistics(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running: Sequence[Node | None],
    momentum: float,
    eps: float,
    instances: bool,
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


def _track(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Sequence[Tensor | None],
    *settings: float,
) -> None:
    if x.numel():
        updated = emit(_running_statistics, x, weight, bias, running, *settings)
        for old, new in zip(running, updated, strict=True):
            if old is not None:
                old.copy_(new.detach())


def _tracking(op: Overload) -> None:
    @decomposition(op)
    def layer(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        *rest: float,
    ) -> Computed:
        training, momentum, eps = rest[:3]
        if not training or (mean is None and variance is None):
            return NotImplemented
        y = op(x, weight, bias, None, None, *rest)
        _track(x, weight, bias, (mean, variance), momentum, eps, op is aten.instance_norm.default)
        return y


_tracking(aten.batch_norm.default)
_tracking(aten.instance_norm.default)


@decomposition(aten.native_batch_norm)
def _native_layer(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Computed:
    if not training:
        y = torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
        assert mean is not None  # or the layer has raised
        return y, mean.new_zeros(0), mean.new_zeros(0)
    if mean is None and variance is None:
        return NotImplemented
    results = torch.native_batch_norm(x, weight, bias, None, None, True, momentum, eps)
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
