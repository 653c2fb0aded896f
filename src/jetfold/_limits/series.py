"""The even Taylor coefficients of a scalar formula at 0, and whether its slope there vanishes.

The formula is a graph of elementwise nodes on scalar leaves: its variable, and some parameters.
Constants are folded, so most formulas with a kink or a pole are known as such before they run.
"""

import math
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._autodiff.forward import push, tangents_of
from jetfold._graph import Node, Nodes, ancestors, between, leaf, rebuild, rewrite, substitute
from jetfold._limits.roots import guard_of

_ROUNDINGS = 8
"""A slope within this many times the estimate of its rounding error counts as zero."""


class EvenSeries(NamedTuple):
    """All but the last are formulas in the parameters alone."""

    value: Node
    coefficients: list[Node]
    """Of the variable's square, its fourth power, and so on."""
    holds: Node
    """The slope is zero up to rounding, and the coefficients are finite."""
    fits: Node
    """At the variable r, the series' curvature is off by less than f′(r) / r is by rounding."""


def even_series(formula: Node, variable: Node, terms: int, or_zero: bool) -> EvenSeries | None:
    """`None` if the series holds for no parameters, or is zero for all and not `or_zero`."""
    # With a seed of 1 the slope's terms would fold into one constant, and hide their sizes.
    seed = leaf(variable.type)
    (slope,) = push([formula], {variable: seed})
    if slope is None:
        return None
    point = {variable: p.like(0, variable), seed: p.like(1, variable)}
    value, start = _at(point, [formula, slope])
    if _is_infinite(value) or _is_infinite(start):
        return None
    holds = p.eq(start, 0)
    (error,) = _at(point, [_rounding_error(slope, list(point))])
    if p.value_of(start) != 0:
        holds = (p.ABS(start) <= error * _ROUNDINGS) & (error < math.inf)
    if p.value_of(holds) is False:
        return None

    derivatives: list[Node] = [slope]
    while len(derivatives) < 2 * terms:
        (higher,) = push(derivatives[-1:], {variable: point[seed]})
        derivatives.append(p.or_zeros(higher, formula.type))
    even = _at(point, derivatives[1::2])
    if _is_infinite(even[0]) or (not or_zero and all(_is_zero_with(start, x) for x in even)):
        return None
    coefficients = [x * (1 / math.factorial(2 * k)) for k, x in enumerate(even, 1)]
    for x in coefficients:
        finite = p.ABS(x) < math.inf
        holds = finite if p.value_of(holds) else holds & finite
    (curvature,) = substitute(derivatives[1:2], {seed: point[seed]})
    r, miss = p.ABS(p.like(variable, curvature)), curvature
    for k, x in enumerate(even):
        miss -= x * r ** (2 * k) * (1 / math.factorial(2 * k))
    error += p.ABS(even[0]) * r * torch.finfo(r.dtype).eps
    (noise,) = _at(point, [_rounding_error(formula, [variable])])
    has_no_step = p.ABS(formula - value) <= noise * _ROUNDINGS + p.ABS(even[0]) * r * r
    fits = has_no_step & (p.ABS(miss) * r <= error * _ROUNDINGS)
    if any(x.args and not x.op.elementwise for x in ancestors([*coefficients, holds, fits])):
        return None
    return None if p.value_of(holds) is False else EvenSeries(value, coefficients, holds, fits)


def unguarded(formula: Node, variable: Node) -> Node:
    """Without each branch that holds at 0 alone and repeats the other's value there.

    The variable is never negative.
    """
    zero = {variable: p.like(0, variable)}

    def rule(node: Node, args: list[Node]) -> Node | None:
        guard = guard_of(rebuild(node, args)) if node.op is p.WHERE else None
        if guard is None or guard.tested not in (variable, variable * variable):
            return None
        given, limit = _at(zero, [guard.at_zero, guard.elsewhere])
        return guard.elsewhere if given is limit else None

    return rewrite([formula], rule)[0]


def _is_infinite(x: Node) -> bool:
    value = p.value_of(x)
    return isinstance(value, float) and not math.isfinite(value)


def _at(point: dict[Node, Node], formulas: Nodes) -> list[Node]:
    return rewrite(formulas, _folded, dict(point))


def _folded(node: Node, args: list[Node]) -> Node | None:
    """Identities of finite parameters. The graph's own keep `x * 0`, since `x` may be NaN."""
    if node.op not in (p.ADD, p.SUB, p.MUL, p.DIV) or not node.inexact:
        return None
    a, b = map(p.value_of, args)
    if a is not None and b is not None:
        if node.op in (p.ADD, p.SUB) and math.isfinite(size := abs(a) + abs(b)):
            total = a + b if node.op is p.ADD else a - b
            if abs(total) <= _ROUNDINGS * torch.finfo(node.dtype).eps * size:
                return p.like(0, node)
        return None
    if (node.op is p.DIV and b == 0) or _is_infinite(args[0]):
        return p.like(math.nan, node)
    if _is_infinite(args[1]):
        return p.like(0 if node.op is p.DIV else math.nan, node)
    if node.op in (p.MUL, p.DIV):
        return p.like(0, node) if 0 in (a, b) else None
    if a == 0:
        return args[1] if node.op is p.ADD else -args[1]
    return args[0] if b == 0 else None


def _rounding_error(formula: Node, exact: Nodes) -> Node:
    """A running bound: each node rounds once, and passes on its arguments' errors by its slopes."""
    errors: dict[Node, Node] = {}
    varying = set(between(exact, [formula]))
    for node in ancestors([formula]):
        if node in exact or not node.dtype.is_floating_point:
            continue
        error = p.ABS(node) * torch.finfo(node.dtype).eps
        # An exponent's slope is a logarithm, which a negative base does not have.
        rounded = node.args[:1] if node.op is p.POW else node.args
        for i, arg in enumerate(rounded if node in varying or node.op is p.CONVERT else ()):
            only = [errors.get(arg) if j == i else None for j in range(len(node.args))]
            if (term := tangents_of(node, only)[0]) is not None:
                error = error + p.ABS(term)
        errors[node] = error
    return errors.get(formula, p.like(0, formula))


def _is_zero_with(slope: Node, coefficient: Node) -> bool:
    """Whether the coefficient vanishes wherever the slope does, as for `exp(-decay * r)`."""
    if p.value_of(coefficient) == 0:
        return True
    if p.value_of(slope) is not None:
        return False
    return _factors(slope, complete=True) <= _factors(coefficient, complete=False)


def _factors(formula: Node, complete: bool) -> frozenset[Node]:
    """Nodes whose zeros are zeros of the formula. If `complete`, it has no others."""
    found: dict[Node, frozenset[Node]] = {}
    for node in ancestors([formula]):
        own = [found[arg] for arg in node.args]
        power = p.value_of(node.args[1]) if node.op is p.POW else None
        if node.op in (p.SCALAR, p.EXP):
            found[node] = frozenset()
        elif node.op is p.MUL:
            found[node] = own[0] | own[1]
        elif node.op in (p.DIV, p.NEG) or (isinstance(power, float) and power > 0):
            found[node] = own[0]
        elif node.op in (p.ADD, p.SUB) and not complete:
            found[node] = own[0] & own[1] | {node}
        else:
            found[node] = frozenset([node])
    return found[formula]
