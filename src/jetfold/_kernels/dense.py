"""The kernels that run a planned product, for callers that do their own differentiation."""

import torch
from torch import Tensor

from jetfold._kernels import onednn


def mm(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + bias` for matrices: in `out` if it is given, and otherwise contiguous."""
    (m, k), n = a.shape, b.shape[1]
    if out is None and onednn.suits(m, k, n, a.dtype, a.device):
        product = onednn.mm(a, b, bias)
        if product is not None:
            return product
    if bias is None:
        return torch.mm(a, b, out=out)
    return torch.addmm(bias, a, b, out=out)


def bmm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.bmm`, without its slow paths for outer products and for odd strides of unit axes."""
    if a.shape[2] == 1 and a.is_floating_point():
        out = a.new_empty((*a.shape[:2], b.shape[2])) if out is None else out
        return torch.mul(a, b, out=out)
    return torch.bmm(_addressable(a), _addressable(b), out=out)


def _addressable(batch: Tensor) -> Tensor:
    count, rows, columns = batch.shape
    step, row_stride, column_stride = batch.stride()
    if columns == 1 and column_stride != 1:
        return batch.as_strided((count, rows, 1), (step, row_stride, 1))
    if rows == 1 and 1 not in (row_stride, column_stride):
        return batch.as_strided((count, 1, columns), (step, 1, column_stride))
    return batch
