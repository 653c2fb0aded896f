"""Reverse mode: each node is linearised and transposed, so it reads only what its JVP reads."""

from collections.abc import Sequence

from jetfold._autodiff.accumulate import merge_products
from jetfold._autodiff.activity import activity
from jetfold._autodiff.forward import is_zero, tangents_of
from jetfold._graph import PART, Node, Nodes, Tangents, leaf, source
from jetfold._primitives import EMBED, VARIABLE, add_all, concat, resized, zeros


def pull(outputs: Tangents, cotangents: Tangents, inputs: Nodes) -> list[Node | None]:
    """The cotangents of some leaves or variables, given those of the outputs."""
    pending: dict[Node, list[Node]] = {}
    of_parts: dict[Node, list[Node | None]] = {}
    for output, seed in zip(outputs, cotangents, strict=True):
        if output is not None and seed is not None and not is_zero(seed):
            pending.setdefault(output, []).append(seed)
    path, active = activity(dict.fromkeys(inputs, 1), list(pending), reverse=True)
    names = {node.params["name"] for node in inputs if node.op is VARIABLE} | {None}
    totals: dict[Node, Node | None] = {}
    for node in reversed(path):
        if node not in pending and node not in of_parts:
            continue
        source.line = node.line
        cotangent: Node | Tangents | None
        if node.parts:
            cotangent = of_parts.pop(node)
        else:
            cotangent = totals[node] = _total(pending.pop(node))
        if node.op is PART:
            whole = node.args[0]
            if whole not in of_parts:
                of_parts[whole] = [None] * len(whole.parts)
            of_parts[whole][node.params["index"]] = totals[node]
            continue
        if node.params.get("owner") in names:
            results = cotangents_of(node, cotangent, [arg in active for arg in node.args])
        else:  # a hook that belongs to another level
            assert isinstance(cotangent, list)
            results = [None, cotangent[0]]
        for arg, result in zip(node.args, results, strict=False):
            if arg in active and result is not None and not is_zero(result):
                pending.setdefault(arg, []).append(result)
    return [_total(pending[node]) if node in pending else totals.get(node) for node in inputs]


def cotangents_of(
    node: Node, cotangent: Node | Tangents | None, wanted: Sequence[bool]
) -> Tangents:
    """One node's VJP, for the wanted arguments."""
    op = node.op
    rule = op.pullback or op.transpose
    if rule is not None and (op.pullback is not None or op.jvp is None):
        return rule(node, cotangent, wanted)
    seeds = [leaf(arg.type) if want else None for arg, want in zip(node.args, wanted, strict=True)]
    cotangents = cotangent if isinstance(cotangent, Sequence) else [cotangent]
    leaves = [seed for seed in seeds if seed is not None]
    results = iter(pull(tangents_of(node, seeds), cotangents, leaves))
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
