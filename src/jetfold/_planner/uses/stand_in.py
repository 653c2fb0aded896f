"""What takes a block's place, when only some combinations of its entries are computed.

The basis of the combinations is in reduced row echelon form. So a stand-in with each combination's
value at its pivot, and zeros elsewhere, gives every use its true value, and no use needs rewriting.
If only the trace of a 3 × 3 Hessian is read, the stand-in is

    [[Δu, 0, 0],
     [ 0, 0, 0],
     [ 0, 0, 0]]

It is built so that the usual ways to read it simplify, and it is then never formed.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._planner.derivative import unravelled
from jetfold._planner.stacks import placed
from jetfold._planner.uses.demand import Demand

_Places = Mapping[tuple[int, ...], int]
_FEW = 4


def stand_in(demand: Demand, index: int, read: Callable[[list[int]], Node]) -> Node:
    """`read` gives some of `demand.wanted`, applied to the block's output, along a last axis."""
    block = demand.site.blocks[index]
    sizes, pivots = demand.site.sizes(block), demand.pivots(block)
    output, shape = demand.site.outputs[block.output], demand.site.shape(block)
    if not pivots:
        return p.zeros(output.type.with_shape(shape))
    which = sorted(set(pivots.values()))
    position = {k: i for i, k in enumerate(which)}
    places = {unravelled(entry, sizes): position[k] for entry, k in pivots.items()}
    return p.reshape(_spread(read(which), places, sizes), shape)


def _spread(values: Node, places: _Places, sizes: Sequence[int]) -> Node:
    """The last axis of `values` becomes axes of these sizes."""
    if len(sizes) == 1:
        return placed(values, {index[0]: k for index, k in places.items()}, sizes[0], -1)
    if sizes[-1] == sizes[-2] > _FEW and all(index[-1] == index[-2] for index in places):
        diagonal = {index[:-1]: k for index, k in places.items()}
        return p.DIAGONAL_MATRIX(_spread(values, diagonal, sizes[:-1]))
    if max(sizes) <= _FEW and math.prod(sizes) <= _FEW**3:  # so that a later index finds its entry
        rows = [{x[1:]: k for x, k in places.items() if x[0] == i} for i in range(sizes[0])]
        return p.stack([_spread(values, row, sizes[1:]) for row in rows], -len(sizes))
    # First the smallest tensor that holds every place, and then each axis at its full size.
    kept = [sorted({index[axis] for index in places}) for axis in range(len(sizes))]
    ranks = [{i: rank for rank, i in enumerate(own)} for own in kept]
    flat = {}
    for index, k in places.items():
        entry = 0
        for i, own in zip(index, ranks, strict=True):
            entry = entry * len(own) + own[i]
        flat[entry] = k
    small = placed(values, flat, math.prod(map(len, kept)), -1)
    result = p.reshape(small, (*values.shape[:-1], *map(len, kept)))
    for axis, (own, size) in enumerate(zip(ranks, sizes, strict=True), -len(sizes)):
        result = placed(result, own, size, axis)
    return result
