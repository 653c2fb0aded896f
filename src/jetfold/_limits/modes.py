"""Finding the functions of a decomposition's vectors that may be smooth where values tie.

A mode is a value with its vectors. A smooth function treats the modes that tie alike, which most
programs do by summing over them, as `V @ diag(f) @ V.T` does. So the search follows the axis that
counts the modes, up to the sums over it. Where a program takes that axis apart, as in `V[:, 0]`, no
such sum marks the end, and the search goes on while the results are small.
"""

import functools
import operator
from collections.abc import Collection
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.reverse import pull
from jetfold._graph import PART, Kept, Node, Summed, ancestors, typical
from jetfold._limits import regions
from jetfold._limits.decompositions import DECOMPOSITIONS

_LONGEST, _MOST_FUNCTIONS = 150, 8
_LARGEST = 16
"""Of a node that has lost the modes' axis, as a multiple of the matrix."""
_SELECTIONS = (p.SLICE, p.FLIP, p.PERMUTE, p.RESHAPE, p.PRECOMPUTED)


class Function(NamedTuple):
    result: Node
    parameters: list[Node]
    """What it reads besides the decomposition."""


class _Search:
    def __init__(self, whole: Node) -> None:
        self.whole, self.rules = whole, DECOMPOSITIONS[whole.op]
        self.modes: dict[Node, set[int]] = {}
        """The axes that count the modes. There are none once a program has taken them apart."""
        self.degrees: dict[Node, int] = {}
        """In the vectors: 0, 1, or 2 for anything higher."""
        self.sums: set[Node] = set()

    def admits(self, node: Node) -> bool:
        if node.op is PART and node.args[0] is self.whole:
            index = node.params["index"]
            self.modes[node] = {node.ndim + self.rules.axes[index]}
            self.degrees[node] = int(index != self.rules.part)
        elif node.op in (PART, p.PRECOMPUTED) or _is_smooth(node):
            self._follow(node)
        return node in self.modes

    def _follow(self, node: Node) -> None:
        degrees = [self.degrees[x] if x in self.modes else 0 for x in node.args]
        if node.op in (p.MUL, p.CONTRACT):
            self.degrees[node] = min(sum(degrees), 2)
        else:
            is_linear = node.op.linear or node.op.view or regions.only_scales(node, self.modes)
            self.degrees[node] = max(degrees) if is_linear else 2 * any(degrees)
        axes = self._axes(node)
        if axes is None:
            self.sums.add(node)
        elif axes or typical(node.size) <= _LARGEST * typical(self.whole.args[0].size):
            self.modes[node] = axes

    def _axes(self, node: Node) -> set[int] | None:
        """`None` if the node sums over the modes. A linear function only mixes them: V @ D."""
        if node.parts or any(x in self.modes and not self.modes[x] for x in node.args):
            return set()
        fates = [
            (fate, axis in self.modes[x])
            for x, own in zip(node.args, node.op.axes(node), strict=True)
            for axis, fate in enumerate(own)
            if x in self.modes
        ]
        own = [fate for fate, counts in fates if counts]
        if all(isinstance(fate, Summed) for fate in own) and self.degrees[node] != 1:
            return None
        if all(isinstance(fate, Kept) for fate in own):
            return {fate.axis for fate in own if isinstance(fate, Kept)}
        others = {fate.axis for fate, counts in fates if isinstance(fate, Kept) and not counts}
        return {axis for axis, size in enumerate(node.shape) if axis not in others and size != 1}


def functions_of_vectors(
    whole: Node, users: regions.Users, outputs: Collection[Node]
) -> list[Function]:
    """Arguments come first."""
    search = _Search(whole)
    regions.grown(whole, users, search.admits, _LONGEST)
    modes, region = search.modes, {*search.modes, *search.sums}
    passes_slopes = lambda y: y.inexact and y.op is not p.DETACH
    readers = {x: list(filter(passes_slopes, users.get(x, ()))) for x in region}
    ends = {*regions.frontier(region, readers, outputs), *search.sums}

    # All the vectors together are not smooth at any tie, however their entries are arranged.
    entries = set(whole.unpack())
    for node in modes:
        if node.op.view and node.args[0] in entries and node.size >= node.args[0].size:
            entries.add(node)

    found = []
    for node in sorted(ends - entries, key=lambda node: node.serial):
        if search.degrees[node] and node.size and not node.parts:
            outside = {x for own in (node, *modes) for x in own.args if x not in modes}
            read = [x for x in ancestors([node], outside - {node}) if x in outside]
            found.append(Function(node, [x for x in read if x not in (whole, node)]))
    return found[:_MOST_FUNCTIONS]


def modes_used(whole: Node, users: regions.Users, outputs: Collection[Node]) -> Node | None:
    """A mask of the modes whose vectors are read, if the program starts by selecting some."""
    rules, masks = DECOMPOSITIONS[whole.op], []
    for index, vectors in enumerate(whole.unpack()):
        views = regions.grown(vectors, users, lambda x: x.op in _SELECTIONS, _LONGEST)
        ends = regions.frontier(views, users, outputs) if index != rules.part else []
        if any(x.size >= vectors.size for x in ends):
            return None
        if ends:
            (counts,) = pull(ends, [p.full(1, x.type) for x in ends], [vectors])
            counts = p.sum_(p.or_zeros(counts, vectors.type), -3 - rules.axes[index])
            masks.append(p.ne(p.narrow(counts, -1, 0, whole[rules.part].shape[-1]), 0))
    return functools.reduce(operator.or_, masks) if masks else None


def _is_smooth(node: Node) -> bool:
    """A selection such as `amax` is left to the rules, which know that it has no curvature."""
    selects = node.op.kinked and not node.op.elementwise
    apart = node.op is p.DETACH or node.op in DECOMPOSITIONS or "body" in node.params
    precise = node.inexact and node.dtype.itemsize > 2
    return regions.is_plain(node) and precise and not (selects or apart)
