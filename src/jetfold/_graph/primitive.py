"""The record that holds everything the compiler knows about one operation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jetfold._graph.axis_rules import AxisRule, mixing
from jetfold._graph.node import Node, Type

Nodes: TypeAlias = Sequence[Node]
Results: TypeAlias = Node | list[Node]
"""What may stand for a node: another, or for one with parts a list of them."""
Tangents: TypeAlias = Sequence[Node | None]
"""Tangents or cotangents, one for each argument or part. `None` is a symbolic zero."""

ALL = ((-1,),)
"""For `Primitive.linear`: jointly linear in all arguments, however many."""


@dataclass(eq=False)
class Primitive:
    """An operation with its rules. Call it with nodes, and hashable keyword parameters.

    Where a node has parts, `infer` gives a list of types, `jvp` gives a list of tangents, and
    `transpose` and `pullback` receive a list of cotangents.
    """

    name: str
    """No other has it: compiled programs are found on disk by the names in their graphs."""
    infer: Callable[..., Type | list[Type]]
    """`(*nodes, **params)` gives the result's type."""
    kernel: Callable[..., Any] | None
    """`(*tensors, **params)` computes the result, for any strides, and changes no argument."""

    linear: tuple[tuple[int, ...], ...] = ()
    """Groups of arguments in which it is jointly linear (a product has two). It implies a JVP."""
    jvp: Callable[[Node, Tangents], Any] | None = None
    """`(node, tangents)` gives the result's tangent. With neither this nor `linear`, it is zero."""
    transpose: Callable[[Node, Any, Sequence[bool]], Tangents] | None = None
    """`(node, cotangent, wanted)` gives the adjoint, for the real inner product, of `linear`."""
    pullback: Callable[[Node, Any, Sequence[bool]], Tangents] | None = None
    """As `transpose`, in place of transposing the JVP: a fused kernel or a user's rule."""
    batch: Callable[[Node, Nodes, Sequence[bool], int], Any] | None = None
    """`(node, args, mapped, size)`: the mapped arguments and the result have a new first axis."""
    axes: AxisRule = mixing
    """`(node)` gives the fate of each axis of each argument. `axis_rules` has the usual ones."""
    simplify: Callable[..., Node | None] | None = None
    """`(*nodes, **params)` gives an equal, simpler node, or declines with `None`."""
    flops: Callable[[Node], int] | None = None
    """Arithmetic of a heavy kernel. Light ones are costed by the memory that they touch."""

    elementwise: bool = False
    """Arguments broadcast, entries are independent, and the kernel takes `out=`."""
    commutative: bool = False
    view: bool = False
    """The result may share memory with the first argument. Otherwise it must be fresh."""
    singular: bool = True
    """A derivative may be infinite, or hide an infinity, so the mode of a derivative can show."""
    kinked: bool = False
    """Piecewise linear: second derivatives are zero, but results still backpropagate."""
    barrier: bool = False
    """Forward and reverse rules may disagree, so the planner leaves the nesting as written."""
    fusible: bool = True
    """The kernel runs on fake tensors and Inductor can take it: it reads no values in Python."""
    pure: bool = True
    """The kernel has no side effect, so it may run tile by tile, or again."""

    def __call__(self, *args: Node, **params: Hashable) -> Node:
        if self.simplify is not None and (simpler := self.simplify(*args, **params)) is not None:
            return simpler
        return Node.merged(self, args, params)

    def part(self, node: Node, index: int) -> Node:
        """One of the results of a node of this primitive."""
        return PART(node, index=index)

    def groups(self, count: int) -> Sequence[Sequence[int]]:
        """`linear`, spelt out for `count` arguments."""
        return (range(count),) if self.linear is ALL else self.linear

    @property
    def differentiable(self) -> bool:
        return bool(self.linear) or self.jvp is not None or self.pullback is not None

    def __repr__(self) -> str:
        return self.name


LEAF = Primitive("leaf", infer=lambda: [], kernel=None)
PART = Primitive(
    "part",
    infer=lambda whole, index: whole.parts[index],
    kernel=lambda whole, index: whole[index],
    view=True,
    singular=False,
)


def leaf(type: Type) -> Node:
    """A fresh input, equal to no other node."""
    return Node(LEAF, (), {}, type)
