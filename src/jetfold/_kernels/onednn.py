"""Matrix products by oneDNN, where it is faster than PyTorch's BLAS.

On AMD processors with AVX-512, PyTorch's BLAS runs float32 at as little as half oneDNN's rate. The
choice between the two depends only on shapes, strides and settings, so results are repeatable.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch

# Below this many multiplications, oneDNN's fixed cost of about 20 µs outweighs its rate.
_MIN_MULTIPLIES = 1 << 22
# A shorter contraction is bound by writing its output, where reusing a buffer matters more.
_MIN_INNER = 8
# Float32 lanes in a register. A narrower output costs as much as a full one.
_LANES = 16
# The multiplications whose saving pays for transposing one element, and for copying one.
_TRANSPOSE = 96
_COPY = 32
# One packed weight serves products of every height, so it is laid out for a tall one.
_PACKED_ROWS = 256


class _Constants(threading.local):
    packed: dict[int, dict[Hashable, Tensor]] | None = None
    """By storage, and then by the view of it."""


_constants = _Constants()


@contextlib.contextmanager
def reusing(tensors: Iterable[Tensor]) -> Iterator[None]:
    """While some tensors stay as they are, oneDNN rearranges each once and not for each product."""
    outer, _constants.packed = _constants.packed, {_torch.storage_id(x): {} for x in tensors}
    try:
        yield
    finally:
        _constants.packed = outer


@cache
def _has_kernels() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


@cache
def _blas_is_slow() -> bool:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return _has_kernels() and "AMD" in str(capabilities.get("cpu_name", ""))


def _onednn_is_exact() -> bool:
    settings: Any = torch.backends.mkldnn  # a module with properties
    return bool(settings.enabled) and settings.matmul.fp32_precision in ("none", "ieee")


def avoids_blas(dtype: torch.dtype, device: torch.device, even_if_fast: bool = False) -> bool:
    """Whether other kernels beat the BLAS, and PyTorch's settings leave the choice to us.

    `even_if_fast` is for a kernel that also beats a BLAS that runs at its full rate.
    """
    return (
        dtype == torch.float32
        and device.type == "cpu"
        and (_has_kernels() if even_if_fast else _blas_is_slow())
        and _onednn_is_exact()
    )


def suits(m: int, k: int, n: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether an (m, k) @ (k, n) product may run on oneDNN, which allocates its own result."""
    return (
        m * k * max(n, _LANES) >= _MIN_MULTIPLIES
        and m > 1
        and n > 1
        and k >= _MIN_INNER
        and avoids_blas(dtype, device)
    )


def mm(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | None:
    """The product by oneDNN, or None if the copies that it needs would cost more than it saves."""
    (m, k), n = a.shape, b.shape[1]
    if a.is_contiguous() and b.is_contiguous():
        return _linear(a, b.t(), bias)
    bt = b.t()
    direct = _input_cost(a) + _weight_cost(bt)
    flipped = _input_cost(bt) + _weight_cost(a) + _TRANSPOSE * m * n  # as (bᵀ aᵀ)ᵀ
    if min(direct, flipped) >= m * k * max(n, _LANES):
        return None
    if direct <= flipped:
        return _linear(a, bt, bias)
    product = _linear(bt, a, None).t().contiguous()
    return product if bias is None else product.add_(bias)


def _input_cost(x: Tensor) -> int:
    return 0 if x.is_contiguous() else x.numel() * (_COPY if x.stride(1) <= 1 else _TRANSPOSE)


def _weight_cost(weight: Tensor) -> int:
    return 0 if _is_dense(weight) else weight.numel() * _COPY


def _is_dense(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or matrix.stride() == (1, matrix.shape[0])


def _dense(weight: Tensor) -> Tensor:
    """Gaps or repeats in a weight select a reference kernel, a thousand times slower."""
    if _is_dense(weight):
        return weight
    return weight.t().contiguous().t() if weight.stride(0) == 1 else weight.contiguous()


def _prepared(weight: Tensor, rows: int) -> Tensor:
    views = _constants.packed.get(_torch.storage_id(weight)) if _constants.packed else None
    if views is None:
        return _dense(weight)
    key = (weight.storage_offset(), weight.shape, weight.stride())
    if key not in views:
        views[key] = _torch.onednn_packed(_dense(weight), max(rows, _PACKED_ROWS))
    return views[key]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = _prepared(weight, len(x))
    if bias is None or bias.shape == weight.shape[:1]:
        return _torch.onednn_linear(x, weight, bias if bias is None else bias.contiguous())
    return _torch.onednn_linear(x, weight, None).add_(bias)
