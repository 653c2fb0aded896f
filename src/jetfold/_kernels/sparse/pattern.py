"""Sparsity patterns: checked once, and kept while their indices live and are unchanged.

A pattern is given by its index tensors and the shape of its matrices:

    CSR   (crow [*batch, m + 1], col [*batch, nnz])     shape (*batch, m, n)
    COO   (coordinates [*mapped, d, nnz],)              shape (*mapped, *batch, m, n)

where d counts the axes of (*batch, m, n). The kernels see a batch as one block-diagonal matrix.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from jetfold import _torch

Indices = tuple[Tensor, ...]
Shape = tuple[int, ...]

_PATTERNS_PER_STORAGE = 16


class Compressed(NamedTuple):
    """A matrix's entries sorted by row. Columns may repeat or be out of order within a row."""

    offsets: Tensor
    columns: Tensor
    width: int
    order: Tensor | None  # where each entry is in the pattern's values; None if in place

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    def repeated(self, count: int) -> "Compressed":
        """The block-diagonal matrix with `count` of these blocks, whose values are sorted."""
        if count == 1:
            return self
        nnz = len(self.columns)
        block = torch.arange(count, device=self.columns.device)[:, None]
        ends = (self.offsets[1:] + block * nnz).flatten()
        columns = (self.columns + block * self.width).flatten()
        return Compressed(torch.cat([ends.new_zeros(1), ends]), columns, count * self.width, None)


class Pattern:
    """The positions of a sparse tensor's stored entries, in their stored order."""

    def __init__(self, indices: Indices, shape: Shape) -> None:
        # Private copies: no user's tensor is kept alive, and none can change what was checked.
        self.indices = tuple(
            index.clone(memory_format=torch.contiguous_format) for index in indices
        )
        self.shape = shape
        self.is_csr = len(indices) == 2
        (_check_csr if self.is_csr else _check_coo)(self.indices, shape)
        self.values_shape = values_shape(indices)
        self.nnz = prod(self.values_shape)
        blocks = prod(shape[:-2])
        self.height, self.width = blocks * shape[-2], blocks * shape[-1]

    def matches(self, indices: Indices, shape: Shape) -> bool:
        forms = [[(x.dtype, x.shape) for x in side] for side in (self.indices, indices)]
        if shape != self.shape or forms[0] != forms[1]:
            return False
        if indices[0].is_cpu:
            return all(map(torch.equal, self.indices, indices))
        differences = [a.ne(b).any() for a, b in zip(self.indices, indices, strict=True)]
        return not torch.stack(differences).any()  # reading each would wait for the device again

    def coordinates(self) -> tuple[Tensor, ...]:
        """Each entry's position along every axis, as flat int64 vectors."""
        return coordinates(self.indices, self.shape)

    @cached_property
    def by_rows(self) -> Compressed:
        if self.is_csr and len(self.shape) == 2:
            offsets, columns = (index.to(self._index_dtype) for index in self.indices)
            return Compressed(offsets, columns, self.width, None)
        rows, columns = self._block_coordinates()
        return self._compress(rows, columns, self.height, self.width)

    @cached_property
    def by_columns(self) -> Compressed:
        """The transpose's `by_rows`."""
        rows, columns = self._block_coordinates()
        return self._compress(columns, rows, self.width, self.height)

    @property
    def _index_dtype(self) -> torch.dtype:
        return torch.int32 if max(self.nnz, self.height, self.width) < 2**31 - 1 else torch.int64

    def _block_coordinates(self) -> tuple[Tensor, Tensor]:
        *batch, rows, columns = self.coordinates()
        if not batch:
            return rows, columns
        block = ravel(tuple(batch), self.shape[:-2])
        return rows + block * self.shape[-2], columns + block * self.shape[-1]

    def _compress(self, rows: Tensor, columns: Tensor, height: int, width: int) -> Compressed:
        dtype = self._index_dtype
        offsets = rows.new_zeros(height + 1, dtype=dtype)
        offsets[1:] = torch.bincount(rows, minlength=height).cumsum(0)
        if bool((rows[1:] >= rows[:-1]).all()):
            return Compressed(offsets, columns.to(dtype), width, None)
        order = rows.to(dtype).argsort(stable=True).to(dtype)
        return Compressed(offsets, columns.to(dtype).index_select(0, order), width, order)


def leading_rank(indices: Indices) -> int:
    """How many of the matrices' leading axes the index tensors have too."""
    return indices[-1].ndim - (1 if len(indices) == 2 else 2)


def values_shape(indices: Indices) -> Shape:
    return (*indices[-1].shape[: leading_rank(indices)], indices[-1].shape[-1])


def coordinates(indices: Indices, shape: Shape) -> tuple[Tensor, ...]:
    """The position along every axis of each entry of a valid pattern, as flat int64 vectors."""
    *leading, nnz = values_shape(indices)
    device = indices[0].device
    grid = torch.meshgrid([torch.arange(n, device=device) for n in (*leading, nnz)], indexing="ij")
    if len(indices) == 1:
        stored = indices[0].unbind(-2)
    else:
        counts = indices[0].diff().flatten().long()
        rows = torch.repeat_interleave(counts, output_size=indices[1].numel())
        stored = (rows % max(shape[-2], 1) if leading else rows, indices[1])
    return tuple(axis.flatten().long() for axis in (*grid[:-1], *stored))


