"""Floats that keep changing, in places where a lowering takes only a constant.

The first few values of such an argument keep the fused operation. Later ones are spelt with
arithmetic, whose numbers can become a program's inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
_MOST_VALUES = 4


class Spelling(NamedTuple):
    argument: int | str
    function: Callable[..., Tensor]
    seen: set[float]

    def applies(self, args: Any, kwargs: dict[str, Any]) -> bool:
        place = self.argument
        value = kwargs.get(place) if isinstance(place, str) else next(iter(args[place:]), None)
        if type(value) is not float or value in self.seen:
            return False
        if len(self.seen) < _MOST_VALUES:
            self.seen.add(value)
            return False
        return all(x.is_floating_point() for x in args if isinstance(x, Tensor))


_TABLE: dict[Any, tuple[int | str, Callable[..., Tensor]]] = {
    aten.add.Tensor: ("alpha", lambda x, y, alpha: x + y * alpha),
    aten.sub.Tensor: ("alpha", lambda x, y, alpha: x - y * alpha),
    aten.addcmul.default: ("value", lambda x, a, b, value: x + a * value * b),
    aten.addcdiv.default: ("value", lambda x, a, b, value: x + a * value / b),
    aten.leaky_relu.default: (1, lambda x, slope: torch.where(x > 0, x, x * slope)),
    aten.softplus.default: (1, lambda x, beta, limit: aten.softplus(x * beta, 1, limit) / beta),
}
SPELLINGS = {op: Spelling(*entry, seen=set()) for op, entry in _TABLE.items()}
