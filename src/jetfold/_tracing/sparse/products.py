"""The sparse products in a trace, and the rules for PyTorch's spellings of them."""

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._kernels.sparse import operators
from jetfold._products import sparse_checks as checks
from jetfold._products.matmul import autocast
from jetfold._tracing.sparse.calls import rule
from jetfold._tracing.sparse.conversions import transpose
from jetfold._tracing.sparse.tensor import Structure, coalesced, is_sparse, lift


def sddmm(pattern: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    matrix = lift(pattern, differentiable=False)
    return _sample(matrix.structure, *checks.factors("sddmm", matrix, mat1, mat2))


def spmm(pattern: Tensor, values: Tensor, dense: Tensor, where: str = "spmm") -> Tensor:
    matrix = lift(pattern, differentiable=False)
    indices, shape, transposed, _ = matrix.structure
    values, dense = checks.weights_and_rows(where, matrix, values, dense)
    return operators.spmm(indices, shape, values, dense, transposed)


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
    return operators.sddmm(structure.indices, structure.shape, left, right)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where just one is sparse."""
    if is_sparse(b):  # x S = (Sᵀ xᵀ)ᵀ
        product = _product(transpose(b, -2, -1), a.mT if a.ndim > 1 else a)
        return product.mT if a.ndim > 1 else product
    if b.ndim == 1:
        return _product(a, b.unsqueeze(1)).squeeze(-1)
    matrix = lift(a)
    return spmm(matrix, matrix.stored, b, "a product with a sparse tensor")


def _mixed(a: Tensor, b: Tensor, *ranks: int) -> bool:
    """Whether just one factor is sparse, and they have these ranks, if any are given."""
    return is_sparse(a) != is_sparse(b) and (not ranks or (a.ndim, b.ndim) == ranks)


def _cast(x: Tensor) -> Tensor:
    """What autocast does to an operand."""
    if not _torch.autocast_is_on():
        return x
    return lift(x).with_values(autocast(lift(x).stored)) if is_sparse(x) else autocast(x)


def _matmul(a: Tensor, b: Tensor, *ranks: int) -> Tensor:
    return _product(_cast(a), _cast(b)) if _mixed(a, b, *ranks) else NotImplemented


rule("matmul", "__matmul__")(lambda input, other: _matmul(input, other))
rule("__rmatmul__")(lambda x, other: _matmul(other, x))
rule("mm", "spmm")(lambda input, mat2: _matmul(input, mat2, 2, 2))
rule("bmm")(lambda input, mat2: _matmul(input, mat2, 3, 3))
rule("mv")(lambda input, vec: _product(input, vec) if _mixed(input, vec, 2, 1) else NotImplemented)


@rule(torch.sparse.mm)
def _sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    if not _mixed(sparse, dense, 2, 2):
        return NotImplemented
    if reduce == "sum":
        return _matmul(sparse, dense)
    if reduce != "mean" or sparse.layout is not torch.sparse_csr:
        return NotImplemented
    offsets = lift(sparse, differentiable=False).structure.indices[0]
    return _product(sparse, dense) / (offsets[1:] - offsets[:-1]).clamp(min=1).unsqueeze(1)


@rule("addmv")
def _addmv(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    if is_sparse(input) or not _mixed(mat1, mat2) or mat1.ndim != 2 or mat2.ndim > 2:
        return NotImplemented
    product = _product(mat1, mat2) * alpha
    return product if beta == 0 else product + input.expand_as(product) * beta


@rule("addmm", torch.sparse.addmm)
def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    return _addmv(_cast(input), _cast(mat1), _cast(mat2), beta=beta, alpha=alpha)


@rule(nn.functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _mixed(input, weight) or weight.ndim != 2 or is_sparse(bias):
        return NotImplemented
    product = _matmul(input, transpose(weight, 0, 1) if is_sparse(weight) else weight.t())
    return product if bias is None else product + _cast(bias)


@rule(torch.sparse.sampled_addmm)
def _sampled_addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: complex = 1,
    alpha: complex = 1,
    out: None = None,
) -> Tensor:
    if out is not None or not is_sparse(input):
        return NotImplemented
    return sampled_addmm(input, mat1, mat2, beta=beta, alpha=alpha)
