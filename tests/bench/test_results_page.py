"""tools/results.py, with its rows made up."""

import importlib.util
import json
import time
from pathlib import Path

import pytest

from jetfold._bench import registry
from jetfold._bench.results import FAILED, Cell
from jetfold._bench.runner import Runner

pytest.importorskip("matplotlib")

TOOL = Path(__file__).parents[2] / "tools" / "results.py"


@pytest.fixture
def tool(tmp_path):
    """The tool, at work in a repository of its own."""
    spec = importlib.util.spec_from_file_location("results_tool", TOOL)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROOT = tmp_path
    for folder in ("src", "docs"):
        (tmp_path / folder).mkdir()
    module.git("init", "-q")
    commit(module, "src/first")
    return module


def commit(tool, name):
    (tool.ROOT / name).touch()
    tool.git("add", name)
    settings = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    tool.git(*settings, "commit", "-qm", name)


def made_up(contest):
    """The cells of a row in which each peer takes 2 s and jetfold 1 s."""
    row = contest.workload.name, contest.task
    return [
        Cell(*row, backend, samples=[1.0 if "jetfold" in backend else 2.0], first_call=9.0)
        for backend in contest.backends
    ]


@pytest.fixture
def measured(monkeypatch):
    """The rows that the tool has run, in order."""
    names = []

    def run(runner, contest):
        names.append(f"{contest.workload.name} {contest.task}")
        return made_up(contest)

    monkeypatch.setattr(Runner, "run", run)
    return names


def all_rows(tool):
    return tool.rows_of(tool.all_parts().values())


def page_of(tool):
    return (tool.ROOT / "docs" / "results.md").read_text()


def test_the_page_has_every_row_once_and_names_its_commit(tool, measured):
    tool.main([])
    page = page_of(tool)
    assert measured == [row.name for row in all_rows(tool)]
    assert len(set(measured)) == len(measured)
    assert {page.count(f"| {name.replace(' ', ' | ')} |") for name in measured} == {1}
    assert f"`{tool.git('rev-parse', 'HEAD')[:7]}`" in page
    assert page.count("geometric mean is 2.00x") == page.count("geometric mean is") > 5
    assert "Not measured" not in page
    assert (tool.ROOT / "docs" / "operators.png").read_bytes().startswith(b"\x89PNG")


def test_every_model_of_the_suite_and_every_family_is_measured(tool, monkeypatch):
    shown = [row.contest.workload for row in all_rows(tool)]
    assert all(row.contest.workload in shown for row in tool.rows_of([""]))
    monkeypatch.setattr(tool, "SECTIONS", tool.SECTIONS[:1])
    families = {row.contest.workload.family for row in all_rows(tool)}
    assert families == {w.family for w in shown} == {w.family for w in registry.BUILT_IN}


def test_a_run_that_is_out_of_time_writes_its_rows_and_the_next_adds_the_rest(
    tool, measured, monkeypatch
):
    first, second, *rest = [row.name for row in all_rows(tool)]
    tool.measure(tool.source_commit(), all_rows(tool)[:1])
    with monkeypatch.context() as slow:
        slow.setattr(Runner, "run", lambda *_: time.sleep(600))
        tool.main(["--minutes", "0.001"])
    assert f"| {first.replace(' ', ' | ')} |" in page_of(tool)
    assert f"Not measured: `{second}`" in page_of(tool)

    commit(tool, "docs/note")
    tool.main([])
    assert measured == [first, second, *rest]


def test_a_row_that_fails_costs_no_other(tool, monkeypatch, capsys):
    first = all_rows(tool)[0].contest

    def run(runner, contest):
        if contest != first:
            return made_up(contest)
        return [Cell(c.model, c.task, c.backend, FAILED, "stopped") for c in made_up(contest)]

    monkeypatch.setattr(Runner, "run", run)
    tool.main([])
    assert f"| {first.workload.name} | {first.task} | failed |" in page_of(tool)
    assert "Not measured" not in page_of(tool)
    assert f"{first.task} jetfold: failed: stopped" in capsys.readouterr().out


def test_a_page_mixes_neither_machines_nor_commits(tool, measured):
    tool.main(["--run", "hessian", "sparse"])
    path = all_rows(tool)[0].file(tool.source_commit())
    saved = json.loads(path.read_text())
    saved["environment"]["processor"] = "another"
    path.write_text(json.dumps(saved))
    with pytest.raises(SystemExit, match="several machines"):
        tool.main(["--render"])

    commit(tool, "src/second")
    with pytest.raises(SystemExit, match="Nothing is measured"):
        tool.main(["--render"])
    assert not any((tool.ROOT / "docs").iterdir())
    (tool.ROOT / "src" / "third").touch()
    with pytest.raises(SystemExit, match="not committed"):
        tool.main([])
