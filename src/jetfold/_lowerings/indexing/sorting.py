"""Sorting, order statistics and searching.

A kernel finds only the indices. The values are gathered, and so have a gather's derivatives.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Fates, Node, Nodes, Primitive, Shape, Type, axis_rules
from jetfold._lowerings.promotion import promote
from jetfold._lowerings.reductions.extrema import picked, reduce, reduction, selection_jvp
from jetfold._lowerings.registry import Computed, Target, aten, lowering


def _ranking(
    name: str,
    kernel: Callable[..., Sequence[Tensor]],
    count: Callable[..., int],
) -> Primitive:
    """The indices that `kernel` gives, `count(length, **params)` of them along the axis `dim`."""

    def infer(x: Node, dim: int, **params: Hashable) -> Type:
        return Type(p.resized(x.shape, dim, count(x.shape[dim], **params)), torch.int64, x.device)

    indices = lambda x, **params: kernel(x, **params)[1]
    return Primitive(
        name, infer, indices, batch=p.batch_leading("dim"), axes=axis_rules.along("dim")
    )


ARGSORT = _ranking("argsort", torch.sort, lambda length, **_: length)
TOPK = _ranking("topk_index", torch.topk, lambda length, k, **_: k)
KTH = _ranking("kth_index", torch.kthvalue, lambda length, **_: 1)


@lowering(aten.sort)
def _sort(
    x: Node, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Node, Node]:
    find = lambda x, axis: ARGSORT(x, dim=axis, descending=descending, stable=bool(stable))
    return picked(x, dim, True, find)


@lowering(aten.topk)
def _topk(x: Node, k: int, dim: int, largest: bool, ordered: bool) -> tuple[Node, Node]:
    find = lambda x, axis: TOPK(x, dim=axis, k=k, largest=largest, sorted=ordered)
    return picked(x, dim, True, find)


@lowering(aten.kthvalue)
def _kthvalue(x: Node, k: int, dim: int, keepdim: bool) -> tuple[Node, Node]:
    return picked(x, dim, keepdim, lambda x, axis: KTH(x, dim=axis, k=k, keepdim=True))


def _register_statistic(name: str, target: Target) -> None:
    op = _ranking(f"{name}_index", getattr(torch, name), lambda length, **_: 1)
    find = lambda x, axis: op(x, dim=axis, keepdim=True)
    lowering(target)(lambda x, dim, keepdim: picked(x, dim, keepdim, find))


def _register_median(name: str) -> None:
    """Over a whole tensor there is no index, and entries that tie share the derivative."""
    median = getattr(torch, name)

    def kernel(x: Tensor, dim: Shape) -> Computed:
        return median(x, dim[0]).values

    op = reduction(name, kernel, jvp=selection_jvp, kinked=True, singular=False)

    @lowering(getattr(aten, name).default)
    def whole(x: Node) -> Node:
        if not x.size:
            return p.like(torch.nan if x.inexact else 0, x)
        return reduce(op, p.reshape(x, (x.size,)), 0)

    _register_statistic(name, getattr(aten, name).dim)


_register_statistic("mode", aten.mode.default)
_register_median("median")
_register_median("nanmedian")


def _batch_search(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    if node.args[0].ndim == 1 and not mapped[0]:
        return SEARCH(*args, **node.params)
    edges, x = p.all_mapped(args, mapped, size)
    if edges.ndim == 2:
        x = p.reshape(x, (size, node.size))
    return p.reshape(SEARCH(edges, x, **node.params), (size, *node.shape))


def _search_axes(node: Node) -> Fates:
    axes = range(node.ndim)
    return axis_rules.labelled([[*axes[: node.args[0].ndim - 1], None], axes], axes)


SEARCH: Primitive = Primitive(
    "searchsorted",
    lambda edges, x, right: x.type.with_dtype(torch.int64),
    lambda edges, x, right: torch.searchsorted(edges.contiguous(), x.contiguous(), right=right),
    batch=_batch_search,
    axes=_search_axes,
)


@lowering(aten.searchsorted, numbers=(1,))
def _searchsorted(
    edges: Node,
    x: p.Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    if sorter is not None:
        edges = p.gather(edges, sorter, -1)
    return SEARCH(*promote(edges, x), right=right or side == "right")


@lowering(aten.bucketize, numbers=(0,))
def _bucketize(x: p.Operand, edges: Node, **options: Any) -> Node:
    return _searchsorted(edges, x, **options)
