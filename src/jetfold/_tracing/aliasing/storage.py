"""Operations that address memory: `as_strided`, `resize_` and `set_`.

The graph has no storage. Each of these becomes a chain of ordinary views of a tensor without gaps
that holds all the entries asked for. If there is no such tensor, it raises.
"""

import math
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._graph import Shape
from jetfold._lowerings.movement.views import overwrite
from jetfold._lowerings.registry import decomposition
from jetfold._tracing.aliasing.mutation import rebind
from jetfold._tracing.aliasing.views import overlaps
from jetfold._tracing.placeholder import Placeholder, placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.tape import Input, Mark, Meta, dense

aten = torch.ops.aten
_ALTERING = (aten.detach.default, aten._conj.default, aten._neg_view.default, aten.view.dtype)


def _span(shape: Shape, strides: Shape) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def _is_dense(meta: Meta) -> bool:
    return not overlaps(meta) and _span(meta.shape, meta.strides) == math.prod(meta.shape)


def _shift(view: Ref) -> int:
    """The bytes from the first entry of a view's parent to its own."""
    parent, step, index, _ = view.origin
    if view.place:
        raise unsupported("the storage offset of a view at a traced index", "Clone the view.")
    with _torch.Suspended():
        meta = parent.meta
        like = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")
        offset: int = step.unpack(step.application.run([like]))[index].storage_offset()
    return offset * view.meta.dtype.itemsize


def storage_offset(ref: Ref) -> int:
    """What `Tensor.storage_offset` would give outside a transform."""
    offset, itemsize = 0, ref.meta.dtype.itemsize
    while ref.root is not None:
        offset, ref = offset + _shift(ref), ref.origin[0]
    (step, operands), value = ref.trace.values.producer(ref.value)
    while isinstance(step, Mark):
        (step, operands), value = ref.trace.values.producer(operands[0])
    if isinstance(step, Input):
        offset += int(ref.trace.tensors[value].storage_offset()) * ref.meta.dtype.itemsize
    return offset // itemsize


def _memory(x: Tensor, start: int, span: int) -> Tensor | None:
    """A vector that views `span` places of memory, from `start` places after the first of `x`."""
    ref = _torch.state.trace.ref(x)
    while not (_is_dense(ref.meta) and 0 <= start <= math.prod(ref.meta.shape) - span):
        if ref.root is None:
            return None
        parent, step, _, tracked = ref.origin
        if not tracked or step.application.op in _ALTERING or parent.meta.dtype != x.dtype:
            return None
        ref, start = parent, start + _shift(ref) // x.dtype.itemsize
    order = sorted(range(len(ref.meta.shape)), key=lambda axis: -ref.meta.strides[axis])
    whole: Tensor = placeholder(ref)
    return whole.permute(order).view(-1)[start : start + span]


def _start(x: Tensor, offset: int | None) -> int:
    return 0 if offset is None else offset - storage_offset(_torch.state.trace.ref(x))


def _strided(x: Tensor, shape: Shape, strides: Shape, start: int) -> Tensor:
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        raise RuntimeError(f"as_strided: invalid sizes {list(shape)} or strides {list(strides)}")
    if 0 in shape:
        return x.new_empty_strided(shape, strides)
    memory = _memory(x, start, _span(shape, strides))
    if memory is None:
        what = "as_strided on memory that lies outside a traced tensor without gaps"
        raise unsupported(what, "Make the tensor contiguous first, or use unfold or indexing.")
    return memory.as_strided(shape, strides)


@decomposition(aten.as_strided.default)
def _as_strided(x: Tensor, shape: Shape, strides: Shape, offset: int | None) -> Any:
    if offset is None and x.ndim == 1 and x.is_contiguous() and len(x) >= _span(shape, strides):
        return NotImplemented  # the case that has a lowering
    return _strided(x, shape, strides, _start(x, offset))


@decomposition(aten.as_strided_copy.default)
def _as_strided_copy(x: Tensor, shape: Shape, strides: Shape, offset: int | None) -> Tensor:
    return x.as_strided(shape, strides, offset).clone(memory_format=torch.contiguous_format)


@decomposition(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, source: Tensor, shape: Shape, strides: Shape, offset: int | None
) -> Tensor:
    result = x.new_empty(_span(x.shape, x.stride())).as_strided(x.shape, x.stride()).copy_(x)
    overwrite(_strided(result, shape, strides, _start(x, offset)), source)
    return result


@decomposition(aten.resize_.default)
def _resize(x: Tensor, shape: Shape, *, memory_format: torch.memory_format | None) -> Tensor:
    """Within its memory a tensor stays a view. Beyond that it moves, and gains zeros."""
    if shape == x.shape and memory_format is None:
        return x
    if not isinstance(x, Placeholder):
        _torch.state.trace.outside.resize(x, shape, memory_format)
        return x
    with _torch.Suspended():
        strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    ref, count = _torch.state.trace.ref(x), math.prod(shape)
    memory = _memory(x, 0, count)
    if memory is None:
        root = ref.root or ref
        rest = math.prod(root.meta.shape) - storage_offset(ref) + storage_offset(root)
        kept = _strided(x, (max(rest, 0),), (1,), 0)
        memory = torch.cat([kept, x.new_zeros(count - len(kept))])
    plain = strides == dense(ref.meta.type.with_shape(shape)).strides
    result = memory.view(shape) if plain else memory.as_strided(shape, strides)
    rebind(x, _torch.state.trace.ref(result), "resize_")
    return x


@decomposition(aten.resize_as_.default)
def _resize_as(x: Tensor, other: Tensor, *, memory_format: torch.memory_format | None) -> Tensor:
    return _resize(x, tuple(other.shape), memory_format=memory_format)


@decomposition(aten.set_.source_Tensor)
def _set(x: Tensor, source: Tensor) -> Tensor:
    if x.dtype != source.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to one of type {x.dtype}")
    rebind(x, _torch.state.trace.ref(aten.alias.default(source)), "set_")
    return x
