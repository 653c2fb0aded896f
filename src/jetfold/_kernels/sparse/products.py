"""The two sparse products on ordinary tensors, without derivatives.

Dense operands are `[*extra, *batch, rows, k]`, and values `[*extra, *pattern.values_shape]`, where
`batch` is the pattern's own and all of `extra` share the pattern. Both operands have every axis,
but may be expanded along `extra`. Nothing here has m × n or nnz × k elements.
"""

import warnings
from collections.abc import Iterator
from functools import cache
from math import prod

import torch
from torch import Tensor

from jetfold._kernels.sparse.pattern import Compressed, Pattern, Shape

# Small matrices run together, as one block-diagonal matrix that involves about this many elements.
_GROUP_ELEMENTS = 1 << 20
# Rows shorter than a vector register are better laid side by side.
_NARROW = 16


def sddmm(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """`left[i] · right[j]` for each entry (i, j) of the pattern."""
    extra, k = left.shape[: left.ndim - len(pattern.shape)], left.shape[-1]
    count = prod(extra)
    if count * pattern.nnz * k == 0:
        return left.new_zeros((*extra, *pattern.values_shape))
    matrix = pattern.by_rows
    lefts = left.detach().reshape(count, pattern.height, k)
    rights = right.detach().reshape(count, pattern.width, k)
    parts = [
        _sample(blocks, _rows(lefts[group]), _rows(rights[group]))
        for group, blocks in _groups(matrix, count, k)
    ]
    values = _join(parts).view(count, pattern.nnz).to(left.dtype)
    if matrix.order is not None:
        values = torch.empty_like(values).index_copy_(1, matrix.order.long(), values)
    # Autograd forbids writing to a view that a Function returns; `detach` hides that it is one.
    return values.view(*extra, *pattern.values_shape).detach()


def spmm(pattern: Pattern, values: Tensor, dense: Tensor, transposed: bool) -> Tensor:
    """The matrix with these values on the pattern, or its transpose, times `dense`."""
    extra, k = dense.shape[: dense.ndim - len(pattern.shape)], dense.shape[-1]
    count = prod(extra)
    shape = (*dense.shape[:-2], pattern.shape[-1 if transposed else -2], k)
    if count * pattern.nnz * k == 0:
        return dense.new_zeros(shape)
    matrix = pattern.by_columns if transposed else pattern.by_rows
    weights = values.detach().reshape(count, pattern.nnz)
    rows = dense.detach().reshape(count, matrix.width, k)
    is_shared = count > 1 and weights.stride(0) == 0
    weights = _sorted(matrix, weights[:1] if is_shared else weights)
    if is_shared and k < _NARROW:
        side_by_side = rows.transpose(0, 1).reshape(1, matrix.width, count * k)
        product = _multiply(matrix, _working(weights[0]), _rows(side_by_side))
        product = product.view(-1, count, k).transpose(0, 1).contiguous()
    else:
        weights = weights.expand(count, -1)
        product = _join(
            [
                _multiply(blocks, _working(weights[group].flatten()), _rows(rows[group]))
                for group, blocks in _groups(matrix, count, k)
            ]
        )
    return product.view(shape).to(dense.dtype).detach()


def csr_tensor(offsets: Tensor, columns: Tensor, values: Tensor, shape: Shape) -> Tensor:
    """A CSR tensor on indices that are already checked."""
    _spend_beta_warning()
    return torch.sparse_csr_tensor(offsets, columns, values, shape, check_invariants=False)


@cache
def _spend_beta_warning() -> None:
    """PyTorch warns at a process's first CSR tensor, which would puzzle one who passed in COO."""
    with warnings.catch_warnings(action="ignore"):
        torch.ones(1, 1, device="cpu").to_sparse_csr()


def _groups(matrix: Compressed, count: int, k: int) -> Iterator[tuple[slice, Compressed]]:
    elements = len(matrix.columns) + (matrix.height + matrix.width) * k
    size = min(count, max(1, _GROUP_ELEMENTS // elements))
    blocks = matrix.repeated(size)
    for start in range(0, count, size):
        is_full = start + size <= count
        yield slice(start, start + size), blocks if is_full else matrix.repeated(count - start)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _sorted(matrix: Compressed, weights: Tensor) -> Tensor:
    if matrix.order is None:
        return weights
    if len(weights) == 1:  # selecting from a vector is several times faster
        return weights[0].index_select(0, matrix.order)[None]
    return weights.index_select(1, matrix.order)


def _working(tensor: Tensor) -> Tensor:
    """`tensor` as the kernels want it: contiguous, with no lazy sign, in at least float32."""
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor.contiguous().resolve_conj().resolve_neg()


def _rows(matrices: Tensor) -> Tensor:
    """The rows of a batch of matrices, each contiguous, since the kernels visit them at random."""
    return _working(matrices).view(-1, matrices.shape[-1])


def _sample(matrix: Compressed, left: Tensor, right: Tensor) -> Tensor:
    zeros = left.new_zeros(len(matrix.columns))
    if (missing := -(-len(zeros) // matrix.height) - matrix.width) > 0:
        # With repeated positions there may be more than m × n entries. PyTorch drops the excess.
        right = torch.nn.functional.pad(right, (0, 0, 0, missing))
    mask = csr_tensor(matrix.offsets, matrix.columns, zeros, (matrix.height, len(right)))
    # Writing in place spares a copy of the indices.
    torch.sparse.sampled_addmm(mask, left, right.t(), out=mask)
    return mask.values().clone()  # a view would keep the sparse tensor as its base


def _multiply(matrix: Compressed, weights: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype == torch.float32 and rows.device.type == "cpu":
        # A weighted sum of rows is an embedding bag, whose kernel is three times the faster.
        return torch.nn.functional.embedding_bag(
            matrix.columns,
            rows,
            matrix.offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
    sparse = csr_tensor(matrix.offsets, matrix.columns, weights, (matrix.height, matrix.width))
    # `out=` is exempt from autocast.
    return torch.mm(sparse, rows, out=rows.new_zeros(matrix.height, rows.shape[1]))
