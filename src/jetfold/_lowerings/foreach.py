"""The `_foreach` operations of optimisers and gradient clipping, one tensor at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold._lowerings.registry import Dtype, aten, decomposition

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp
expm1 floor frac lerp lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid
sign sin sinh sqrt sub tan tanh trunc"""


def _power_sum(x: Tensor, order: float, dtype: Dtype) -> Tensor:
    return (x.to(dtype or x.dtype).abs() ** order).sum()


_MEANINGS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
    "norm": lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": _power_sum,
}


def _each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply(*args: Any, **kwargs: Any) -> list[Tensor]:
        # A vector holds one number for each tensor; anything else that is no list is shared.
        lists = [arg.unbind() if isinstance(arg, Tensor) and arg.ndim else arg for arg in args]
        lengths = {len(arg) for arg in lists if isinstance(arg, tuple)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(
                f"foreach needs lists of one length above 0, but got {sorted(lengths)}"
            )
        return [
            function(*(arg[i] if isinstance(arg, tuple) else arg for arg in lists), **kwargs)
            for i in range(lengths.pop())
        ]

    return apply


for _name, _function in _MEANINGS.items():
    if (_packet := getattr(aten, f"_foreach_{_name}", None)) is not None:
        decomposition(_packet)(_each(_function))
