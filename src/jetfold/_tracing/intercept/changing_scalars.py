"""Operations whose float factor is a keyword, such as `alpha`, spelt with plain arithmetic.

Only a positional number is an operand on the tape. The program cache turns such a number into an
input once it keeps changing, as an optimiser's step size does, and so must be able to see it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Spelling(NamedTuple):
    keyword: str
    function: Callable[..., Tensor]

    def applies(self, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        if type(kwargs.get(self.keyword)) is not float:
            return False
        return all(isinstance(x, Tensor) and x.is_floating_point() for x in args)


def _scaled(combine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`combine(factor, *tensors)`, in float32 at least, as PyTorch's fused kernels compute."""

    def function(*tensors: Tensor, **factor: float) -> Tensor:
        with_axes = [x for x in tensors if x.ndim] or tensors  # these decide the dtype
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in with_axes))
        wide = torch.promote_types(dtype, torch.float32)
        return _cast(combine(*factor.values(), *(_cast(x, wide) for x in tensors)), dtype)

    return function


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


SPELLINGS = {
    aten.add.Tensor: Spelling("alpha", _scaled(lambda c, x, y: x + y * c)),
    aten.sub.Tensor: Spelling("alpha", _scaled(lambda c, x, y: x - y * c)),
    aten.addcmul.default: Spelling("value", _scaled(lambda c, x, a, b: x + a * c * b)),
    aten.addcdiv.default: Spelling("value", _scaled(lambda c, x, a, b: x + a * c / b)),
}
