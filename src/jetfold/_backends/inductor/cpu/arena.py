"""A tile's recorded program, with its buffers and their views made once and not for every tile.

The buffers lie in one block of memory, on huge pages where the system gives them. A thread's
programs share that block, so a result holds only until the thread runs the next of them.
"""

import ast
import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from jetfold._torch import span

SIZE = 128 << 20
"""Only the part that a program uses becomes memory. One that needs more allocates as it goes."""
_LINE = 64
_ALLOCATE, _VIEW = "empty_strided_cpu", "reinterpret_tensor"
_threads = threading.local()


@dataclass(eq=False)
class _Buffer:
    """Alive from statement `first` to statement `last`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    first: int
    last: int = 0
    start: int = 0

    @property
    def count(self) -> int:
        return span(self.shape, self.strides)

    @property
    def end(self) -> int:
        return self.start + -(-self.count * self.dtype.itemsize // _LINE) * _LINE

    def within(self, block: mmap.mmap) -> torch.Tensor:
        flat = torch.frombuffer(block, dtype=self.dtype, count=self.count, offset=self.start)
        return flat.as_strided(self.shape, self.strides)


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == name


def _assigned(statement: ast.stmt) -> list[str]:
    names = (x for x in ast.walk(statement) if isinstance(x, ast.Name))
    return [x.id for x in names if isinstance(x.ctx, ast.Store)]


def _buffers(body: list[ast.stmt]) -> dict[str, _Buffer]:
    """Whatever is computed from a buffer may be a view of it, and so keeps it alive."""
    buffers: dict[str, _Buffer] = {}
    held: dict[str, set[_Buffer]] = {}
    for position, statement in enumerate(body):
        names = [x.id for x in ast.walk(statement) if isinstance(x, ast.Name)]
        used = {buffer for name in names for buffer in held.get(name, ())}
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(_, args) as x) if _calls(x, _ALLOCATE):
                shape, strides, dtype = (eval(ast.unparse(x), {"torch": torch}) for x in args)
                buffers[name] = _Buffer(shape, strides, dtype, position)
                used = {buffers[name]}
            case ast.Delete():
                continue
        for buffer in used:
            buffer.last = position
        held.update(dict.fromkeys(_assigned(statement), used))
    return buffers


def _place(buffers: list[_Buffer]) -> int:
    """The largest first, each in the lowest gap that is free for its whole life. Gives the size."""
    placed: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda x: -x.end):
        rivals = [x for x in placed if x.first <= buffer.last and buffer.first <= x.last]
        for rival in sorted(rivals, key=lambda x: x.start):
            if buffer.end <= rival.start:
                break
            buffer.start = max(buffer.start, rival.end)
        placed.append(buffer)
    return max((x.end for x in placed), default=0)


class _Hoisting(ast.NodeTransformer):
    """Takes the buffers and their views out of a function. `setup` then makes the views."""

    def __init__(self, buffers: dict[str, _Buffer]) -> None:
        self.fixed = set(buffers)
        self.setup: list[ast.stmt] = []

    def _is_fixed(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.fixed

    def _fix(self, name: str, value: ast.expr) -> None:
        self.fixed.add(name)
        self.setup.append(ast.Assign([ast.Name(name, ast.Store())], value))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not _calls(node, _VIEW) or not self._is_fixed(node.args[0]):
            return node
        self._fix(name := f"_view{len(self.setup)}", node)
        return ast.Name(name, ast.Load())

    def visit_Assign(self, node: ast.Assign) -> ast.stmt | None:
        self.generic_visit(node)
        match node.targets:
            case [ast.Name(name)] if name in self.fixed:
                return None
            case [ast.Name(name)] if self._is_fixed(node.value):
                self._fix(name, node.value)
                return None
        return node

    def visit_Delete(self, node: ast.Delete) -> ast.stmt | None:
        node.targets = [x for x in node.targets if not self._is_fixed(x)]
        return node if node.targets else None


def _block() -> mmap.mmap:
    """This thread's. It goes back to the system with the last program that uses it."""
    block: mmap.mmap | None = getattr(_threads, "block", lambda: None)()
    if block is None:
        block = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
        _threads.block = weakref.ref(block)
    return block


def resident(source: str, namespace: dict[str, Any]) -> Callable[..., Any] | None:
    """The function in `source`, or `None` unless it is straight-line code whose buffers fit."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    names = [name for statement in function.body for name in _assigned(statement)]
    straight = ast.Assign, ast.Expr, ast.Delete, ast.Return
    if len(set(names)) < len(names) or not all(isinstance(x, straight) for x in function.body):
        return None
    buffers = _buffers(function.body)
    if _place(list(buffers.values())) > SIZE:
        return None
    hoisting = _Hoisting(buffers)
    hoisting.visit(function)
    module = ast.fix_missing_locations(ast.Module([*hoisting.setup, function], []))
    code, bound = compile(module, "<jetfold compiled tile>", "exec"), threading.local()

    def call(*args: Any) -> Any:
        if not hasattr(bound, "function"):
            block = _block()
            with torch.inference_mode(False):
                scope = namespace | {name: x.within(block) for name, x in buffers.items()}
                exec(code, scope)
            bound.function = scope.pop(function.name)
        return bound.function(*args)

    return call
