"""Transforms that hide a use of a derivative, spelt out.

    vmap(torch.trace)(hessians)           becomes  hessians.diagonal(0, -2, -1).sum(-1)
    jvp(grad(u), (x,), (v,))              becomes  jacobian(grad(u))(x) @ v
    vmap(lambda v: v @ hessian @ v)(vs)   becomes  ((vs @ hessian) * vs).sum(-1)

The first always pays. The others form a whole Hessian, so they pay only if `along_values` then
turns the vectors into directions.
"""

from collections.abc import Callable

from jetfold import _primitives as p
from jetfold._autodiff.batching import batch
from jetfold._autodiff.staged import JACOBIAN, MAPPED, PULL, PUSH, literal
from jetfold._graph import Node, Nodes, Size, ancestors, between, owner, rewrite
from jetfold._planner.derivative import TRANSFORMS, is_block, may_change_mode, split

_MOST_PROBES = 2048
_MOST_VARIABLES = 4


def _is_plain(results: Nodes, elements: Nodes) -> bool:
    return not any(x.op in TRANSFORMS for x in between(elements, results))


def _rewritten(outputs: Nodes, rule: Callable[[Node, list[Node]], list[Node] | None]) -> list[Node]:
    return rewrite(outputs, lambda node, args: rule(node, args) if node.op is MAPPED else None)


def batch_uses(outputs: Nodes) -> list[Node]:
    """Carry out each `vmap` that only maps over a derivative."""
    later = set(between([node for node in ancestors(outputs) if node.op is JACOBIAN], outputs))

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        over_derivative = not later.isdisjoint(split(node)[1])
        return literal(node, args) if over_derivative and _is_plain(*split(node, args)) else None

    return _rewritten(outputs, rule) if any(x.op is MAPPED for x in later) else list(outputs)


def batch_probes(outputs: Nodes) -> list[Node]:
    """Carry out each `vmap` over vectors that all meet one derivative, without tiles."""

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        (results, elements), size = split(node, args), node.params["size"]
        if isinstance(size, Size) or size > _MOST_PROBES or not _is_plain(results, elements):
            return None
        body = between(elements, results)
        if any(x.batched for x in body) or not any(
            is_block(owner(arg)) for x in body for arg in x.args
        ):
            return None
        return batch(results, {x: x.args[0] for x in elements}, size)

    return _rewritten(outputs, rule)


def as_jacobians(outputs: Nodes) -> list[Node]:
    """Each JVP or VJP of a gradient, as a product with the gradient's Jacobian."""

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        if node.op not in (PUSH, PULL):
            return None
        results, rest = split(node, args)
        count = len(rest) // 2 if node.op is PUSH else len(rest) - len(results)
        variables, vectors = rest[:count], rest[count:]
        if count > _MOST_VARIABLES or not all(is_block(owner(y)) for y in results):
            return None
        params = {"count": len(results), "forward": node.op is PUSH, "tiled": False}
        jacobian = JACOBIAN(*results, *variables, **params)
        if not may_change_mode(jacobian):
            return None
        blocks = [jacobian.unpack()[i * count : (i + 1) * count] for i in range(len(results))]
        lines = blocks if node.op is PUSH else [list(line) for line in zip(*blocks, strict=True)]
        return [
            p.or_zeros(p.add_all(_applied(*pair, node.op is PUSH) for pair in pairs), type)
            for line, type in zip(lines, node.parts, strict=True)
            for pairs in [zip(line, vectors, strict=True)]
        ]

    return rewrite(outputs, rule)


def _applied(block: Node, vector: Node, on_the_right: bool) -> Node:
    labels, cut = list(range(block.ndim)), block.ndim - vector.ndim
    summed = labels[cut:] if on_the_right else labels[: vector.ndim]
    kept = [label for label in labels if label not in summed]
    return p.contract(block, labels, p.like(vector, block), summed, kept)
