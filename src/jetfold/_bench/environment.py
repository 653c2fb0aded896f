"""The versions and the hardware that a run's figures belong to."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
from typing import Any

import torch

from jetfold._bench.memory import total_bytes


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def environment(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("jetfold", "torch", "numpy", "scipy", "jax", "folx"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": usable_cores(),
        "memory_bytes": total_bytes(),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
    }
