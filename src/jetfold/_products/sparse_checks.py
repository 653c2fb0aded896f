"""Checks the arguments of the sparse products, and broadcasts their leading axes."""

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._kernels.sparse.pattern import Shape


def check_sparse(where: str, name: str, matrix: Tensor) -> None:
    _check_tensor(where, name, matrix)
    if matrix.layout not in (torch.sparse_csr, torch.sparse_coo):
        raise unsupported(
            f"the layout {matrix.layout} for `{name}` of {where}",
            "Convert it with .to_sparse_csr() or .to_sparse_coo().",
        )
    if matrix.dense_dim():
        raise unsupported(
            f"a hybrid layout, with dense axes, for `{name}` of {where}",
            "Store one number for each entry.",
        )
    if matrix.ndim < 2:
        raise RuntimeError(f"{where}: `{name}` must be a matrix, but has shape {_shape(matrix)}")


def check_dense(where: str, matrix: Tensor, **operands: Tensor) -> None:
    """The two operands must be strided, of one inexact dtype, and on the device of `matrix`."""
    for name, operand in operands.items():
        _check_tensor(where, name, operand)
        if operand.layout != torch.strided:
            raise unsupported(
                f"the layout {operand.layout} for `{name}` of {where}",
                "Convert it with .to_dense().",
            )
        if operand.device != matrix.device:
            raise RuntimeError(
                f"{where}: `{name}` is on the device {operand.device}, but the sparse tensor is "
                f"on {matrix.device}"
            )
    check_dtypes(where, **operands)


def check_dtypes(where: str, **operands: Tensor) -> None:
    (first, a), (second, b) = operands.items()
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"{where}: `{first}` and `{second}` must have the same dtype, "
            f"not {a.dtype} and {b.dtype}"
        )
    if not (a.dtype.is_floating_point or a.dtype.is_complex):
        raise RuntimeError(f"{where}: the dtype must be floating-point or complex, not {a.dtype}")


def factors(where: str, matrix: Tensor, mat1: Tensor, mat2: Tensor) -> tuple[Tensor, Tensor]:
    """`mat1` and the transpose of `mat2`, with all their leading axes."""
    check_dense(where, matrix, mat1=mat1, mat2=mat2)
    m, n = matrix.shape[-2:]
    if min(mat1.ndim, mat2.ndim) < 2 or (*mat1.shape[-2:], n) != (m, *mat2.shape[-2:]):
        raise RuntimeError(
            f"{where}: a pattern of shape {_shape(matrix)} needs `mat1` of shape (..., {m}, k) and "
            f"`mat2` of shape (..., k, {n}), not {_shape(mat1)} and {_shape(mat2)}"
        )
    batch = _batch(where, matrix, mat1.shape[:-2], mat2.shape[:-2])
    return _expand(mat1, batch, 2), _expand(mat2.mT, batch, 2)


def weights_and_rows(
    where: str, matrix: Tensor, values: Tensor, dense: Tensor
) -> tuple[Tensor, Tensor]:
    """`values` and `dense` with all their leading axes."""
    check_dense(where, matrix, values=values, dense=dense)
    nnz = _torch.stored_count(matrix)
    if values.shape[-1:] != (nnz,):
        raise RuntimeError(
            f"{where}: the pattern has {nnz} entries, but `values` has shape {_shape(values)}"
        )
    if dense.ndim < 2 or dense.shape[-2] != matrix.shape[-1]:
        raise RuntimeError(
            f"{where}: a pattern of shape {_shape(matrix)} needs `dense` of shape "
            f"(..., {matrix.shape[-1]}, k), not {_shape(dense)}"
        )
    # A batched COO tensor's values are one vector, without the batch's axes.
    hidden = matrix.ndim - 2 if matrix.layout == torch.sparse_coo else 0
    batch = _batch(where, matrix, (*values.shape[:-1], *[1] * hidden), dense.shape[:-2])
    return _expand(values, batch[: len(batch) - hidden], 1), _expand(dense, batch, 2)


def blend(input: Tensor, product: Tensor, beta: complex, alpha: complex) -> Tensor:
    """`beta * input + alpha * product`. A complex factor for real tensors is an error."""
    if alpha == 1:
        return torch.add(product, input, alpha=beta)
    if isinstance(alpha, complex) and not product.is_complex():
        raise RuntimeError(f"alpha must be real for tensors of dtype {product.dtype}, not {alpha}")
    return torch.add(product * alpha, input, alpha=beta)


def _batch(where: str, matrix: Tensor, first: Shape, second: Shape) -> Shape:
    own = tuple(matrix.shape[:-2])
    rank = max(len(own), len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second)]
    extra = [b if a == 1 else a for a, b in zip(*padded, strict=True)][: rank - len(own)]
    batch = (*extra, *own)
    if any(size not in (1, n) for shape in padded for size, n in zip(shape, batch, strict=True)):
        raise RuntimeError(
            f"{where}: the operands' batch shapes {tuple(first)} and {tuple(second)} do not "
            f"broadcast to a shape that ends with the pattern's, {own}"
        )
    return batch


def _expand(tensor: Tensor, batch: Shape, rank: int) -> Tensor:
    shape = (*batch, *tensor.shape[-rank:])
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _check_tensor(where: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{where}: `{name}` must be a tensor, not {type(value).__name__}")


def _shape(tensor: Tensor) -> Shape:
    return tuple(tensor.shape)
