"""How much memory this process has used, and how much the machine has left."""

import contextlib
import re
import sys
from pathlib import Path

import psutil
import torch

from jetfold._config import memory_limits

_STATUS = Path("/proc/self/status")


def available_bytes() -> int:
    """What can still be allocated, on the machine and in this container."""
    headrooms = [limit - used for limit, used in memory_limits()]
    return min([psutil.virtual_memory().available, *headrooms])


def _peak_resident_bytes() -> int:
    """psutil gives the peak only on Windows."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        # Linux's ru_maxrss starts at the parent's peak, so it serves only where there is no VmHWM.
        if _STATUS.exists() and (found := re.search(rb"VmHWM:\s*(\d+)", _STATUS.read_bytes())):
            return 1024 * int(found[1])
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

    def _peak(self) -> int:
        if self.device == "cpu":
            return _peak_resident_bytes()
        return torch.cuda.max_memory_allocated(self.device)

    def read(self) -> int:
        return max(self._peak() - self.start, 0)
