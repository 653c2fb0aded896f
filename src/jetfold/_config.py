"""The settings that users may change, and the size of memory that their defaults follow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By the controller's name, which is empty in version 2 of cgroups: the file that holds the limit,
# and the entry of `memory.stat` for the memory that the kernel cannot reclaim.
_CGROUP_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def memory_limits() -> Iterator[tuple[int, int]]:
    """The limit and the bytes in use of each cgroup that holds this process, which psutil omits.

    A container's limit is at the root of what it sees, and a batch job's is on a group above the
    process's own, so all the groups between the two count.
    """
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_NAMES:
            continue
        limit_file, in_use = _CGROUP_NAMES[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUPS / controller / group
            with contextlib.suppress(OSError, ValueError):  # no such group, or its limit is "max"
                limit = int((folder / limit_file).read_text())
                yield limit, _statistic(folder / "memory.stat", in_use)


def _statistic(path: Path, name: str) -> int:
    """Zero if it is not listed: some sandboxes give a limit and no statistics."""
    words = path.read_text().split() if path.exists() else []
    return int(words[words.index(name) + 1]) if name in words else 0


def physical_memory() -> int:
    """The machine's memory, or the share of it that a container or a batch job is held to."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in memory_limits())])


DEFAULT_BUDGET = physical_memory() // 3


class Config:
    """Settings for the whole process. A change takes effect at the next call.

    `memory_budget` bounds, in bytes, the temporaries of a call and what it keeps for a backward
    pass; above it, work is tiled or recomputed. `cache_size` is the number of programs kept.
    Without `check_finite`, no plan is checked for NaN or rests on a tensor's values, so that a step
    on a GPU never waits for the host.
    """

    __slots__ = ("cache_size", "check_finite", "memory_budget")
    memory_budget: int
    cache_size: int
    check_finite: bool

    def __init__(self) -> None:
        self.memory_budget = DEFAULT_BUDGET
        self.cache_size = 128
        self.check_finite = True

    def __setattr__(self, name: str, value: float) -> None:
        if name == "check_finite":
            if not isinstance(value, bool):
                raise TypeError(f"config.check_finite must be True or False, not {value!r}")
        elif name in self.__slots__:
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"config.{name} must be a number, not {value!r}")
            if not value >= 0:
                raise ValueError(f"config.{name} must not be negative, but is {value}")
            value = int(min(value, 1 << 62))
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return (
            f"Config(memory_budget={self.memory_budget}, cache_size={self.cache_size}, "
            f"check_finite={self.check_finite})"
        )


config = Config()
