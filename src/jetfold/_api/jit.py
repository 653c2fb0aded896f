"""`jit`: compile a function's program with Inductor, and skip its Python while that is safe."""

import sys
import types
from typing import Any

from jetfold import _torch
from jetfold._api.arguments import Function, wraps
from jetfold._backends.inductor.compile import compile_with_inductor
from jetfold._caches.replay.record import record
from jetfold._caches.replay.table import Replays


class Jitted:
    """A function under `jit`. It binds, copies and pickles as that function would."""

    __slots__ = ("__dict__", "__weakref__", "_replays", "_retrace")
    __wrapped__: Function

    def __init__(self, f: Function, retrace: bool) -> None:
        wraps(f)(self)
        self._replays, self._retrace = Replays(), retrace

    @_torch.hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f = self.__wrapped__
        if (trace := _torch.state.trace) is not None:  # the outer call compiles it with the rest
            if self._retrace:
                trace.unrepeatable("it calls a function that has retrace=True")
            return f(*args, **kwargs)
        if self._retrace:
            return record(f, args, kwargs, compile_with_inductor, "retrace=True")
        return self._replays.call(f, args, kwargs, compile_with_inductor)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __reduce__(self) -> str | tuple[object, ...]:
        """A decorated function goes by its name, which no longer leads to the function inside."""
        name: str = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return object.__new__, (Jitted,), (self.__wrapped__, self._retrace)

    def __setstate__(self, state: tuple[Function, bool]) -> None:
        Jitted.__init__(self, *state)


def jit(f: Function, *, retrace: bool = False) -> Function:
    """`f`, with its program compiled by Inductor.

    It returns what `f` returns, and leaves the state that `f` leaves. `f`'s Python is skipped while
    nothing that it read has changed, and it does nothing but compute on tensors and store them.
    Otherwise, or always with `retrace=True`, it runs again, and the compiled program is found by
    what it did.

    Put the loss inside: its gradient then comes from the same pass over each tile.
    """
    return Jitted(f, retrace)
