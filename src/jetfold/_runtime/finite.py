"""The check of a plan that changed mode: it is run again as written if a result is not finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _torch


def all_finite(tensors: Sequence[Tensor | None]) -> bool:
    with _torch.bare_kernels():
        sums = [
            x.sum(dtype=torch.promote_types(x.dtype, torch.float32))
            for x in tensors
            if x is not None and (x.is_floating_point() or x.is_complex()) and not x.is_meta
        ]
        return all(abs(total.item()) < float("inf") for total in sums)
