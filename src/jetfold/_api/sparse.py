"""The functions of `jetfold.sparse`."""

from torch import Tensor

from jetfold import _torch
from jetfold._kernels.sparse.pattern import Pattern, pattern_of, stacked
from jetfold._products import sparse_autograd as autograd
from jetfold._products import sparse_checks as checks
from jetfold._tracing.sparse import products as traced


def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    """`alpha * (mat1 @ mat2)` on the pattern of `input`, plus `beta * input`.

    As `torch.sparse.sampled_addmm`, but `input` may be CSR or COO, and the result has its layout.
    Stored zeros belong to the pattern. A COO `input` is coalesced first.

    If only the result's values are wanted, `sddmm` spares building a sparse tensor.
    """
    checks.check_sparse("sampled_addmm", "input", input)
    if _torch.is_tracing():
        return traced.sampled_addmm(input, mat1, mat2, beta=beta, alpha=alpha)
    left, right = checks.factors("sampled_addmm", input, mat1, mat2)
    checks.check_dtypes("sampled_addmm", input=input, mat1=mat1)
    pattern = _pattern(input)
    if not pattern.is_csr and not input.is_coalesced():
        input = input.coalesce()
        pattern = _pattern(input)
    product = autograd.sddmm(pattern, left, right)
    values = checks.blend(autograd.entries(pattern, input), product, beta, alpha)
    if batch := left.shape[: -input.ndim]:
        indices = stacked(pattern.indices, tuple(values.shape[:-1]))
        pattern = pattern_of(indices, (*batch, *input.shape))
    return autograd.assemble(pattern, values.reshape(pattern.values_shape))


def sddmm(pattern: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """The values of `mat1 @ mat2` on the pattern: a dense vector, in the order of its entries.

    Only the positions of `pattern` matter, not its values or dtype. An uncoalesced COO pattern is
    taken as stored, so a repeated position gets a value each time.
    """
    checks.check_sparse("sddmm", "pattern", pattern)
    if _torch.is_tracing():
        return traced.sddmm(pattern, mat1, mat2)
    left, right = checks.factors("sddmm", pattern, mat1, mat2)
    return autograd.sddmm(_pattern(pattern), left, right)


def spmm(pattern: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """The matrix that has `values` on the pattern, times the matrix or vector `dense`.

    `values` is in the order of the pattern's entries, as `sddmm` returns it. Values at a repeated
    position add up.
    """
    checks.check_sparse("spmm", "pattern", pattern)
    if isinstance(dense, Tensor) and dense.ndim == 1:
        return spmm(pattern, values, dense.unsqueeze(1)).squeeze(-1)
    if _torch.is_tracing():
        return traced.spmm(pattern, values, dense)
    values, dense = checks.weights_and_rows("spmm", pattern, values, dense)
    return autograd.spmm(_pattern(pattern), values, dense)


def _pattern(matrix: Tensor) -> Pattern:
    return pattern_of(autograd.indices_of(matrix), matrix.shape)
