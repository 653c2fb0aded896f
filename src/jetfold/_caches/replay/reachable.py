"""The crawl: all that the code which has run can reach, and a guard that it is the same again.

It starts at the function and its arguments. Containers are followed whole. Attributes and globals
are followed only by the names in code that has begun to run, so a trainer's step counter is no part
of a loss that does not name it. A name is known before the code can use it, so what the crawl sees
is the state before the call.
"""

import collections
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._caches.replay import places, purity
from jetfold._caches.replay.guards import GuardWriter
from jetfold._caches.replay.names import Names, names_in
from jetfold._caches.replay.purity import is_value, origin

_MOST_LINES = 20_000
_MOST_BYTES = 16 << 20
"""Of an array, which is compared with a copy on every call."""
_MOST_CACHED = 32
"""Containers in a larger `lru_cache` are taken to stay as they are, which keeps the guard short."""
_CACHE: type = type(functools.cache(len))
_PATCHED = (Tensor, torch.autograd.function.FunctionCtx)
"""These hold other methods while jetfold records than when the guard runs."""
_METHODS = (types.FunctionType, staticmethod, classmethod)


class Path(NamedTuple):
    expression: str
    """In the guard's Python."""
    subject: str
    """In the user's terms."""
    trusted: bool = False
    """Only a library's code leads here. What cannot be guarded is then its own business."""
    data: bool = False
    """It lies in a container or an instance, and so may be called where no profiler sees it."""

    def to(self, code: str, words: str = "") -> "Path":
        return Path(code.replace("@", self.expression), self.subject + words, self.trusted, True)


class UnvouchedError(Exception):
    """The function can reach something that may change unseen."""


class _Namespace(NamedTuple):
    path: Path
    before: dict[str, object]
    unnamed: set[str]
    select: Callable[[set[str]], set[str]]
    visit: Callable[[str, object], None]


