"""Whole runs, on small workload files and PyTorch's back ends."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from jetfold._bench import contender, registry
from jetfold._bench.runner import Runner
from jetfold._bench.workload import Settings

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and POSIX signals")

DROPOUT = """
def workload(device):
    data = torch.randn(50, 4, device=device)
    def loss(w):
        return torch.nn.functional.dropout(data @ w, 0.5).tanh().sum()
    return loss, (torch.randn(4, 3, device=device),)
"""


def on_one_back_end(statement, backend="autograd"):
    """In the task jvp, only autograd's arguments require gradients."""
    return f"""
def workload(device):
    def loss(x):
        y = x.sin().sum()
        if x.requires_grad == {backend == "autograd"}:
            {statement}
        return y
    return loss, (torch.rand(3),)
"""


def test_back_ends_share_weights_data_and_draws(measure, workload_file, tmp_path):
    table = tmp_path / "results.md"
    cells = measure(workload_file(DROPOUT), "--num-iters=2", "--output", table)
    assert [(c["model"], c["backend"], c["status"], len(c["samples"])) for c in cells] == [
        ("mine", "autograd", "ok", 2),
        ("mine", "torch.func", "ok", 2),
    ]
    assert cells[1]["relative_error"] < 1e-4

    header, rule, *rows = table.read_text().splitlines()
    assert (header, rule) == ("| model | task | mean | var |", "| -- | -- | -- | -- |")
    for row, cell, task in zip(rows, cells, ["jvp", "functorch jvp"], strict=True):
        first, second = cell["samples"]
        _, name, label, mean, variance, _ = (text.strip() for text in row.split("|"))
        assert (name, label) == ("mine", task)
        assert float(mean) == pytest.approx((first + second) / 2)
        assert float(variance) == pytest.approx((first - second) ** 2 / 2)


def test_a_cell_that_passes_its_time_limit_fails_alone(workload_file):
    files = (workload_file(on_one_back_end("time.sleep(600)")),)
    known = registry.workloads(files)
    (contest,) = registry.select(known, task_filter="jvp", backend_filter="autograd,torch.func")
    slow, other = Runner(Settings(num_iters=1), print, files, time_limit=5).run(contest)
    assert (slow.status, slow.reason) == ("failed", "stopped after 5 s")
    assert (other.status, len(other.samples)) == ("ok", 1)


def test_back_ends_take_turns(measure, workload_file, tmp_path):
    log = tmp_path / "log"
    source = f"""
    def workload(device):
        def loss(x):
            with open({str(log)!r}, "a") as file:
                file.write("a" if x.requires_grad else "f")
            time.sleep(0.1)  # one call fills a sample
            return x.sin().sum()
        return loss, torch.rand(3)
    """
    measure(workload_file(source), "--num-iters=2")
    assert log.read_text() == "af" * 3


@linux_only
@pytest.mark.parametrize(
    ("statement", "status", "reason"),
    [
        ("raise ValueError('no good')", "failed", "ValueError: no good"),
        ("y = y[None]", "failed", "no dimensions"),
        ("os._exit(7)", "failed", "status 7"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "failed", "signal 15"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "out of memory", "SIGKILL"),
        ("torch.empty(2**55)", "out of memory", "allocate"),
    ],
)
def test_a_failure_stays_in_its_cell(measure, workload_file, statement, status, reason):
    broken, sound = measure(workload_file(on_one_back_end(statement)))
    assert (broken["status"], broken["samples"], sound["status"]) == (status, [], "ok")
    assert reason in broken["reason"]


def test_a_worker_is_stopped_before_the_machine_runs_out(measure, workload_file, monkeypatch):
    monkeypatch.setattr(contender, "available_bytes", lambda: 10**6)
    path = workload_file(on_one_back_end("time.sleep(60)"))
    (cell,) = measure(path, "--backend-filter=autograd")
    assert cell["status"] == "out of memory"
    assert "1 MB left" in cell["reason"]


