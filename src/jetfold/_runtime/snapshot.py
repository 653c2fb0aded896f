"""A call's inputs as its forward pass read them, for a backward pass that comes later."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from jetfold import _torch


class Snapshot:
    """A write through `.data` counts no version, so a version alone does not guard the values.

    After `x.data = new`, an alias still shows the old memory. After `x.data += 1` only a copy does,
    which is made of each parameter of at most `copy_up_to` bytes.
    """

    def __init__(self, tensors: Sequence[Tensor], copy_up_to: int) -> None:
        self._tensors = tuple(tensors)
        self._versions = [_torch.version(x) for x in tensors]
        with _torch.bare_kernels():
            # An empty tensor may be the handle of a user's rule, whose state an alias would lose.
            self.values = [x.data if x.numel() else x for x in tensors]
            if copy_up_to:
                for i, x in enumerate(tensors):
                    if x.requires_grad and x.is_leaf and x.nbytes <= copy_up_to:
                        self.values[i] = _copy(self.values[i])

    def check(self, positions: Iterable[int]) -> None:
        """Raise as PyTorch does, if one of these inputs has been changed in place."""
        for i in positions:
            if _torch.version(self._tensors[i]) != self._versions[i]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(self.values[i].shape)} that a "
                    "jetfold transform read."
                )

    def tracked(self, position: int) -> Tensor:
        """An input's value of that time, with the input's place in the autograd graph."""
        tensor, value = self._tensors[position], self.values[position]
        if _torch.storage_id(tensor) == _torch.storage_id(value):
            return tensor
        restored: Tensor = _WithValue.apply(tensor, value)  # type: ignore[no-untyped-call]
        return restored


def _copy(x: Tensor) -> Tensor:
    """Code is generated for its operands' strides, which only a tensor without gaps passes on."""
    copy = x.clone()
    return copy if copy.stride() == x.stride() else x


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor, value: Tensor) -> Tensor:
        return value

    @staticmethod
    def backward(ctx: object, *cotangents: Tensor) -> tuple[Tensor, None]:
        return cotangents[0], None
