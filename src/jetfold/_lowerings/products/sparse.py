"""jetfold's own sparse operators. `_tracing/sparse/` rewrites PyTorch's spellings to them."""

import torch

from jetfold._graph import Node, Shape
from jetfold._lowerings.registry import lowering
from jetfold._primitives.sparse import POSITIONS, SDDMM, SPMM


def _indices(offsets: Node | None, index: Node) -> tuple[Node, ...]:
    return (index,) if offsets is None else (offsets, index)


@lowering(torch.ops.jetfold.sddmm)
def _sddmm(offsets: Node | None, index: Node, shape: Shape, left: Node, right: Node) -> Node:
    return SDDMM(left, right, *_indices(offsets, index), shape=shape)


@lowering(torch.ops.jetfold.spmm)
def _spmm(
    offsets: Node | None, index: Node, shape: Shape, values: Node, dense: Node, transposed: bool
) -> Node:
    return SPMM(values, dense, *_indices(offsets, index), shape=shape, transposed=transposed)


@lowering(torch.ops.jetfold.positions)
def _positions(offsets: Node | None, index: Node, shape: Shape) -> Node:
    return POSITIONS(*_indices(offsets, index), shape=shape)
