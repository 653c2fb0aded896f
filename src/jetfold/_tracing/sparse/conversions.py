"""Rules that build a sparse tensor, take it apart, or change its layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from jetfold._kernels.sparse.pattern import ravel
from jetfold._tracing.sparse.calls import Rule, constructor, rule
from jetfold._tracing.sparse.tensor import (
    Structure,
    TracedSparse,
    coalesced,
    is_sparse,
    lift,
)


def _parts(
    indices: tuple[object, ...],
    values: object,
    dtype: torch.dtype | None,
    device: Device,
    requires_grad: bool,
) -> tuple[tuple[Tensor, ...], Tensor]:
    stored = torch.as_tensor(values, dtype=dtype, device=device)
    if requires_grad and not stored.requires_grad:
        stored = stored.clone().requires_grad_()
    return tuple(torch.as_tensor(index, device=stored.device) for index in indices), stored


@constructor(torch.sparse_coo_tensor)
def _coo(
    indices: object,
    values: object,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,  # they are always checked, where the tensor is used
    is_coalesced: bool | None = None,
) -> Tensor:
    (index,), stored = _parts((indices,), values, dtype, device, requires_grad)
    if index.ndim != 2 or len(index) < 2 or stored.shape != index.shape[1:]:
        return NotImplemented
    shape = tuple(int(axis.max()) + 1 for axis in index) if size is None else tuple(size)
    if len(shape) != len(index):
        return NotImplemented
    is_sorted = len(stored) < 2 if is_coalesced is None else is_coalesced
    return TracedSparse(Structure((index.long(),), shape, coalesced=is_sorted), stored)


def _compressed(
    transposed: bool, *indices: object, values: object, size: Sequence[int] | None, **options: Any
) -> Tensor:
    (offsets, index), stored = _parts(indices, values, **options)
    if not index.ndim or stored.shape != index.shape or offsets.ndim != index.ndim:
        return NotImplemented
    if size is None:
        shape = (offsets.shape[-1] - 1, int(index.max()) + 1 if index.numel() else 0)
    elif tuple(size[:-2]) != index.shape[:-1] or len(size) < 2:
        return NotImplemented
    else:
        shape = (size[-1], size[-2]) if transposed else (size[-2], size[-1])
    return TracedSparse(Structure((offsets, index), shape, transposed), stored)


@constructor(torch.sparse_csr_tensor)
def _csr(
    crow_indices: object,
    col_indices: object,
    values: object,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    return _compressed(False, crow_indices, col_indices, values=values, size=size, **options)


@constructor(torch.sparse_csc_tensor)
def _csc(
    ccol_indices: object,
    row_indices: object,
    values: object,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    return _compressed(True, ccol_indices, row_indices, values=values, size=size, **options)


@constructor(Tensor.to_sparse, Tensor.to_sparse_coo)
@rule(Tensor.to_sparse, Tensor.to_sparse_coo)
def to_coo(x: Tensor) -> TracedSparse:
    if x.ndim < 2:
        return NotImplemented
    if not is_sparse(x):
        index = (x != 0).nonzero().t()
        return TracedSparse(Structure((index,), tuple(x.shape)), x[index.unbind()])
    matrix = lift(x)
    if matrix.is_sparse:
        return matrix
    index = torch.stack([axis.flatten() for axis in matrix.structure.positions()])
    structure = Structure((index,), tuple(x.shape), coalesced=matrix.is_coalesced())
    return TracedSparse(structure, matrix.stored.flatten())


@constructor(Tensor.to_sparse_csr)
@rule(Tensor.to_sparse_csr)
def to_csr(x: Tensor) -> Tensor:
    if x.layout is torch.sparse_csr:
        return x
    if x.ndim != 2:
        return NotImplemented
    matrix = coalesced(to_coo(x))
    rows, columns = matrix.structure.positions()
    counts = rows.new_zeros(len(x) + 1).index_add(0, rows + 1, torch.ones_like(rows))
    return TracedSparse(Structure((counts.cumsum(0), columns), tuple(x.shape)), matrix.stored)


for _maker in Tensor.to_sparse_csc, Tensor.to_sparse_bsr, Tensor.to_sparse_bsc:
    constructor(_maker)(lambda: NotImplemented)
for _factory in torch.sparse_compressed_tensor, torch.sparse_bsr_tensor, torch.sparse_bsc_tensor:
    constructor(_factory)(lambda: NotImplemented)


def _check_coalesced(matrix: Tensor, part: str) -> None:
    if matrix.is_sparse and not lift(matrix, differentiable=False).is_coalesced():
        raise RuntimeError(
            f"Cannot get {part} on an uncoalesced tensor, please call .coalesce() first"
        )


@rule("values")
def _values(x: Tensor) -> Tensor:
    _check_coalesced(x, "values")
    return lift(x).stored


@rule("_values")
def _stored_values(x: Tensor) -> Tensor:
    return lift(x, differentiable=False).stored.detach() if x.is_sparse else NotImplemented


@rule("indices")
def _indices(x: Tensor) -> Tensor:
    _check_coalesced(x, "indices")
    return stored_indices(x)


@rule("_indices")
def stored_indices(x: Tensor) -> Tensor:
    if not x.is_sparse:
        return NotImplemented
    structure = lift(x, differentiable=False).structure
    return torch.stack(structure.positions()) if structure.transposed else structure.indices[0]


def _compressed_index(layout: torch.layout, which: int) -> Rule:
    return lambda x: (
        lift(x, differentiable=False).structure.indices[which]
        if x.layout is layout
        else NotImplemented
    )


rule("crow_indices")(_compressed_index(torch.sparse_csr, 0))
rule("col_indices")(_compressed_index(torch.sparse_csr, 1))
rule("ccol_indices")(_compressed_index(torch.sparse_csc, 0))
rule("row_indices")(_compressed_index(torch.sparse_csc, 1))
rule("coalesce")(lambda x: coalesced(x) if x.is_sparse else NotImplemented)


@rule("to_dense")
def to_dense(x: Tensor) -> Tensor:
    matrix = lift(x)
    slots = ravel(matrix.structure.positions(), x.shape).flatten()
    flat = matrix.stored.new_zeros(math.prod(x.shape))
    return flat.index_add(0, slots, matrix.stored.flatten()).view(x.shape)


@rule("transpose")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    if {dim0 % x.ndim, dim1 % x.ndim} != {x.ndim - 2, x.ndim - 1}:
        return NotImplemented
    matrix = lift(x)
    structure = matrix.structure
    return TracedSparse(structure._replace(transposed=not structure.transposed), matrix.stored)


rule(Tensor.mT.__get__)(lambda x: transpose(x, -2, -1))  # type: ignore[attr-defined]
rule("t", Tensor.T.__get__)(  # type: ignore[attr-defined]
    lambda x: transpose(x, 0, 1) if x.ndim == 2 else NotImplemented
)


@rule("to")
def _to(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not is_sparse(x):
        return NotImplemented
    matrix = lift(x)
    values = matrix.stored.to(*args, **kwargs)
    indices = tuple(index.to(values.device) for index in matrix.structure.indices)
    return TracedSparse(matrix.structure._replace(indices=indices), values)
