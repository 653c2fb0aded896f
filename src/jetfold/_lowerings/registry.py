"""How an ATen operation reaches primitives: by a lowering, or by other ATen operations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._graph import Node

Rule = Callable[..., object]
"""A lowering or a decomposition. The operation's schema gives its arguments."""
Function = TypeVar("Function", bound=Rule)
Target = _torch.OpOverload | _torch.OpOverloadPacket

Overload = _torch.OpOverload
Lowered = Node | Sequence[Node]
"""What a lowering gives. `NotImplemented`, by which it declines, passes for any type."""
Computed = Tensor | Sequence[Tensor]
"""What a kernel or a decomposition gives."""
Kernel = Callable[..., Computed]
Dtype = torch.dtype | None
Device = torch.device | None
Layout = torch.layout | None


class _Absent:
    """An operation that this release of PyTorch lacks. Its rules are not registered."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, overload: str) -> "_Absent":
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise unsupported(f"torch {torch.__version__}, which lacks aten.{self.name}", _REMEDY)


class _Operations:
    def __getattr__(self, name: str) -> Any:
        found = getattr(torch.ops.aten, name, None) or _Absent(name)
        setattr(self, name, found)
        return found


_REMEDY = "Use a release that the README lists."
aten = _Operations()
"""`torch.ops.aten`, but an operation that PyTorch retires does not take the others with it."""


class Lowering(NamedTuple):
    function: Rule
    numbers: tuple[int, ...]


LOWERINGS: dict[object, Lowering] = {}
SHAPED: dict[object, Rule] = {}
DECOMPOSITIONS: dict[object, Rule] = {}
REPLACEMENTS: dict[object, Rule] = {}


def _overloads(targets: tuple[Target, ...]) -> list[_torch.OpOverload]:
    """A packet stands for its overloads that mutate nothing; the tracer derives the others."""
    found = []
    for target in targets:
        if isinstance(target, _torch.OpOverloadPacket):
            found += [op for op in _torch.overloads(target) if not _torch.schema(op).is_mutable]
        elif not isinstance(target, _Absent):
            found.append(target)
    return found


def lowering(*targets: Target, numbers: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Register a function on nodes as the meaning of some ATen operations.

    It gets every argument of the schema, with defaults filled in: tensors as nodes, lists as
    tuples, and keyword-only arguments by keyword. It returns a node or a sequence of nodes, which
    are converted to PyTorch's dtypes, or declines with `NotImplemented`. It need not validate:
    PyTorch's kernel is tried once on each signature.

    `numbers` lists the positions where a Python number may arrive as a `WEAK` node, once it keeps
    changing between calls. `promote` and `like` accept either.
    """

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(_overloads(targets), Lowering(function, numbers)))
        return function

    return register


def given_shapes(*targets: Target) -> Callable[[Function], Function]:
    """Register the form that a lowering takes where sizes are symbolic.

    It gets a list of its results' shapes first, and then the lowering's arguments. Use one where a
    result's size is no polynomial in the others, as with a step or a size of -1. Every call's
    recording supplies that size, and working it out instead would fix the symbols.
    """

    def register(function: Function) -> Function:
        SHAPED.update(dict.fromkeys(_overloads(targets), function))
        return function

    return register


def decomposition(*targets: Target) -> Callable[[Function], Function]:
    """Register a function on tensors, which is traced in place of the operations on every call.

    Use one where an operation mutates, aliases, draws random numbers or reads values. It gets its
    arguments as a lowering does, and may decline likewise; a lowering is tried next.
    """

    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(targets), function))
        return function

    return register


def replacement(target: Rule) -> Callable[[Function], Function]:
    """Register a function on tensors in place of a Python or autograd function of PyTorch's.

    Use one only where that function reads a value, or picks a path that cannot be transformed.
    """

    def register(function: Function) -> Function:
        REPLACEMENTS[target] = function
        return function

    return register


def stock(*targets: Target) -> None:
    """Allow PyTorch's own decompositions of operations whose derivatives we have tested."""
    for op in _overloads(targets):
        DECOMPOSITIONS[op] = lambda *args, _op=op, **kwargs: _torch.stock_decomposition(_op)(
            *args, **kwargs
        )


def emit(function: Rule, *args: object, **kwargs: object) -> Any:
    """In a decomposition: record a module-level function on nodes, as if it were an operation."""
    return _torch.state.trace.apply(function, args, kwargs)


def require(condition: Tensor, error: Exception) -> None:
    """In a decomposition: raise unless a boolean tensor is all true.

    This happens on the spot if the value can be had, and under `vmap` or `jit` after each run.
    """
    _torch.state.trace.require(condition, error)
