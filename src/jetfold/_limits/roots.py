"""Norms as programs spell them: the root of a sum of squares, perhaps guarded against 0.

Such a sum has no slope where it is zero, which the limits rely on. That takes positive weights: on
a light cone, t² - x² is zero and has a slope.
"""

from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive
from jetfold._limits.ties import any_of

MOVES: set[Primitive] = {p.RESHAPE, p.PERMUTE, p.BROADCAST, p.SLICE, p.DIAGONAL, p.TAKE, p.GATHER}
"""They only pick entries of their first argument, so they commute with a product."""
_DEPTH = 10
"""How many operations may lie between a square and the root."""


def _weights(x: Node, depth: int = _DEPTH) -> list[Node] | None:
    """What multiplies or divides the terms of a sum of squares. `None` for any other node."""
    if not depth or not x.dtype.is_floating_point:
        return None
    if p.value_of(x) == 0:  # Python's `sum` starts with it
        return []
    if x.op is p.POW:
        return [] if p.value_of(x.args[1]) == 2 else None
    if x.op in (p.MUL, p.CONTRACT) and x.args[0] is x.args[1]:
        return [] if x.op is p.MUL or x.params["labels"][0] == x.params["labels"][1] else None
    if x.op in (*MOVES, p.SUM, p.PRECOMPUTED):
        return _weights(x.args[0], depth - 1)
    if x.op not in (p.ADD, p.MUL, p.DIV):
        return None
    a, b = x.args
    of_a, of_b = _weights(a, depth - 1), _weights(b, depth - 1)
    if x.op is not p.DIV and of_a is not None and of_b is not None:
        return of_a + of_b
    if x.op is p.ADD:
        return None
    for term, other, own in [(a, b, of_a), (b, a, of_b)][: 2 if x.op is p.MUL else 1]:
        if own is not None:
            return [*own, other]
        if x.op is term.op is p.MUL and other in term.args:  # w * x * x
            return [factor for factor in term.args if factor is not other]
    return None


def is_definite(square: Node) -> Node:
    """One boolean: whether all the weights in a norm's square are positive."""
    definite = p.scalar(True, torch.bool, square.device)
    for weight in _weights(square) or ():
        value = p.value_of(weight)
        definite &= value > 0 if isinstance(value, float) else ~any_of(weight <= 0)
    return definite


def _radicand(x: Node) -> Node | None:
    is_root = x.op is p.SQRT or (x.op is p.POW and p.value_of(x.args[1]) == 0.5)
    return x.args[0] if is_root else None


class Guard(NamedTuple):
    """A selection by whether a node is zero, if that node is never negative."""

    tested: Node
    at_zero: Node
    elsewhere: Node


def guard_of(x: Node) -> Guard | None:
    if x.op is not p.WHERE:
        return None
    test, chosen, other = x.args
    if test.op is p.NOT:
        test, chosen, other = test.args[0], other, chosen
    if test.op not in (p.EQ, p.LE, p.NE, p.GT) or p.value_of(test.args[1]) != 0:
        return None
    branches = (chosen, other) if test.op in (p.EQ, p.LE) else (other, chosen)
    return Guard(test.args[0], *branches)


def under_root(x: Node) -> Node | None:
    """The sum of squares s in `sqrt(s)`, or in `where(s > 0, sqrt(where(s > 0, s, 1)), 0)`."""
    square = _radicand(x)
    if (outer := guard_of(x)) and p.value_of(outer.at_zero) == 0:
        safe = _radicand(outer.elsewhere)
        inner = None if safe is None else guard_of(safe)
        if inner and inner.elsewhere is inner.tested is outer.tested:
            square = outer.tested
    return None if square is None or _weights(square) is None else square