def stacked(indices: Indices, batch: Shape) -> Indices:
    """The indices of one tensor that holds a batch of patterns, to which `indices` broadcast."""
    if len(indices) == 2:
        return tuple(index.expand(*batch, index.shape[-1]).contiguous() for index in indices)
    (stored,) = indices
    count, (rank, nnz) = prod(batch), stored.shape[-2:]
    items = torch.arange(count, device=stored.device)[:, None].expand(count, nnz).flatten()
    axes = [items // max(prod(batch[i + 1 :]), 1) % max(size, 1) for i, size in enumerate(batch)]
    stored = stored.expand(*batch, rank, nnz).movedim(-2, 0).reshape(rank, count * nnz)
    return (torch.cat([torch.stack(axes), stored]),)


def ravel(position: tuple[Tensor, ...], shape: Shape) -> Tensor:
    """Row-major offsets of coordinates."""
    offset = position[0]
    for axis, size in zip(position[1:], shape[1:], strict=True):
        offset = offset * size + axis
    return offset


def _check_csr(indices: Indices, shape: Shape) -> None:
    offsets, columns = indices
    if offsets.shape != (*shape[:-2], shape[-2] + 1) or columns.shape[:-1] != shape[:-2]:
        raise RuntimeError(
            f"a CSR tensor of shape {shape} cannot have crow_indices of shape "
            f"{tuple(offsets.shape)} and col_indices of shape {tuple(columns.shape)}"
        )
    _check_range(columns, shape[-1], "column")
    _check_range(offsets, columns.shape[-1] + 1, "crow")
    ends_fit = (offsets[..., 0] == 0).all() & (offsets[..., -1] == columns.shape[-1]).all()
    if not ends_fit & (offsets[..., 1:] >= offsets[..., :-1]).all():
        raise RuntimeError(
            f"crow_indices must rise from 0 to the number of entries, {columns.shape[-1]}"
        )


def _check_coo(indices: Indices, shape: Shape) -> None:
    (stored,) = indices
    if stored.ndim - 2 + stored.shape[-2] != len(shape):
        raise RuntimeError(
            f"a COO tensor of shape {shape} cannot have indices of shape {tuple(stored.shape)}"
        )
    for axis in range(-stored.shape[-2], 0):
        _check_range(
            stored[..., axis, :], shape[axis], {-1: "column", -2: "row"}.get(axis, "batch")
        )


def _check_range(index: Tensor, size: int, name: str) -> None:
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"sparse indices must be int32 or int64, not {index.dtype}")
    if index.numel():
        for extreme in map(int, index.aminmax()):
            if not 0 <= extreme < size:
                raise RuntimeError(f"sparse {name} index {extreme} is out of range [0, {size})")


_cache: WeakKeyDictionary[torch.UntypedStorage, dict[object, Pattern]] = WeakKeyDictionary()
_lock = threading.Lock()


class _Run(threading.local):
    inputs: frozenset[int] = frozenset()
    """The storages that the running program only reads."""
    compared: dict[object, Pattern]


_run = _Run()


@contextlib.contextmanager
def unchanging(tensors: Sequence[Tensor | None]) -> Iterator[None]:
    """Meanwhile nothing writes to these tensors, so indices among them are compared only once."""
    outer = vars(_run).copy()
    _run.inputs = frozenset(_torch.storage_id(x) for x in tensors if x is not None)
    _run.compared = {}
    try:
        yield
    finally:
        vars(_run).clear()
        vars(_run).update(outer)


def pattern_of(indices: Indices, shape: Shape) -> Pattern:
    """The checked pattern of these indices.

    A hit compares the indices in full. Version counters would miss a write through the tensor from
    which a sparse tensor was built, or through NumPy.
    """
    shape = tuple(shape)
    if not _run.inputs or not _run.inputs.issuperset(map(_torch.storage_id, indices)):
        return _compared(indices, shape)
    key = shape, *((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in indices)
    if key not in _run.compared:
        _run.compared[key] = _compared(indices, shape)
    return _run.compared[key]


def _compared(indices: Indices, shape: Shape) -> Pattern:
    with _lock:
        pattern = _cache.get(indices[-1].untyped_storage(), {}).get(_key(indices, shape))
    if pattern is None or not pattern.matches(indices, shape):
        pattern = Pattern(indices, shape)
        remember(indices, pattern)
    return pattern


def remember(indices: Indices, pattern: Pattern) -> None:
    """Keeps `pattern` for as long as the memory of `indices`, which describe it, lives."""
    with _lock:
        patterns = _cache.setdefault(indices[-1].untyped_storage(), {})
        if len(patterns) >= _PATTERNS_PER_STORAGE:
            del patterns[next(iter(patterns))]
        patterns[_key(indices, pattern.shape)] = pattern


def _key(indices: Indices, shape: Shape) -> object:
    return indices[-1].storage_offset(), indices[-1].shape, shape
