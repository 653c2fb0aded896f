"""Our own transforms, as the engine for users' derivative rules when a program runs them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jetfold import _torch
from jetfold._api.cache import traced
from jetfold._api.closures import vjp
from jetfold._api.derivatives import jvp
from jetfold._api.mapping import vmap
from jetfold._errors import BatchedValueError
from jetfold._tracing.custom import FunctionCall
from jetfold._tracing.fallback import loop
from jetfold._transforms.opaque import Flags, Function


class Transforms:
    def vjp(self, f: Function, xs: Sequence[Tensor], cts: Sequence[Tensor]) -> Any:
        return traced(lambda _: vjp(lambda *ys: list(f(*ys)), *xs)[1](list(cts)))

    def jvp(self, f: Function, xs: Sequence[Tensor], ts: Sequence[Tensor]) -> Any:
        return jvp(lambda *ys: list(f(*ys)), tuple(xs), tuple(ts))[1]

    def vmap(self, f: Function, xs: Sequence[Tensor], mapped: Flags) -> Any:
        try:
            return vmap(f, tuple(0 if m else None for m in mapped), randomness="different")(*xs)
        except BatchedValueError:  # the rule uses NumPy, or branches on values
            if _torch.is_tracing():
                raise
            return loop(f, xs, mapped)


def install() -> None:
    """The tracer lies below the public transforms, so it cannot import them."""
    FunctionCall.engine = Transforms()
