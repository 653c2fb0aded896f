"""Fake quantisation. Its derivative passes straight through, wherever no clamp holds."""

from collections.abc import Callable

import torch

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._lowerings.pointwise.rounding import ROUND
from jetfold._lowerings.reductions.extrema import clamp
from jetfold._lowerings.registry import aten, lowering


def _first(value: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return value.clone() if out is None else out.copy_(value)


STRAIGHT_THROUGH = p.pointwise(
    "straight_through", _first, None, lambda t, y, value, x: t, kinked=True, singular=False
)
"""The value of the first argument with the derivative of the second, which has the same type."""


def _quantised(
    x: Node, scale: p.Operand, zero: p.Operand, low: int, high: int
) -> tuple[Node, Node]:
    """The result, and where it lies within range. PyTorch's scales are in single precision."""
    single = p.scalar(0, torch.float32, x.device)
    scale, wide = p.like(scale, single), p.convert(x, torch.promote_types(x.dtype, torch.float32))
    offset = p.like(zero, wide)
    scaled = wide * (1 / scale)
    level = ROUND(scaled + offset) if getattr(zero, "inexact", False) else ROUND(scaled) + offset
    inside = (level >= low) & (level <= high)
    value = p.like(p.like(clamp(level, low, high) - offset, single) * scale, x)
    return STRAIGHT_THROUGH(p.DETACH(value), p.where(inside, x, 0)), inside


lowering(aten.fake_quantize_per_tensor_affine_cachemask)(_quantised)


@lowering(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def _by_tensors(
    x: Node, scale: Node, zero: Node, enabled: Node, low: int, high: int
) -> tuple[Node, Node]:
    number: Callable[[Node], Node] = lambda v: p.reshape(v, ())
    result, inside = _quantised(x, number(scale), number(zero), low, high)
    off = number(enabled) <= 0
    return p.where(off, x, result), inside | off


@lowering(aten.fake_quantize_per_channel_affine_cachemask)
def _by_channel(
    x: Node, scale: Node, zero: Node, axis: int, low: int, high: int
) -> tuple[Node, Node]:
    shape = p.resized((1,) * x.ndim, axis, x.shape[axis])
    return _quantised(x, p.reshape(scale, shape), p.reshape(zero, shape), low, high)
