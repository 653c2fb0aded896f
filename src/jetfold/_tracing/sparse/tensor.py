"""A traced sparse tensor: a structure, and a dense placeholder for its values."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._kernels.sparse import operators
from jetfold._kernels.sparse.pattern import Indices, Shape, leading_rank, pattern_of, ravel, stacked
from jetfold._products import sparse_autograd
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.references import escaped

LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Structure(NamedTuple):
    """All of a sparse tensor but its values."""

    indices: Indices
    shape: Shape
    """What the sparse operators take: without a CSR tensor's batch, and not transposed."""
    transposed: bool = False
    """The tensor is the transpose of the one that the indices describe, as a CSC tensor is."""
    coalesced: bool = True

    @property
    def is_coo(self) -> bool:
        return len(self.indices) == 1

    @property
    def full_shape(self) -> Shape:
        *batch, m, n = (*self.indices[-1].shape[: leading_rank(self.indices)], *self.shape)
        return (*batch, n, m) if self.transposed else (*batch, m, n)

    @property
    def kind(self) -> tuple[Any, ...]:
        """All but the index tensors, as a key."""
        return len(self.indices), self.shape, self.transposed, self.coalesced

    def positions(self) -> tuple[Tensor, ...]:
        """Each entry's checked index along every axis, shaped like the values."""
        *batch, i, j = operators.positions(self.indices, self.shape).unbind(-2)
        for axis in reversed(range(i.ndim - 1)):
            items = torch.arange(i.shape[axis], device=i.device)
            batch.insert(0, items.view(-1, *[1] * (i.ndim - 1 - axis)).expand(i.shape))
        return (*batch, j, i) if self.transposed else (*batch, i, j)

    def holding(self, values: Tensor) -> Tensor:
        """The tensor with these values, traced or real. Further leading axes become a batch."""
        indices, shape = self.indices, self.shape
        batch = tuple(values.shape[:-1])
        if batch and (self.is_coo or indices[-1].shape != values.shape):
            indices = stacked(indices, batch)
            if self.is_coo:
                values, shape = values.flatten(), (*batch, *shape)
        if _torch.is_tracing():
            return TracedSparse(self._replace(indices=indices, shape=shape), values)
        pattern = pattern_of(indices, (*values.shape[:-1], *shape))
        matrix = sparse_autograd.assemble(pattern, values, self.coalesced)
        return matrix.mT if self.transposed else matrix


class Source(NamedTuple):
    """A real sparse tensor that a trace has read, and what `split` made of it."""

    matrix: Tensor
    differentiable: bool
    structure: Structure
    values: Tensor


class TracedSparse(Tensor):
    """What the user's function sees of a sparse tensor. To PyTorch it is an empty dense shell."""

    structure: Structure
    stored: Tensor

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, structure: Structure, stored: Tensor) -> TracedSparse:
        with _torch.Unobserved():
            matrix: TracedSparse = _torch.make_wrapper(
                cls, structure.full_shape, dtype=stored.dtype, device=stored.device
            )
        matrix.structure, matrix.stored = structure, stored
        _torch.state.trace.issued_sparse.append(weakref.ref(matrix))
        return matrix

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise escaped()

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        if self.structure.is_coo:
            return torch.sparse_coo
        return torch.sparse_csc if self.structure.transposed else torch.sparse_csr

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.structure.is_coo

    @property
    def is_sparse_csr(self) -> bool:  # type: ignore[override]
        return self.layout is torch.sparse_csr

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.stored.requires_grad

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"traced_tensor(shape={list(self.shape)}, dtype={self.dtype}, layout={self.layout})"

    def is_coalesced(self) -> bool:
        return self.structure.coalesced and not self.structure.transposed

    def dense_dim(self) -> int:
        return 0

    def sparse_dim(self) -> int:
        return len(self.structure.shape)

    def _nnz(self) -> int:
        return self.stored.shape[-1]

    def with_values(self, values: Tensor) -> TracedSparse:
        return TracedSparse(self.structure, values)

    def settle(self) -> None:
        """After its trace, a tensor that escaped, as a cached one does, turns into a real one."""
        if Placeholder not in map(type, (*self.structure.indices, self.stored)):
            real = self.structure.holding(self.stored)
            self.__dict__.clear()
            _torch.become(self, real)


def is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout in LAYOUTS


def is_traceable(matrix: Tensor) -> bool:
    """Whether a sparse tensor holds matrices of numbers, which is all that `split` takes."""
    if isinstance(matrix, TracedSparse):
        return True
    with _torch.Suspended():
        return matrix.layout in LAYOUTS and matrix.ndim >= 2 and not matrix.dense_dim()


