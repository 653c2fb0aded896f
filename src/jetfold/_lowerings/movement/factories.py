"""Tensors made from nothing but numbers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive, Shape, Size, Type, example
from jetfold._lowerings.pointwise.arithmetic import LERP
from jetfold._lowerings.pointwise.conversions import resolved
from jetfold._lowerings.promotion import result_dtype, widened
from jetfold._lowerings.registry import (
    Device,
    Dtype,
    Layout,
    Overload,
    Target,
    aten,
    given_shapes,
    lowering,
)


def _filled(
    shape: Shape, value: p.Operand, dtype: torch.dtype, device: Device, layout: Layout
) -> Node:
    if layout not in (None, torch.strided):
        return NotImplemented
    return p.broadcast(p.like(value, p.scalar(0, dtype, resolved(device))), shape)


@lowering(aten.full.default, numbers=(1,))
def _full(
    shape: Shape, value: p.Operand, *, dtype: Dtype, device: Device, layout: Layout, **_: object
) -> Node:
    return _filled(shape, value, dtype or result_dtype(value), device, layout)


@lowering(aten.scalar_tensor, numbers=(0,))
def _scalar_tensor(value: p.Operand, *, dtype: Dtype, **options: Any) -> Node:
    return _full((), value, dtype=dtype or torch.get_default_dtype(), **options)


@lowering(aten.new_full, numbers=(2,))
def _new_full(x: Node, shape: Shape, value: p.Operand, **options: Any) -> Node:
    dtype, device = options["dtype"] or x.dtype, options["device"] or x.device
    return _filled(shape, value, dtype, device, options["layout"])


@lowering(aten.full_like, numbers=(1,))
def _full_like(x: Node, value: p.Operand, **options: Any) -> Node:
    return _new_full(x, x.shape, value, **options)


def _constant(value: float, plain: list[Target], new: list[Target], like: list[Target]) -> None:
    lowering(*plain)(lambda shape, *_, **options: _full(shape, value, **options))
    lowering(*new)(lambda x, shape, *_, **options: _new_full(x, shape, value, **options))
    lowering(*like)(lambda x, **options: _full_like(x, value, **options))


_constant(1.0, [aten.ones.default], [aten.new_ones], [aten.ones_like])
_constant(
    0.0,
    [aten.zeros.default, aten.empty.memory_format, aten.empty_strided, aten.empty_permuted],
    [aten.new_zeros, aten.new_empty, aten.new_empty_strided],
    [aten.zeros_like, aten.empty_like],
)


@lowering(aten.zero.default)
def _zero(x: Node) -> Node:
    return p.zeros(x.type)


FACTORY = Primitive(
    "factory",
    lambda op, args, shape, dtype, device: Type(shape, dtype, device),
    lambda op, args, shape, dtype, device: op(*args, dtype=dtype, device=device),
)
"""A constant with no structure that a rewrite could use."""


def _factory(op: Overload) -> Callable[..., Node]:
    def lower(*args: Hashable, dtype: Dtype, device: Device, layout: Layout, **_: object) -> Node:
        if layout not in (None, torch.strided):
            return NotImplemented
        example = op(*args, dtype=dtype)
        shape, device = tuple(example.shape), resolved(device)
        return FACTORY(op=op, args=args, shape=shape, dtype=example.dtype, device=device)

    return lower


def _shaped_factory(op: Overload) -> Callable[..., Node]:
    def lower(
        shapes: Sequence[Shape], *args: Hashable, dtype: Dtype, device: Device, **_: object
    ) -> Node:
        samples = [example(x) if isinstance(x, Size) else x for x in args]
        dtype = op(*samples, dtype=dtype).dtype
        return FACTORY(op=op, args=args, shape=shapes[0], dtype=dtype, device=resolved(device))

    return lower


for _op in (
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.linspace.default,
    aten.logspace.default,
    aten.eye.default,
    aten.eye.m,
    aten.tril_indices.default,
    aten.triu_indices.default,
    aten.range.step,
    aten.bartlett_window.default,
    aten.bartlett_window.periodic,
    aten.blackman_window.default,
    aten.blackman_window.periodic,
    aten.hamming_window.default,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
    aten.kaiser_window.default,
    aten.kaiser_window.periodic,
    aten.kaiser_window.beta,
    aten.hann_window.default,
    aten.hann_window.periodic,
):
    lowering(_op)(_factory(_op))
    given_shapes(_op)(_shaped_factory(_op))


@lowering(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def _linspace(
    start: p.Operand, end: p.Operand, steps: int, *, dtype: Dtype, **options: Any
) -> Node:
    """With a tensor for an end, which may be mapped or differentiated."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point or result_dtype(start, end).is_complex:
        return NotImplemented
    weight = widened(_factory(aten.linspace.default)(0, 1, steps, dtype=dtype, **options))
    return LERP(p.like(start, weight), p.like(end, weight), weight)


@lowering(aten.logspace.Tensor_Tensor, aten.logspace.Tensor_Scalar, aten.logspace.Scalar_Tensor)
def _logspace(start: p.Operand, end: p.Operand, steps: int, base: float, **options: Any) -> Node:
    exponents = _linspace(start, end, steps, **options)
    return exponents if exponents is NotImplemented else p.like(base, exponents) ** exponents
