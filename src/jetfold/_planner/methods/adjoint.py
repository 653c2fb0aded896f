"""The adjoint plan: a Hessian from one forward pass of tangents and one reverse pass of adjoints.

H[i, j] = Σ over nonlinear nodes of ⟨the node's adjoint, D²f[xᵢ, xⱼ]⟩
"""

from typing import Any

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import tangent_of
from jetfold._autodiff.reverse import pull
from jetfold._graph import Node, Nodes, Tangents, leaf, source, substitute
from jetfold._planner.methods.taylor import Jets, add, curvature, is_affine


def hessian_by_adjoints(jets: Jets, output: Node, cotangent: Node) -> Node:
    """The second derivatives of ⟨cotangent, output⟩ along the stacked directions of `jets`."""
    # Second-order parts travel linearly. A probe marks where each node adds its own, and
    # transposing gives the adjoint of every probe.
    carried: dict[Node, Any] = {}
    probes: dict[Node, list[Node]] = {}
    for node in jets.path:
        source.line = node.line
        slopes = jets.slopes.get(node)
        if slopes is None:
            value = tangent_of(node, [carried.get(arg) for arg in node.args])
        else:
            value = carried.get(slopes.root)
            value = None if value is None or slopes.first is None else value * slopes.first
        if not is_affine(node) if slopes is None else slopes.second is not None:
            probes[node] = [leaf(type) for type in node.parts or (node.type,)]
            value = add(value, probes[node] if node.parts else probes[node][0])
        carried[node] = value

    flat = [probe for own in probes.values() for probe in own]
    adjoints = dict(zip(flat, _transposed([carried.get(output)], [cotangent], flat), strict=True))
    terms = []
    for node, own in reversed(probes.items()):
        source.line = node.line
        if any(adjoints[probe] is not None for probe in own):
            terms += _terms(jets, node, [adjoints[probe] for probe in own])
    size = jets.lanes.directions
    total = p.add_all(p.like(term, output) for term in terms)
    return p.or_zeros(total, output.type.with_shape((size, size)))


def _terms(jets: Jets, node: Node, adjoints: list[Any]) -> list[Node]:
    if (slopes := jets.slopes.get(node)) is not None:
        (tangents,) = jets.first_of(slopes.root)
        return (
            [] if tangents is None else [_gram(tangents * (adjoints[0] * slopes.second), tangents)]
        )

    stacks = [jets.first_of(arg)[0] for arg in node.args]
    others = [None if t is None else leaf(x.type) for x, t in zip(node.args, stacks, strict=True)]

    def local(*tangents: Node | None) -> list[Node | None]:
        bend = curvature(node, others, tangents)
        bends = bend if isinstance(bend, list) else [bend] * len(adjoints)
        return _transposed(bends, adjoints, [x for x in others if x is not None])

    products = vmapped(local, stacks, [True] * len(stacks), jets.lanes.directions)
    pairs = zip(products, [stack for stack in stacks if stack is not None], strict=True)
    return [_gram(product, stack) for product, stack in pairs if product is not None]


def _gram(a: Node, b: Node) -> Node:
    rest = list(range(a.ndim - 1))
    return p.contract(a, ["i", *rest], b, ["j", *rest], "ij")


def _transposed(outputs: Tangents, cotangents: Tangents, inputs: Nodes) -> list[Node | None]:
    """The transpose of a linear map on leaves, as its pullback at zero.

    A JVP may hold tangents in both operands of one product, as that of `cdist` does. Its pullback
    then reads the leaves, which have no values.
    """
    pulled = pull(outputs, cotangents, inputs)
    at_zero = {x: p.zeros(x.type) for x in inputs}
    found = iter(substitute([x for x in pulled if x is not None], at_zero))
    return [None if x is None else next(found) for x in pulled]
