"""Embedding tables, bags of their rows, and one-hot codes."""

from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive, axis_rules
from jetfold._lowerings.indexing.indexing import counting, position
from jetfold._lowerings.indexing.scatter import scatter_reduce, tally
from jetfold._lowerings.registry import Computed, aten, decomposition, emit, lowering, require

_SUM, _MEAN, _MAX = range(3)


def _rows(table: Node, index: Node, padding: int, by_frequency: bool) -> Node:
    places = position(index, table, table.shape[0])
    rows = p.take(table, places)
    column = places.shape + (1,) * (table.ndim - 1)
    if padding >= 0:
        rows = p.SCALE_COTANGENT(rows, p.reshape(p.ne(places, padding), column))
    if by_frequency:
        counts = tally(p.reshape(places, (places.size,)), 0, table.shape[0])
        rows = p.SCALE_COTANGENT(rows, p.reshape(p.like(p.take(counts, places), table), column))
    return rows


@lowering(aten.embedding)
def _embedding(table: Node, index: Node, padding: int, by_frequency: bool, sparse: bool) -> Node:
    """The gradient is dense even with `sparse`: the graph has no other kind."""
    return _rows(table, index, padding, by_frequency)


def _renorm_kernel(table: Tensor, index: Tensor, limit: float, order: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, order, dim=-1, keepdim=True)
    used = torch.zeros_like(norms, dtype=torch.bool).scatter(-2, index.unsqueeze(-1), True)
    return torch.where(used & (norms > limit), table * (limit / (norms + 1e-7)), table)


RENORM = Primitive(
    "embedding_renorm",
    lambda table, index, **_: table.type,
    _renorm_kernel,
    batch=p.batch_leading(),
    axes=axis_rules.leading(2),
)
"""`max_norm` changes the table behind autograd's back, so it has no derivative."""


@lowering(aten.embedding_renorm)
def _renorm(table: Node, index: Node, limit: float, order: float) -> Node:
    places = position(p.reshape(index, (index.size,)), table, table.shape[0], wraps=True)
    return RENORM(table, places, limit=limit, order=order)


def _bags(
    table: Node,
    index: Node,
    owner: Node,
    weights: Node | None,
    count: int,
    mode: int,
    padding: int,
    by_frequency: bool,
) -> tuple[Node, Node, Node]:
    """The bags, their sizes, and the rows of their maxima. `owner` gives each entry's bag."""
    rows = _rows(table, index, -1, by_frequency)
    if padding >= 0:  # entries that do not count go to one more bag, which is dropped
        owner = p.where(p.eq(index, padding), count, owner)
    sizes = p.narrow(tally(owner, 0, count + 1), 0, 0, count)
    filled, column = p.unsqueeze(sizes > 0, 1), p.unsqueeze(owner, 1)
    blank = p.zeros(table.type.with_shape((count + 1, table.shape[1])))
    if mode != _MAX or not index.size:
        rows = rows if weights is None else rows * p.unsqueeze(weights, 1)
        bags = p.narrow(scatter_reduce(blank, column, rows, 0, "sum"), 0, 0, count)
        if mode == _MEAN:
            bags /= p.like(p.where(filled, p.unsqueeze(sizes, 1), 1), table)
        return bags, sizes, sizes
    # The first of equal maxima takes the whole derivative.
    top = p.take(scatter_reduce(blank, column, rows, 0, "amax", include_self=False), owner)
    last = index.size - 1
    candidates = p.where(p.eq(rows, top) | p.ne(rows, rows), counting(rows, 0), last)
    first = scatter_reduce(
        p.full(last, candidates.type.with_shape(blank.shape)), column, candidates, 0, "amin"
    )
    first = p.narrow(first, 0, 0, count)
    return p.where(filled, p.gather(rows, first, 0), 0), sizes, p.take(index, first)


@decomposition(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int,
) -> tuple[Tensor, ...]:
    if index.ndim != 1 or offsets.ndim != 1 or table.ndim != 2 or len(offsets) < has_end:
        raise RuntimeError("embedding_bag needs a 2D table, a 1D input and an offset for each bag")
    if index.is_floating_point() or offsets.is_floating_point():
        raise RuntimeError("embedding_bag needs integers for its input and offsets")
    if weights is not None and (mode, weights.shape, weights.dtype) != (
        _SUM,
        index.shape,
        table.dtype,
    ):
        raise RuntimeError(
            "per_sample_weights need mode='sum', the input's shape and the table's dtype"
        )
    count, offsets = len(offsets) - has_end, offsets.long().contiguous()
    ordered = (offsets[:1] == 0).all() & (offsets[1:] >= offsets[:-1]).all()
    message = "embedding_bag: offsets must start at 0, and rise to at most the input's length"
    require(ordered & (offsets[-1:] <= len(index)).all(), RuntimeError(message))
    entries = torch.arange(len(index), device=index.device)
    owner = (torch.searchsorted(offsets, entries, right=True) - 1).clamp(min=0)
    bags, sizes, rows = emit(
        _bags, table, index, owner, weights, count, mode, padding, by_frequency
    )
    return bags, owner, sizes, rows


@decomposition(aten.embedding_bag)
def _public_embedding_bag(table: Tensor, *args: Any) -> Computed:
    """Here a negative padding index counts from the end. In the private forms it means none."""
    padding = args[7] if len(args) > 7 else None  # one overload lacks it
    if padding is not None and not -len(table) <= padding < len(table):
        raise RuntimeError(f"padding_idx must be within the number of embeddings, not {padding}")
    row = -1 if padding is None else padding % len(table)
    return aten._embedding_bag.default(table, *args[:7], row)


@decomposition(aten.one_hot)
def _count_classes(index: Tensor, classes: int) -> Computed:
    if classes != -1:
        return NotImplemented
    if not index.numel():
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    return aten.one_hot.default(index, max(int(index.max()) + 1, 1))


@lowering(aten.one_hot)
def _one_hot(index: Node, classes: int) -> Node:
    return tally(p.unsqueeze(index, -1), index.ndim, classes)
