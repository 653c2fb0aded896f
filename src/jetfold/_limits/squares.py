"""Squares of norms. Such a square is smooth, but the chain rule passes through the norm's kink.

At 0 a norm's derivatives are taken as 0, which would lose the square's curvature. So a square is
built from what lies under the root, also where the norm was scaled or rearranged in between.
"""

from collections.abc import Callable
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node
from jetfold._limits.roots import MOVES, is_definite, under_root

Factors = tuple[Node, Node]
Rescale = Callable[[Node], Node]


class Kink(NamedTuple):
    factors: Callable[[Node], Factors | None]
    """Two smooth nodes whose product is a node's square."""
    scalable: bool = True
    """The factors overflow and underflow no sooner than the node, so a scale may follow them."""
    flat: bool = True
    """Its rule gives zero derivatives at 0. Otherwise they are NaN."""


def _root(x: Node) -> Factors | None:
    square = under_root(x)
    return None if square is None else whole(square)


KINKS = {
    p.ABS: Kink(lambda x: (x.args[0], x.args[0])),
    p.SQRT: Kink(_root, flat=False),
    p.POW: Kink(_root, flat=False),
    p.WHERE: Kink(_root),
}

_DEPTH = 4
"""How many moves, and how many scalings, may lie between a norm and its square."""


def whole(square: Node) -> Factors:
    return square, p.full(1, square.type)


def is_kink(x: Node) -> bool:
    return x.op in KINKS and KINKS[x.op].factors(x) is not None


def is_flat(norm: Node) -> bool:
    return norm.op is p.CONCAT or KINKS[norm.op].flat


def flattened(norm: Node) -> Node:
    """With zero derivatives at 0. The selection on the way in keeps a cotangent from NaN."""
    at_zero = p.eq(norm, 0) & is_definite(square_of(norm))
    args = [x if x.op is p.SCALAR else p.where(at_zero, 1, x) for x in norm.args]
    return p.where(at_zero, 0, norm.op(*args, **norm.params))


def _factors(x: Node, scaled: bool, depth: int = _DEPTH) -> Factors | None:
    if x.op in KINKS:
        # A guard hides a sum that is NaN, and a negative sum has no root. Their squares wait.
        square = under_root(x)
        waits = square is not None and (x.op is p.WHERE or not p.value_of(is_definite(square)))
        return None if waits or (scaled and not KINKS[x.op].scalable) else KINKS[x.op].factors(x)
    rounds = x.op is p.CONVERT and x.args[0].dtype.is_floating_point and not scaled
    if not depth or not (x.op in MOVES or rounds):
        return None
    if (inner := _factors(x.args[0], scaled, depth - 1)) is None:
        return None
    first, second = (
        p.full(1, x.type) if p.value_of(f) == 1 else x.op(f, *x.args[1:], **x.params) for f in inner
    )
    return first, second


def _scalings(x: Node, depth: int = _DEPTH) -> list[tuple[Node, Rescale]]:
    """The factors of `x`, itself first, each with a function that applies the other factors."""
    found: list[tuple[Node, Rescale]] = [(x, lambda y: y)]

    def outer(inner: Rescale, i: int) -> Rescale:
        return lambda y: x.op(*x.args[:i], inner(y), *x.args[i + 1 :])

    if depth and x.op in (p.MUL, p.DIV, p.NEG):
        for i in (0, 1) if x.op is p.MUL else (0,):
            found += [(node, outer(inner, i)) for node, inner in _scalings(x.args[i], depth - 1)]
    return found


def smooth_product(a: Node, b: Node) -> Node | None:
    """a · b without a kink, if one norm is a factor of both."""
    if not a.dtype.is_floating_point:
        return None
    in_b = dict(reversed(_scalings(b)))
    for norm, rescale in _scalings(a):
        if norm in in_b and (factors := _factors(norm, not (a is b is norm))) is not None:
            return rescale(factors[0]) * in_b[norm](factors[1])
    return None


def smooth_square(x: Node) -> Node:
    square = smooth_product(x, x)
    return x * x if square is None else square


def is_norm(x: Node) -> bool:
    """Whether a node is a Euclidean norm, or a join of such norms, each moved or scaled."""
    if x.op is not p.CONCAT:
        return x.inexact and is_kink(x)
    sources = [_steps(part)[0] for part in x.args]
    return x.inexact and all(is_kink(y) and is_flat(y) for y in sources)


def _steps(x: Node) -> list[Node]:
    """The moves and the constant scalings that end in `x`, after the node that they start from."""
    steps = [x]
    while x.op in MOVES or (x.op in (p.MUL, p.DIV) and p.value_of(x.args[1])):
        steps.append(x := x.args[0])
    return steps[::-1]


def square_of(norm: Node) -> Node:
    """Without its kink."""
    if norm.op is p.CONCAT:
        return p.concat(map(square_of, norm.args), norm.params["axis"])
    source, *steps = _steps(norm)
    factors = KINKS[source.op].factors(source)
    assert factors is not None
    square = factors[0] * factors[1]
    for step in steps:
        for _ in range(1 if step.op in MOVES else 2):
            square = step.op(square, *step.args[1:], **step.params)
    return square
