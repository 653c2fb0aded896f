"""What the rewrites need to know of a decomposition into values and vectors."""

from collections.abc import Callable
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Primitive, Tangents


class Decomposition(NamedTuple):
    """A mask holds pairs of values. Each kind of pair that the rule divides by has a mask."""

    part: int
    """Which of its results holds the values."""
    axes: tuple[int, ...]
    """For each result, the axis that counts the values."""
    ties: Callable[[Nodes], list[Node]]
    """From the results, the masks of the pairs whose divisor is zero, up to rounding."""
    tangents: Callable[..., Tangents]
    """`(results, tangent of the matrix, *masks)` is the rule, without the masked pairs."""

    def with_values(self, results: Nodes, values: Node) -> list[Node]:
        return [values if i == self.part else x for i, x in enumerate(results)]

    def uncoupled(self, matrix: Node, known: Nodes, left_out: Nodes) -> list[Node]:
        """The known results as functions of the matrix, whose rules leave out some pairs."""
        values = known[self.part]
        masks = [p.broadcast(mask, values.shape + values.shape[-1:]) for mask in left_out]
        return p.DECOMPOSED(matrix, *known, *masks, count=len(known), rule=self.tangents).unpack()


DECOMPOSITIONS: dict[Primitive, Decomposition] = {}
