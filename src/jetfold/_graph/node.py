"""Types and nodes. Equal nodes are merged as they are built, so `is` compares computations."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from jetfold._graph.size import Size, is_batched

if TYPE_CHECKING:
    from jetfold._graph.primitive import Primitive

Shape = tuple[int, ...]
"""After batching, a size may be a `Size`."""
Number = bool | int | float | complex


class Type(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device

    def with_shape(self, shape: Shape) -> Type:
        return Type(shape, self.dtype, self.device)

    def with_dtype(self, dtype: torch.dtype) -> Type:
        return Type(self.shape, dtype, self.device)


class _Source(threading.local):
    line: str | None = None


source = _Source()
"""`source.line` is the user's line that new nodes are attributed to."""

OPERATORS: dict[str, Callable[..., Node]] = {}
"""What the arithmetic operators of a node build.

Rules read best as formulas, but addition is a primitive, and primitives are made of nodes. So
`_primitives/arithmetic.py` fills this table when it is imported.
"""

_serials = itertools.count()
_merged: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _operator(name: str, reflected: bool = False) -> Callable[[Node, Node | Number], Node]:
    if reflected:
        return lambda self, other: OPERATORS[name](other, self)
    return lambda self, other: OPERATORS[name](self, other)


class Node:
    """One application of a primitive. A node with several results has `parts`; `node[i]` is one.

    A node's serial is above those of its arguments, so sorting by it is a topological order.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "device",
        "dtype",
        "line",
        "op",
        "params",
        "parts",
        "serial",
        "shape",
        "type",
    )

    def __init__(
        self,
        op: Primitive,
        args: tuple[Node, ...],
        params: dict[str, Any],
        result: Type | list[Type],
    ) -> None:
        self.op, self.args, self.params = op, args, params
        self.parts: tuple[Type, ...] = tuple(result) if isinstance(result, list) else ()
        self.type: Type = result[0] if isinstance(result, list) else result
        self.shape, self.dtype, self.device = self.type
        self.serial = next(_serials)
        self.line = source.line

    @staticmethod
    def merged(op: Primitive, args: tuple[Node, ...], params: dict[str, Any]) -> Node:
        """The one live node for this application."""
        # Keys hold serials, not nodes, so that freeing a long chain does not recurse.
        serials = [arg.serial for arg in args]
        if op.commutative:
            serials.sort()
        key = (op, *serials, *sorted(params.items()))
        with _lock:
            node = _merged.get(key)
            if node is None:
                node = _merged[key] = Node(op, args, params, op.infer(*args, **params))
        return node

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inexact(self) -> bool:
        """Whether the node, or any of its parts, can have a derivative."""
        if self.parts:
            return any(t.dtype.is_floating_point or t.dtype.is_complex for t in self.parts)
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def batched(self) -> bool:
        """Whether the node, or any of its parts, has the outermost mapped axis."""
        if self.parts:
            return any(is_batched(size) for part in self.parts for size in part.shape)
        return Size in map(type, self.shape) and any(map(is_batched, self.shape))

    tagged = batched

    def unpack(self) -> list[Node]:
        return [self[i] for i in range(len(self.parts))]

    def __getitem__(self, index: int) -> Node:
        if not 0 <= index < len(self.parts):
            raise IndexError(f"{self} has no part {index}")
        return self.op.part(self, index)

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"<{self.op.name} {dtype}{list(self.shape)}>"

    def __neg__(self) -> Node:
        return OPERATORS["neg"](self)

    def __invert__(self) -> Node:
        return OPERATORS["not"](self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__ = _operator("pow")
    __lt__, __gt__ = _operator("lt"), _operator("gt")
    __le__, __ge__ = _operator("le"), _operator("ge")
    __and__, __or__ = _operator("and"), _operator("or")

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value; compare it with None")


class Graph(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]
