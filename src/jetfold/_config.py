"""The settings that users may change."""

import os


def physical_memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return 32 << 30  # the system does not say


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
