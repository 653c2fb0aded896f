"""The sparse products in a trace, and the rules for PyTorch's spellings of them."""

from typing import Any

import torch
from torch import Tensor, nn

from jetfold._products import sparse_checks as checks
from jetfold._products import sparse_ops
from jetfold._tracing.sparse.calls import Rule, rule
from jetfold._tracing.sparse.conversions import transpose
from jetfold._tracing.sparse.tensor import Structure, coalesced, is_sparse, lift


def sddmm(pattern: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    matrix = lift(pattern, differentiable=False)
    return _sample(matrix.structure, *checks.factors("sddmm", matrix, mat1, mat2))


def spmm(pattern: Tensor, values: Tensor, dense: Tensor, where: str = "spmm") -> Tensor:
    matrix = lift(pattern, differentiable=False)
    indices, shape, transposed, _ = matrix.structure
    values, dense = checks.weights_and_rows(where, matrix, values, dense)
    return sparse_ops.spmm(indices, shape, values, dense, transposed)


def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    left, right = checks.factors("sampled_addmm", input, mat1, mat2)
    checks.check_dtypes("sampled_addmm", input=input, mat1=mat1)
    matrix = coalesced(input)
    product = _sample(matrix.structure, left, right)
    return matrix.structure.holding(checks.blend(matrix.stored, product, beta, alpha))


def _sample(structure: Structure, left: Tensor, right: Tensor) -> Tensor:
    if structure.transposed:
        left, right = right, left
    return sparse_ops.sddmm(structure.indices, structure.shape, left, right)


@rule("matmul", "__matmul__")
def _matmul(input: Tensor, other: Tensor) -> Any:
    if is_sparse(input) == is_sparse(other):
        return NotImplemented
    if is_sparse(other):  # x S = (Sᵀ xᵀ)ᵀ
        product = _matmul(transpose(other, -2, -1), input.mT if input.ndim > 1 else input)
        return product.mT if input.ndim > 1 else product
    if other.ndim == 1:
        return _matmul(input, other.unsqueeze(1)).squeeze(-1)
    matrix = lift(input)
    return spmm(matrix, matrix.stored, other, "a product with a sparse tensor")


def _of_ranks(*ranks: int) -> Rule:
    return lambda input, mat2: (
        _matmul(input, mat2) if (input.ndim, mat2.ndim) == ranks else NotImplemented
    )


rule("mm", "spmm")(_of_ranks(2, 2))
rule("mv")(_of_ranks(2, 1))
rule("bmm")(_of_ranks(3, 3))
rule("__rmatmul__")(lambda x, other: _matmul(other, x))


@rule(torch.sparse.mm)
def _sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Any:
    if reduce not in ("sum", "mean") or is_sparse(dense) or (sparse.ndim, dense.ndim) != (2, 2):
        return NotImplemented
    if reduce == "sum":
        return _matmul(sparse, dense)
    if sparse.layout is not torch.sparse_csr:
        return NotImplemented
    offsets = lift(sparse, differentiable=False).structure.indices[0]
    return _matmul(sparse, dense) / (offsets[1:] - offsets[:-1]).clamp(min=1).unsqueeze(1)


@rule("addmm", "addmv", torch.sparse.addmm)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if is_sparse(input) or is_sparse(mat1) == is_sparse(mat2) or max(mat1.ndim, mat2.ndim) != 2:
        return NotImplemented
    product = _matmul(mat1, mat2) * alpha
    return product if beta == 0 else product + input.expand_as(product) * beta


@rule(nn.functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if is_sparse(input) == is_sparse(weight) or weight.ndim != 2 or is_sparse(bias):
        return NotImplemented
    product = _matmul(input, transpose(weight, 0, 1) if is_sparse(weight) else weight.t())
    return product if bias is None else product + bias


@rule(torch.sparse.sampled_addmm)
def _sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: None = None
) -> Any:
    if out is not None or not is_sparse(input):
        return NotImplemented
    return sampled_addmm(input, mat1, mat2, beta=beta, alpha=alpha)
