"""The families `matmul` and `sparse`: jetfold's products beside PyTorch's, with no transform."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor

from jetfold._bench.workload import BACKWARD, FORWARD, JETFOLD, Call, Settings, Workload

MATMUL, EINSUM, SPARSE = "torch.matmul", "torch.einsum", "torch.sparse"

_TASKS = (FORWARD, BACKWARD)

Product: TypeAlias = Callable[..., Tensor]


def _product_call(
    product: Product, operands: Sequence[Tensor], task: str, result_shape: Sequence[int]
) -> Call:
    if task == FORWARD:
        return lambda: (product(*operands),)
    cotangent = torch.randn(result_shape, device=operands[0].device)
    for operand in operands:
        operand.requires_grad_()

    def step() -> tuple[Tensor, ...]:
        result = product(*operands)
        return result, *torch.autograd.grad(result, operands, cotangent)

    return step


@dataclass(frozen=True)
class Operand:
    """A shape, and its strides if they are not the contiguous ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def draw(self, device: str) -> Tensor:
        values = torch.randn(math.prod(self.shape), device=device)
        if self.strides is None:
            return values.view(self.shape)
        return values.as_strided(self.shape, self.strides)


def matmul_workload(name: str, left: Operand, right: Operand) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        product: Product = torch.matmul
        if backend == EINSUM:
            product = lambda a, b: torch.einsum("...ij,...jk->...ik", a, b)
        elif backend == JETFOLD:
            product = importlib.import_module("jetfold").matmul
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        operands = left.draw(settings.device), right.draw(settings.device)
        return _product_call(product, operands, task, (*batch, left.shape[-2], right.shape[-1]))

    def count_parameters() -> int:
        return math.prod(left.shape) + math.prod(right.shape)

    backends = (MATMUL, EINSUM, JETFOLD)
    return Workload(name, "matmul", _TASKS, (FORWARD,), backends, prepare, count_parameters)


def _pattern(size: int, entries: int, device: str) -> Tensor:
    """A square CSR matrix with nearly `entries` values: positions drawn twice count once."""
    positions = torch.randint(size * size, (entries,), device=device).unique()
    starts = torch.searchsorted(positions, size * torch.arange(size + 1, device=device))
    values = torch.randn(len(positions), device=device)
    return torch.sparse_csr_tensor(
        starts, positions % size, values, (size, size), check_invariants=True
    )


def _sampled_addmm(
    sparse: ModuleType, task: str, pattern: Tensor, left: Tensor, right: Tensor
) -> Call:
    product = lambda *operands: sparse.sampled_addmm(*operands).values()
    return _product_call(product, (pattern, left, right), task, pattern.values().shape)


def _sddmm(sparse: ModuleType, task: str, pattern: Tensor, left: Tensor, right: Tensor) -> Call:
    product: Product = lambda a, b: sparse.sddmm(pattern, a, b)
    if sparse is torch.sparse:
        product = lambda a, b: sparse.sampled_addmm(pattern, a, b, beta=0).values()
    return _product_call(product, (left, right), task, pattern.values().shape)


def _spmm(sparse: ModuleType, task: str, pattern: Tensor, left: Tensor, right: Tensor) -> Call:
    if sparse is torch.sparse:
        return _product_call(sparse.mm, (pattern, left), task, left.shape)
    product = lambda values, dense: sparse.spmm(pattern, values, dense)
    return _product_call(product, (pattern.values().clone(), left), task, left.shape)


def sparse_workloads(size: int, entries: int, rank: int) -> tuple[Workload, ...]:
    def workload(name: str, make_call: Callable[..., Call], parameters: int) -> Workload:
        def prepare(task: str, backend: str, settings: Settings) -> Call:
            pattern = _pattern(size, entries, settings.device)
            left = torch.randn(size, rank, device=settings.device)
            right = torch.randn(rank, size, device=settings.device)
            sparse = importlib.import_module("torch" if backend == SPARSE else "jetfold").sparse
            return make_call(sparse, task, pattern, left, right)

        backends = (SPARSE, JETFOLD)
        return Workload(name, "sparse", _TASKS, (FORWARD,), backends, prepare, lambda: parameters)

    return (
        workload("sampled_addmm", _sampled_addmm, entries + 2 * size * rank),
        workload("sddmm", _sddmm, 2 * size * rank),
        workload("spmm", _spmm, entries + size * rank),
    )


_SQUARE = Operand((1024, 1024))

OPERANDS = {
    "matmul_shared_heads": (Operand((3, 64, 64)), Operand((4096, 3, 64, 1))),
    "matmul_broadcast": (Operand((256, 256, 1, 100)), Operand((256, 100, 100))),
    "matmul_huge_broadcast": (Operand((4096, 256, 1, 100)), Operand((256, 100, 100))),
    "matmul_columns": (_SQUARE, Operand((192, 1024, 1))),
    "matmul_strided_batch": (Operand((512, 512)), Operand((10_000, 512, 3), (3, 30_000, 1))),
    "matmul_odd_stride": (Operand((384, 1, 1024), (1024, 7, 1)), _SQUARE),
    "matmul_transposed_batch": (Operand((512, 4, 1024), (1024, 512 * 1024, 1)), _SQUARE),
    "matmul_square": (_SQUARE, _SQUARE),
    "matmul_batched": (Operand((64, 128, 64)), Operand((64, 64, 128))),
}

WORKLOADS = (
    *(matmul_workload(name, *operands) for name, operands in OPERANDS.items()),
    *sparse_workloads(size=50_000, entries=1_000_000, rank=64),
)
