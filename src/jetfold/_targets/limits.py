"""How much memory a program may take."""

import torch

from jetfold._config import DEFAULT_BUDGET, config
from jetfold._graph import Node, Nodes
from jetfold._targets import target_of


def device_of(nodes: Nodes) -> torch.device:
    """Where a graph's work is: a program for an accelerator may hold scalars on the CPU."""
    return next((x.device for x in nodes if x.device.type != "cpu"), torch.device("cpu"))


def budget_on(device: torch.device) -> int:
    """The default budget follows the host's memory, so it says nothing about a device's own."""
    budget, room = config.memory_budget, target_of(device).room
    if room is None:
        return budget
    return room() if budget == DEFAULT_BUDGET else min(budget, room())


def refuse_if_too_large(node: Node, size: float) -> None:
    if size > (1 << 30) and size > (capacity := target_of(node.device).capacity()):
        raise torch.OutOfMemoryError(
            f"a tensor in this transform needs {size / 1e9:,.1f} GB, and the {node.device} has "
            f"{capacity / 1e9:,.1f} GB of memory. Ask for less of it: jetfold.hvp, jvp or vjp give "
            "its product with a vector, and jetfold.laplacian or hessian_diagonal its diagonal."
        )
