"""The float32 product of compiled programs, on processors with AVX-512. `gemm.cpp` is its code.

oneDNN's inner loop is as good. But it copies transposed operands whole, rearranges a weight
several times, allocates its result and waits for its slowest thread: a tenth to a half more time.
"""

import ctypes
import functools
import logging
from collections.abc import Callable, Sequence
from importlib import resources

import torch
from torch import Tensor

from jetfold._backends.inductor import disk_cache, private
from jetfold._kernels import dense, onednn

NAME = "jetfold_gemm"
"""What compiled code calls `mm`."""
_JOB = (48, 64)
"""The rows and columns of the least work that a thread takes."""
_PART, _MOST_PARTS = 256, 32
"""The fewest terms in a part of a sum, and the most parts."""
_LARGE = 128
"""Where the BLAS runs at its full rate, only a product with no shorter side gains, and only if its
left operand need not be transposed."""


def _library(source: str) -> ctypes.CDLL | None:
    try:
        with disk_cache.opened(f"{private.platform()}{private.settings()}{source}") as entry:
            if not (built := entry.folder / "gemm.so").exists():
                (file := built.with_suffix(".cpp")).write_text(source, "utf-8")
                private.build_library(file, ["-mavx512f"])
            return ctypes.CDLL(str(built))
    except (OSError, RuntimeError) as error:
        message = "jetfold could not build its matrix product, so it uses PyTorch's slower one: %s"
        logging.getLogger("jetfold").warning(message, error)
        return None


@functools.cache
def kernel() -> Callable[..., None] | None:
    """The first call builds it, or takes it from the disk cache."""
    source = resources.files(__package__).joinpath("gemm.cpp").read_text("utf-8")
    if (library := _library(source)) is None:
        return None
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(None, *[pointer, size, size] * 2, pointer, pointer, *[size] * 5)
    return signature(("gemm", library))


def _jobs(m: int, n: int) -> int:
    return -(-m // _JOB[0]) * -(-n // _JOB[1])


@functools.lru_cache(1024)
def _parts(m: int, k: int, n: int) -> int:
    """How to cut the sums of a small result: by shape alone, so that any threads add alike."""
    parts = min(1 << (k // _PART).bit_length() >> 1, _MOST_PARTS)
    return parts if parts >= 2 * _jobs(m, n) else 1


def suits(a: Tensor, b: Tensor) -> bool:
    """Whether `mm` can run `a @ b`, and gains by it."""
    m, k, n, step = map(private.example, (*a.shape, b.shape[1], a.stride(1)))
    jobs = max(_jobs(m, n), _parts(m, k, n))
    best_case = min(m, k, n) >= _LARGE and step == 1
    return (
        onednn.avoids_blas(a.dtype, a.device, even_if_fast=best_case)
        and min(m, k, n) > 1
        and 2 * jobs > torch.get_num_threads()  # the BLAS is slower, but uses every thread
    )


def mm(a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
    """`a @ b + bias` for operands that suit, in a contiguous `out`. A bias is one row."""
    if (function := kernel()) is None:
        return dense.mm(a, b, bias, out)
    bias = None if bias is None else bias.contiguous()
    function(
        a.data_ptr(),
        *a.stride(),
        b.data_ptr(),
        *b.stride(),
        None if bias is None else bias.data_ptr(),
        out.data_ptr(),
        *a.shape,
        b.shape[1],
        torch.get_num_threads(),
        _parts(*a.shape, b.shape[1]),
    )
    return out


@functools.cache
def register() -> torch.library.Library:
    """Make `mm` an operator that Inductor can call. That lasts as long as the result does."""

    def shape(a: Sequence[int], b: Sequence[int], *_: Sequence[int]) -> list[int]:
        return [a[0], b[1]]

    def empty(a: Tensor, b: Tensor, *_: Tensor | None) -> Tensor:
        return a.new_empty(shape(a.shape, b.shape))

    library = torch.library.Library("jetfold", "DEF")
    library.define("gemm(Tensor a, Tensor b, Tensor? bias) -> Tensor")
    library.impl("gemm", lambda *args: mm(*args, out=empty(*args)), "CPU")
    library.impl("gemm", empty, "Meta")
    private.inductor_calls(torch.ops.jetfold.gemm.default, NAME, mm, shape)
    return library


def traced_mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """A product for a graph that is to be compiled: ours where it suits, and otherwise ATen's."""
    if not suits(a, b):
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    register()
    result: Tensor = torch.ops.jetfold.gemm.default(a, b, bias)
    return result


def is_called_by(module: torch.fx.GraphModule) -> bool:
    return any(str(node.target) == "jetfold.gemm.default" for node in module.graph.nodes)
