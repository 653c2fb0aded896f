"""How a program calls a user's derivative rule or hook.

A rule is not traced with the function. It runs when the program does, on real tensors and under
our own transforms, so it is never stale and its side effects happen as often as in PyTorch.
"""

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.opaque import Engine, Flags, spread
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.trace import Trace

_MOST_OBJECTS = 500
"""How far the search for a rule's tensors goes. One that it misses raises when it is used."""


def handle(trace: Trace, state: Any) -> int:
    """An empty tensor that carries Python state into the program."""
    with _torch.Suspended():
        carrier = torch.empty(0, dtype=torch.uint8)
        vars(carrier)["state"] = state
        return trace.input(carrier, flags=0).value


def _referents(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple | set | collections.deque):
        return item
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, types.FunctionType):
        cells = [c.cell_contents for c in item.__closure__ or () if not _is_empty(c)]
        return [*cells, item.__defaults__, item.__kwdefaults__]
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, types.BuiltinMethodType):
        return (item.__self__,) if isinstance(item.__self__, Tensor) else ()
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, type | types.ModuleType | Trace):
        return ()
    attributes = getattr(item, "__dict__", None)
    return attributes.values() if type(attributes) is dict else ()


def _is_empty(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False


class Captures:
    """The tensors that a rule can reach by itself, through closures, containers and attributes.

    They become operands, so that transforms see them. While the rule runs, this function mode puts
    the operands in their places.
    """

    def __init__(self, trace: Trace, roots: Sequence[Any]) -> None:
        self.tensors: list[weakref.ref[Tensor]] = []
        self.values: list[int] = []
        seen: set[int] = set()
        pending = collections.deque((root, False) for root in roots)
        while pending and len(seen) < _MOST_OBJECTS:
            item, listed = pending.popleft()
            if item is None or type(item) in (bool, int, float, str) or id(item) in seen:
                continue
            seen.add(id(item))
            if not isinstance(item, Tensor):
                found = itertools.islice(_referents(item), _MOST_OBJECTS)
                pending += ((x, listed or type(item) is list) for x in found)
            elif self._matters(trace, item, listed):
                self.tensors.append(weakref.ref(item))
                self.values.append(trace.value_of(item))

    @staticmethod
    def _matters(trace: Trace, tensor: Tensor, listed: bool) -> bool:
        if isinstance(tensor, Placeholder):
            return tensor.ref.trace is trace and not trace.flags[tensor.ref.value] & trace.closed
        # A list of real tensors is most often a log, and each new entry would change the tape.
        return not listed and tensor.layout is torch.strided and tensor.requires_grad

    def replaced_by(self, operands: Sequence[Tensor]) -> "_StandIns":
        given = operands[len(operands) - len(self.tensors) :]
        pairs = zip((reference() for reference in self.tensors), given, strict=True)
        return _StandIns({id(x): (x, new) for x, new in pairs if x is not None})


class _StandIns:
    def __init__(self, table: dict[int, tuple[Tensor, Tensor]]) -> None:
        self.table = table

    def __call__(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self, item))
        return self.table[id(item)][1] if id(item) in self.table else item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and func.__self__ is vars(Tensor.__base__)["grad"]:
            return func(*args)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if writes and not isinstance(args[0], Placeholder) else ()
        keywords = {key: self(value) for key, value in (kwargs or {}).items()}
        return func(*kept, *self(args[len(kept) :]), **keywords)


@dataclass(frozen=True)
class Rule:
    """`(handle, *saved, *vectors)` calls `method(step, state, saved, vectors, wanted)`."""

    step: Any
    method: Callable[..., Sequence[Tensor]]
    present: Flags
    wanted: Flags
    engine: ClassVar[Engine]

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        state_for, captures = args[0].state
        split = len(args) - sum(self.present)
        # A rule may write to its vectors or keep them, and the program reuses its own memory.
        saved, vectors = args[1:split], spread([x.clone() for x in args[split:]], self.present)
        stand_ins = captures.replaced_by(saved)
        with _torch.function_mode(stand_ins) if stand_ins.table else contextlib.nullcontext():
            results = self.method(self.step, state_for(saved), saved, vectors, self.wanted)
        return [stand_ins(result) for result in results]
