import gc
import importlib.util
import logging
import os
import uuid
from pathlib import Path

import pytest
import torch

import jetfold
from jetfold._backends.inductor import fingerprint, private
from jetfold._backends.scalars.kernel import Kernel
from jetfold._graph import pipeline, size

pipeline.verifying = True
os.environ["DDE_BACKEND"] = "pytorch"  # or DeepXDE would choose one, and save its choice

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="where tensors are made: cpu, a GPU such as cuda:0, or pretend (see gpu/pretend.py)",
    )


def pytest_configure(config):
    name = config.getoption("device")
    if name == "pretend":
        from gpu import pretend

        if importlib.util.find_spec("triton"):
            pretend.interpret_triton()
        name = pretend.DEVICE
    if name != "cpu":
        torch.set_default_device(torch.empty(0, device=name).device)


def pytest_ignore_collect(collection_path, config):
    return collection_path in [TESTS / name for name in _left_out(config)] or None


def pytest_collection_modifyitems(config, items):
    listed = _left_out(config)
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name in listed or name.partition("[")[0] in listed:
            item.add_marker(pytest.mark.skip(reason="it is not for this device"))


def _left_out(config):
    """The folders, files and tests that are not for the chosen device."""
    device = config.getoption("device")
    if device == "cpu":
        return {"gpu"}
    files = ["cpu_only.txt", "not_pretend.txt"] if device == "pretend" else ["cpu_only.txt"]
    lines = [line for name in files for line in (TESTS / "gpu" / name).read_text().splitlines()]
    return {line for line in lines if line and not line.startswith("#")}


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
def compiled(monkeypatch):
    """The graphs that `jit` would hand to the compiler. They run uncompiled."""
    graphs = []
    decline = lambda graph, *_: graphs.append(graph)
    monkeypatch.setattr("jetfold._api.jit.compile_with_inductor", decline)
    return graphs


@pytest.fixture
def without_inductor(monkeypatch):
    """`jit` runs the graph that it would hand to Inductor, one ATen operation at a time."""
    monkeypatch.setattr(private, "inductor_compile", lambda module, *_: module)
    monkeypatch.setattr(Kernel, "build", lambda _: False)


@pytest.fixture(autouse=True)
def no_rule_leans_on_a_mapped_length(monkeypatch):
    """A guard keeps results right, but costs tiles and plans, so our own rules must add none."""

    record = size._record

    def fail(guard):
        if size.is_batched(size.Size(guard.terms)):
            pytest.fail(f"this needs the guard {guard}; a choice asks `typical` or `asymptotic`")
        record(guard)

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
