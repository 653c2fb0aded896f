"""Smooth functions of a norm, at 0.

A norm r = √s has no derivative at 0, and its rules give zeros, as if r were a constant. For an
elementwise chain y = f(r) that loses every term of

    f(r) = f(0) + f′(0) r + f″(0) s / 2 + f‴(0) r³ / 6 + f⁗(0) s² / 24 + …

but the first. The even terms are polynomials in s, which is smooth. So where r and f′(0) are zero,
they take the place of y, and their derivatives are the limits. For cos |w| that is 1 - s / 2, with
the Hessian -I. Where f′(0) is not zero the function has a kink, and y stays as it is. Whatever else
the chain reads is a parameter of f.

Close to 0 the rules divide f′(r), which is mostly rounding, by r. So the series also takes over for
a distance that is zero only up to rounding, as long as it is the more accurate of the two.

A norm that is spelt with `sqrt` or `hypot` has derivatives of NaN at 0. Its chain is built again on
a flat one, and gains a term that restores the NaN at a kink.
"""

import functools
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._graph import (
    Node,
    Nodes,
    ancestors,
    between,
    carry_over,
    consumers,
    leaf,
    rebuild,
    rewrite,
    substitute,
)
from jetfold._limits import regions
from jetfold._limits.roots import MOVES, is_definite
from jetfold._limits.series import even_series, unguarded
from jetfold._limits.squares import flattened, is_flat, is_kink, square_of

_MOST_MEMBERS, _SHORTEST_LIMIT = 5000, 100
"""The chains of all norms share the first limit, but each may have as many nodes as the second. A
simulation may be elementwise from end to end, and each of its norms would expand all the rest."""


class _Formula(NamedTuple):
    """A node of a chain, as a function of the norm."""

    scalar: Node
    """In scalar leaves: the chain's variable and the parameters."""
    parameters: dict[Node, Node]
    """What each leaf stands for. Like the next two, that broadcasts to the node's shape."""
    norm: Node
    square: Node


def _radius(norm: Node, order: int) -> float:
    """Beyond it, rounding spoils no derivative of that order. The rule of `abs` has no quotient."""
    return 0 if norm.op is p.ABS or order < 2 else torch.finfo(norm.dtype).eps ** (1 / order)


def is_near_zero(norm: Node, order: int) -> Node:
    """Only a join may hold a norm that is negated."""
    size = p.ABS(norm) if norm.op is p.CONCAT else norm
    return size <= _radius(norm, order)


