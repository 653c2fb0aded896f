import gc
import uuid

import pytest
import torch

import jetfold
from jetfold._backends.inductor import disk_cache
from jetfold._graph import pipeline, size

pipeline.verifying = True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_shelf(monkeypatch, tmp_path_factory):
    """A test finds only the compiled programs that it has kept itself."""
    folder = tmp_path_factory.getbasetemp() / uuid.uuid4().hex
    monkeypatch.setattr(disk_cache, "_path", lambda key: folder / key)
    return folder


@pytest.fixture(autouse=True)
def no_rule_leans_on_a_mapped_length(monkeypatch):
    """A guard keeps results right, but costs tiles and plans, so our own rules must add none."""

    def fail(guard):
        pytest.fail(f"this needs the guard {guard}; a mere choice asks `typical` or `asymptotic`")

    monkeypatch.setattr(size, "_record", fail)


@pytest.fixture
def budget():
    """Set `config.memory_budget` for one test."""
    previous = jetfold.config.memory_budget
    yield lambda size: setattr(jetfold.config, "memory_budget", size)
    jetfold.config.memory_budget = previous


@pytest.fixture
def threads():
    """Set PyTorch's number of threads for one test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """An earlier test's `torch.compile` turns the checks off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


def pytest_collection_finish():
    """The collector would spend a seventh of the run on walking the imported modules."""
    gc.set_threshold(100_000, 10, 10)