def split(matrix: Tensor, differentiable: bool = True) -> tuple[Structure, Tensor]:
    """The structure and the values of a real or traced sparse tensor.

    If `differentiable`, gradients of the values reach a real tensor, which is coalesced for that.
    """
    if isinstance(matrix, TracedSparse):
        return matrix.structure, matrix.stored
    if not is_traceable(matrix):
        remedy = "Use a CSR, CSC or COO tensor with two or more axes, all of them sparse."
        raise unsupported(f"this {matrix.layout} tensor in a transform", remedy)
    trace = _torch.state.trace
    if trace is None:
        return _split_real(matrix, differentiable and torch.is_grad_enabled())
    key = (id(matrix), differentiable)
    if key not in trace.sparse_inputs:
        with _torch.Suspended(), _torch.ordinary_dispatch():
            structure, values = _split_real(matrix, differentiable and trace.differentiable)
            # Indices are often NumPy's. The trace would copy those, and lose the pattern's cache.
            for index in structure.indices:
                trace.outside.captured[id(index)] = trace.input(index), index
        trace.sparse_inputs[key] = Source(matrix, differentiable, structure, values)
    source: Source = trace.sparse_inputs[key]
    return source.structure, source.values


def _split_real(matrix: Tensor, tracked: bool) -> tuple[Structure, Tensor]:
    tracked = tracked and matrix.requires_grad
    with torch.set_grad_enabled(tracked):
        if transposed := matrix.layout is torch.sparse_csc:
            matrix = matrix.mT
        if tracked and matrix.is_sparse:
            matrix = matrix.coalesce()
        indices, shape = sparse_autograd.indices_of(matrix), tuple(matrix.shape)
        if tracked:
            values = sparse_autograd.entries(pattern_of(indices, shape), matrix).clone()
        else:
            values = _torch.stored_values(matrix)
    coalesced = not matrix.is_sparse or matrix.is_coalesced()
    return Structure(indices, shape[leading_rank(indices) :], transposed, coalesced), values


def lift(matrix: Tensor, differentiable: bool = True) -> TracedSparse:
    """In a trace: any sparse tensor as a traced one."""
    if isinstance(matrix, TracedSparse):
        return matrix
    return TracedSparse(*split(matrix, differentiable))


def from_positions(positions: tuple[Tensor, ...], values: Tensor, shape: Shape) -> TracedSparse:
    """The coalesced COO tensor that sums the values at equal positions. It reads the indices."""
    keys, slots = torch.unique(ravel(positions, shape).flatten(), return_inverse=True)
    sums = values.new_zeros(len(keys)).index_add(0, slots, values.flatten())
    axes: list[Tensor] = []
    for size in reversed(shape):
        axes.insert(0, keys % max(size, 1))
        keys = keys // max(size, 1)
    return TracedSparse(Structure((torch.stack(axes),), tuple(shape)), sums)


def coalesced(matrix: Tensor) -> TracedSparse:
    """In a trace: the tensor with one entry for each position, which for COO are in order."""
    matrix = lift(matrix)
    if not matrix.is_sparse or matrix.is_coalesced():
        return matrix
    return from_positions(matrix.structure.positions(), matrix.stored, matrix.shape)


def project(structure: Structure, matrix: Tensor) -> Tensor:
    """The elements of a dense or sparse `matrix` on a structure's pattern."""
    if not is_sparse(matrix):
        return matrix[structure.positions()]
    if not _torch.is_tracing() and not structure.transposed:
        pattern = pattern_of(structure.indices, structure.full_shape)
        is_plain = matrix.layout is not torch.sparse_csc
        return sparse_autograd.project(pattern, matrix if is_plain else matrix.to_sparse_coo())
    own, values = split(matrix)
    wanted = ravel(structure.positions(), structure.full_shape)
    stored = ravel(own.positions(), own.full_shape).flatten()
    # Sorted, the entries at one position are a run. Its first slot takes their sum, and one slot
    # past the end holds the zero for positions that `matrix` lacks.
    keys = torch.cat([stored.sort().values, stored.new_full((1,), 2**63 - 1)])
    sums = values.new_zeros(len(keys)).index_add(
        0, torch.searchsorted(keys, stored), values.flatten()
    )
    slots = torch.searchsorted(keys, wanted)
    return sums[slots.where(keys[slots] == wanted, len(stored))]
