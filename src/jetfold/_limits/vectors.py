"""Functions of eigenvectors or singular vectors, where their values tie.

Vectors that tie turn infinitely fast. Yet V f(λ) Vᵀ is smooth, as are the rotation U Vᵀ and any
vector that does not tie. To find their derivatives, part the tied values by distinct offsets d, and
change the matrix by a multiple of C:

    A(s, t) = V (Λ + s d) Vᵀ + s t C

A tied pair's gap and its coupling now share the factor s, which cancels. So the rule of the
decomposition gives a flow of V and d in t that is regular at s = 0. If y is smooth in A, the
coefficient of sᵏ tᵏ is its Taylor term of order k in C, and y is replaced by the sum of those. For
V f(λ) Vᵀ, a tied pair's quotient (fᵢ - fⱼ) / (λᵢ - λⱼ) thus becomes f′.

A smooth function does not care how the tie was parted, so each term is constant along the flow at
s = 0. That is tested for each matrix when the program runs. One that fails keeps the rule of the
decomposition, and its NaN. The third derivative at a tie is NaN in any case.
"""

import functools
import math
import operator

import torch

from jetfold import _primitives as p
from jetfold._autodiff.forward import push
from jetfold._autodiff.reverse import pull
from jetfold._graph import Node, Nodes, ancestors, consumers, leaf, rewrite, substitute
from jetfold._limits import ties
from jetfold._limits.decompositions import DECOMPOSITIONS
from jetfold._limits.modes import Function, functions_of_vectors
from jetfold._limits.parting import Parting, parting_of
from jetfold._limits.probes import generic, probe
from jetfold._limits.regions import elsewhere
from jetfold._rewrites.vanishing import CHANGE, fold_vanishing, undefined_from

_HIGHEST_ORDER = 2
_ROUNDINGS = 256
"""A term counts as constant if it drifts by at most this many units of rounding of its slopes."""


def smooth_vectors(outputs: Nodes, whole: Node, order: int) -> list[Node]:
    """Treats one decomposition, whose vectors are differentiated `order` times."""
    found = functions_of_vectors(whole, consumers(ancestors(outputs)), set(outputs))
    functions, flow = {function.result: function for function in found}, _Flow(whole)
    done: dict[Node, Node] = {}

    def rule(node: Node, _: Nodes) -> Node | None:
        if node not in functions:
            return None
        parameters = {x: done[x] for x in functions[node].parameters}
        return flow.series(functions[node], parameters, order)

    return rewrite(outputs, rule, done)


def is_tied(whole: Node, used: Node | None) -> Node:
    """For each matrix, whether a function of its vectors may need a limit.

    Among the modes that are not `used` only an exact tie counts, for which the rule has 0 / 0.
    """
    rules, results = DECOMPOSITIONS[whole.op], whole.unpack()
    values = results[rules.part]
    masks = rules.ties(rules.with_values(results, ties.flushed(values)))
    if used is not None:
        equal = p.eq(p.unsqueeze(values, -1), p.unsqueeze(values, -2))
        repeated = p.sum_(p.convert(equal, torch.int32), -1) > 1
        masks = [mask & p.unsqueeze(used | repeated | p.eq(values, 0), -1) for mask in masks]
    return _any(masks)


def _any(masks: Nodes) -> Node:
    return ties.any_of(functools.reduce(operator.or_, masks), (-2, -1))


