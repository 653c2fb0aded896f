"""The versions and the hardware that a run's figures belong to."""

import contextlib
import datetime
import importlib.metadata
import os
import platform

import torch

from jetfold import _torch
from jetfold._bench.results import Environment
from jetfold._config import physical_memory


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def environment(device: str) -> Environment:
    versions = {"python": platform.python_version()}
    for package in ("jetfold", "torch", "numpy", "scipy", "jax", "folx"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _torch.processor().name,
        "cores": usable_cores(),
        "memory_bytes": physical_memory(),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
    }
