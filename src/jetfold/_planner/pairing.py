"""Bringing a graph into the form in which the planner can see its Hessians and their uses."""

import itertools
from typing import Any

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.forward import push
from jetfold._autodiff.staged import JACOBIAN, MAPPED, STAGED, literal
from jetfold._graph import PART, Node, Nodes, ancestors, between, rewrite
from jetfold._planner.derivative import HESSIAN, is_free, split
from jetfold._planner.methods.taylor import active_path, is_singular

_MOST_INPUTS = 512


def batch_uses(outputs: Nodes) -> list[Node]:
    """Carry out each `vmap` that only maps over a derivative, such as `vmap(torch.trace)`."""
    nodes = ancestors(outputs)
    later = set(between([node for node in nodes if node.op is JACOBIAN], outputs))

    def rule(node: Node, args: list[Any]) -> list[Node] | None:
        if node.op is not MAPPED or later.isdisjoint(split(node, node.args)[1]):
            return None
        results, elements = split(node, args)
        plain = not any(x.op in STAGED for x in between(elements, results))
        return literal(node, args) if plain else None

    return rewrite(outputs, rule) if any(x.op is MAPPED for x in later) else list(outputs)


def pair_up(outputs: Nodes) -> list[Node]:
    """Turn Jacobians of Jacobians into Hessians, from the outside in."""
    inner_of: dict[Node, Node] = {}
    taken = set()
    for node in reversed(ancestors(outputs)):
        if (
            node.op is JACOBIAN
            and node not in taken
            and (inner := _inner_jacobian(node)) is not None
        ):
            inner_of[node] = inner
            taken.add(inner)
    done: dict[Node, Any] = {}

    def rule(node: Node, args: list[Any]) -> Node | None:
        if node not in inner_of:
            return None
        inner = done[inner_of[node]]
        return HESSIAN(*inner.args, count=inner.params["count"], types=node.parts)

    return rewrite(outputs, rule, done)


def _inner_jacobian(outer: Node) -> Node | None:
    blocks, variables = split(outer, outer.args)
    inner = blocks[0].args[0] if blocks[0].op is PART else None
    if inner is None or not _is_by(inner, variables) or list(blocks) != inner.unpack():
        return None
    return inner


def _is_by(inner: Node, variables: Nodes) -> bool:
    """Whether a node is a Jacobian by these variables, of a function that sees them only so."""
    if inner.op is not JACOBIAN:
        return False
    outputs, own = split(inner, inner.args)
    if [x.args[0] for x in own] != list(variables) or not is_free(inner):
        return False
    return set(variables).isdisjoint(ancestors(outputs, set(own), min(x.serial for x in variables)))


def pair_through(outputs: Nodes) -> tuple[list[Node], bool]:
    """The chain rule for the Jacobian of g(x, J(x)), such as a flux, with a Hessian for J's part.

    g is differentiated in forward mode. The flag says whether that could show.
    """
    singular = False

    def rule(node: Node, args: list[Any]) -> list[Node] | None:
        nonlocal singular
        if node.op is not JACOBIAN or not is_free(node):
            return None
        results, variables = split(node, args)
        if not sum(x.size for x in variables) <= min(sum(y.size for y in results), _MOST_INPUTS):
            return None
        inner = [x for x in between(variables, results) if x.op in STAGED or x.op is HESSIAN]
        if not inner or not all(_is_by(x, variables) for x in inner):
            return None
        blocks = [block for jacobian in inner for block in jacobian.unpack()]
        path, active = active_path([*variables, *blocks], results)
        singular = singular or any(is_singular(x, active) for x in path)
        columns = [_columns(results, variables, k, inner) for k in range(len(variables))]
        stacks = [column[i] for i in range(len(results)) for column in columns]
        return [
            p.zeros(t)
            if stack is None
            else p.convert(p.reshape(p.move(stack, 0, -1), t.shape), t.dtype, t.device)
            for stack, t in zip(stacks, node.parts, strict=True)
        ]

    return rewrite(outputs, rule), singular


def _columns(results: Nodes, variables: Nodes, k: int, inner: Nodes) -> Any:
    """The results' tangents along each entry of the k-th variable."""
    x = variables[k]
    seeds = {x: p.reshape(p.BASIS(size=x.size, dtype=x.dtype, device=x.device), (x.size, *x.shape))}
    for jacobian in inner:
        pairs = itertools.product(jacobian.parts, variables)
        types = tuple(block.with_shape(block.shape + by.shape) for block, by in pairs)
        hessian = HESSIAN(*jacobian.args, count=jacobian.params["count"], types=types)
        for block, second in zip(
            jacobian.unpack(), hessian.unpack()[k :: len(variables)], strict=True
        ):
            seeds[block] = p.move(p.reshape(second, (*block.shape, x.size)), -1, 0)
    along = lambda *tangents: push(results, dict(zip(seeds, tangents, strict=True)))
    return vmapped(along, list(seeds.values()), [True] * len(seeds), x.size)
