"""Making again, around a later call's tensors, an object that the function returned or stored."""

import collections
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from jetfold import _torch
from jetfold._caches.replay import places, purity
from jetfold._caches.replay.reachable import UnvouchedError
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.session import Session, follow
from jetfold._tracing.sparse.tensor import TracedSparse
from jetfold._tracing.subclasses import attributes_of, subclass_of, with_subclass


class Parts(NamedTuple):
    """What one replay has to build from."""

    found: Sequence[Any]
    """The objects that the guard has found."""
    inputs: Sequence[Tensor]
    escaped: Sequence[Tensor]


Template = Callable[[Parts], Any]
_CONTAINERS = (list, dict, collections.OrderedDict)


class Templates:
    def __init__(
        self, session: Session, find: Callable[[object], int | None], drawn: dict[int, int]
    ) -> None:
        """`find` gives a reached object's place in `found`, and `drawn` a draw's in `inputs`."""
        self._find, self._drawn = find, drawn
        self._escaped = {id(x): i for i, x in enumerate(session.escaped)}
        self._aliases = {id(x): (base, views) for x, base, views in session.aliases}
        self._made: set[int] = set()
        self.used: set[int] = set()
        """The `id` of each placeholder that some template accounts for."""

    def of(self, item: Any, subject: str) -> Template:
        if purity.is_value(item):
            return lambda _: item
        if (place := self._find(item)) is not None:
            return lambda parts: parts.found[place]
        if (position := self._drawn.get(id(item))) is not None:
            return lambda parts: parts.inputs[position]
        if isinstance(item, Placeholder):
            template = self._tensor(item, subject)
        elif id(item) in self._made and not isinstance(item, tuple):
            template = None  # two copies would not be one object
        else:
            self._made.add(id(item))
            template = self._object(item, subject)
        if template is None:
            raise UnvouchedError(f"{subject} holds a {type(item).__name__} that cannot be rebuilt")
        return template

    def _each(self, items: Any, subject: str) -> Callable[[Parts], list[Any]]:
        templates = [self.of(item, subject) for item in items]
        return lambda parts: [template(parts) for template in templates]

    def _table(self, pairs: places.Pairs, subject: str) -> Callable[[Parts], Any]:
        keys, values = (self._each([pair[i] for pair in pairs], subject) for i in (0, 1))
        return lambda parts: zip(keys(parts), values(parts), strict=True)

    def _tensor(self, tensor: Placeholder, subject: str) -> Template | None:
        self.used.add(id(tensor))
        plain: Template
        if (index := self._escaped.get(id(tensor))) is not None:
            plain = lambda parts: parts.escaped[index]
        elif id(tensor) in self._aliases:
            base, views = self._aliases[id(tensor)]
            source = self.of(base, subject)
            plain = lambda parts: follow(source(parts), views)
        else:
            return None
        subclass, attributes = subclass_of(tensor), attributes_of(tensor)
        if _torch.is_marked_parameter(tensor):
            return None
        if subclass is None and not attributes:
            return plain
        table = self._table(list(attributes.items()), subject)
        bare = subclass and subclass._replace(attributes={})

        def decorated(parts: Parts) -> Tensor:
            result = with_subclass(plain(parts), bare)
            vars(result).update(table(parts))
            return result

        return decorated

    def _object(self, item: Any, subject: str) -> Template | None:
        kind = type(item)
        if kind is TracedSparse:
            indices, values = (
                self._each(item.structure.indices, subject),
                self.of(item.stored, subject),
            )
            blank = item.structure._replace(indices=())
            return lambda parts: blank._replace(indices=tuple(indices(parts))).holding(
                values(parts)
            )
        if kind is np.ndarray and item.base is None and not item.dtype.hasobject:
            kept = item.copy(order="K")
            return lambda _: kept.copy(order="K")
        base = next(c for c in kind.__mro__ if c is object or purity.is_native(c))
        if hasattr(kind, "__del__") or purity.origin(kind.__module__) == "jetfold":
            return None
        if issubclass(base, tuple):  # PyTorch's named results, too, are made from a sequence
            members = self._each(places.members(item), subject)
            make: Template = lambda parts: base.__new__(kind, members(parts))
        elif base in _CONTAINERS:
            make = self._container(item, base, subject)
        elif base in (object, types.SimpleNamespace) and kind is not object:
            make = lambda _: base.__new__(kind)
        else:
            return None
        return self._with_attributes(make, item, subject)

    def _container(self, item: Any, base: Any, subject: str) -> Template:
        kind = type(item)
        if base is list:
            contents = self._each(places.members(item), subject)
        else:
            contents = self._table(places.pairs(item), subject)

        def make(parts: Parts) -> object:
            result = base.__new__(kind)
            if base is list:
                list.extend(result, contents(parts))
            else:
                for key, value in contents(parts):
                    base.__setitem__(result, key, value)
            return result

        return make

    def _with_attributes(self, make: Template, item: object, subject: str) -> Template:
        stored, filled = places.attributes_of(item), places.slot_values(item)
        if not stored and not filled:
            return make
        attributes = self._table(list((stored or {}).items()), subject)
        slots = self._table(filled, subject)

        def complete(parts: Parts) -> object:
            result = make(parts)
            if (table := places.attributes_of(result)) is not None:
                table.update(attributes(parts))
            for name, value in slots(parts):
                object.__setattr__(result, name, value)
            return result

        return complete
