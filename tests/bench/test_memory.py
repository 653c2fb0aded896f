"""The limits that containers and batch jobs set on memory."""

import psutil
import pytest

from jetfold import _config
from jetfold._bench.memory import available_bytes


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def mount(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(_config, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_config, "_MEMBERSHIP", tmp_path / "membership")
    return mount


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "5000\n", "memory.stat": "anon_thp 1\nanon 2000\n"}),
        (
            "0::/job/step\n",
            {
                "job/step/memory.max": "max\n",
                "job/memory.max": "5000\n",
                "job/memory.stat": "anon 2000\n",
            },
        ),
        (
            "4:memory:/docker/unseen\n1:cpu:/\n0::/\n",
            {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_rss 2000\n"},
        ),
    ],
    ids=["container", "batch job", "version 1"],
)
def test_a_cgroup_bounds_the_memory(cgroups, membership, files):
    cgroups(membership, files)
    assert (_config.physical_memory(), available_bytes()) == (5000, 3000)


def test_without_cgroups_the_memory_is_the_machines(cgroups):
    assert _config.physical_memory() == psutil.virtual_memory().total
