"""Reverse mode: each node is linearised and transposed, so it reads only what its JVP reads."""

from collections.abc import Sequence
from typing import Any

from jetfold._autodiff.accumulate import merge_products
from jetfold._autodiff.forward import nonzero, tangent_of
from jetfold._graph import PART, Node, Nodes, Tangents, between, leaf, source
from jetfold._primitives import EMBED, VARIABLE, add_all, concat, resized, zeros


def pull(outputs: Tangents, cotangents: Tangents, inputs: Nodes) -> list[Node | None]:
    """The cotangents of some leaves or variables, given those of the outputs."""
    pending: dict[Node, list[Any]] = {}
    for output, seed in zip(outputs, cotangents, strict=True):
        if output is not None and nonzero(seed) is not None:
            pending.setdefault(output, []).append(seed)
    # One input may lie upstream of another, so the walk does not stop at them.
    path = _active_path(inputs, list(pending))
    active = {*inputs, *path}
    names = {node.params["name"] for node in inputs if node.op is VARIABLE} | {None}
    totals: dict[Node, Node | None] = {}
    for node in reversed(path):
        if node not in pending:
            continue
        source.line = node.line
        terms = pending.pop(node)
        if node.op is PART:
            pending.setdefault(node.args[0], []).append((node.params["index"], _total(terms)))
            continue
        cotangent: Any
        if node.parts:
            parts = dict(terms)
            cotangent = [parts.get(index) for index in range(len(node.parts))]
        else:
            cotangent = totals[node] = _total(terms)
        if node.params.get("owner") in names:
            results = cotangents_of(node, cotangent, [arg in active for arg in node.args])
        else:  # a hook that belongs to another level
            results = [None, cotangent[0]]
        for arg, result in zip(node.args, results, strict=False):
            if arg in active and nonzero(result) is not None:
                pending.setdefault(arg, []).append(result)
    return [_total(pending[node]) if node in pending else totals.get(node) for node in inputs]


def _active_path(inputs: Nodes, outputs: Nodes) -> list[Node]:
    """The nodes through which a derivative can flow from the inputs to the outputs."""
    sources = set(inputs)
    upstream = [arg for node in inputs for arg in node.args]
    nested = set(between(sources, [*outputs, *upstream]))
    nested.update(node for node in inputs if any(a in nested or a in sources for a in node.args))
    active, path = set(sources), []
    for node in sorted(nested, key=lambda node: node.serial):
        flows = node.inexact and (node.op.differentiable or node.op is PART)
        if flows and not active.isdisjoint(node.args):
            active.add(node)
            path.append(node)
    return path


def cotangents_of(node: Node, cotangent: Any, wanted: Sequence[bool]) -> Tangents:
    """One node's VJP, for the wanted arguments."""
    op = node.op
    rule = op.pullback or op.transpose
    if rule is not None and (op.pullback is not None or op.jvp is None):
        return rule(node, cotangent, wanted)
    seeds = [leaf(arg.type) if want else None for arg, want in zip(node.args, wanted, strict=True)]
    tangent = tangent_of(node, seeds)
    if tangent is None:
        return [None] * len(seeds)
    if not node.parts:
        tangent, cotangent = [tangent], [cotangent]
    results = iter(pull(tangent, cotangent, [seed for seed in seeds if seed is not None]))
    return [None if seed is None else next(results) for seed in seeds]


def _total(terms: list[Node]) -> Node | None:
    """Add cotangents. Those of disjoint slices are joined, not padded and added one by one."""
    if len(terms) == 1:
        return terms[0]
    rest: list[Node] = []
    by_axis: dict[int, list[Node]] = {}
    for term in terms:
        if term.op is EMBED and term.params["step"] == 1:
            by_axis.setdefault(term.params["axis"], []).append(term)
        else:
            rest.append(term)
    for axis, embedded in by_axis.items():
        rest += _joined(embedded, axis)
    return add_all(merge_products(rest))


def _joined(embedded: list[Node], axis: int) -> list[Node]:
    windows: dict[tuple[int, int], Node] = {}
    for term in embedded:
        piece = term.args[0]
        window = (term.params["start"], piece.shape[axis])
        windows[window] = windows[window] + piece if window in windows else piece
    if len(embedded) == 1:
        return embedded
    whole, end = embedded[0].type, 0
    pieces = []
    for start, count in sorted(windows):
        if start < end:
            return embedded
        pieces += [zeros(whole.with_shape(resized(whole.shape, axis, start - end)))]
        pieces += [windows[start, count]]
        end = start + count
    tail = zeros(whole.with_shape(resized(whole.shape, axis, whole.shape[axis] - end)))
    return [concat([*pieces, tail], axis)]
