"""The pattern of a staged Jacobian, found by passing patterns forwards through its function."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._autodiff.loops.scan import SCANS
from jetfold._autodiff.staged import JACOBIAN, STAGED, literal
from jetfold._graph import PART, Node, Nodes, ancestors, between, leaf, rewrite, substitute
from jetfold._sparsity.known import Known
from jetfold._sparsity.pattern import Pattern, Unions
from jetfold._sparsity.rules import pattern_of
from jetfold._sparsity.sets import Sets

_DENSE_LAYER = 16
"""So many entries that each depend on most of the variables are no mere border of a matrix."""
_LONGEST_UNROLLED, _LONGEST_IN_A_PLAN = 100_000, 3000


class TooDense(Exception):
    """`entries` is the size of the pattern, or 0 if the analysis gave up before it knew."""

    def __init__(self, entries: int = 0) -> None:
        self.entries = entries


class Analysis:
    """With a `budget` on its work it gives up early, there or at the first dense layer."""

    def __init__(self, given: Mapping[Node, Tensor], limit: int, budget: int | None = None) -> None:
        self.unions, self.known, self._budget = Unions(limit), Known(given), budget

    def patterns(self, outputs: Nodes, seeds: Mapping[Node, Pattern]) -> list[Pattern | None]:
        path, found = between(seeds, outputs), dict[Node, Pattern | None](seeds)
        uses = Counter([*outputs, *(arg for node in path for arg in node.args)])
        for node in path:
            pattern = found[node] = pattern_of(node, [found.get(x) for x in node.args], self)
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    found.pop(arg, None)
            if self._budget is not None and pattern is not None:
                dense = pattern.places.size == 1 and 2 * pattern.entries(()) > pattern.sets.bound
                mixes = node.op.flops is not None and node.size >= _DENSE_LAYER
                if (dense and mixes) or self.unions.work > self._budget:
                    raise TooDense
        return [found.get(y) for y in outputs]

    def through(self, output: Node, seeds: dict[Node, Pattern]) -> Pattern | None:
        return self.patterns([output], seeds)[0]


class Found(NamedTuple):
    matrix: Sets
    """For each entry of the outputs, the entries of the variables. Both are counted in order."""
    assumed: list[Node]
    """The inputs whose values it rests on."""


def find_pattern(
    outputs: Nodes,
    variables: Nodes,
    given: Mapping[Node, Tensor],
    limit: int,
    budget: int | None = None,
) -> Found:
    """Raises `TooDense` for more than `limit` entries, or for more work than `budget`."""
    leaves = {x: leaf(x.type) for x in variables}
    outputs = rewrite(substitute(outputs, leaves), _as_written)
    outputs = _unrolled(outputs, _LONGEST_UNROLLED if budget is None else _LONGEST_IN_A_PLAN)
    bound = sum(x.size for x in variables)
    starts = itertools.accumulate((x.size for x in variables), initial=0)
    seeds = {
        x: Pattern.of_variable(x.shape, start, bound)
        for x, start in zip(leaves.values(), starts, strict=False)
        if x.size
    }
    analysis = Analysis(given, limit, budget)
    with _torch.Suspended():
        patterns = analysis.patterns(outputs, seeds)
    pairs = list(zip(patterns, outputs, strict=True))
    if (entries := sum(x.entries(y.shape) for x, y in pairs if x is not None)) > limit:
        raise TooDense(entries)
    nothing = np.zeros(0, np.int64)
    blocks = [
        Sets(np.zeros(y.size + 1, np.int64), nothing, bound)
        if x is None
        else x.sets.take(x.flat(y.shape))
        for x, y in pairs
    ]
    return Found(Sets.stacked(blocks), list(analysis.known.read))


def _as_written(node: Node, args: Nodes) -> list[Node] | None:
    """Carries out the transforms within the function, with every size a plain number."""
    if node.op not in STAGED:
        return None
    params = {**node.params, "tiled": False} if "tiled" in node.params else node.params
    return literal(Node.merged(node.op, node.args, params), args)


def _unrolled(outputs: Nodes, longest: int) -> list[Node]:
    """Each step of a loop widens a pattern, so the steps are written out, up to so many nodes."""

    def rule(node: Node, args: Nodes) -> list[Node] | None:
        if node.op is not SCANS[True]:
            return None
        body, length = node.params["body"], node.params["length"]
        size = length * len(ancestors(body.outputs))
        if not 0 < size <= longest:
            return None
        step = body.with_graph(body.inputs, _unrolled(body.outputs, longest // length))
        state, stacks, shared = step.split_inputs(args)
        rows, terms = {}, []
        for i in reversed(range(length)) if node.params["reverse"] else range(length):
            given = [*state, *(p.select(stack, 0, i) for stack in stacks), *shared]
            results = substitute(step.outputs, dict(zip(step.inputs, given, strict=True)))
            before, (state, own, summed) = state, step.split_outputs(results)
            rows[i] = [*own, *before]
            terms.append(summed)
        joined = list(map(p.stack, zip(*(rows[i] for i in range(length)), strict=True)))
        sums = [sum(own[1:], own[0]) for own in zip(*terms, strict=True)]
        return [*state, *joined[: len(step.stacked)], *sums, *joined[len(step.stacked) :]]

    return rewrite(outputs, rule)


def may_change_mode(outputs: Nodes, variables: Nodes) -> bool:
    """Whether forward and reverse mode agree, wherever both are finite."""
    return not any(x.op.barrier for x in between(variables, outputs) if x.inexact)


def mode_can_show(outputs: Nodes, variables: Nodes) -> bool:
    """Whether one mode may be finite where the other is not."""
    path = between(variables, outputs)
    varying = {*variables, *path}

    def is_singular(x: Node) -> bool:
        if x.op is p.DIV:
            return x.args[1] in varying or not p.value_of(x.args[1])
        if x.op is p.POW:
            return p.value_of(x.args[1]) not in range(64)
        return x.inexact and x.op.differentiable and x.op.singular

    return any(map(is_singular, path))


def is_hessian(outputs: Nodes, variables: Nodes) -> bool:
    """Whether the outputs are a scalar's gradient by the variables, so that J is symmetric."""
    inner = outputs[0].args[0] if outputs[0].op is PART else None
    if inner is None or inner.op is not JACOBIAN or list(outputs) != inner.unpack():
        return False
    scalar, *own = inner.args
    return (
        inner.params["count"] == scalar.size == 1
        and [x.args[0] for x in own] == list(variables)
        and not between(variables, substitute([scalar], {x: leaf(x.type) for x in own}))
        and scalar not in variables
        and may_change_mode(outputs, variables)
    )
