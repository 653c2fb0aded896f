import json
import textwrap
from typing import NamedTuple

import pytest
import torch

from jetfold._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs the `jetfold` command in this process."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as refusal:
            status = refusal.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def workload_file(tmp_path):
    def write(source, name="mine"):
        path = tmp_path / f"{name}.py"
        path.write_text("import os, signal, sys, time, torch\n" + textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def measure(command, tmp_path):
    """Runs `bench` briefly, on PyTorch's back ends by default, and gives the saved cells."""

    def run(*arguments, output="results.json"):
        brief = ["--num-iters=1", "--num-threads=1", "--gpu=-1", "--task-filter=jvp"]
        peers = "--backend-filter=autograd,torch.func"
        outcome = command("bench", *brief, peers, "--output", tmp_path / output, *arguments)
        assert outcome.status == 0, outcome.err
        return json.loads((tmp_path / output).read_text())["cells"]

    return run


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
