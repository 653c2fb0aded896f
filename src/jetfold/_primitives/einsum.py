"""A product of several labelled nodes, as contractions of pairs in the cheapest order."""

from collections.abc import Hashable, Sequence

import opt_einsum

from jetfold._graph import Node, typical
from jetfold._primitives.contraction import Labels, contract
from jetfold._primitives.elementwise import like

Labelled = tuple[Node, Labels]


def einsum(operands: Sequence[Labelled], out: Labels) -> Node:
    """The sum over the labels that `out` lacks. No node repeats a label, and size 1 broadcasts."""
    rest = list(operands) if len(operands) > 1 else [*operands, (like(1, operands[0][0]), ())]
    for pair in _order(rest, out)[:-1]:
        (b, right), (a, left) = (rest.pop(i) for i in sorted(pair, reverse=True))
        needed = {*out, *(label for _, labels in rest for label in labels)}
        kept = [label for label in dict.fromkeys([*left, *right]) if label in needed]
        rest.append((contract(a, left, b, right, kept), kept))
    return contract(*rest[0], *rest[1], out)


def _order(operands: Sequence[Labelled], out: Labels) -> Sequence[tuple[int, ...]]:
    """The positions of each pair in a list that loses them, and gains their product at its end."""
    if len(operands) == 2:
        return [(0, 1)]
    letters: dict[Hashable, str] = {}
    subscripts, shapes = [], []
    for node, labels in operands:
        sizes = {label: typical(n) for label, n in zip(labels, node.shape, strict=True) if n != 1}
        for label in sizes:
            letters.setdefault(label, opt_einsum.get_symbol(len(letters)))
        subscripts.append("".join(letters[label] for label in sizes))
        shapes.append(tuple(max(size, 1) for size in sizes.values()))
    equation = f"{','.join(subscripts)}->{''.join(letters.get(label, '') for label in out)}"
    path: Sequence[tuple[int, ...]] = opt_einsum.contract_path(equation, *shapes, shapes=True)[0]
    return path
