"""The family of primitives that run on a fused kernel but take their rules from a definition."""

from collections.abc import Callable, Sequence
from typing import Any

from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import push
from jetfold._autodiff.reverse import pull
from jetfold._graph import Node, Nodes, Primitive, Results, Tangents, Type, leaf, substitute
from jetfold._primitives import or_zeros

Definition = Callable[..., Results]
"""`(*nodes, **params)` gives a node, or a list of nodes, in other primitives."""


def fused(
    name: str, kernel: Callable[..., object], definition: Definition, **rules: Any
) -> Primitive:
    """A primitive that equals `definition`, which supplies each rule that `rules` leaves out.

    Give a `pullback` that builds a second fused primitive, defined by `vjp_of(definition, ...)`,
    and first-order reverse mode stays on fused kernels while every higher order is still right.
    """

    def infer(*args: Node, **params: object) -> Type | list[Type]:
        result = definition(*(leaf(arg.type) for arg in args), **params)
        return result.type if isinstance(result, Node) else [part.type for part in result]

    def jvp(node: Node, tangents: Tangents) -> Node | Tangents | None:
        local = [a if t is None else leaf(a.type) for a, t in zip(node.args, tangents, strict=True)]
        result = definition(*local, **node.params)
        seeds = {x: t for x, t in zip(local, tangents, strict=True) if t is not None}
        outputs = result if isinstance(result, list) else result.unpack() or [result]
        # The tangent reads the fused results where it would compute them again.
        known = dict(zip(outputs, node.unpack() if node.parts else [node], strict=True))
        known = {output: part for output, part in known.items() if output.op.differentiable}
        known.update(zip(local, node.args, strict=True))
        pushed = _substitute(push(outputs, seeds), known)
        return pushed if node.parts else pushed[0]

    def batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Results:
        return vmapped(lambda *xs: definition(*xs, **node.params), args, mapped, size)

    return Primitive(name, kernel=kernel, **{"infer": infer, "jvp": jvp, "batch": batch, **rules})


def vjp_of(
    function: Callable[..., Any], args: Nodes, cotangents: Tangents, wanted: Sequence[bool]
) -> list[Node]:
    """The cotangents of the wanted arguments of a function on nodes, with zeros made real."""
    local = [leaf(arg.type) if want else arg for arg, want in zip(args, wanted, strict=True)]
    inputs = {x: arg for x, arg, want in zip(local, args, wanted, strict=True) if want}
    result = function(*local)
    outputs = [result] if isinstance(result, Node) else result
    pulled = _substitute(pull(outputs, cotangents, list(inputs)), inputs)
    return [or_zeros(result, x.type) for result, x in zip(pulled, inputs, strict=True)]


def _substitute(outputs: Tangents, replacements: dict[Node, Node]) -> list[Node | None]:
    changed = {old: new for old, new in replacements.items() if old is not new}
    results = iter(substitute([node for node in outputs if node is not None], changed))
    return [None if node is None else next(results) for node in outputs]
