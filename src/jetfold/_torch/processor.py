"""What this machine's processor is."""

import platform
from typing import NamedTuple

import torch


class Processor(NamedTuple):
    name: str
    features: tuple[str, ...]
    """Two machines with the same name and features can run each other's native code."""


def processor() -> Processor:
    """Where PyTorch's release cannot list the features, the host's name stands for them."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return Processor(platform.processor() or platform.machine(), (platform.node(),))
    facts = torch.cpu.get_capabilities()
    features = sorted(name for name, present in facts.items() if present is True)
    return Processor(facts.get("cpu_name") or platform.machine(), (platform.machine(), *features))
