"""What a device's work costs, how much memory it may take, and which kernels suit it."""

import dataclasses
import functools

import torch

from jetfold._targets import cpu, cuda
from jetfold._targets.target import Target

__all__ = ["Target", "target_of"]


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return cpu.target()
    if device.type == "cuda":
        return cuda.target(device)
    # Of any other device we know only that the CPU's own kernels do not run there. It gets the only
    # costs that were measured, and the host's budget.
    gpu = cuda.target(device)
    return dataclasses.replace(
        gpu,
        name=device.type,
        costs=cpu.COSTS,
        kernels=gpu.kernels._replace(float64=False, chosen_attention=(), fused_recurrent=False),
        capacity=lambda: 1 << 63,
        room=None,
    )
