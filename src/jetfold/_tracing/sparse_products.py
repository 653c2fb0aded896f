"""The sparse products in a trace, as jetfold's operators on dense tensors."""

from torch import Tensor

from jetfold._products import sparse_checks as checks
from jetfold._products import sparse_ops
from jetfold._tracing.sparse import Structure, coalesced, lift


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
