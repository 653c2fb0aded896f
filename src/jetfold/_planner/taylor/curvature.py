"""The higher derivatives of one node, from its JVP rule. There is no second table of rules.

For y = a * b, the JVP along u is u₀ b + a u₁. With u held constant, the JVP of that along v is

    D²f[u, v] = u₀ v₁ + v₀ u₁

and a third JVP is zero.
"""

from collections.abc import Container, Sequence

from jetfold import _primitives as p
from jetfold._autodiff.activity import activity
from jetfold._autodiff.forward import push
from jetfold._graph import PART, Node, Nodes, Tangents, leaf, rebuild, substitute

_AFFINE = {p.ADD, p.SUB, p.NEG, p.WHERE, p.CONJ, p.GATE, PART, *p.MARKERS}
_BILINEAR = (p.MUL, p.CONTRACT)


def results_of(node: Node) -> list[Node]:
    return node.unpack() if node.parts else [node]


def is_affine(node: Node) -> bool:
    op = node.op
    return op in _AFFINE or not op.differentiable or (len(op.linear) == 1 and op.jvp is None)


def highest_derivative(node: Node, order: int) -> int:
    """The last of a node's derivatives up to `order` that may be other than zero."""
    return min(order, 1 if is_affine(node) else 2 if node.op in _BILINEAR else order)


def crosses_singularity(sources: Nodes, outputs: Nodes) -> bool:
    """Whether the mode of a derivative by the sources could show, as 0 · ∞ in one mode only."""
    path, active = activity(dict.fromkeys(sources, 1), outputs, reverse=False)
    return any(_is_singular(node, active) for node in path)


def _is_singular(node: Node, active: Container[Node]) -> bool:
    if node.op is p.DIV:
        return node.args[1] in active or not p.value_of(node.args[1])
    if node.op is p.POW:
        return p.value_of(node.args[1]) not in range(64)
    return node.op.singular


class Curvature:
    """Dʲf of one node for j ≥ 2. Call it with j vectors, each a tangent for every argument."""

    def __init__(self, node: Node, varies: Sequence[bool]) -> None:
        self.node = node
        # On fresh leaves, since a constructor may see through an argument and bypass its tangent.
        pairs = list(zip(node.args, varies, strict=True))
        self._local = [leaf(x.type) if flag else x for x, flag in pairs]
        self._real = {x: arg for x, (arg, flag) in zip(self._local, pairs, strict=True) if flag}
        self._pushed: dict[tuple[tuple[Node | None, ...], ...], Tangents] = {}

    def __call__(self, *vectors: Tangents) -> list[Node | None]:
        node = self.node
        vanishes = any(all(tangent is None for tangent in vector) for vector in vectors)
        if vanishes or len(vectors) > highest_derivative(node, len(vectors)):
            return [None] * len(results_of(node))
        if node.op in _BILINEAR:
            u, v = vectors
            pairs = ((u[0], v[1]), (v[0], u[1]))
            terms = [(a, b) for a, b in pairs if a is not None and b is not None]
            return [p.add_all(node.op(a, b, **node.params) for a, b in terms)]
        local = self._along(tuple(map(tuple, vectors)))
        found = iter(substitute([x for x in local if x is not None], self._real))
        return [None if x is None else next(found) for x in local]

    def _along(self, vectors: tuple[tuple[Node | None, ...], ...]) -> Tangents:
        if not vectors:
            result = rebuild(self.node, self._local)
            return [result[i] for i in range(len(self.node.parts))] if self.node.parts else [result]
        if vectors not in self._pushed:
            before = self._along(vectors[:-1])
            pairs = zip(self._local, vectors[-1], strict=True)
            seeds = {x: tangent for x, tangent in pairs if tangent is not None}
            found = iter(push([x for x in before if x is not None], seeds))
            self._pushed[vectors] = [None if x is None else next(found) for x in before]
        return self._pushed[vectors]
