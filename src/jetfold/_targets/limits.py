"""How much memory a program may take."""

import functools

import torch

from jetfold._config import config, physical_memory
from jetfold._graph import Node, Nodes


@functools.cache
def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return physical_memory() if device.type == "cpu" else 1 << 63


def device_of(nodes: Nodes) -> torch.device:
    """Where a graph's work is: a program for an accelerator may hold scalars on the CPU."""
    return next((x.device for x in nodes if x.device.type != "cpu"), torch.device("cpu"))


def budget_on(device: torch.device) -> int:
    """The default budget follows the host's memory, so an accelerator's own also bounds it."""
    if device.type == "cpu":
        return config.memory_budget
    return min(config.memory_budget, _capacity(device) // 2)


def refuse_if_too_large(node: Node, size: float) -> None:
    if size > (1 << 30) and size > (capacity := _capacity(node.device)):
        raise torch.OutOfMemoryError(
            f"a tensor in this transform needs {size / 1e9:,.1f} GB, and the {node.device} has "
            f"{capacity / 1e9:,.1f} GB of memory. Ask for less of it: jetfold.hvp, jvp or vjp give "
            "its product with a vector, and jetfold.laplacian or hessian_diagonal its diagonal."
        )
