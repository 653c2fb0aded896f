"""How much memory this process has used, and how much the machine has left."""

import contextlib
import sys
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def _field(path: Path | str, name: str) -> int | None:
    """The number after `name` in one of Linux's status files, if there is such a file."""
    with contextlib.suppress(OSError), open(path) as lines:
        for line in lines:
            if line.startswith(name):
                return int(line.split()[1])
    return None


def _container_headroom() -> int | None:
    for limit, statistics, used in (
        ("memory.max", "memory.stat", "anon "),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss "),
    ):
        with contextlib.suppress(OSError, ValueError):  # "max" means that there is no limit
            return int((_CGROUP / limit).read_text()) - (_field(_CGROUP / statistics, used) or 0)
    return None


def available_bytes() -> int | None:
    """What can still be allocated, on the machine and in this container. None if unknown."""
    kilobytes = _field("/proc/meminfo", "MemAvailable:")
    if kilobytes is None:
        return None
    headroom = _container_headroom()
    return 1024 * kilobytes if headroom is None else min(1024 * kilobytes, headroom)


def total_bytes() -> int | None:
    kilobytes = _field("/proc/meminfo", "MemTotal:")
    return None if kilobytes is None else 1024 * kilobytes


def _peak_resident_bytes() -> int | None:
    # Linux's ru_maxrss starts at the parent's peak, so it serves only where there is no VmHWM.
    kilobytes = _field("/proc/self/status", "VmHWM:")
    if kilobytes is not None:
        return 1024 * kilobytes
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


class PeakMeter:
    """The most memory that this process has held on a device, beyond what it held at the start."""

    def __init__(self, device: str) -> None:
        self.device = device
        if device == "cpu":
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        else:
            torch.cuda.reset_peak_memory_stats(device)
        self.start = self._peak()

    def _peak(self) -> int | None:
        if self.device == "cpu":
            return _peak_resident_bytes()
        return torch.cuda.max_memory_allocated(self.device)

    def read(self) -> int | None:
        peak = self._peak()
        return None if peak is None or self.start is None else max(peak - self.start, 0)
