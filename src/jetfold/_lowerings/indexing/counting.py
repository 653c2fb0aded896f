"""Operations whose shapes depend on values, and the forms of them that are told their size.

The tracer runs the former on the spot, and makes their results inputs. What has a derivative is
then expressed through those results.
"""

from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._lowerings.registry import Computed, Overload, aten, decomposition, require


def _varies(x: Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and _torch.state.trace.varies(x)


@decomposition(aten.nonzero.default)
def _nonzero(x: Tensor) -> Computed:
    return x.detach().nonzero() if _varies(x) else NotImplemented


@decomposition(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    seen = (x != 0).reshape(-1).cumsum(0)
    places = torch.searchsorted(seen, torch.arange(size, device=x.device), right=True)
    coordinates, rest = [places.new_zeros(size, 0)], places.unsqueeze(1)
    for length in reversed(x.shape):
        coordinates.insert(0, rest % max(length, 1))
        rest = rest // max(length, 1)
    return torch.cat(coordinates, 1).masked_fill(places.unsqueeze(1) == x.numel(), fill_value)


def _register_unique(op: Overload, flags: int, dim: int | None) -> None:
    """`flags` and `dim` are the positions of `return_inverse` and of the axis, after the tensor."""

    @decomposition(op)
    def unique(x: Tensor, *args: Any) -> Computed:
        if not _varies(x):
            return NotImplemented
        values, *rest = op(x.detach(), *args)
        inverse = op(x.detach(), *args[:flags], True, *args[flags + 1 :])[1].reshape(-1)
        axis = None if dim is None else args[dim]
        x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
        # The first of equal entries stands for them all.
        order = torch.arange(len(inverse), device=x.device)
        first = order.new_zeros(values.shape[axis])
        first = first.scatter_reduce(0, inverse, order, "amin", include_self=False)
        return x.index_select(axis, first), *rest


_register_unique(aten._unique.default, 1, None)
_register_unique(aten._unique2.default, 1, None)
_register_unique(aten.unique_dim.default, 2, 0)
_register_unique(aten.unique_consecutive.default, 0, 2)
_register_unique(aten.unique_dim_consecutive.default, 1, 0)


@decomposition(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Computed:
    """Under `vmap`, `minlength` is the size, and a larger entry raises."""
    trace = _torch.state.trace
    fits = (x >= 0) & (x < minlength)
    if not minlength or trace.is_constant(x) or (trace.has_value(x) and not trace.assume(fits)):
        if weights is None:
            return NotImplemented
        size = len(torch.bincount(x, minlength=minlength))
    else:
        size = minlength
        message = "bincount: under vmap, every entry must lie between 0 and minlength - 1"
        require(fits, RuntimeError(message))
        x = x.clamp(0, size - 1)  # the check is read only after the program has run
    if x.ndim != 1 or x.is_floating_point() or (weights is not None and weights.shape != x.shape):
        raise RuntimeError("bincount needs a 1D tensor of integers, and weights of the same length")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add(0, x.long(), weights)


@decomposition(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Computed:
    if output_size is None or repeats.ndim != 1 or repeats.is_floating_point():
        return NotImplemented
    message = "repeats must not be negative, and must add up to output_size"
    require((repeats >= 0).all() & (repeats.sum() == output_size), RuntimeError(message))
    entries = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), entries, right=True).to(repeats.dtype)


@decomposition(aten.tensor_split.tensor_indices_or_sections)
def _tensor_split(x: Tensor, cuts: Tensor, dim: int) -> Computed:
    """PyTorch's own reads the cuts straight from memory."""
    if cuts.dtype is not torch.int64 or cuts.ndim > 1:
        raise RuntimeError("tensor_split needs an int64 tensor of at most one dimension to cut at")
    value = _torch.state.trace.value(cuts, "splitting at the values of a tensor")
    with _torch.Suspended():
        places = value.tolist()
    return list(x.tensor_split(places, dim))
