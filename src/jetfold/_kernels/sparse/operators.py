"""The sparse kernels as PyTorch operators on dense tensors, which tracers and Inductor can see.

`offsets` and `index` are a CSR pattern's two index tensors, or None and a COO pattern's one.
`shape` leaves out the leading axes that the index tensors show, so it holds no mapped axis.
"""

import torch
from torch import Tensor

from jetfold._kernels.sparse import products
from jetfold._kernels.sparse.pattern import Indices, Pattern, Shape, leading_rank, pattern_of

_library = torch.library.Library("jetfold", "FRAGMENT")
_PATTERN = "Tensor? offsets, Tensor index, SymInt[] shape"
_library.define(f"sddmm({_PATTERN}, Tensor left, Tensor right) -> Tensor")
_library.define(f"spmm({_PATTERN}, Tensor values, Tensor dense, bool transposed) -> Tensor")
_library.define(f"positions({_PATTERN}) -> Tensor")


def sddmm(indices: Indices, shape: Shape, left: Tensor, right: Tensor) -> Tensor:
    """`sparse_kernels.sddmm` on the pattern of these indices."""
    values: Tensor = torch.ops.jetfold.sddmm.default(*_padded(indices), shape, left, right)
    return values


def spmm(indices: Indices, shape: Shape, values: Tensor, dense: Tensor, transposed: bool) -> Tensor:
    """`sparse_kernels.spmm` on the pattern of these indices."""
    operator = torch.ops.jetfold.spmm.default
    product: Tensor = operator(*_padded(indices), shape, values, dense, transposed)
    return product


def positions(indices: Indices, shape: Shape) -> Tensor:
    """The checked int64 coordinates of the entries along the axes of `shape`, stacked as in COO."""
    stacked: Tensor = torch.ops.jetfold.positions.default(*_padded(indices), shape)
    return stacked


def _padded(indices: Indices) -> tuple[Tensor | None, Tensor]:
    return indices[0] if len(indices) == 2 else None, indices[-1]


def _unpadded(offsets: Tensor | None, index: Tensor) -> Indices:
    return (index,) if offsets is None else (offsets, index)


def pattern_from(offsets: Tensor | None, index: Tensor, shape: Shape) -> Pattern:
    """The pattern that an operator's first three arguments describe."""
    indices = _unpadded(offsets, index)
    return pattern_of(indices, (*index.shape[: leading_rank(indices)], *shape))


def _sddmm(
    offsets: Tensor | None, index: Tensor, shape: Shape, left: Tensor, right: Tensor
) -> Tensor:
    return products.sddmm(pattern_from(offsets, index, shape), left, right)


def _fake_sddmm(
    offsets: Tensor | None, index: Tensor, shape: Shape, left: Tensor, right: Tensor
) -> Tensor:
    return left.new_empty((*left.shape[: left.ndim - len(shape)], index.shape[-1]))


def _spmm(
    offsets: Tensor | None,
    index: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transposed: bool,
) -> Tensor:
    return products.spmm(pattern_from(offsets, index, shape), values, dense, transposed)


def _fake_spmm(
    offsets: Tensor | None,
    index: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transposed: bool,
) -> Tensor:
    return dense.new_empty((*dense.shape[:-2], shape[-1 if transposed else -2], dense.shape[-1]))


def _positions(offsets: Tensor | None, index: Tensor, shape: Shape) -> Tensor:
    pattern = pattern_from(offsets, index, shape)
    axes = pattern.coordinates()[-len(shape) :]
    return torch.stack([axis.view(pattern.values_shape) for axis in axes], -2)


def _fake_positions(offsets: Tensor | None, index: Tensor, shape: Shape) -> Tensor:
    leading = index.shape[: leading_rank(_unpadded(offsets, index))]
    return index.new_empty((*leading, len(shape), index.shape[-1]), dtype=torch.int64)


for _name, _kernel, _fake in (
    ("sddmm", _sddmm, _fake_sddmm),
    ("spmm", _spmm, _fake_spmm),
    ("positions", _positions, _fake_positions),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jetfold::{_name}", _fake, lib=_library)
