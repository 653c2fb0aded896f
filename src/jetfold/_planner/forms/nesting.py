"""A Jacobian of a function of derivatives, as a function of derivatives of the next order.

By the chain rule, the Jacobian of g(x, Dᵏy) is built from Dᵏ⁺¹y. For the divergence of a flux,

    jacobian(lambda x: a(x) * grad(u)(x))   becomes   ∇u ⊗ ∇a + a D²u

where D²u and ∇a are new derivatives, and only the product is differentiated here, in forward mode.
A Hessian is the case g(Dy) = Dy. Going from the inside out, any nesting becomes one block.

First each inner block is narrowed to the combinations that g reads. So Δ(Δu) becomes the trace of
an n × n block with the axes (Δ, x, x), and no tensor with n⁴ entries is ever described.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.batching import batch
from jetfold._autodiff.forward import push
from jetfold._autodiff.staged import JACOBIAN
from jetfold._graph import (
    Node,
    Nodes,
    Tangents,
    ancestors,
    between,
    leaf,
    rebuild,
    rewrite,
    substitute,
)
from jetfold._planner.derivative import (
    OPERATORS,
    TRANSFORMS,
    Single,
    is_block,
    may_change_mode,
    single,
    split,
)
from jetfold._planner.stacks import rows_of
from jetfold._planner.taylor.curvature import crosses_singularity, is_affine
from jetfold._planner.uses.constants import Constants
from jetfold._planner.uses.demand import Demand
from jetfold._planner.uses.stand_in import stand_in

FEW_INPUTS = 4
"""Entries of further variables that may join a derivative: time and space, but not weights."""
_MOST_INPUTS = 512
_MOST_INPUTS_IF_EAGER = 64
_MOST_BLOCKS = 64
_MOST_WEIGHTS = 8


class Nested(NamedTuple):
    outputs: list[Node]
    singular: bool
    """Some g was differentiated in forward mode across a singular operation."""
    hesitated: bool
    """`eager` would have gone further."""


def nest(outputs: Nodes, constants: Constants, eager: bool) -> Nested:
    """A g that has more inputs than outputs, and is no plain sum, suits reverse mode. It is left
    alone unless `eager`, which pays where further derivatives follow."""
    singular = hesitated = False

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        nonlocal singular, hesitated
        if node.op is not JACOBIAN:
            return None
        results, variables = split(node, args)
        chain = _Chain(results, variables)
        if not chain.suits(len(node.parts)) or not may_change_mode(rebuild(node, args)):
            return None
        inputs, entries = (sum(x.size for x in xs) for xs in (variables, results))
        if not chain.is_plain_sum() and inputs > min(entries, _MOST_INPUTS):
            worth = inputs <= _MOST_INPUTS_IF_EAGER and chain.has_higher_order()
            hesitated = hesitated or worth
            if not (eager and worth):
                return None
        chain = _Chain(_narrowed(results, chain.blocks, constants), variables)
        singular = singular or crosses_singularity(chain.sources(), chain.results)
        columns = [chain.columns(x) for x in variables]
        stacks = [column[i] for i in range(len(results)) for column in columns]
        return [
            p.zeros(t)
            if stack is None
            else p.convert(p.reshape(p.move(stack, 0, -1), t.shape), t.dtype, t.device)
            for stack, t in zip(stacks, node.parts, strict=True)
        ]

    return Nested(rewrite(outputs, rule), singular, hesitated)


class _Chain:
    """The function g of one outer Jacobian."""

    def __init__(self, results: Nodes, variables: Nodes) -> None:
        self.results, self.variables = results, variables
        path = between(variables, results)
        self.varying = {*variables, *path}
        staged = {x for x in path if x.op in TRANSFORMS}
        since = min(x.serial for x in variables)
        visible = ancestors(results, staged, since) if staged else []
        free = {x: may_change_mode(x) for x in {x.args[0] for x in visible if is_block(x)} & staged}
        routes: dict[tuple[Node, tuple[Node, ...]], dict[Node, Node] | None] = {}
        self.blocks: dict[Node, dict[Node, Node]] = {}
        """For each inner block, the variable that continues it by each outer variable."""
        for part in (x for x in visible if is_block(x) and free.get(x.args[0])):
            key = single(part)[:2]
            if key not in routes:
                routes[key] = self._routes(*key)
            if (found := routes[key]) is not None:
                self.blocks[part] = found
        reached = set(self.blocks)
        self.after: list[Node] = []
        """The nodes of g that follow those blocks."""
        for x in visible:
            if x not in staged and x not in reached and not reached.isdisjoint(x.args):
                reached.add(x)
                self.after.append(x)
        # What else g reads may share its work with the inner function, as u(x) does with ∇u. So
        # it becomes a derivative too, unless it is cheap.
        heavy: set[Node] = set()
        for x in path if staged else ():
            if x in staged or x.op.flops is not None or not heavy.isdisjoint(x.args):
                heavy.add(x)
        read = dict.fromkeys([*results, *(arg for x in self.after for arg in x.args)])
        self.others = [x for x in read if x in heavy and x not in reached and x.inexact]

    def _routes(self, output: Node, own: tuple[Node, ...]) -> dict[Node, Node] | None:
        """An inner variable that is an outer one under a new name continues itself. An outer one
        that the inner function reads directly becomes a variable of the block. Any other dependence
        is a change of coordinates, which is left to the outer derivative."""
        routes: dict[Node, Node] = {}
        outer = set(self.variables)
        for x in own:
            source = x
            while source.op is p.VARIABLE and source not in outer:
                source = source.args[0]
            if source in routes or (source not in outer and x in self.varying):
                return None
            if source in outer:
                routes[source] = x
        read = ancestors([output], own, min(x.serial for x in outer))
        direct = [x for x in read if x in outer and x not in own]
        return None if any(x in routes for x in direct) else routes | {x: x for x in direct}

    def suits(self, parts: int) -> bool:
        if not self.blocks or len(self.blocks) * len(self.variables) > max(parts, _MOST_BLOCKS):
            return False
        if any(x.parts or x.dtype.is_complex or not x.size for x in self.others):
            return False
        continued = {
            x
            for part, routes in self.blocks.items()
            for own in [set(single(part).variables)]
            for x, axis in routes.items()
            if axis in own
        }
        return sum(x.size for x in self.variables if x not in continued) <= FEW_INPUTS

    def is_plain_sum(self) -> bool:
        """Whether g only picks entries, scales them by numbers and adds them."""

        def is_plain(node: Node) -> bool:
            if node.op not in (p.MUL, p.DIV):
                return is_affine(node)
            factors = node.args[node.op is p.DIV :]
            return any(x.size == 1 and x not in self.varying for x in factors)

        return all(map(is_plain, self.after))

    def has_higher_order(self) -> bool:
        return any(part.args[0].op is not JACOBIAN for part in self.blocks)

    def sources(self) -> list[Node]:
        return [*self.variables, *self.blocks, *self.others]

    def columns(self, x: Node) -> Tangents:
        """The results' tangents along each entry of one variable, stacked."""
        blocks = {node: Single(node, tuple(self.variables), (x,)) for node in self.others}
        for part, routes in self.blocks.items():
            if x in routes:
                y, own, axes = single(part)
                variables = tuple(dict.fromkeys([*own, *routes.values()]))
                blocks[part] = Single(y, variables, (*axes, routes[x]))
        units = p.BASIS(size=x.size, dtype=x.dtype, device=x.device)
        stacks = {x: p.reshape(units, (x.size, *x.shape))}
        for node, block in blocks.items():
            stack = p.reshape(p.like(block.node(), node), (*node.shape, x.size))
            stacks[node] = p.move(stack, -1, 0)
        seeds = {node: leaf(node.type) for node in stacks}
        tangents = push(self.results, dict.fromkeys(self.sources()) | seeds)
        return batch(tangents, {seeds[node]: stack for node, stack in stacks.items()}, x.size)


def _narrowed(results: Nodes, blocks: Collection[Node], constants: Constants) -> Nodes:
    """The same results, from blocks that hold only the combinations which they read."""
    replacements: Mapping[Node, Node] = {
        part: narrow
        for part in blocks
        if part not in results and (narrow := _narrow(part, results, constants)) is not None
    }
    return substitute(results, replacements)


def _narrow(part: Node, results: Nodes, constants: Constants) -> Node | None:
    block = single(part)
    if part.size == block.output.size:
        return None
    demand = Demand.of(block.site(), {0: part}, results, constants)
    if demand.used is None or not demand.is_listable:
        return None
    # Powers of a dense sum have very many terms. Left as it is, it can become a direction.
    weights = {weight for polynomial in demand.wanted for weight in polynomial.values()}
    if not 0 < 2 * len(demand.wanted) <= demand.entries or len(weights) > _MOST_WEIGHTS:
        return None
    polynomials = tuple(tuple(polynomial.items()) for polynomial in demand.wanted)
    values = block._replace(axes=(OPERATORS(*block.variables, polynomials=polynomials),)).node()
    return p.like(stand_in(demand, 0, lambda which: rows_of(values, which, -1)), part)
