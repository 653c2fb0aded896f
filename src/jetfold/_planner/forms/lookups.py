"""Indexing by tensors, as the user wrote it.

`h[i, j]` is lowered to one `take` from the flattened matrix, at `i * n + j`. The pass for
directions needs the matrix, `i` and `j` again.
"""

import math
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node, Shape


class Lookup(NamedTuple):
    source: Node
    axis: int
    indices: list[Node]
    """For the source's axes from `axis` on. They broadcast, and are within range."""

    @property
    def shape(self) -> Shape:
        return p.broadcast_shapes(*(index.shape for index in self.indices))


def as_lookup(node: Node) -> Lookup | None:
    """A `take`, with the reshape that gives it the axes of its indices."""
    take = node.args[0] if node.op is p.RESHAPE else node
    if take.op is not p.TAKE:
        return None
    (flat, index), axis = take.args, take.params["axis"]
    index = index.args[0] if index.op is p.RESHAPE else index
    before, after = flat.shape[:axis], flat.shape[axis + 1 :]
    if node.shape != before + index.shape + after:
        return None
    if flat.op is p.RESHAPE and (whole := flat.args[0]).ndim > flat.ndim:
        sizes = whole.shape[axis : whole.ndim - len(after)]
        if whole.shape == before + sizes + after and (indices := _unravelled(index, sizes)):
            return Lookup(whole, axis, indices)
    return Lookup(flat, axis, [index])


def _unravelled(index: Node, sizes: Shape) -> list[Node] | None:
    if len(sizes) == 1:
        return [index]
    for high, low in (index.args, index.args[::-1]) if index.op is p.ADD else ():
        bound = low.size if low.op is p.IOTA else low.params.get("size", math.inf)
        scaled = high.op is p.MUL and p.value_of(high.args[1]) == sizes[-1]
        if scaled and low.op in (p.IOTA, p.POSITION) and bound <= sizes[-1]:
            leading = _unravelled(high.args[0], sizes[:-1])
            return None if leading is None else [*leading, low]
    return None


def one_hot(index: Node, size: int) -> Node:
    """A row for each entry. `i[:, None]` gives the same node as `i`, and so the same directions."""
    if index.op is p.POSITION:
        index = p.POSITION(p.reshape(index.args[0], (-1,)), **index.params)
    return p.eq(p.reshape(index, (-1, 1)), p.iota(size, index.device))
