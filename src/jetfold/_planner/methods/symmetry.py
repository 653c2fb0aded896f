"""A stack of derivatives that is symmetric in its first two axes needs only half of its product."""

import math

from jetfold import _primitives as p
from jetfold._graph import Node, asymptotic
from jetfold._planner.uses.combinations import rows_of

_DEEP = 96
"""Terms in each sum, from which the products saved outweigh packing and unpacking."""


def by_one_triangle(x: Node) -> Node:
    """`x`, given that x[i, j] = x[j, i]. It gains if x is a product and one operand has i and j."""
    if x.op is not p.CONTRACT:
        return x
    (a, b), (left, right, out) = x.args, x.params["labels"]
    pair, size = out[:2], x.shape[0]
    terms = math.prod(n for n, label in zip(a.shape, left, strict=True) if label not in out)
    if asymptotic(terms) < _DEEP or any(label in right for label in pair):
        return x
    rest = [label for label in left if label not in pair]
    a = p.arrange(a, left, [*pair, *rest])
    upper = [i * size + j for i in range(size) for j in range(i, size)]
    packed = rows_of(p.reshape(a, (size * size, *a.shape[2:])), upper)
    product = p.contract(packed, ["pair", *rest], b, right, ["pair", *out[2:]])
    place = {entry: k for k, entry in enumerate(upper)}
    sources = [place[min(i, j) * size + max(i, j)] for i in range(size) for j in range(size)]
    return p.reshape(rows_of(product, sources), x.shape)
