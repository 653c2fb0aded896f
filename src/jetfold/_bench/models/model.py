"""A model as the tasks see it: a scalar function, and the tensors to differentiate it at."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

Model: TypeAlias = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def of_parameters(module: nn.Module, loss: Callable[[], Tensor]) -> Model:
    """`loss`, which calls `module`, as a function of all the module's parameters.

    As in PyTorch's benchmark, each call attaches its arguments to the module and leaves them there,
    so traced tensors outlive the call.
    """
    slots = [
        (owner, name)
        for owner in module.modules()
        for name, _ in owner.named_parameters(recurse=False)
    ]
    values = tuple(getattr(owner, name).detach() for owner, name in slots)
    for owner, name in slots:
        delattr(owner, name)

    def function(*parameters: Tensor) -> Tensor:
        for (owner, name), parameter in zip(slots, parameters, strict=True):
            setattr(owner, name, parameter)
        return loss()

    return function, values
