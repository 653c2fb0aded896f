"""The attributes and globals that the code which has run so far may have read or written."""

import builtins
import dis
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jetfold import _torch

_BY_STRING = frozenset({"attrgetter", "methodcaller", "__getattribute__", "__dict__"})


class CodeNames(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    strings: frozenset[str]
    computes_names: bool
    """It reads attributes by strings, with no call that a profiler would see."""

    def imported(self, namespace: dict[str, object]) -> Iterator[types.ModuleType]:
        """The loaded modules that its imports, absolute or relative, or `sys.modules` may give."""
        parts, names = str(namespace.get("__package__") or "").split("."), []
        for name in sorted(self.imports):
            relative = [".".join([*parts[:n], name]).strip(".") for n in range(1, len(parts) + 1)]
            names += [name, name.partition(".")[0], *relative]
        if "modules" in self.attributes and "sys" in self.globals | self.imports:
            names += [str(namespace.get("__name__")), *sorted(self.strings)]
        return (sys.modules[name] for name in names if name in sys.modules)


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> CodeNames:
    found: dict[str, set[str]] = {"attributes": set(), "globals": set(), "imports": set()}
    matches = False
    for instruction in dis.get_instructions(code):
        matches |= instruction.opname == "MATCH_CLASS"
        if instruction.opcode in dis.hasname:
            if instruction.opname == "IMPORT_NAME":
                kind = "imports"
            else:
                is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
                kind = "globals" if is_global else "attributes"
            found[kind].add(instruction.argval)
    constants = [x for c in code.co_consts for x in (c if type(c) is tuple else (c,))]
    return CodeNames(
        frozenset(found["attributes"]),
        frozenset(found["globals"]),
        frozenset(found["imports"]),
        frozenset(x for x in constants if type(x) is str),
        matches or not _BY_STRING.isdisjoint(code.co_names),
    )


@functools.lru_cache(4096)
def variable_given_to_id(code: types.CodeType, offset: int) -> str | None:
    """If the call at an offset is `id(x)`, for a local variable `x`, the name of that."""
    before = [x for x in dis.get_instructions(code) if x.offset <= offset]
    while before and before[-1].opname in ("CALL", "PRECALL"):
        if before.pop().is_jump_target:
            return None
    if len(before) < 2 or (before[-2].opname, before[-2].argval) != ("LOAD_GLOBAL", "id"):
        return None
    last = before[-1]
    is_local = last.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and type(last.argval) is str
    return str(last.argval) if is_local and not last.is_jump_target else None


class Names:
    """Attribute names. They are not kept apart by object, since a name may be applied to any."""

    def __init__(self) -> None:
        self._all: set[str] = {*_torch.MODULE_TABLES, _torch.SCRIPT_OBJECT}
        self._of_users: set[str] = set()
        self.everything = False
        """The code has asked an object for all its attributes, or for one that cannot be told."""

    @property
    def version(self) -> tuple[int, ...]:
        """It changes whenever more attributes count as named."""
        return len(self._all), len(self._of_users), self.everything

    def add(self, names: Iterable[str], trusted: bool) -> None:
        self._all.update(names)
        if not trusted:
            self._of_users.update(names)

    def add_code(self, code: CodeNames, trusted: bool) -> None:
        """A library's code is `trusted` to look up only the strings that it holds."""
        self.add(code.attributes, trusted)
        if code.computes_names:
            self.add(code.strings, trusted)
            self.everything |= not trusted

    def by_any_code(self, keys: set[str]) -> set[str]:
        return keys & self._all

    def by_users(self, keys: set[str]) -> set[str]:
        return keys & self._of_users

    def of_data(self, keys: set[str]) -> set[str]:
        """Those attributes of an instance, or of a user's class or module, that may be read."""
        if not self.everything:
            return keys & self._all
        return {key for key in keys if key in self._all or not key.startswith("__")}


def _showing(lookup: Callable[..., object]) -> Callable[..., object]:
    def by_name(owner: object, name: str, /, *rest: object) -> object:
        return lookup(owner, name, *rest)

    return by_name


class _NamesShown:
    """While any thread is inside, `getattr` and its kin are functions in Python.

    A profiler sees no arguments of a function in C. So it would have to take every attribute of
    every object as read, a trainer's step counter too, for the sake of one `getattr(torch, name)`.
    """

    code = _showing(getattr).__code__

    def __init__(self) -> None:
        self._originals = {f.__name__: f for f in (getattr, hasattr, setattr, delattr)}
        self._replacements = {name: _showing(f) for name, f in self._originals.items()}
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            vars(builtins).update(self._replacements)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                vars(builtins).update(self._originals)


names_shown = _NamesShown()
