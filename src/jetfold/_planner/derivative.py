"""Derivatives of any order at one point, as one node.

A block of the node applies one operator from each of its axes to an output. An axis is an array of
operators, of one of three kinds:

    a variable x                   ∂/∂xᵢ for each entry, in the shape of x
    ALONG(x, V)                    Σᵢ V[r, i] ∂/∂xᵢ for each r, where V is held constant
    OPERATORS(x, polynomials=...)  some polynomials in the ∂/∂xᵢ

So a Hessian has the axes (x, x), the gradient of a Laplacian has (OPERATORS(x, [Δ]), x), and
σᵀ H σ has (ALONG(x, σᵀ), ALONG(x, σᵀ)). A block's shape is the output's, followed by each axis's.
The entries of the variables and the rows of each ALONG, in this order, are the *coordinates*.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.staged import JACOBIAN, STAGED
from jetfold._graph import PART, Node, Nodes, Primitive, Shape, Type, between
from jetfold._planner.algebra.elimination import work_of
from jetfold._planner.algebra.polynomials import Polynomial, product

ALONG = Primitive("along", lambda x, rows: x.type.with_shape(rows.shape[:1]), None)
OPERATORS = Primitive(
    "operators", lambda *xs, polynomials: xs[0].type.with_shape((len(polynomials),)), None
)
"""Its polynomials are tuples of items, and number the entries of its own arguments."""


class Block(NamedTuple):
    """By positions among a site's outputs and axes."""

    output: int
    axes: tuple[int, ...]


def _types(*args: Node, count: int, blocks: tuple[Block, ...]) -> list[Type]:
    site = Site(args[:count], args[count:], blocks)
    return [site.outputs[block.output].type.with_shape(site.shape(block)) for block in blocks]


DERIVATIVE = Primitive("derivative", _types, None)
"""`count` outputs, then the axes, variables first. No barrier lies between the two."""

TRANSFORMS = STAGED | {DERIVATIVE}


@dataclass(frozen=True)
class Site:
    """A point of differentiation: the arguments of a DERIVATIVE or of a JACOBIAN."""

    outputs: Nodes
    axes: Nodes
    blocks: Sequence[Block]

    @functools.cached_property
    def variables(self) -> list[Node]:
        return [x for x in self.axes if x.op is p.VARIABLE]

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first coordinate of each axis, and last their number."""
        sizes = (0 if x.op is OPERATORS else x.size for x in self.axes)
        return list(itertools.accumulate(sizes, initial=0))

    @functools.cached_property
    def output_starts(self) -> list[int]:
        """Likewise, for the entries of all outputs in a row."""
        return list(itertools.accumulate((y.size for y in self.outputs), initial=0))

    def shape(self, block: Block) -> Shape:
        own = (self.axes[axis].shape for axis in block.axes)
        return sum(own, self.outputs[block.output].shape)

    def sizes(self, block: Block) -> list[int]:
        return [self.axes[axis].size for axis in block.axes]

    def order(self, block: Block) -> int:
        return sum(self._orders[axis] for axis in block.axes)

    @functools.cached_property
    def _orders(self) -> list[int]:
        return [
            max(len(monomial) for terms in x.params["polynomials"] for monomial, _ in terms)
            if x.op is OPERATORS
            else 1
            for x in self.axes
        ]

    def work(self, axis: int) -> int:
        """Of multiplying by one operator of an axis."""
        polynomials = self.axes[axis].params.get("polynomials", ())
        return max((work_of(dict(terms)) for terms in polynomials), default=1)

    def operator(self, axis: int, entry: int) -> Polynomial:
        node = self.axes[axis]
        if node.op is not OPERATORS:
            return {(self.starts[axis] + entry,): 1}
        own = self._coordinates[axis]
        terms = node.params["polynomials"][entry]
        return {tuple(sorted(own[c] for c in monomial)): weight for monomial, weight in terms}

    @functools.cached_property
    def _coordinates(self) -> dict[int, list[int]]:
        """For each OPERATORS, the site's numbers of its own coordinates."""
        starts = dict(zip(self.variables, self.starts, strict=False))
        return {
            axis: [starts[x] + i for x in node.args for i in range(x.size)]
            for axis, node in enumerate(self.axes)
            if node.op is OPERATORS
        }

    def polynomial(self, axes: Sequence[int], entry: int) -> Polynomial:
        """The operator at one entry of a block's axes, in row-major order."""
        index = unravelled(entry, [self.axes[axis].size for axis in axes])
        return functools.reduce(product, map(self.operator, axes, index))

    def node(self) -> Node:
        count = len(self.outputs)
        return DERIVATIVE(*self.outputs, *self.axes, count=count, blocks=tuple(self.blocks))


def unravelled(entry: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(entry // math.prod(sizes[k + 1 :]) % size for k, size in enumerate(sizes))


def split(node: Node, args: Nodes | None = None) -> tuple[Nodes, Nodes]:
    """A transform's outputs, and its other arguments."""
    args = node.args if args is None else args
    return args[: node.params["count"]], args[node.params["count"] :]


def site_of(node: Node, args: Nodes | None = None) -> Site:
    outputs, axes = split(node, args)
    if node.op is DERIVATIVE:
        return Site(outputs, axes, node.params["blocks"])
    pairs = itertools.product(range(len(outputs)), range(len(axes)))
    return Site(outputs, axes, [Block(i, (k,)) for i, k in pairs])


class Single(NamedTuple):
    """One block on its own, which is how the passes before `gather_sites` see a derivative."""

    output: Node
    variables: tuple[Node, ...]
    axes: tuple[Node, ...]

    def site(self) -> Site:
        axes = list(dict.fromkeys([*self.variables, *self.axes]))
        return Site([self.output], axes, [Block(0, tuple(map(axes.index, self.axes)))])

    def node(self) -> Node:
        return self.site().node()[0]


def single(part: Node) -> Single:
    """The block that is one part of a DERIVATIVE or of a JACOBIAN."""
    whole, index = part.args[0], part.params["index"]
    outputs, axes = split(whole)
    if whole.op is JACOBIAN:
        return Single(outputs[index // len(axes)], tuple(axes), (axes[index % len(axes)],))
    block = whole.params["blocks"][index]
    variables = tuple(x for x in axes if x.op is p.VARIABLE)
    return Single(outputs[block.output], variables, tuple(axes[k] for k in block.axes))


def is_block(node: Node) -> bool:
    return node.op is PART and node.args[0].op in (JACOBIAN, DERIVATIVE)


def may_change_mode(node: Node) -> bool:
    """Whether nothing between a derivative's variables and outputs could show its mode."""
    if node.op is DERIVATIVE:
        return True
    outputs, variables = split(node)
    return all(x.size and x.inexact and not x.dtype.is_complex for x in node.args) and not (
        has_barrier(variables, outputs)
    )


def has_barrier(variables: Nodes, outputs: Nodes) -> bool:
    return any(x.op.barrier for x in between(variables, outputs) if x.inexact)
