"""Neither command destroys a file that it did not mean to replace."""

import json
import os
import shutil
from pathlib import Path

import pytest

from jetfold._bench import reading
from jetfold._bench.outputs import write_atomically
from jetfold._bench.results import FAILED, Cell
from jetfold._bench.runner import Runner

RESULTS = Path(__file__).parent / "data" / "results_v1.json"
OUTPUTS = ("--output", "run.json", "--output", "run.md")
WORKLOAD = "def workload(device): ..."

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def earlier(*names):
    for name in names:
        shutil.copyfile(RESULTS, name)
    return files()


@pytest.fixture
def bench(command, monkeypatch):
    """Runs three tasks. Each ends as its step says: with a time, failed, or as a function does."""

    def run(steps, *flags):
        remaining = iter(steps)

        def finish(self, contest):
            step = next(remaining)
            step = step() if callable(step) else step
            outcome = {"status": FAILED} if step == FAILED else {"samples": [step]}
            return [Cell(contest.workload.name, contest.task, "jetfold", **outcome)]

        monkeypatch.setattr(Runner, "run", finish)
        return command("bench", "--model-filter=multiheadattn", *flags)

    return run


def interrupt(*_):
    raise KeyboardInterrupt


def state(name):
    run = reading.read(Path(name))
    return run.partial, [timing.mean for timing in run.timings.values() if not timing.failure]


def test_a_finished_run_replaces_the_earlier_one_and_leaves_nothing_else(bench):
    earlier("run.json", "run.md")
    assert bench([FAILED, 2.0, 3.0], *OUTPUTS).status == 0
    assert {name: state(name) for name in files()} == dict.fromkeys(OUTPUTS[1::2], (False, [2, 3]))


def test_a_run_that_measures_nothing_keeps_the_earlier_files(bench):
    pytest.importorskip("matplotlib")
    before = earlier("run.json", "run.md", "run.png")
    status, _, err = bench([FAILED] * 3, *OUTPUTS, "--plot", "run.png")
    assert (status, files()) == (1, before)
    assert all(f"{name} still holds the earlier run" in err for name in before)


@pytest.mark.parametrize("is_there_but_empty", [False, True])
def test_failures_are_saved_where_they_replace_nothing(bench, is_there_but_empty):
    if is_there_but_empty:
        Path("run.json").touch()
    assert bench([FAILED] * 3, "--output", "run.json").status == 0
    assert [cell["status"] for cell in json.loads(files()["run.json"])["cells"]] == [FAILED] * 3
    assert state("run.json") == (False, [])


def test_an_interrupted_run_is_marked_as_partial(bench):
    assert bench([1.0, interrupt], *OUTPUTS).status == 130
    assert {name: state(name) for name in files()} == dict.fromkeys(OUTPUTS[1::2], (True, [1]))


def test_interrupted_runs_lose_no_earlier_one(bench):
    before = earlier("run.json", "run.md")
    assert "are in run.partial.json" in bench([1.0, 2.0, interrupt], *OUTPUTS).err
    bench([3.0, interrupt], *OUTPUTS)
    bench([interrupt], *OUTPUTS)
    assert before.items() <= files().items()
    assert {name: state(name) for name in files().keys() - before.keys()} == {
        f"run.{mark}.{suffix}": (True, means)
        for mark, means in [("partial", [1, 2]), ("partial-2", [3])]
        for suffix in ("json", "md")
    }


def test_a_run_that_is_killed_has_saved_what_it_finished(bench):
    before, seen = earlier("run.json"), []

    def look():
        seen.append((before.items() <= files().items(), state("run.partial.json")))
        return 2.0

    bench([1.0, look, look], "--output", "run.json")
    assert seen == [(True, (True, [1])), (True, (True, [1, 2]))]


@pytest.mark.parametrize("flags", [("--output", "run.json"), ("--plot", "run.png")])
def test_an_interrupted_write_leaves_the_old_file(bench, monkeypatch, flags):
    pytest.importorskip("matplotlib")
    before = earlier(flags[1])
    monkeypatch.setattr(os, "fsync", interrupt)
    assert bench([1.0] * 3, *flags).status == 130
    assert files() == before


@posix_only
def test_a_file_keeps_its_mode_and_a_link_its_target():
    earlier("private.json")
    os.chmod("private.json", 0o600)
    os.symlink("private.json", "latest.json")
    write_atomically(Path("latest.json"), b"new")
    assert (os.stat("private.json").st_mode & 0o777, files()["private.json"]) == (0o600, b"new")


@posix_only
def test_a_pipe_gets_the_run_once(bench):
    source, sink = os.pipe()
    bench([1.0, 2.0, 3.0], "--output", f"/dev/fd/{sink}")
    os.close(sink)
    with open(source) as pipe:
        assert len(pipe.readlines()) == 2 + 3


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--output=out.json", "out.json"),
        ("--plot=out.png", "out.png"),
        ("--trace=.", "multiheadattn-vjp-jetfold.json"),
    ],
)
def test_bench_refuses_an_output_that_is_a_workload(bench, workload_file, link, flags, name):
    pytest.importorskip("matplotlib")
    link(workload_file(WORKLOAD), name)
    before = files()
    status, _, err = bench([], "mine.py", flags)
    assert (status, files()) == (2, before)
    assert "would overwrite the input mine.py" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("mine.py --output mine.py", "would overwrite the input"),
        ("--output mine.py", "names a Python file"),
        ("--output run.svg --plot run.svg", "would overwrite the output"),
    ],
)
def test_bench_refuses_a_slip_in_an_outputs_name(bench, workload_file, flags, message):
    pytest.importorskip("matplotlib")
    workload_file(WORKLOAD)
    before = files()
    status, _, err = bench([], *flags.split())
    assert (status, files()) == (2, before)
    assert message in err


@posix_only
@pytest.mark.parametrize("name", ["before.txt", "folder/../after.txt", "soft", "hard", "third"])
def test_a_report_replaces_no_results(command, name):
    earlier("before.txt", "after.txt", "third")
    os.mkdir("folder")
    os.symlink("before.txt", "soft")
    os.link("after.txt", "hard")
    before = files()
    status, _, err = command("compare", "--output", name)
    assert (status, files()) == (2, before)
    assert "another name" in err


def test_a_report_replaces_an_earlier_report(command):
    earlier("before.txt", "after.txt")
    assert [command("compare", "--output", "report.md").status for _ in range(2)] == [0, 0]
