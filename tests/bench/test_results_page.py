"""tools/results.py, with its parts made up or very small."""

import importlib.util
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from jetfold._bench import registry
from jetfold._bench.environment import environment
from jetfold._bench.results import Cell, Results, as_json
from jetfold._bench.workload import Settings
from jetfold._cli import _parser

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


def made_up(flags):
    """What `jetfold bench` saves if each peer takes 2 s and jetfold 1 s."""
    options = _parser().parse_args(["bench", *flags])
    contests = registry.select(
        registry.workloads(),
        model_filter=options.model_filter,
        task_filter=options.task_filter,
        backend_filter=options.backend_filter,
        slow=options.run_slow_tasks,
        backward=options.backward,
        jit=options.jit,
    )
    cells = [
        Cell(c.workload.name, c.task, b, samples=[1.0 if "jetfold" in b else 2.0], first_call=9.0)
        for c in contests
        for b in c.backends
    ]
    return Results(environment("cpu"), Settings(), cells)


@pytest.fixture
def measured(tool, monkeypatch):
    """The parts that the tool has run, in order."""
    parts, run = [], subprocess.run

    def bench(command, **options):
        if command[1:4] != ["-m", "jetfold", "bench"]:
            return run(command, **options)
        path = Path(command[-1])
        path.write_text(as_json(made_up(command[4:])))
        parts.append(path.stem)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", bench)
    return parts


def change(tool, part, **members):
    path = tool.part_file(tool.source_commit(), part)
    path.write_text(json.dumps(json.loads(path.read_text()) | members))


def test_the_page_has_every_row_once_and_names_its_commit(tool, measured):
    tool.main([])
    page = (tool.ROOT / "docs" / "results.md").read_text()
    cells = [c for flags in tool.all_parts().values() for c in made_up(shlex.split(flags)).cells]
    assert len({(c.model, c.task, c.backend) for c in cells}) == len(cells)
    assert {page.count(f"| {c.model} | {c.task} |") for c in cells} == {1}
    assert f"`{tool.git('rev-parse', 'HEAD')[:7]}`" in page
    assert page.count("geometric mean is 2.00x") == len(tool.SECTIONS) + 2
    assert (tool.ROOT / "docs" / "operators.png").read_bytes().startswith(b"\x89PNG")


def test_the_whole_suite_is_measured(tool):
    cells = [c for flags in tool.all_parts().values() for c in made_up(shlex.split(flags)).cells]
    assert [cell for cell in made_up([]).cells if cell not in cells] == []


def test_a_run_resumes_with_the_parts_that_did_not_finish(tool, measured):
    tool.main(["--run", "hessian", "sparse"])
    change(tool, "sparse", partial=True)
    with pytest.raises(SystemExit, match=r"not measured for \w+: residuals .* sparse$"):
        tool.main(["--render"])
    assert not any((tool.ROOT / "docs").iterdir())

    commit(tool, "docs/note")
    tool.main([])
    assert measured[2:] == [part for part in tool.all_parts() if part != "hessian"]


def test_a_page_mixes_neither_machines_nor_commits(tool, measured):
    tool.main(["--run", *tool.all_parts()])
    change(tool, "large", environment=environment("cpu") | {"processor": "another"})
    with pytest.raises(SystemExit, match="several machines"):
        tool.main(["--render"])

    commit(tool, "src/second")
    with pytest.raises(SystemExit, match="not measured"):
        tool.main(["--render"])
    (tool.ROOT / "src" / "third").touch()
    with pytest.raises(SystemExit, match="not committed"):
        tool.main([])
