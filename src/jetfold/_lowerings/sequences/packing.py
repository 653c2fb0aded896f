"""Packing sequences of different lengths into rows, and padding them again."""

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node
from jetfold._lowerings.registry import Computed, aten, decomposition, emit


def integers(x: Tensor) -> list[int]:
    if x.dim() != 1 or x.dtype != torch.int64 or x.device.type != "cpu":
        raise RuntimeError("lengths and batch sizes must be 1D CPU int64 tensors")
    value = _torch.state.trace.value(x, "reading the lengths of packed sequences")
    with _torch.Suspended():
        return list(value.tolist())


def _conjugate(counts: list[int]) -> list[int]:
    """How many counts exceed 0, 1, ...: this turns lengths into batch sizes, and back."""
    return [sum(count > level for count in counts) for level in range(counts[0])]


def _packed_rows(sizes: list[int], batch: int) -> list[int]:
    """Where each packed row lies in a (time, batch) grid."""
    return [step * batch + i for step, size in enumerate(sizes) for i in range(size)]


def _take_rows(x: Node, index: Node) -> Node:
    return p.take(p.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), index)


def _pad_rows(x: Node, index: Node, value: float) -> Node:
    """Rows are counted from 1, and the index 0 reads the padding."""
    return p.take(p.concat([p.full(value, x.type.with_shape((1, *x.shape[1:]))), x]), index)


@decomposition(aten._pack_padded_sequence)
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x, counts = x.transpose(0, 1) if batch_first else x, integers(lengths)
    if not x.numel():
        raise RuntimeError("Cannot pack empty tensors.")
    if len(counts) != x.shape[1] or not 0 < min(counts) <= max(counts) <= x.shape[0]:
        raise RuntimeError(f"expected {x.shape[1]} lengths from 1 to {x.shape[0]}, not {counts}")
    if counts != sorted(counts, reverse=True):
        raise RuntimeError(
            "`lengths` must be sorted in decreasing order when `enforce_sorted` is True"
        )
    sizes = _conjugate(counts)
    index = _constant(_packed_rows(sizes, len(counts)), x.device)
    return emit(_take_rows, x, index), _constant(sizes, p.CPU)


@decomposition(aten._pad_packed_sequence)
def _unpack(
    x: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total: int
) -> Computed:
    sizes = integers(batch_sizes)
    if 0 < total < len(sizes):
        raise RuntimeError(
            f"total_length is {total}, but the longest sequence has {len(sizes)} steps"
        )
    places = [0] * (max(total, len(sizes)) * sizes[0])
    for row, place in enumerate(_packed_rows(sizes, sizes[0]), 1):
        places[place] = row
    y = emit(_pad_rows, x, _constant(places, x.device).view(-1, sizes[0]), value)
    return y.transpose(0, 1) if batch_first else y, _constant(_conjugate(sizes), p.CPU)


def _constant(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)
