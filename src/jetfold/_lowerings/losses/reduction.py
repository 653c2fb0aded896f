"""What every loss ends with: weights, and a mean or a sum."""

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._lowerings.promotion import widened

NONE, MEAN, SUM = range(3)


def reduced(losses: Node, reduction: int, count: p.Operand | None = None) -> Node:
    if reduction == NONE:
        return losses
    total = p.sum_(widened(losses))
    return total if reduction == SUM else total / (losses.size if count is None else count)


def weighted(losses: Node, weight: Node | None) -> Node:
    return losses if weight is None else losses * weight
