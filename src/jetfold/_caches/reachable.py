"""What a function can read from outside, so that `jit` can tell when that changes."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from jetfold import _torch

PLAIN = (bool, int, float, complex, str, type(None))
_LIBRARIES = frozenset({"torch", "jetfold", "numpy", *sys.stdlib_module_names} - {"__main__"})
_CALLED_UNNAMED = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__"}
_READ_ANY_NAME = {"getattr", "vars", "__dict__", "attrgetter"}
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_WIDEST, _DEEPEST = 4096, 6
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


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


class Surroundings:
    """The places that a function can reach, and what each held before it ran.

    These are its closure, its defaults and the globals that it names; the containers there; all
    that a module holds; and of any other object, the attributes and methods that reachable code
    names. So a trainer's step counter is no part of it, unless the loss reads it.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.places: list[tuple[Any, Any, Any]] = []
        self.sized: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._names = set(_CALLED_UNNAMED)
        self._unnamed: list[tuple[Any, set[str], int]] = []
        """Namespaces, each with the keys that no code has named so far."""
        for root in roots:
            self.visit(root)

    def visit(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        self._visit(item, 0)
        known = None
        while known != (known := (len(self._names), len(self._unnamed))):
            for namespace, keys, depth in list(self._unnamed):
                named = keys & self._names
                if not self._names.isdisjoint(_READ_ANY_NAME):
                    named |= {key for key in keys if not key.startswith("__")}
                keys -= named
                self._add(namespace, sorted(named), depth)

    def _visit(self, item: Any, depth: int) -> None:
        if isinstance(item, (*PLAIN, Tensor)) or id(item) in self._seen:
            return
        if depth > _DEEPEST and not isinstance(item, nn.Module):
            return
        self._seen[id(item)] = item
        if isinstance(item, nn.Module):
            self._module(item)
        elif isinstance(item, types.FunctionType):
            self._function(item, depth)
        elif (parts := _parts_of_callable(item)) is not None:
            for part in parts:
                self._visit(part, depth)
        elif isinstance(item, list | tuple | dict):
            keys = list(item) if isinstance(item, dict) else range(len(item))
            self.sized += [] if isinstance(item, tuple) else [item]
            self._add(item, keys[:_WIDEST], depth)
        elif isinstance(item, types.ModuleType):
            if _package(item.__name__) not in _LIBRARIES:
                self._by_name(vars(item), depth)
        elif isinstance(item, type):
            if _package(item.__module__) not in _LIBRARIES:
                self._by_name(vars(item), depth)
                for base in item.__bases__:
                    self._visit(base, depth)
        else:
            self._visit(type(item), depth)
            if isinstance(attributes := getattr(item, "__dict__", None), dict):
                if _package(type(item).__module__) == "torch":  # its code is not read
                    self._add(attributes, list(attributes), depth)
                else:
                    self._by_name(attributes, depth)
                self.sized.append(attributes)  # a new one may hide its class's

    def _module(self, module: nn.Module) -> None:
        *tables, attributes = _torch.module_tables(module)
        hooks = _torch.module_hooks(module)
        self.sized += [*tables, *hooks, attributes]
        for table in (*tables, *hooks):
            self._add(table, list(table), 0)
        self._add(attributes, [key for key in attributes if key not in _BOOKKEEPING], _DEEPEST - 3)
        self._visit(type(module), 0)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        library = _package(function.__globals__.get("__name__")) in _LIBRARIES
        for cell in function.__closure__ or ():
            if library:  # a wrapper, such as a transform, only leads to the user's function
                self._visit(read(_Cell(cell), None), depth)
            else:
                self._add(_Cell(cell), [None], depth)
        if library:
            return
        names: set[str] = set()
        codes = [function.__code__]
        while codes:
            code = codes.pop()
            names.update(code.co_names)
            codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        self._names |= names
        self._add(function.__globals__, sorted(names.intersection(function.__globals__)), depth)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, depth)

    def _by_name(self, namespace: Any, depth: int) -> None:
        self._unnamed.append((namespace, {key for key in namespace if type(key) is str}, depth))

    def _add(self, container: Any, keys: Iterable[Any], depth: int) -> None:
        for key in keys:
            value = read(container, key)
            if value is not _MISSING and not isinstance(value, types.ModuleType):
                self.places.append((container, key, value))
            self._visit(value, depth + (not isinstance(value, types.FunctionType)))


def _parts_of_callable(item: Any) -> tuple[Any, ...] | None:
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, staticmethod | classmethod):
        return (item.__func__,)
    return (item.fget,) if isinstance(item, property) else None


def read(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return _MISSING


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

            nn.Module.__getattr__ = noticing  # type: ignore[method-assign, assignment, unused-ignore]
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
