"""Use analysis: which linear combinations of a derivative's entries does the program read?

The analysis follows the nodes that are linear in the derivative. Where such a node meets anything
else, its entries are uses. In

    (h[0, 0] + h[1, 1]).sin() + 2 * h[0, 1]

the sine uses h₀₀ + h₁₁, and the result uses 2 h₀₁, since a term from elsewhere adds nothing.
"""

from collections.abc import Callable, Mapping, Sequence

from jetfold._autodiff.staged import MAPPED
from jetfold._graph import PART, Node, Nodes, asymptotic, between, typical
from jetfold._planner import limits
from jetfold._planner.uses.constants import Constants
from jetfold._planner.uses.terms import LIMIT, LINEAR, Terms, Tracker

Rows = Sequence[Mapping[int, float]]
"""Combinations of a node's entries: the weight of each, by its place in row-major order."""

_TOO_LARGE = "a derivative has too many entries to follow their uses, so all of them are computed"


class _Linear(dict[Node, Terms | Callable[[], Terms]]):
    """The terms of each linear node. A block's are made when they are first needed."""

    def terms(self, node: Node) -> Terms | None:
        found = self.get(node)
        if callable(found):
            found = self[node] = found()
        return found


def uses(
    blocks: Mapping[Node, Callable[[], Terms]],
    outputs: Nodes,
    constants: Constants,
    outer: Callable[[Node, int], Rows | None],
) -> list[Terms] | None:
    """The terms through which the outputs see the live blocks, or `None` if they may see all.

    A derivative is linear in the function, so an outer one reads only some combinations of an
    argument's entries: `outer(node, position)`, if they are known.
    """
    linear, tracker = _Linear(blocks), Tracker(constants)
    used: dict[Node, None] = {}
    found: list[Terms] = []
    for node in between(blocks, outputs):
        args = node.args
        if node.op is PART and args[0].op is MAPPED:
            args = (args[0].args[node.params["index"]],)
        if node.op is MAPPED or not any(arg in linear for arg in args):
            continue
        small = all(typical(x.size) <= 64 * LIMIT for x in args if x in blocks)
        if node.op in LINEAR and node.size and small:
            terms = tracker(node, [linear.terms(arg) for arg in args])
            if terms is not None:
                linear[node] = terms
                continue
        elif node.op in LINEAR and not small:
            limits.note(_TOO_LARGE)
        for position, arg in enumerate(args):
            if arg in linear:
                rows = outer(node, position) if asymptotic(arg.size) <= LIMIT // 16 else None
                terms = None if rows is None else linear.terms(arg)
                if rows is not None and terms is not None and terms.shape == arg.shape:
                    found += _combinations(terms, rows)
                else:
                    used[arg] = None
    used.update(dict.fromkeys(node for node in outputs if node in linear))
    if all(block in used for block in blocks):
        return None
    if sum(asymptotic(node.size) for node in used if node in blocks) > LIMIT // 16:
        return None
    found += [terms for node in used if (terms := linear.terms(node)) is not None]
    entries = sum(terms.weight.size // terms.weight.shape[-1] for terms in found)
    fits = entries <= LIMIT // 16 and sum(terms.weight.size for terms in found) <= LIMIT
    if not fits:
        limits.note(_TOO_LARGE)
    return found if fits else None


def _combinations(terms: Terms, rows: Rows) -> list[Terms]:
    flat = terms.each(lambda a: a.reshape(-1, a.shape[-1]))
    return [
        Terms(*(a[list(row)] for a in flat)).scaled(list(row.values()), [len(row)]).summed([0])
        for row in rows
    ]
