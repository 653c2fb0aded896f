"""Weighted covariances. PyTorch's definition reads the weights in Python to check them."""

from typing import Any

import torch
from torch import Tensor

from jetfold._lowerings.registry import Computed, aten, decomposition, require


def _check_weights(name: str, weights: Tensor, count: int, floating: bool) -> None:
    if weights.ndim > 1 or weights.numel() != count:
        raise RuntimeError(f"cov(): expected {name} to be a vector of {count} entries")
    if weights.is_floating_point() != floating or weights.is_complex():
        kind = "floating point" if floating else "integral"
        raise RuntimeError(f"cov(): expected {name} to have {kind} dtype, not {weights.dtype}")
    require(weights >= 0, RuntimeError(f"cov(): {name} cannot be negative"))


@decomposition(aten.cov)
def _cov(
    x: Tensor, *, correction: int, fweights: Tensor | None, aweights: Tensor | None
) -> Computed:
    if (fweights is None and aweights is None) or x.ndim > 2 or x.dtype is torch.bool:
        return NotImplemented
    rows = x.reshape(1, -1) if x.ndim < 2 else x
    if fweights is not None:
        _check_weights("fweights", fweights, rows.shape[1], floating=False)
    if aweights is not None:
        _check_weights("aweights", aweights, rows.shape[1], floating=True)
    weights: Any = aweights if fweights is None else fweights
    if fweights is not None and aweights is not None:
        weights = fweights * aweights
    total = weights.sum()
    message = "cov(): weights sum to zero, can't be normalized"
    require((total != 0) | (not rows.shape[1]), RuntimeError(message))
    used = 1 if aweights is None or not correction else (weights * aweights).sum() / total
    freedom = total - correction * used
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    products = centred @ (centred * weights).mH
    if products.is_complex():  # a variance is real, whatever the rounding
        products = products - torch.diag_embed(products.diagonal().imag * 1j)
    return (products / freedom.masked_fill(freedom <= 0, 0)).squeeze()
