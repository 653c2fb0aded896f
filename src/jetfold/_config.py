"""The settings that users may change."""

import contextlib
import os

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def physical_memory() -> int:
    """The machine's memory, or the share of it that a container is held to."""
    try:
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        size = 32 << 30  # the system does not say
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path) as limit:  # or it reads "max"
            size = min(size, int(limit.read()))
    return size


class Config:
    """Settings for the whole process. A change takes effect at the next call.

    `memory_budget` bounds, in bytes, the temporaries of a call and what it keeps for a backward
    pass; above it, work is tiled or recomputed. `cache_size` is the number of programs kept.
    """

    __slots__ = ("cache_size", "memory_budget")
    memory_budget: int
    cache_size: int

    def __init__(self) -> None:
        self.memory_budget = physical_memory() // 3
        self.cache_size = 128

    def __setattr__(self, name: str, value: float) -> None:
        if name in self.__slots__:
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"config.{name} must be a number, not {value!r}")
            if not value >= 0:
                raise ValueError(f"config.{name} must not be negative, but is {value}")
            value = int(min(value, 1 << 62))
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Config(memory_budget={self.memory_budget}, cache_size={self.cache_size})"


config = Config()
