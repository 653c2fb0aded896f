"""The examples take `--device`."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
RUNS = [
    "burgers --points=32 --adam-steps=2 --steps=2",
    "helium --walkers=16 --steps=2 --measurements=2",
    "kovasznay --points=32 --steps=2 --method=bfgs",
    "kovasznay --points=32 --steps=2",
]


@pytest.mark.parametrize("run", RUNS)
def test_an_example_runs_on_the_device(run, device, tmp_path, monkeypatch):
    name, *flags = run.split()
    plot, dtype = tmp_path / "plot.png", torch.get_default_dtype()
    monkeypatch.setattr(sys, "argv", [name, *flags, f"--device={device}", f"--output={plot}"])
    torch.set_default_device(None)  # or a tensor that the example forgot to move would not show
    try:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    finally:
        torch.set_default_device(device)
        torch.set_default_dtype(dtype)
    assert plot.read_bytes().startswith(b"\x89PNG")