@linux_only
def test_a_hessian_that_cannot_fit_is_not_begun(measure, workload_file):
    path = workload_file("def workload(device): return torch.sum, torch.rand(10**7)")
    cells = measure(path, "--run-slow-tasks", "--task-filter=hessian")
    assert [cell["status"] for cell in cells] == ["out of memory"] * 2


@pytest.mark.parametrize(
    ("statement", "status", "reason"),
    [
        ("y = 2 * y", "mismatch", "differs from autograd by 1.0e+00"),
        ("y = y * torch.nan", "mismatch", "not finite"),
        ("y = 1.01 * y", "mismatch", "and by 1.0e-02 in float64"),
        ("y = y * (1 + 1e5 * torch.finfo(x.dtype).eps)", "ok", "which is rounding"),
    ],
)
def test_only_rounding_excuses_a_difference(measure, workload_file, statement, status, reason):
    first, second = measure(workload_file(on_one_back_end(statement, "torch.func")))
    assert (first["status"], second["status"]) == ("ok", status)
    assert reason in second["reason"]


@linux_only
def test_peak_memory_is_each_cells_own(measure, workload_file):
    source = "torch.ones(75_000_000)  # set-up does not count\n"
    greedy, modest = measure(workload_file(source + on_one_back_end("torch.ones(50_000_000)")))
    assert 200e6 <= greedy["peak_bytes"] < 280e6
    assert modest["peak_bytes"] < 100e6


def test_a_planted_copy_is_named(measure, command, workload_file, tmp_path):
    source = """
    def workload(device):
        data = torch.rand(300, 300)
        def loss(x):
            y = data
            for _ in range({}):
                y = y.t().contiguous()
            return (x * y).sum()
        return loss, torch.rand(300)
    """
    counts = []
    for name, copies in (("before", 2), ("after", 42)):
        path = workload_file(source.format(copies))
        flags = ("--backend-filter=autograd", "--trace", tmp_path / name)
        (cell,) = measure(path, *flags, output=f"{name}.json")
        counts.append(cell["kernels"]["aten::copy_"]["calls"])
    assert counts[1] - counts[0] == 40

    files = ("--before", tmp_path / "before.json", "--after", tmp_path / "after.json")
    out = command("compare", *files).out
    assert f"{counts[0]} → {counts[1]} calls" in out.partition("`aten::copy_`")[2].split(";")[0]
    trace = json.loads((tmp_path / "after" / "mine-jvp-autograd.json").read_text())
    assert any(event.get("name") == "aten::copy_" for event in trace["traceEvents"])


def test_plot(measure, workload_file, tmp_path):
    pytest.importorskip("matplotlib")
    measure(workload_file(DROPOUT), "--plot", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert all(text in picture for text in ("mine jvp", "autograd", "torch.func"))


@linux_only
def test_ctrl_c_keeps_the_finished_cells_and_leaves_no_worker(workload_file, tmp_path):
    marker, output = tmp_path / "pid", tmp_path / "results.json"
    stall = f"os.symlink(str(os.getpid()), {str(marker)!r}); time.sleep(60)"
    files = [workload_file(DROPOUT, "quick"), workload_file(on_one_back_end(stall), "slow")]
    flags = ["--num-iters=1", "--task-filter=jvp", "--backend-filter=autograd", "--gpu=-1"]
    arguments = [sys.executable, "-m", "jetfold", "bench", *files, *flags, "--output", output]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    ) as process:
        while not marker.is_symlink() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1]

    assert process.returncode == 130
    assert "[2/2] slow jvp" in errors
    assert "Traceback" not in errors
    saved = json.loads(output.read_text())
    assert (saved["partial"], [cell["model"] for cell in saved["cells"]]) == (True, ["quick"])
    assert not os.path.exists(f"/proc/{os.readlink(marker)}")
