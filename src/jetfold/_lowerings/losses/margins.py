"""Hinge losses over many classes."""

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.indexing.indexing import counting, position, with_axis
from jetfold._lowerings.indexing.scatter import scatter_reduce, tally
from jetfold._lowerings.losses.reduction import reduced, weighted
from jetfold._lowerings.registry import aten, lowering


def _as_rows(x: Node) -> Node:
    return x if x.ndim == 2 else p.reshape(x, (1, x.size))


def _hinge(z: Node, counts: Node) -> Node:
    """A NaN fails the comparison, and adds nothing, as in PyTorch."""
    return p.where(counts & (z > 0), z, 0)


@lowering(aten.multi_margin_loss)
def _multi_margin(
    x: Node, target: Node, power: Number, margin: Number, weight: Node | None, reduction: int
) -> Node:
    scores = _as_rows(x)
    classes = position(p.reshape(target, (scores.shape[0], 1)), x, scores.shape[1])
    excess = scores - p.gather(scores, classes, 1) + margin
    terms = _hinge(excess, p.ne(counting(scores, 1), classes)) ** power
    terms = weighted(terms, None if weight is None else p.take(with_axis(weight), classes))
    losses = p.sum_(terms, 1) / scores.shape[1]
    return reduced(losses if target.ndim else p.reshape(losses, ()), reduction)


@lowering(aten.multilabel_margin_loss_forward)
def _multilabel_margin(x: Node, target: Node, reduction: int) -> tuple[Node, Node]:
    scores, labels = _as_rows(x), _as_rows(target)
    size, column = scores.shape[1], counting(scores, 1)
    # A row's labels end at its first negative entry.
    ends = p.full(size, labels.type.with_shape((scores.shape[0], 1)))
    ends = scatter_reduce(ends, p.zeros(labels.type), p.where(labels < 0, column, size), 1, "amin")
    listed = column < ends
    classes = position(p.where(listed, labels, 0), x, size)
    is_target = p.narrow(tally(p.where(listed, classes, size), 1, size + 1), 1, 0, size) > 0
    excess = 1 - p.unsqueeze(p.gather(scores, classes, 1), 2) + p.unsqueeze(scores, 1)
    terms = _hinge(excess, p.unsqueeze(listed, 2) & p.unsqueeze(~is_target, 1))
    rows: Shape = x.shape[:1] if x.ndim == 2 else ()
    losses = p.reshape(p.sum_(terms, (1, 2)), rows) / size
    return reduced(losses, reduction), p.reshape(is_target, target.shape)
