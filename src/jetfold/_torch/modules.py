"""The tables in which an `nn.Module` keeps its state."""

from typing import Any

import torch


def module_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Where a module keeps its parameters, buffers, children and plain attributes."""
    return [module._parameters, module._buffers, module._modules, module.__dict__]


def module_hooks(module: torch.nn.Module) -> list[dict[Any, Any]]:
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]
