import gc
import logging
import uuid

import pytest
import torch

import jetfold
from jetfold._backends.inductor import fingerprint, private
from jetfold._graph import pipeline, size

pipeline.verifying = True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_records(monkeypatch):
    """A test finds only the records that it has written itself. Kernels are shared."""
    source = uuid.uuid4().hex
    monkeypatch.setattr(fingerprint, "of_source", lambda: source)


@pytest.fixture
def compilations(caplog):
    """`compilations()` gives the message of each run of Inductor so far."""
    caplog.set_level(logging.INFO, "jetfold.compile")
    wanted = ("jetfold.compile", logging.INFO)
    return lambda: [x.getMessage() for x in caplog.records if (x.name, x.levelno) == wanted]


@pytest.fixture
def without_inductor(monkeypatch):
    """`jit` runs the graph that it would hand to Inductor, one ATen operation at a time."""
    monkeypatch.setattr(private, "inductor_compile", lambda module, *_: module)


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
