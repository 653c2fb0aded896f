"""The examples run for a few steps, alike with every implementation, on sound references."""

import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jetfold

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT_RUNS = {
    "burgers": ["--points=64", "--adam-steps=3", "--steps=5"],
    "kovasznay": ["--points=32", "--steps=3"],
    "force_field": ["--clusters=16", "--steps=5", "--md-steps=5"],
    "helium": ["--walkers=64", "--steps=4", "--measurements=2"],
}


@pytest.fixture(autouse=True)
def restore_default_dtype():
    dtype = torch.get_default_dtype()
    yield
    torch.set_default_dtype(dtype)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run an example briefly in this process, check its plot, and return its result."""

    def run_example(name, *flags):
        plot = tmp_path / "plot.png"
        plot.unlink(missing_ok=True)
        monkeypatch.setattr(sys, "argv", [name, *SHORT_RUNS[name], f"--output={plot}", *flags])
        load(name)["main"]()
        assert plot.read_bytes().startswith(b"\x89PNG")
        return result(capsys.readouterr().out)

    return run_example


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def result(output):
    """The numbers on the one line that gives the final errors, or the energy and its error bar."""
    assert re.search(r"^time: [\d.]+ s", output, re.MULTILINE)
    (line,) = re.findall(r"^(?:relative L2 error|energy): (.*)", output, re.MULTILINE)
    numbers = [float(number) for number in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", line)]
    assert numbers, line
    return numbers


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_the_seed_decides_the_result(run, name):
    first, again, other = (run(name, "--impl=torch.func", f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "eager") for name in SHORT_RUNS),
        ("burgers", "jit"),
        *(pytest.param(name, "jit", marks=pytest.mark.slow) for name in ("kovasznay", "helium")),
    ],
)
def test_jetfold_trains_as_torch_func_does(run, name, mode):
    flags = ["--jit"] if mode == "jit" else []
    assert run(name, *flags) == pytest.approx(run(name, "--impl=torch.func"), rel=1e-3)


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_jit_is_refused_with_torch_func(run, capsys, name):
    with pytest.raises(SystemExit):
        run(name, "--impl=torch.func", "--jit")
    assert "--jit needs --impl jetfold" in capsys.readouterr().err


@pytest.mark.slow
def test_kovasznay_trains_on_two_ranks_as_on_one(run, tmp_path):
    plot = tmp_path / "two_ranks.png"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [EXAMPLES / "kovasznay.py", *SHORT_RUNS["kovasznay"]]
    process = subprocess.run(
        [*torchrun, *loopback, *script, f"--output={plot}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    assert "ranks: 2" in process.stdout
    assert plot.exists()
    assert result(process.stdout) == pytest.approx(run("kovasznay", "--method=bfgs"), rel=1e-3)


def test_kovasznay_trains_by_bfgs_as_torch_func_does(run):
    ours, theirs = (
        run("kovasznay", "--method=bfgs", f"--impl={x}") for x in ("jetfold", "torch.func")
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_gauss_newton_solves_kovasznay_flow_in_a_few_steps(run):
    u, v = run("kovasznay", "--points=256", "--steps=25")
    assert u < 1e-4 and v < 1e-3


def test_a_force_fields_dynamics_conserve_energy_to_second_order():
    torch.set_default_dtype(torch.float64)
    example = load("force_field")
    network, cluster = example["Network"](), example["draw_cluster"]()
    kinetic, potential = example["dynamics"](jetfold, network, cluster, 30, "cpu").T
    total = kinetic + potential
    assert (total - total[0]).abs().max() < 1e-4 * kinetic.max()


def test_cole_hopf_solves_burgers_equation():
    torch.set_default_dtype(torch.float64)
    burgers = load("burgers")
    exact = burgers["cole_hopf"]
    x = torch.tensor([-1.0, -0.6, -0.01, 0.002, 0.3, 1.0])
    points = torch.cartesian_prod(x, torch.tensor([0.05, 0.4, 0.99]))
    assert burgers["residuals"](torch.func, exact, points).abs().max() < 1e-9
    assert exact(points[points[:, 0].abs() == 1]).abs().max() < 1e-12
    torch.testing.assert_close(exact(torch.stack([x, 0 * x], dim=-1)), -torch.sin(math.pi * x))


def test_kovasznay_loss_vanishes_on_the_closed_form():
    torch.set_default_dtype(torch.float64)
    kovasznay = load("kovasznay")

    def flow(points):
        pressure = (1 - torch.exp(2 * (20 - math.hypot(20, 2 * math.pi)) * points[..., :1])) / 2
        return torch.cat([kovasznay["exact_velocity"](points), pressure], dim=-1)

    points = kovasznay["draw_points"](32, seed=0)
    assert kovasznay["Loss"](torch.func, flow, jit=False)(*points) < 1e-24


def test_helium_energy_of_the_screened_product_state():
    """For ψ = exp(-ζ (r₁ + r₂)) the energy is ζ² - 27ζ / 8: a check on sampling and on H."""
    helium = load("helium")
    zeta = 27 / 16

    def log_psi(positions):
        r1, r2, _ = helium["distances"](positions)
        return -zeta * (r1 + r2)

    torch.manual_seed(0)
    walkers = helium["metropolis"](log_psi, torch.randn(8192, 6), moves=300)
    energies = helium["local_energies"](torch.func, log_psi, walkers)
    assert energies.mean().item() == pytest.approx(zeta**2 - 27 * zeta / 8, abs=0.04)


def test_the_soap_film_converges_at_second_order(tmp_path, monkeypatch, capsys):
    errors, plot = [], tmp_path / "film.png"
    for cells in (12, 24):
        monkeypatch.setattr(sys, "argv", ["soap_film", f"--cells={cells}", f"--output={plot}"])
        load("soap_film")["main"]()
        errors += result(capsys.readouterr().out)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert errors[0] < 1e-2 and 3 < errors[0] / errors[1] < 5
