"""Copies to another dtype or device, and into another tensor."""

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive, Shape, axis_rules
from jetfold._lowerings.registry import Device, Dtype, Layout, Lowered, aten, lowering


@lowering(aten._to_copy)
def _to_copy(x: Node, *, dtype: Dtype, layout: Layout, device: Device, **_: object) -> Lowered:
    if layout not in (None, torch.strided):
        return NotImplemented
    return p.convert(x, dtype, None if device is None else resolved(device))


def resolved(device: Device) -> torch.device:
    """The device, with its index, on which a factory would put a tensor."""
    return p.CPU if device is None else torch.empty(0, device=device).device


@lowering(aten.copy.default, aten.fill.Tensor, aten.fill.Scalar, numbers=(1,))
def _copy(x: Node, source: p.Operand, non_blocking: bool = False) -> Node:
    value = p.like(source, x)
    return p.broadcast(p.reshape(value, value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


def _recast_shape(x: Node, dtype: torch.dtype) -> Shape:
    return x.shape and (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize)


BITCAST = Primitive(
    "bitcast",
    lambda x, dtype: x.type.with_dtype(dtype).with_shape(_recast_shape(x, dtype)),
    lambda x, dtype: x.clone(memory_format=torch.contiguous_format).view(dtype),
    batch=p.batch_leading(),
    axes=axis_rules.leading(1),
)
"""The same bytes as another dtype. As in PyTorch, no derivative passes."""


@lowering(aten.view.dtype)
def _view_as_dtype(x: Node, dtype: torch.dtype) -> Node:
    return p.DETACH(x) if dtype is x.dtype else BITCAST(x, dtype=dtype)
