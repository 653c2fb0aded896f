"""Reductions over consecutive segments of an axis."""

import math

import torch
from torch import Tensor

from jetfold._lowerings.registry import Computed, aten, decomposition, require

_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}
"""For each, the reduction of `scatter_reduce` and its neutral value."""


def _offsets(x: Tensor, lengths: Tensor, axis: int, unsafe: bool) -> Tensor:
    if not unsafe:
        message = f"segment_reduce: lengths must not be negative, and add up to {x.shape[axis]}"
        require((lengths >= 0) & (lengths.sum(-1, True) == x.shape[axis]), RuntimeError(message))
    return torch.constant_pad_nd(lengths.cumsum(-1), (1, 0))


@decomposition(aten.segment_reduce.default)
def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Computed:
    """Each entry is scattered to its segment, or to one more that is dropped."""
    bounds = lengths if offsets is None else offsets
    valid = bounds is not None and indices is None and reduce in _REDUCTIONS
    if bounds is None or not (valid and x.is_floating_point() and -x.ndim <= axis < x.ndim):
        return NotImplemented  # PyTorch's kernel says what is wrong
    axis %= x.ndim
    if bounds.ndim != axis + 1 or bounds.shape[:-1] != x.shape[:axis]:
        return NotImplemented
    edges = _offsets(x, bounds, axis, unsafe) if offsets is None else bounds.long()
    count, trailing = edges.shape[-1] - 1, (1,) * (x.ndim - axis - 1)
    entries = torch.arange(x.shape[axis], device=x.device).expand(x.shape[: axis + 1])
    owner = (torch.searchsorted(edges, entries.contiguous(), right=True) - 1) % (count + 1)
    how, neutral = _REDUCTIONS[reduce]
    shape = (*x.shape[:axis], count + 1, *x.shape[axis + 1 :])
    start = x.new_full(shape, neutral if initial is None else initial)
    index = owner.reshape(owner.shape + trailing).expand(x.shape)
    result = start.scatter_reduce(axis, index, x, how).narrow(axis, 0, count)
    if reduce == "mean":
        sizes = edges.diff().reshape(*edges.shape[:-1], count, *trailing)
        result = result / sizes.clamp(min=1)
        result = result.masked_fill(sizes == 0, math.nan) if initial is None else result
    return result.contiguous()