def smooth_norms(outputs: Nodes, orders: dict[Node, int]) -> tuple[list[Node], list[Node]]:
    """The new outputs, and the norms that have gained terms, of those with the given orders."""
    outputs, smoothed = list(outputs), list[Node]()
    # The outer of two nested norms comes first. Until it is flat, the inner one's chain has a kink.
    waiting = {norm: _Norm(norm, order) for norm, order in reversed(orders.items())}
    longest = max(_MOST_MEMBERS // max(len(orders), 1), _SHORTEST_LIMIT)
    while waiting:
        outputs, waiting = _smooth_some(outputs, waiting, smoothed, longest)
    return outputs, smoothed


class _Norm(NamedTuple):
    original: Node
    order: int


def _smooth_some(
    outputs: list[Node], norms: dict[Node, _Norm], smoothed: list[Node], longest: int
) -> tuple[list[Node], dict[Node, _Norm]]:
    """Treats norms whose chains do not meet. Each of the others must wait for their terms."""
    users, ends = consumers(ancestors(outputs)), set(outputs)
    chains: dict[Node, _Chain] = {}
    waiting = {}
    for norm, known in norms.items():
        members = _members(norm, users, longest)
        if not chains.keys().isdisjoint(members):
            waiting[norm] = known
        elif len(members) > 1:
            chain = _Chain(members, regions.frontier(members, users, ends), known.order)
            chains.update(dict.fromkeys(members, chain))
    done: dict[Node, Node] = {}

    def read(node: Node, reader: "_Chain | None") -> Node:
        """Within its own chain, a node is read without its terms, which would count twice."""
        chain = chains.get(node)
        return (
            done[node] if chain is None or chain is reader else chain.with_terms(node, done[node])
        )

    def rule(node: Node, _: Nodes) -> Node:
        chain = chains.get(node)
        args = [read(arg, chain) for arg in node.args]
        new: Node = rebuild(node, args)
        if chain is not None:
            chain.follow(node, args, new)
        return new

    rewrite(outputs, rule, done)
    outputs = [read(y, None) for y in outputs]
    smoothed += [norms[x].original for x in norms if x in chains and chains[x].has_terms(x)]
    return outputs, {done[x]: known for x, known in waiting.items()}


def _members(norm: Node, users: regions.Users, longest: int) -> dict[Node, None]:
    """The norm, and what follows from it by elementwise operations and moves of entries."""
    views = {norm: norm}
    """For each member, the norm's entries as that member arranges them."""

    def admits(node: Node) -> bool:
        inside = [arg for arg in node.args if arg in views]
        if node.op in MOVES and inside == [node.args[0]]:
            views[node] = _moved(node, node.args, views[inside[0]])
        elif node.op is p.PRECOMPUTED or (
            node.op.elementwise
            and (node.op is p.ABS or not is_kink(node) or not is_flat(node))
            and not node.dtype.is_complex
            and all(arg.device == node.device for arg in node.args)
            and len({p.align(views[arg], node.ndim) for arg in inside}) == 1
            and not any(_is_state(arg, norm) for arg in node.args if arg not in views)
        ):
            views[node] = views[inside[0]]
        return node in views

    members = regions.grown(norm, users, admits, longest)
    passes_on = {*MOVES, p.PRECOMPUTED}
    powers = members if is_flat(norm) else {*members, *_powers(norm, users, longest)}
    is_idle = lambda x: x.op in passes_on or not x.inexact or regions.only_scales(x, powers)
    regions.trim(members, users, is_idle)
    return members


def _powers(norm: Node, users: regions.Users, longest: int) -> dict[Node, None]:
    """What is built from a norm's square. As a factor it does more than scale: s · r is smooth."""
    admits = lambda x: x.op.elementwise and x is not norm
    return regions.grown(square_of(norm), users, admits, longest)


def _is_state(x: Node, norm: Node) -> bool:
    """Whether `x` feeds the norm or follows from it, as in `v - drag * v * v.abs()`.

    Such a factor may be zero just where the norm is, without making the function any smoother.
    """
    if not x.inexact or x.op in (p.SCALAR, p.WEAK, p.DETACH):
        return False
    first, last = sorted((x, norm), key=lambda node: node.serial)
    return bool(between([first], [last])) and x is not square_of(norm) and x.size >= norm.size


def _moved(move: Node, args: Nodes, x: Node) -> Node:
    """A move applied to a node that broadcasts to the move's argument. The result stays small."""
    if x.size == 1:
        return p.reshape(x, ())
    moved = move.op(p.broadcast(x, args[0].shape), *args[1:], **move.params)
    return moved.args[0] if moved.op is p.BROADCAST else moved


def _scalar_leaf(like: Node) -> Node:
    return leaf(like.type.with_shape(()))


class _Chain:
    """Follows the members as they are rebuilt, and gives each at the frontier its terms."""

    def __init__(self, members: dict[Node, None], frontier: Nodes, order: int) -> None:
        self.norm, self.terms = next(iter(members)), max(order // 2, 1)
        self.is_flat, self.radius = is_flat(self.norm), _radius(self.norm, order)
        self.variable = _scalar_leaf(self.norm)
        self.frontier = set(frontier) - {self.norm}
        self._formulas: dict[Node, _Formula] = {}
        self._flat: dict[Node, Node] = {}
        self._leaves: dict[Node, Node] = {}
        self._finished: dict[Node, Node] = {}
        self._gained = self._reads_square = False

    def follow(self, node: Node, args: Nodes, new: Node) -> None:
        """`new` is the member `node`, rebuilt on `args`."""
        if node is self.norm:
            formula = _Formula(self.variable, {}, new, square_of(new))
        elif node.op is p.PRECOMPUTED:
            formula = self._formulas[node.args[0]]
        elif node.op in MOVES:
            formula = self._moved(node, args)
        else:
            known = [self._formulas[arg] for arg in node.args if arg in self._formulas]
            parameters = {x: value for own in known for x, value in own.parameters.items()}
            operand = functools.partial(self._operand, known[0].square, parameters)
            scalars = [
                self._formulas[old].scalar if old in self._formulas else operand(x)
                for old, x in zip(node.args, args, strict=True)
            ]
            scalar = node.op(*scalars, **node.params)
            formula = known[0]._replace(scalar=scalar, parameters=parameters)
        self._formulas[node] = formula
        if self.is_flat:
            self._flat[node] = new
        elif node is self.norm:
            self._flat[node] = flattened(new)
        else:
            self._flat[node] = rebuild(node, list(map(self._flat.get, node.args, args)))

    def _operand(self, square: Node, parameters: dict[Node, Node], x: Node) -> Node:
        """A power of the norm was built from its square, but is no parameter of f."""
        path = between([square], [x])
        if (x is not square and not path) or not all(step.op.elementwise for step in path):
            return self._leaf(x, parameters)
        self._reads_square = True
        others = {arg for step in path for arg in step.args} - {square, *path}
        scalars = {z: self._leaf(z, parameters) for z in sorted(others, key=lambda z: z.serial)}
        return carry_over([x], {**scalars, square: self.variable * self.variable})[0]

    def _leaf(self, x: Node, parameters: dict[Node, Node]) -> Node:
        if x.op is p.SCALAR:
            return x
        if x.op is p.CONVERT and x.args[0].inexact and x.args[0].device == x.device:
            return p.like(self._leaf(x.args[0], parameters), x)  # it has been rounded more coarsely
        stand_in = self._leaves.setdefault(x, _scalar_leaf(x))
        parameters[stand_in] = x
        return stand_in

    def _moved(self, node: Node, args: Nodes) -> _Formula:
        before = self._formulas[node.args[0]]
        parameters: dict[Node, Node] = {}
        renamed = {
            x: self._leaf(_moved(node, args, value), parameters)
            for x, value in before.parameters.items()
        }
        (scalar,) = rewrite([before.scalar], lambda *_: None, renamed)
        norm, square = (_moved(node, args, x) for x in (before.norm, before.square))
        return _Formula(scalar, parameters, norm, square)

    def has_terms(self, norm: Node) -> bool:
        return norm is self.norm and self._gained

    def with_terms(self, node: Node, new: Node) -> Node:
        if node not in self.frontier:
            return new
        if node not in self._finished:
            limited = self._limited(self._formulas[node], self._flat[node])
            self._gained = self._gained or limited is not None
            self._finished[node] = new if limited is None else limited
        return self._finished[node]

    def _limited(self, formula: _Formula, y: Node) -> Node | None:
        or_zero = self._reads_square or not self.is_flat  # otherwise y already has zero derivatives
        f = formula.scalar if self.norm.op is p.CONCAT else unguarded(formula.scalar, self.variable)
        is_guarded = f is not formula.scalar  # at a kink, the guard asks for zero derivatives
        series = even_series(f, self.variable, self.terms, or_zero)
        if series is None:
            return y if is_guarded and not self.is_flat else None
        fixed = {x: p.DETACH(z) for x, z in formula.parameters.items()}
        r = p.DETACH(formula.norm)
        holds, fits = substitute([series.holds, series.fits], {**fixed, self.variable: r})
        definite = is_definite(self._formulas[self.norm].square)  # or else y stays as written
        holds &= definite
        near = at_zero = p.eq(r, 0) & definite
        if self.radius:
            near |= (p.ABS(r) <= self.radius) & fits
        near &= p.eq(formula.square, formula.square)  # a guarded root of NaN is 0 too
        # Elsewhere a coefficient's own derivative may be infinite, and its cotangent of zero would
        # come out as NaN. A selection on the way in stops that.
        needed = holds & near
        guarded = {x: p.where(needed, z, fixed[x]) for x, z in formula.parameters.items()}
        value, *coefficients = substitute([series.value, *series.coefficients], guarded)
        square = p.like(p.where(near, formula.square, 0), y)
        total, *lower = (p.where(holds, c, 0) for c in reversed(coefficients))
        for coefficient in lower:
            total = total * square + coefficient
        y = p.where(needed, value, y)
        if not (self.is_flat or is_guarded):
            kinked = at_zero & ~holds
            y += p.where(kinked, p.SQRT(p.where(kinked, square, 1)), 0)
        return y + total * square
