"""Adding up the gradients of a weight that many small products share, as a recurrent layer's is."""

import math

from jetfold import _primitives as p
from jetfold._graph import Node

_FEWEST = 4


def _factors(term: Node) -> tuple[Node, Node] | None:
    """Matrices a and b with term = aᵀ b, if that is how the term is made."""
    if term.ndim != 2 or any(arg.batched for arg in term.args):
        return None
    rows, columns = term.shape
    if term.op is p.MUL:
        for a, b in (term.args, term.args[::-1]):
            if a.shape == (rows, 1) and b.shape in ((1, columns), (columns,)):
                return p.reshape(a, (1, rows)), p.reshape(b, (1, columns))
    if term.op is not p.CONTRACT:
        return None
    left, right, (row, column) = term.params["labels"]
    summed = [label for label in left if label != row]
    if row in right or column in left:
        return None
    a = p.permute(term.args[0], [left.index(label) for label in (*summed, row)])
    b = p.permute(term.args[1], [right.index(label) for label in (*summed, column)])
    inner = math.prod(a.shape[:-1])
    return p.reshape(a, (inner, rows)), p.reshape(b, (inner, columns))


def merge_products(terms: list[Node]) -> list[Node]:
    """Terms with the same sum, by Σ aᵢᵀ bᵢ = [a₁; a₂; ...]ᵀ [b₁; b₂; ...].

    It holds always, and pays for the products whose factors are smaller than their result.
    """
    if len(terms) < _FEWEST:
        return terms
    thin, rest = [], []
    for term in terms:
        factors = _factors(term)
        if factors is not None and factors[0].size + factors[1].size <= term.size:
            thin.append(factors)
        else:
            rest.append(term)
    if len(thin) < _FEWEST:
        return terms
    a, b = (p.concat(side) for side in zip(*thin, strict=True))
    return [*rest, p.contract(a, "ki", b, "kj", "ij")]
