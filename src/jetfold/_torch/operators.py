"""ATen's operators: their schemas, overloads and kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jetfold._torch.release import C as _C
from jetfold._torch.release import required

with required():
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket

    _has_kernel = _C._dispatch_has_kernel
    all_true: Callable[[torch.Tensor], torch.Tensor] = torch._is_all_true


def kernel_of(op: OpOverload) -> Callable[..., Any]:
    """The operation without its Python wrapper."""
    return op._op


@functools.cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's definition of an operation in terms of others, if autograd relies on one."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    if _has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key):
        return functools.partial(op._op_dk, key)
    return None


def stock_decomposition(op: OpOverload) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    function: Callable[..., Any] = decomposition_table[op]
    return function


def schema(op: OpOverload) -> Any:
    return op._schema


def sibling(op: OpOverload, name: str) -> list[OpOverload]:
    """The overloads of the operation `name` in the namespace of `op`."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    return [] if packet is None else overloads(packet)


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    found = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in found if _has_kernel(op.name())]


def assert_all(condition: torch.Tensor, message: str) -> None:
    """A check that a traced graph keeps."""
    torch._assert_async(condition.all(), message)


def interpolations() -> list[str]:
    """The names of the kernels behind `interpolate`. Each also has one that ends in `_backward`."""
    names = (
        *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
        *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
        *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
        *(f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic", "lanczos")),
    )
    return [name for name in names if hasattr(torch.ops.aten, name)]  # Lanczos is recent
