"""What a container or an object held before a recording, to find what the function changed."""

import collections
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jetfold import _torch
from jetfold._caches.replay.purity import same

Pairs = list[tuple[Any, object]]
Setter = Callable[[Any, Any, object], None]
_COLLECTIONS = (list, tuple, collections.deque, set, frozenset)


class Change(NamedTuple):
    subject: str
    owner: str | None = None
    """The guard's expression for the container, if a replay could assign to the same place."""
    setter: Setter = operator.setitem
    key: object = None
    value: object = None
    before: object = None


class Places(NamedTuple):
    read: Callable[[], Pairs]
    before: Pairs
    owner: str | None
    subject: str
    setter: Setter

    def changes(self) -> Iterator[Change]:
        now = self.read()
        if len(now) != len(self.before):
            yield Change(self.subject)
            return
        for (key, new), (old_key, old) in zip(now, self.before, strict=True):
            if not same(key, old_key):
                yield Change(self.subject)
            elif not same(new, old):
                named = type(key) is str and key != "cell_contents" and len(now) > 1
                subject = f"{self.subject}.{key}" if named else self.subject
                yield Change(subject, self.owner, self.setter, key, new, old)


def _places(
    read: Callable[[], Pairs], owner: str | None, subject: str, setter: Setter = operator.setitem
) -> Places:
    return Places(read, read(), owner, subject, setter)


# These read past any method that a subclass overrides, so that no code of the user's runs.


def members(collection: Any) -> list[object]:
    base = next(kind for kind in _COLLECTIONS if isinstance(collection, kind))
    return list(base.__iter__(collection))


def pairs(table: Any) -> Pairs:
    for base in (collections.OrderedDict, dict):
        if isinstance(table, base):
            return [(key, dict.__getitem__(table, key)) for key in base.__iter__(table)]
    return list(table.items())


def attributes_of(item: object) -> dict[str, object] | None:
    for cls in type(item).__mro__:
        if cls.__module__ == "_thread":  # each thread has its own, which only this finds
            return vars(item)
    try:
        table: dict[str, object] = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None
    return table


@functools.lru_cache(1024)
def _slots_of(cls: type) -> list[Any]:
    classes = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [x for c in classes for x in vars(c).values() if type(x) is types.MemberDescriptorType]


def slot_values(item: object) -> Pairs:
    found = []
    for slot in _slots_of(type(item)):  # type: ignore[arg-type]
        try:
            found.append((slot.__name__, slot.__get__(item)))
        except AttributeError:
            continue
    return found


def filled_slots(item: object) -> list[str]:
    return [name for name, _ in slot_values(item)]


def cached(cache: object) -> list[object]:
    """The keys and results of an `lru_cache`, among other things. Only the collector lists them."""
    held = gc.get_referents(cache)
    found = [x for part in held for x in (part.values() if type(part) is dict else [part])]
    return [x for x in found if type(x).__name__ != "_lru_list_elem"]  # the links between entries


def contents(array: np.ndarray[Any, Any]) -> tuple[object, ...]:
    return array.shape, array.strides, array.dtype, np.ndarray.tobytes(array)


def items(table: Mapping[Any, object], owner: str, subject: str) -> Places:
    assignable = isinstance(table, dict) and all(type(key) in (str, int) for key in table)
    return _places(lambda: pairs(table), owner if assignable else None, subject, dict.__setitem__)


def named(namespace: Mapping[str, object], name: str, owner: str | None, subject: str) -> Places:
    return _places(lambda: [(name, namespace[name])] if name in namespace else [], owner, subject)


def sequence(collection: object, owner: str, subject: str) -> Places:
    read = lambda: list(enumerate(members(collection)))
    return _places(read, owner if isinstance(collection, list) else None, subject, list.__setitem__)


def slots(item: object, owner: str, subject: str) -> Places | None:
    if not _slots_of(type(item)):  # type: ignore[arg-type]
        return None
    return _places(lambda: slot_values(item), owner, subject, object.__setattr__)


def cell(variable: types.CellType, owner: str, subject: str) -> Places:
    def read() -> Pairs:
        try:
            return [("cell_contents", variable.cell_contents)]
        except ValueError:
            return []

    return _places(read, owner, subject, setattr)


def array(values: np.ndarray[Any, Any], subject: str) -> Places:
    return _places(lambda: [(None, contents(values))], None, subject)


def script(module: object, subject: str) -> Places:
    """Each read gives new copies of a scripted module's lists, so those count by their items."""

    def frozen(item: object) -> object:
        if isinstance(item, dict):
            item = list(item.items())
        return tuple(map(frozen, item)) if isinstance(item, list | tuple) else item

    return _places(lambda: [(k, frozen(x)) for k, x in _torch.script_state(module)], None, subject)


def misses(cache: Any, subject: str) -> Places:
    """A new entry of an `lru_cache` is a change, since the crawl has not seen what it holds."""
    return _places(lambda: [(None, cache.cache_info().misses)], None, f"the cache of {subject}")
