"""What a function read from outside while it was traced, so that `jit` can tell when that changes."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn, strided

from jetfold import _torch

_PLAIN = (bool, int, float, complex, str, type(None))
_WIDEST, _DEEPEST = 4096, 4
_MISSING = object()


class _Cell:
    """A closure's cell, read as a container of one item."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, _: None) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            raise KeyError from None

    def __setitem__(self, _: None, value: Any) -> None:
        self.cell.cell_contents = value


Place = tuple[Any, Any]
"""A container and a key."""


class Surroundings:
    """The places that a function can reach, and what each held before it ran.

    These are the parameters, buffers, children and attributes of every module that it touches, and
    whatever is near it: in its closure and globals, and in the containers and objects there.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.places: list[tuple[Any, Any, Any]] = []
        self.sized: list[Any] = []
        self._seen: dict[int, Any] = {}
        for root in roots:
            self.visit(root)

    def visit(self, item: Any, depth: int = 0) -> None:
        if isinstance(item, (*_PLAIN, Tensor, type, types.ModuleType)) or id(item) in self._seen:
            return
        if depth > _DEEPEST and not isinstance(item, nn.Module):
            return
        self._seen[id(item)] = item
        if isinstance(item, nn.Module):
            *tables, attributes = _torch.module_tables(item)
            self.sized += [*tables, *_torch.module_hooks(item)]
            for table in tables:
                self._add(table, list(table), 0)
            self._add(
                attributes,
                [key for key in attributes if key[0] != "_" or isinstance(attributes[key], Tensor)],
                _DEEPEST - 1,
            )
        elif isinstance(item, types.FunctionType):
            self._function(item, depth)
        elif isinstance(item, types.MethodType | functools.partial):
            parts = (
                (item.__self__, item.__func__)
                if isinstance(item, types.MethodType)
                else (item.func, item.args, item.keywords)
            )
            for part in parts:
                self.visit(part, depth)
        elif isinstance(item, list | tuple | dict):
            keys = list(item) if isinstance(item, dict) else range(len(item))
            self._add(item, keys[:_WIDEST], depth)
        elif isinstance(attributes := getattr(item, "__dict__", None), dict):
            self._add(attributes, list(attributes)[:_WIDEST], depth)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        library = function.__module__ is not None and function.__globals__.get(
            "__name__", ""
        ).split(".")[0] in ("torch", "jetfold")
        for cell in function.__closure__ or ():  # our own wrappers only lead to the user's function
            self._add(_Cell(cell), [None], depth - library)
        names, codes = set(), [] if library else [function.__code__]
        while codes:
            code = codes.pop()
            names.update(code.co_names)
            codes += [
                constant for constant in code.co_consts if isinstance(constant, types.CodeType)
            ]
        self._add(function.__globals__, sorted(names.intersection(function.__globals__)), depth)

    def _add(self, container: Any, keys: Any, depth: int) -> None:
        for key in keys:
            value = read(container, key)
            if isinstance(value, (*_PLAIN, Tensor, nn.Module, list, tuple, dict)):
                self.places.append((container, key, value))
            self.visit(value, depth + (not isinstance(value, types.FunctionType)))


def read(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return _MISSING


class Guards:
    """Finds this call's tensors, and notices when anything else is no longer as it was traced."""

    def __init__(self, surroundings: Surroundings, tensors: Sequence[Tensor]) -> None:
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        self.sources: dict[int, Place] = {}
        self.tied: list[tuple[Any, Any, int]] = []
        self.fixed: list[tuple[Any, Any, Any]] = []
        self.rebound: list[Place] = []
        """Places of inputs to which the function itself assigns a new tensor."""
        for container, key, value in surroundings.places:
            unchanged = read(container, key) is value
            if (i := positions.get(id(value))) is None:
                if unchanged and not (isinstance(value, Tensor) and value.layout is strided):
                    self.fixed.append((container, key, value))
            elif not unchanged:
                self.sources[i] = (container, key)
                self.rebound.append((container, key))
                self.tied = [place for place in self.tied if place[2] != i]
            elif i not in self.sources:
                self.sources[i] = (container, key)
            elif self.sources[i] not in self.rebound:
                self.tied.append((container, key, i))
        self.sized = surroundings.sized
        self.sizes = list(map(len, self.sized))
        self.described = [(i, describe(tensor)) for i, tensor in enumerate(tensors)]

    def fetch(self, tensors: list[Any]) -> bool:
        """Fill in the tensors that have a place. False means that the trace is stale."""
        try:
            for container, key, value in self.fixed:
                now = container[key]
                if now is not value and not (
                    type(now) is type(value) in _PLAIN and repr(now) == repr(value)
                ):
                    return False
            for i, (container, key) in self.sources.items():
                tensors[i] = container[key]
            for container, key, i in self.tied:
                if container[key] is not tensors[i]:
                    return False
            for i, description in self.described:
                if describe(tensors[i]) != description:
                    return False
        except (LookupError, AttributeError):
            return False
        return list(map(len, self.sized)) == self.sizes


def describe(x: Tensor) -> tuple[Any, ...]:
    return (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)


_watchers: dict[int, Callable[[nn.Module], None]] = {}
_lock = threading.Lock()
_undo = contextlib.ExitStack()


def _notice(module: nn.Module, *_: Any) -> None:
    if (watcher := _watchers.get(threading.get_ident())) is not None:
        watcher(module)


@contextlib.contextmanager
def watching_modules(watcher: Callable[[nn.Module], None]) -> Iterator[None]:
    """Report each module that this thread calls, or takes a parameter, buffer or child from."""
    with _lock:
        if not _watchers:
            original = nn.Module.__getattr__

            def noticing(module: nn.Module, name: str) -> Any:
                _notice(module)
                return original(module, name)

            nn.Module.__getattr__ = noticing  # type: ignore[assignment, method-assign]
            _undo.callback(setattr, nn.Module, "__getattr__", original)
            _undo.enter_context(nn.modules.module.register_module_forward_pre_hook(_notice))
        _watchers[threading.get_ident()] = watcher
    try:
        yield
    finally:
        with _lock:
            del _watchers[threading.get_ident()]
            if not _watchers:
                _undo.close()
