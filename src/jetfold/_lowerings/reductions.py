"""Reductions."""

import math
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Shape
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.registry import lowering

aten = torch.ops.aten


@lowering(aten.sum.default, aten.sum.dim_IntList)
def _sum(x: Node, dim: Shape | None = None, keepdim: bool = False, *, dtype: Any) -> Node:
    x = p.convert(x, dtype or (x.dtype if x.inexact else torch.int64))
    return p.sum_(x, dim or None, keepdim)


def mean(x: Node, axes: int | Shape | None = None, keep: bool = False) -> Node:
    """For lowerings, which never see a tagged size."""
    count = math.prod(x.shape[axis] for axis in p.axes_of(x, axes))
    return p.like(p.sum_(widened(x), axes, keep) / count, x)


@lowering(aten.mean.default, aten.mean.dim)
def _mean(x: Node, dim: Shape | None = None, keepdim: bool = False, *, dtype: Any) -> Node:
    return mean(p.convert(x, dtype), dim or None, keepdim)
