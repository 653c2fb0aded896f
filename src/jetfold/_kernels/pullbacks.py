"""The backward kernel that PyTorch itself would choose for one of its operations.

On a GPU, PyTorch picks among several fused kernels by the card, the dtype and the sizes, and each
saves its own state for its backward kernel. Running the operation again under autograd leaves all
of that to PyTorch, at the price of one more forward kernel.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jetfold import _torch


def by_autograd(
    operation: Callable[..., Tensor | Sequence[Tensor]],
    args: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    count: int,
) -> Sequence[Tensor]:
    """The cotangents of the first `count` arguments."""
    with _torch.ordinary_dispatch(), torch.enable_grad():
        leaves = [x.clone() if x.is_inference() else x.detach() for x in args]
        wanted = [x.requires_grad_() for x in leaves[:count]]
        return torch.autograd.grad(operation(*leaves), wanted, cotangents)
