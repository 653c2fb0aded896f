"""The sparse products. Their last arguments are a pattern's index tensors, which are dense nodes.

Dense operands are `[*extra, *leading, ...]`, where the index tensors have the axes `leading` too
and all of `extra` share one pattern. The parameter `shape` is the rest of the sparse tensor's
shape. See `_kernels/sparse/pattern.py`.
"""

from collections.abc import Hashable, Sequence

import torch

from jetfold._graph import Fates, Node, Nodes, Primitive, Shape, Tangents, Type, axis_rules
from jetfold._kernels.sparse import operators
from jetfold._primitives.elementwise import conj
from jetfold._primitives.shape import all_mapped, move
from jetfold._primitives.slicing import resized


def _leading_rank(indices: Nodes) -> int:
    return indices[-1].ndim - (1 if len(indices) == 2 else 2)


def _batch_product(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    if not any(mapped[2:]):
        return node.op(*all_mapped(args[:2], mapped[:2], size), *args[2:], **node.params)
    # Each sample has a pattern of its own, so the new axis joins `leading`, after `extra`.
    extra = node.args[1].ndim - len(node.params["shape"]) - _leading_rank(node.args[2:])
    first, second, *indices = all_mapped(args, mapped, size)
    product = node.op(move(first, 0, extra), move(second, 0, extra), *indices, **node.params)
    return move(product, extra, 0)


def _product_axes(node: Node) -> Fates:
    """Both products keep `extra` and `leading`. The dense operands' last axis has one label."""
    first, second, *indices = node.args
    outer = list(range(second.ndim - len(node.params["shape"])))
    leading = outer[len(outer) - _leading_rank(indices) :]

    def labels(x: Node, front: Sequence[int], dense: bool) -> list[Hashable]:
        return [*front, *[None] * (x.ndim - len(front) - dense), *["columns"] * dense]

    operands = [labels(first, outer, node.op is SDDMM), labels(second, outer, True)]
    operands += [labels(index, leading, False) for index in indices]
    return axis_rules.labelled(operands, labels(node, outer, node.op is SPMM))


def _transpose_sddmm(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    (left, right, *indices), shape = node.args, node.params["shape"]
    return [
        SPMM(cotangent, conj(right), *indices, shape=shape, transposed=False)
        if wanted[0]
        else None,
        SPMM(cotangent, conj(left), *indices, shape=shape, transposed=True) if wanted[1] else None,
        *[None] * len(indices),
    ]


SDDMM: Primitive = Primitive(
    "sddmm",
    lambda left, right, *indices, shape: left.type.with_shape(
        (*left.shape[: -len(shape)], indices[-1].shape[-1])
    ),
    lambda left, right, *indices, shape: operators.sddmm(indices, shape, left, right),
    linear=((0,), (1,)),
    transpose=_transpose_sddmm,
    batch=_batch_product,
    axes=_product_axes,
    flops=lambda node: 2 * node.size * node.args[0].shape[-1],
    singular=False,
)
"""`left[i] · right[j]` for each entry (i, j) of the pattern."""


def _transpose_spmm(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    values, dense, *indices = node.args
    shape, transposed = node.params["shape"], node.params["transposed"]
    tangents: list[Node | None] = [None] * len(node.args)
    if wanted[0]:
        factors = (conj(dense), cotangent) if transposed else (cotangent, conj(dense))
        tangents[0] = SDDMM(*factors, *indices, shape=shape)
    if wanted[1]:
        tangents[1] = SPMM(
            conj(values), cotangent, *indices, shape=shape, transposed=not transposed
        )
    return tangents


SPMM: Primitive = Primitive(
    "spmm",
    lambda values, dense, *indices, shape, transposed: dense.type.with_shape(
        resized(dense.shape, dense.ndim - 2, shape[-1 if transposed else -2])
    ),
    lambda values, dense, *indices, shape, transposed: operators.spmm(
        indices, shape, values, dense, transposed
    ),
    linear=((0,), (1,)),
    transpose=_transpose_spmm,
    batch=_batch_product,
    axes=_product_axes,
    flops=lambda node: 2 * node.args[0].size * node.shape[-1],
    singular=False,
)
"""The matrix with `values` on the pattern, or its transpose, times `dense`."""


def _infer_positions(*indices: Node, shape: Shape) -> Type:
    index = indices[-1]
    leading = index.shape[: _leading_rank(indices)]
    return Type((*leading, len(shape), index.shape[-1]), torch.int64, index.device)


POSITIONS: Primitive = Primitive(
    "positions",
    _infer_positions,
    lambda *indices, shape: operators.positions(indices, shape),
    batch=lambda node, args, mapped, size: POSITIONS(
        *all_mapped(args, mapped, size), **node.params
    ),
    axes=lambda node: axis_rules.first(_leading_rank(node.args))(node),
    singular=False,
)
"""The entries' coordinates, `[*leading, len(shape), nnz]`, checked to be in range."""