class _Flow:
    """Its formulas are in leaves: the decomposition's results, the masks of ties, d, s and C."""

    def __init__(self, whole: Node) -> None:
        self.whole, self.matrix, self.rules = whole, whole.args[0], DECOMPOSITIONS[whole.op]
        self.known = whole.op(p.DETACH(self.matrix), **whole.params).unpack()
        self.results = [leaf(x.type) for x in self.known]
        self.masks = [leaf(mask.type) for mask in self.rules.ties(self.known)]
        self.values = self.results[self.rules.part]
        self.offsets, self.s = leaf(self.values.type), leaf(self.values.type.with_shape(()))
        self.change = leaf(self.matrix.type)
        self.parted = self.rules.with_values(self.results, self.values + self.s * self.offsets)

    def _turning(self, change: Node) -> dict[Node, Node | None]:
        """The velocity at s = 0, where only the tied pairs turn, and the offsets are their gaps."""
        state = self.rules.with_values(self.results, self.offsets)
        tangents = self.rules.tangents(state, change, *(~mask for mask in self.masks))
        return dict(zip(state, tangents, strict=True))

    def _terms(self, y: Node, order: int) -> list[Node]:
        """The coefficients of sᵏ tᵏ in a formula, from k = 0."""
        velocity = self._turning(self.change)
        apart = self.rules.tangents(self.parted, self.change, *self.masks)
        for x, tangent in zip(self.results, apart, strict=True):
            if x is not self.values and tangent is not None:
                velocity[x] = p.add_all([velocity[x], tangent * self.s])
        terms = [y]
        for k in range(1, order + 1):
            term = y = _along(y, velocity)
            for _ in range(k):
                term = _along(term, {self.s: p.like(1, self.s)})
            terms.append(term * (1 / math.factorial(k) ** 2))
        fold = functools.partial(fold_vanishing, vanished={self.s})
        return rewrite(terms, fold, {self.s: p.like(0, self.s)})

    def _parting(self, values: Node) -> Parting:
        return parting_of(values, self.rules.ties(self.rules.with_values(self.known, values)))

    def _at(self, parting: Parting, results: Nodes, change: Node) -> dict[Node, Node]:
        leaves = [*self.results, *self.masks, self.offsets, self.change]
        return dict(zip(leaves, [*results, *parting.masks, parting.offsets, change], strict=True))

    def _drifts(self, terms: Nodes) -> list[Node]:
        """For each order from 1, how fast the terms up to it change along the flow at s = 0.

        One pullback covers every C. A drift is relative to the slopes by the decomposition's
        results, as its rounding is.
        """
        dtype = max((x.dtype for x in self.results), key=lambda dtype: dtype.is_complex)
        change = leaf(self.matrix.type.with_dtype(dtype))
        turning, drifts = self._turning(change), []
        (by_values,) = pull(terms[:1], [generic(terms[0].type)], [self.values])
        scale = ties.total_size(p.or_zeros(by_values, self.values.type) * self.offsets, -1)
        size = p.zeros(scale.type)
        for term in terms:
            slopes = pull([term], [generic(term.type)], list(turning))
            (drift,) = pull(list(turning.values()), slopes, [change])
            size += ties.total_size(p.or_zeros(drift, change.type), (-2, -1))
            for x, slope in zip(turning, slopes, strict=True):
                if x is not self.offsets and slope is not None:
                    scale += ties.total_size(slope, (-2, -1))
            drifts.append(p.where(p.eq(size + scale, 0), 0, size / scale))
        return drifts[1:]

    def _smoothness(
        self, terms: Nodes, parameters: dict[Node, Node], at_low_rank: bool
    ) -> tuple[Parting, list[Node]]:
        """The ties, and for each order from 1 the matrices whose ties the series takes care of."""
        drifts, values = self._drifts(terms), self.known[self.rules.part]
        fixed = {x: p.DETACH(z) for x, z in parameters.items()}
        eps = max(torch.finfo(x.dtype).eps for x in ancestors(terms[:1]) if x.inexact)

        # At the vectors that the matrix has, a function may be merely stationary, as V[0, 0] is at
        # the identity. So the test takes those of another matrix.
        one = self.matrix.type.with_shape(self.matrix.shape[-2:])
        others = self.whole.op(generic(one, seed=1), **self.whole.params).unpack()
        others = [p.broadcast(x, own.shape) for x, own in zip(others, self.known, strict=True)]

        def are_within(bound: float, parting: Parting, values: Node, size: Node) -> list[Node]:
            trial = generic(one, seed=2) * _per_matrix(size)
            point = self._at(parting, self.rules.with_values(others, values), trial)
            return [x * parting.unit <= bound for x in substitute(drifts, point | fixed)]

        if at_low_rank:
            # Values that are only rounding tie at 0, unless the function tells them apart.
            flushed = ties.flushed(values)
            wide = self._parting(flushed)
            alike = are_within(math.sqrt(eps), wide, values, wide.unit)[0]
            values = p.where(p.unsqueeze(alike, -1), flushed, values)
        parting = self._parting(values)
        is_kinked = any(x.op.kinked for x in ancestors(terms[:1]))
        point = parting.nudged if is_kinked else parting.joined
        verdicts = are_within(_ROUNDINGS * eps, parting, point, parting.room)
        return parting, [x & _any(parting.masks) for x in verdicts]

    def series(self, function: Function, arguments: dict[Node, Node], order: int) -> Node:
        """The function with its limits, and with these arguments for its parameters."""
        leaves = {x: x if x.op is p.SCALAR else leaf(x.type) for x in arguments}
        parameters = {leaves[x]: z for x, z in arguments.items() if leaves[x] is not x}
        formula = elsewhere(function.result, {**leaves, self.whole: self.parted})
        terms = self._terms(formula, min(order, _HIGHEST_ORDER))
        parting, smoothness = self._smoothness(terms, parameters, order <= _HIGHEST_ORDER)

        # A matrix moves either through the series or through the decomposition's own rule.
        smooth, part = _per_matrix(smoothness[0]), self.rules.part
        change = p.where(smooth, CHANGE(self.matrix), 0)
        rest = p.where(smooth, p.DETACH(self.matrix), self.matrix)
        results = self.rules.uncoupled(rest, self.known, [x & smooth for x in parting.masks])
        values = p.where(p.squeeze(smooth, -1), parting.joined, results[part])
        joined = self._at(parting, self.rules.with_values(results, values), change)
        (value,) = substitute(terms[:1], self._at(parting, results, change) | parameters)
        limits = substitute(terms[1:], joined | parameters)

        always, moves = p.scalar(True, torch.bool, value.device), probe(change)
        for k, is_smooth in enumerate([*smoothness[1:], ~always], 2):
            unknown = undefined_from(k, p.sum_(p.where(is_smooth, 0, moves)), always)
            limits.append(p.like(unknown, value) * (1 + 1j if value.dtype.is_complex else 1))
        return sum(limits, value)


def _along(y: Node, tangents: dict[Node, Node | None]) -> Node:
    return p.or_zeros(push([y], tangents)[0], y.type)


def _per_matrix(x: Node) -> Node:
    return p.reshape(x, (*x.shape, 1, 1))