class Crawl:
    def __init__(self) -> None:
        self.writer, self.names = GuardWriter(), Names()
        self.reached: dict[int, tuple[object, Path]] = {}
        """By `id`, with the guard's variable for it."""
        self.unpinned: list[int] = []
        """The objects for which the guard accepts another of the same make."""
        self.places: list[places.Places] = []
        self.tensors: list[tuple[Tensor, bool]] = []
        """Each with its `requires_grad` before the call."""
        self.caches: list[Any] = []
        self.codes: set[types.CodeType] = set()
        """Of the functions that were reached, and of those defined in code that ran."""
        self._ran: set[types.CodeType] = set()
        self._not_run: dict[types.CodeType, list[tuple[Any, Path]]] = collections.defaultdict(list)
        self._globals: set[tuple[int, str]] = set()
        self._namespaces: list[_Namespace] = []
        self._pending: collections.deque[tuple[object, Path]] = collections.deque()
        self._version: tuple[int, ...] = ()
        self._scanned = 0

    # Growing

    def add(self, item: object, path: Path) -> None:
        self._pending.append((item, path))

    def enter(self, code: types.CodeType, namespace: dict[str, object]) -> None:
        """Some code is about to run."""
        named, trusted = names_in(code), origin(namespace.get("__name__")) != "user"
        self._ran.add(code)
        self.codes.update(x for x in code.co_consts if isinstance(x, types.CodeType))
        self.names.add_code(named, trusted)
        for function, path in self._not_run.pop(code, ()):
            self._insides(function, path)
        for name in sorted(named.globals):
            if (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                self._global(namespace, name, trusted)
        for module in () if trusted else named.imported(namespace):
            self.add(module, self._constant(module, module.__name__))

    def settle(self) -> None:
        """Follow all that has been added or named since the last time."""
        while True:
            while self._pending:
                self._visit(*self._pending.popleft())
                if len(self.writer) > _MOST_LINES:
                    raise UnvouchedError(f"it can reach more than {_MOST_LINES:,} places")
            if self._version != self.names.version:
                self._version, self._scanned = self.names.version, 0
            if self._scanned == len(self._namespaces):
                return
            fresh, self._scanned = self._namespaces[self._scanned :], len(self._namespaces)
            for namespace in fresh:
                for key in sorted(namespace.select(namespace.unnamed)):
                    namespace.unnamed.remove(key)
                    namespace.visit(key, namespace.before[key])

    def variable(self, item: object) -> str | None:
        found = self.reached.get(id(item))
        return None if found is None else found[1].expression

    def require(self, path: Path, condition: str, *constants: object) -> None:
        """`@` stands for the object, and each `{}` for a constant."""
        filled = condition.format(*map(self.writer.constant, constants))
        self.writer.require(filled.replace("@", path.expression), path.subject)

    def require_same(self, path: Path, item: object) -> None:
        """The very same object, held weakly if it can be."""
        try:
            self.require(path, "@ is {}()", weakref.ref(item))
        except TypeError:
            self.require(path, "@ is {}", item)

    def _constant(self, item: object, subject: str, trusted: bool = False) -> Path:
        return Path(self.writer.constant(item), subject, trusted)

    def _global(self, namespace: dict[str, object], name: str, trusted: bool) -> None:
        owner = self._constant(namespace, name, trusted)
        if name not in namespace:
            if not trusted:
                self.require(owner, f"{name!r} not in @")
        elif not trusted or purity.is_data(namespace[name]):
            self.add(namespace[name], owner.to(f"@[{name!r}]")._replace(data=False))
        else:
            return
        self.places.append(places.named(namespace, name, owner.expression, name))

    # Objects

    def _visit(self, item: object, path: Path) -> None:
        kind = type(item)
        if path.trusted and purity.is_users(item):  # such as a hook in a library's registry
            path = path._replace(trusted=False)
        if is_value(item):
            exact = item is None or kind is bool
            self.require(path, "@ is {0}" if exact else "(x := @) is {0} or same(x, {0})", item)
        elif id(item) in self.reached:
            if (variable := self.variable(item)) != path.expression:
                self.require(path, f"@ is {variable}")
        elif (pinned := self._pinned_kind(item)) is not None:
            if not self.writer.holds(item, path.expression):
                self.require(path, "@ is {}", item)
            path = path._replace(expression=self.writer.constant(item))
            self.reached[id(item)] = item, path
            pinned(item, path)
        elif (visit := self._movable_kind(kind)) is not None:
            path = path._replace(expression=self.writer.bind(path.expression, path.subject))
            self.reached[id(item)] = item, path
            if kind not in (tuple, types.MethodType, types.BuiltinMethodType):
                self.unpinned.append(id(item))
            self.require(path, "type(@) is {}", kind)
            visit(item, path)
            self._attributes(item, path)
        else:
            self._doubt(path, f"a {kind.__name__}, whose state cannot be seen")

    def _doubt(self, path: Path, what: str) -> None:
        if not path.trusted:
            raise UnvouchedError(f"it can reach {path.subject}, {what}")

    def _pinned_kind(self, item: Any) -> Callable[[Any, Path], None] | None:
        """For code, and objects without state: the guard wants the very same one."""
        kind = type(item)
        if issubclass(kind, type):
            return self._class
        if issubclass(kind, types.ModuleType):
            return self._module
        if kind is types.FunctionType:
            return None if item.__closure__ or "<locals>" in item.__qualname__ else self._function
        if kind in (property, staticmethod, classmethod):
            return self._descriptor
        if kind is _CACHE:
            return self._cache
        if kind is types.BuiltinFunctionType:
            return None if purity.has_receiver(item) else self._builtin
        return (lambda *_: None) if purity.is_stateless(item) or item is sys.modules else None

    def _movable_kind(self, kind: type) -> Callable[[Any, Path], None] | None:
        if issubclass(kind, Tensor):
            return (lambda *_: None) if issubclass(kind, _torch.Wrapper) else self._tensor
        if origin(kind.__module__) == "jetfold":
            return self._ours
        base = next(c for c in kind.__mro__ if c is object or purity.is_native(c))
        visits: dict[type, Callable[[Any, Path], None]] = {
            **dict.fromkeys((object, types.SimpleNamespace, threading.local), lambda *_: None),
            **dict.fromkeys((list, tuple, collections.deque, set, frozenset), self._sequence),
            **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), self._dict),
            **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), self._bound),
            types.MappingProxyType: self._dict,
            types.FunctionType: self._function,
            types.CellType: self._cell,
            types.MethodType: self._parts("__self__", "__func__"),
            functools.partial: self._parts("func", "args", "keywords"),
            weakref.ref: lambda item, path: self.add(item(), path.to("@()")),
            np.ndarray: self._array,
            **dict.fromkeys(_torch.SCRIPT_OBJECTS, self._script),
            **dict.fromkeys(_torch.SCRIPT_VIEWS, lambda *_: None),
        }
        return visits.get(kind) or visits.get(tuple if issubclass(base, tuple) else base)

    def _parts(self, *names: str) -> Callable[[object, Path], None]:
        def visit(item: object, path: Path) -> None:
            for name in names:
                self.add(getattr(item, name), path.to(f"@.{name}"))

        return visit

    def _ours(self, item: object, path: Path) -> None:
        """One of jetfold's own objects is opaque, but for the function that it wraps."""
        if (wrapped := getattr(item, "__wrapped__", None)) is None:
            self.require_same(path, item)
        else:
            self.add(wrapped, path.to("@.__wrapped__"))

    def _attributes(self, item: object, path: Path) -> None:
        kind = type(item)
        if origin(kind.__module__) == "jetfold" or issubclass(kind, _torch.Wrapper):
            return
        if purity.is_python_class(kind):
            self.add(kind, self._constant(kind, kind.__name__, path.trusted))
        if slots := places.slots(item, path.expression, path.subject):
            self.places.append(slots)
            filled = dict(slots.before)
            self.require(path, "filled_slots(@) == {}", list(filled))
            self._by_name(filled, path, "object.__getattribute__(@, {!r})", self.names.of_data)
        if (table := places.attributes_of(item)) is not None:
            plain = kind.__getattribute__ is object.__getattribute__
            where = path.to("@.__dict__" if plain else "attributes_of(@)")
            if not table:
                self.require(where, "not @")
            else:
                where = where._replace(expression=self.writer.bind(where.expression, path.subject))
                self.require(where, "@.keys() == {}", frozenset(table))
                self._by_name(table, where, "@[{!r}]", self.names.of_data)
            self.places.append(places.items(table, where.expression, path.subject))

    def _by_name(
        self, table: Mapping[str, object], path: Path, code: str, select: Any, visit: Any = None
    ) -> None:
        def plainly(key: str, value: object) -> None:
            words = "" if key in _torch.MODULE_TABLES else f".{key}"
            self.add(value, path.to(code.format(key), words))

        keys = {key for key in table if type(key) is str}
        self._namespaces.append(_Namespace(path, dict(table), keys, select, visit or plainly))

    # Data

    def _tensor(self, tensor: Tensor, path: Path) -> None:
        self.tensors.append((tensor, tensor.requires_grad))
        condition = "@.shape == {} and @.dtype is {} and @.requires_grad is {} and @.device == {}"
        facts = tensor.shape, tensor.dtype, tensor.requires_grad, tensor.device
        if tensor.layout is torch.strided and tensor.numel() and any(tensor.stride()):
            self.require(path, f"{condition} and @.stride() == {{}}", *facts, tensor.stride())
        else:  # the strides of a sparse tensor are zeros, if it has any
            self.require(path, f"{condition} and @.layout is {{}}", *facts, tensor.layout)
            if tensor.layout is torch.strided:
                self.require(path, "@.stride() == {}", tensor.stride())

    def _array(self, array: np.ndarray[Any, Any], path: Path) -> None:
        if array.dtype.hasobject or array.nbytes > _MOST_BYTES:
            return self._doubt(path, "an array too large to compare on every call, or of objects")
        found = places.array(array, path.subject)
        self.places.append(found)
        self.require(path, "contents(@) == {}", found.before[0][1])

    def _sequence(self, sequence: object, path: Path) -> None:
        found = places.sequence(sequence, path.expression, path.subject)
        self.places.append(found)
        items = [item for _, item in found.before]
        if type(sequence) not in (list, tuple):
            path = path._replace(
                expression=self.writer.bind(f"members({path.expression})", path.subject)
            )
        if all(map(is_value, items)):
            return self.require(path, "same_items(@, {})", items)
        self.require(path, f"len(@) == {len(items)}")
        for i, item in enumerate(items):
            self.add(item, path.to(f"@[{i}]", f"[{i}]"))

    def _dict(self, table: Any, path: Path) -> None:
        found = places.items(table, path.expression, path.subject)
        self.places.append(found)
        keys, plain = (
            [key for key, _ in found.before],
            type(table) in (dict, collections.OrderedDict),
        )
        if isinstance(table, collections.defaultdict):
            self._parts("default_factory")(table, path)
        if plain and not keys:
            self.require(path, "not @")
        elif plain and all(type(key) is str and "@" not in key for key in keys):
            self.require(path, "[*@] == {}", keys)
            for key, value in found.before:
                self.add(value, path.to(f"@[{key!r}]", f".{key}"))
        else:
            pairs = self.writer.bind(f"pairs({path.expression})", path.subject)
            path = path._replace(expression=pairs)
            self.require(path, f"len(@) == {len(keys)}")
            for i, (key, value) in enumerate(found.before):
                words = f"[{key!r}]" if is_value(key) else "[...]"
                self.add(key, path.to(f"@[{i}][0]", words))
                self.add(value, path.to(f"@[{i}][1]", words))

    def _cell(self, cell: types.CellType, path: Path) -> None:
        found = places.cell(cell, path.expression, path.subject)
        self.places.append(found)
        if found.before:
            self.add(found.before[0][1], path.to("@.cell_contents"))
        else:
            self.require(path, "@ == {}", types.CellType())

    def _script(self, script: object, path: Path) -> None:
        """TorchScript's code is not watched, so all that its module holds is guarded."""
        self.require(path, "{}(@) == {}", _torch.script_code, _torch.script_code(script))
        found = places.script(script, path.subject)
        self.places.append(found)
        state = f"{self.writer.constant(_torch.script_state)}({path.expression})"
        path = path._replace(expression=self.writer.bind(state, path.subject))
        for i, (name, value) in enumerate(_torch.script_state(script)):
            self.add(value, path.to(f"@[{i}][1]", f".{name}"))

    def _cache(self, cache: Any, path: Path) -> None:
        self.caches.append(cache)
        self.add(cache.__wrapped__, self._constant(cache.__wrapped__, path.subject, path.trusted))
        self.places.append(places.misses(cache, path.subject))
        small = cache.cache_info().currsize <= _MOST_CACHED
        for item in places.cached(cache):
            unseen = self._movable_kind(type(item)) is None or isinstance(item, Tensor)
            if (small or unseen) and purity.is_data(item) and not is_value(item):
                self.add(item, self._constant(item, f"{path.subject}(...)", path.trusted))

    # Code

    def _function(self, function: types.FunctionType, path: Path) -> None:
        code, whose = function.__code__, origin(function.__globals__.get("__name__"))
        self.codes.add(code)
        if whose == "user" or function.__closure__ or "<locals>" in function.__qualname__:
            self.require(
                path, "@.__code__ is {} and @.__globals__ is {}", code, function.__globals__
            )
        if whose == "user" and self.writer.holds(function, path.expression):
            self._attributes(function, path)
        if code in self._ran or whose == "jetfold":  # our own code runs unwatched
            self._insides(function, path)
        else:
            self._not_run[code].append((function, path))

    def _insides(self, function: types.FunctionType, path: Path) -> None:
        for i, cell in enumerate(function.__closure__ or ()):
            where = path.to(f"@.__closure__[{i}]")
            self.add(cell, where._replace(subject=function.__code__.co_freevars[i]))
        whose = origin(function.__globals__.get("__name__"))
        for name in ("__defaults__", "__kwdefaults__") if whose == "user" else ():
            if (defaults := getattr(function, name)) is not None:
                self.add(defaults, path.to(f"@.{name}", f".{name}"))

    def _descriptor(self, descriptor: object, path: Path) -> None:
        for name in ("fget", "fset", "fdel", "__func__"):
            if (function := getattr(descriptor, name, None)) is not None:
                self.add(function, self._constant(function, path.subject, path.trusted))

    def _builtin(self, function: types.BuiltinFunctionType, path: Path) -> None:
        if path.data and not purity.is_pure_call(function):
            self._doubt(path, f"which is {function.__name__}")

    def _bound(self, method: types.BuiltinMethodType, path: Path) -> None:
        self.require(path, "@.__name__ == {}", method.__name__)
        self.add(method.__self__, path.to("@.__self__"))
        if type(method) is types.BuiltinMethodType:
            self._builtin(method, path)

    def _class(self, cls: type, path: Path) -> None:
        whose = origin(cls.__module__)
        if not purity.is_pure_class(cls):
            self._doubt(path, "a class whose instances have state that cannot be seen")
        if whose == "jetfold" or not purity.is_python_class(cls):
            return
        for other in (*cls.__bases__, type(cls)):
            self.add(other, self._constant(other, other.__name__, path.trusted))
        if whose != "user" and issubclass(cls, _PATCHED):
            return
        where = self._constant(vars(cls), cls.__name__, path.trusted or whose != "user")
        if whose == "user":
            self.require(where, f"len(@) == {len(vars(cls))}")
        # Python calls a special method, and jetfold a Function's rules, without naming them.
        unnamed = {k for k, x in vars(cls).items() if k[:2] == "__" and isinstance(x, _METHODS)}
        unnamed |= {"forward", "setup_context", "vmap"} & vars(cls).keys()

        def select(keys: set[str]) -> set[str]:
            if whose == "user":
                return self.names.of_data(keys) | (keys & unnamed)
            return self.names.by_any_code(keys)

        def visit(key: str, value: object) -> None:
            if whose == "user" or purity.is_data(value) or issubclass(cls, nn.Module):
                self.places.append(places.named(vars(cls), key, None, f"{cls.__name__}.{key}"))
                self.add(value, where.to(f"@[{key!r}]", f".{key}"))

        self._by_name(vars(cls), where, "", select, visit)

    def _module(self, module: types.ModuleType, path: Path) -> None:
        namespace = vars(module)
        users = origin(namespace.get("__name__")) == "user"
        if path.trusted and not users:
            return
        where = self._constant(namespace, path.subject, path.trusted)

        if users:  # the function may have asked for a setting that is not there yet
            self.require(where, f"len(@) == {len(namespace)}")

        def visit(key: str, value: object) -> None:
            subject = f"{path.subject}.{key}"
            self.places.append(places.named(namespace, key, where.expression, subject))
            self.add(value, where.to(f"@[{key!r}]", f".{key}")._replace(data=False))

        select = self.names.of_data if users else self.names.by_users
        self._by_name(namespace, where, "", select, visit)
