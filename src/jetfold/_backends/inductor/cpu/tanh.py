"""The float32 `tanh` of compiled CPU programs, which is several times faster than PyTorch's."""

import torch
from torch import Tensor


def tanh(x: Tensor) -> Tensor:
    """A definition for the compiler, with a relative error of at most 3 · 2⁻²³.

    Away from zero it is (1 - e) / (1 + e) with e = exp(-2|x|). Near zero that difference cancels,
    so there it is Lambert's continued fraction. Both share one division.
    """
    if x.dtype is not torch.float32 or x.device.type != "cpu":
        return NotImplemented  # type: ignore[no-any-return]  # the tracer then keeps ATen's
    size, z = x.abs(), x * x
    e, small = torch.exp(size * -2), size < 0.7
    above = torch.where(small, x * ((z + 105) * z + 945), torch.where(x < 0, e - 1, 1 - e))
    below = torch.where(small, (z * 15 + 420) * z + 945, 1 + e)
    return above / below
