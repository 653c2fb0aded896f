"""The three ways in which layers standardise, on PyTorch's kernels: columns, rows and groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, axis_rules
from jetfold._lowerings.images.channels import as_image, batch_images
from jetfold._lowerings.normalisation.rules import Kind, standardiser
from jetfold._lowerings.registry import Computed, aten
from jetfold._targets import target_of


def _columns_forward(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Computed:
    x, scale, shift = x.contiguous(), scale.contiguous(), shift.contiguous()
    longest = target_of(x.device).kernels.exact_column
    if longest is None or x.shape[0] <= longest:
        return torch.native_batch_norm(x, scale, shift, None, None, True, 0.0, eps)
    mean = x.mean(0)
    variance = (x - mean).square_().mean(0)
    y = torch.native_batch_norm(x, scale, shift, mean, variance, False, 0.0, eps)[0]
    return y, mean, (variance + eps).rsqrt()


def _columns_backward(*tensors: Tensor, eps: float) -> Computed:
    t, x, mean, r, scale = (tensor.contiguous() for tensor in tensors)
    kernel = aten.native_batch_norm_backward.default
    return kernel(t, x, scale, None, None, mean, r, True, eps, [True] * 3)


def _batch_columns(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> list[Node]:
    """Each sample has statistics of its own, so samples become more columns."""
    merged = [
        p.reshape(p.move(x, 0, -2), (*x.shape[1:-1], size * x.shape[-1]))
        for x in p.all_mapped(args, mapped, size)
    ]
    result = node.op(*merged, **node.params)
    return [
        p.move(p.reshape(result[i], (*part.shape[:-1], size, part.shape[-1])), -2, 0)
        for i, part in enumerate(node.parts)
    ]


COLUMNS = standardiser(
    Kind(
        "batch_norm",
        lambda x, eps: x.type.with_shape(x.shape[1:]),
        lambda x, eps: x.shape[0],
        lambda x, eps: p.sum_(x, 0),
        _columns_forward,
        _columns_backward,
        _batch_columns,
        axis_rules.mixing,  # the columns are no one axis of all the parts
    )
)
"""Standardises each column of a matrix, then scales and shifts it."""


def _rows_backward(t: Tensor, x: Tensor, mean: Tensor, r: Tensor, eps: float) -> Computed:
    kernel, mask = aten.native_layer_norm_backward.default, [True, False, False]
    return kernel(t, x, x.shape[1:], mean.contiguous(), r.contiguous(), None, None, mask)[0]


ROWS = standardiser(
    Kind(
        "layer_norm",
        lambda x, eps: x.type.with_shape((x.shape[0], 1)),
        lambda x, eps: x.shape[1],
        lambda x, eps: p.sum_(x, 1, keep=True),
        lambda x, eps: torch.native_layer_norm(x, x.shape[1:], None, None, eps),
        _rows_backward,
        batch_images,
        axis_rules.first(1),
    )
)
"""Standardises each row of a matrix."""


def _groups_forward(x: Tensor, width: int, eps: float) -> Computed:
    count, length, channels = x.shape

    def spread(statistic: Tensor) -> Tensor:
        return statistic.repeat_interleave(width, 1).unsqueeze(1)

    # This kernel takes E[x²] - E[x]², which cancels unless the mean is small.
    centre = spread(x.mean(1).view(count, -1, width).mean(2))
    image = as_image((x - centre).unsqueeze(1))
    sizes = (count, channels, length, channels // width)
    y, mean, r = torch.native_group_norm(image, None, None, *sizes, eps)
    return y.movedim(1, -1).squeeze(1), spread(mean) + centre, spread(r)


def _groups_backward(t: Tensor, x: Tensor, *statistics: Tensor, width: int, eps: float) -> Computed:
    count, length, channels = x.shape
    result = aten.native_group_norm_backward.default(
        as_image(t.unsqueeze(1)),
        as_image(x.unsqueeze(1)),
        *(statistic[:, 0, ::width].contiguous() for statistic in statistics),
        None,
        *(count, channels, length, channels // width),
        [True, False, False],
    )[0]
    return result.movedim(1, -1).squeeze(1)


def _groups_total(x: Node, width: int, eps: float) -> Node:
    count, _, channels = x.shape
    grouped = p.reshape(p.sum_(x, 1), (count, channels // width, width))
    totals = p.broadcast(p.sum_(grouped, 2, keep=True), grouped.shape)
    return p.reshape(totals, (count, 1, channels))


GROUPS = standardiser(
    Kind(
        "group_norm",
        lambda x, **_: x.type.with_shape(p.resized(x.shape, 1, 1)),
        lambda x, width, eps: x.shape[1] * width,
        _groups_total,
        _groups_forward,
        _groups_backward,
        batch_images,
        axis_rules.first(1),
    )
)
"""Standardises (batch, space, channels) over space and each run of `width` channels.

Statistics are repeated for each channel, so that elementwise kernels see long runs.
"""
