"""`jetfold compare`, and the files that it reads.

The files in `data` must never change. Version 0.1.0 wrote those in `data/released`.
"""

import json
import math
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from jetfold._bench import markdown, reading, report
from jetfold._bench.reading.run import Timing
from jetfold._bench.reading.tables import LARGEST_TABLE
from jetfold._bench.results import Cell, Kernel, Results, as_json, as_table
from jetfold._bench.workload import Settings

VERSION_1 = Path(__file__).parent / "data" / "results_v1.json"
RELEASED = VERSION_1.with_name("released")
HEADER = "| model | task | mean | var |\n| -- | -- | -- | -- |\n"
TABLE = HEADER + "| net | vjp | 0.5 | 1e-06 |\n| net | functorch vjp | 0.25 | nan |\n"


@pytest.fixture
def compare(command, tmp_path):
    def run(before, after, *flags):
        for name, content in (("before", before), ("after", after)):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files = ("--before", tmp_path / "before", "--after", tmp_path / "after")
        return command("compare", *files, *flags)

    return run


def edited(**changes):
    """The stored results, with changes to jetfold's cell."""
    document = json.loads(VERSION_1.read_text())
    document["cells"][2].update(changes)
    return json.dumps(document, indent=1)


def stored_results():
    document = json.loads(VERSION_1.read_text())
    cells = [Cell(**record) for record in document["cells"]]
    cells[2].kernels = {name: Kernel(**kernel) for name, kernel in cells[2].kernels.items()}
    return Results(document["environment"], Settings(**document["settings"]), cells)


def test_version_1_opens():
    plain, failed, ours = reading.read(VERSION_1).timings.values()
    assert plain == Timing("example", "vjp", 1.0, 0.0625, 3)
    assert (failed.task, failed.failure) == ("functorch vjp", "failed: RuntimeError: no storage")
    assert (ours.task, ours.mean, ours.kernels["aten::copy_"]) == ("jetfold vjp", 0.5, (650, 0.05))


@pytest.mark.parametrize("name", ["run.json", "run.md"])
def test_a_released_file_opens_whole(name, command):
    cells = json.loads((RELEASED / "run.json").read_text())["cells"]
    run = reading.read(RELEASED / name)
    assert not run.partial
    assert [(timing.model, timing.task) for timing in run.timings.values()] == [
        (model, task)
        for model in ("net", "Net", "__réseau__", "broken")
        for task in ("jvp", "functorch jvp", "jetfold jvp")
    ]
    for timing, cell in zip(run.timings.values(), cells, strict=True):
        assert (timing.failure is None) == (cell["status"] == "ok")
        if cell["samples"]:
            first, second = cell["samples"]
            assert timing.mean == pytest.approx((first + second) / 2)
            assert timing.variance == pytest.approx((first - second) ** 2 / 2, abs=0, rel=1e-6)

    status, out, err = command(
        "compare", "--before", RELEASED / name, "--after", RELEASED / "run.md"
    )
    assert (status, err) == (0, "")
    assert [markdown.cells(row)[2] for row in out.splitlines()[2:]] == ["1.0"] * 10 + ["None"] * 2


def test_a_released_profile_opens_whole():
    (cell,) = json.loads((RELEASED / "profiled.json").read_text())["cells"]
    (timing,) = reading.read(RELEASED / "profiled.json").timings.values()
    assert {name: kernel._asdict() for name, kernel in timing.kernels.items()} == cell["kernels"]


def test_version_1_is_what_bench_writes():
    assert json.loads(as_json(stored_results())) == json.loads(VERSION_1.read_text())


def test_a_run_reads_the_same_from_its_table_and_its_json(compare):
    text = VERSION_1.read_text()
    assert compare(as_table(stored_results()), text) == compare(text, text)


def test_the_summary_gives_speedups_over_the_fastest_peer_and_the_losses():
    results = stored_results()
    for backend, seconds in [("autograd", 3), ("torch.func", 1), ("jetfold", 8), ("floor", 0.1)]:
        results.cells.append(Cell("example", "jvp", backend, samples=[seconds]))
    text = report.summary(results)
    assert "| example | vjp | 1.00 s, 300 MB | failed | - | 500 ms, 100 MB | 2.00x |" in text
    assert "geometric mean is 0.50x, over 2 of 2 rows" in text
    assert "loses in: example jvp (0.12x)" in text


def test_neither_many_rows_nor_one_model_carry_the_summary():
    cells = [
        Cell(model, f"task{task}", backend, samples=[seconds])
        for model, tasks, gain in [("tiny", 20, 32), ("even", 1, 1), ("fair", 1, 2)]
        for task in range(tasks)
        for backend, seconds in [("autograd", gain), ("jetfold", 1), ("jetfold-jit", 0.5)]
    ]
    assert report.averages(cells, "jetfold") == (
        "For the speedups of `jetfold` the geometric mean is 4.00x, over 22 of 22 rows. "
        "Without its best model, tiny, that is 1.41x, and the median model has 2.00x."
    )


@pytest.mark.parametrize(
    "changes",
    [{"status": "OK"}, {"status": " Ok "}, {"backend": "JETFOLD"}, {"model": "Ｅxample"}],
    ids=str,
)
def test_letter_case_in_a_cell_changes_nothing(compare, changes):
    assert compare(edited(), edited(**changes)) == compare(edited(), edited())


def test_a_failure_in_another_letter_case_is_a_failure(compare):
    status, out, _ = compare(edited(), edited(status="Out Of Memory", reason="killed"))
    assert status == 1
    assert out.endswith("newly fails (out of memory: killed)\n")


def test_pytorchs_back_ends_are_known_in_any_letter_case(compare):
    assert compare(edited(), edited().replace("autograd", "Autograd")) == compare(
        edited(), edited()
    )


@pytest.mark.parametrize("write", [as_json, as_table])
def test_a_partial_run_passes_no_row_that_it_lacks(compare, write):
    results = stored_results()
    results.partial = True
    status, _, err = compare(edited(), write(results))
    assert (status, "the run after is partial" in err) == (0, True)

    del results.cells[1:]
    status, out, err = compare(edited(), write(results))
    assert (status, "| example | vjp | 1.0 |" in out) == (2, True)
    assert "cannot rule out a regression" in err
    assert compare(write(results), edited()).status == 0


def test_a_partial_table_keeps_the_four_cells_that_pytorchs_script_reads():
    results = stored_results()
    rows = as_table(results).splitlines()[2:]
    results.partial = True
    assert as_table(results).splitlines()[2:] == rows


TEXTS = [
    *("a|b", "a\\|b\\", "*a*", "`a`", "__main__", "_a_b_", "<b>a</b>", "[a](b)", "&amp;", "~~a~~"),
    *("=1+1", "-1", "007", "1e5", "nan", "a_b_c", "_private"),
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_name_stays_text(compare, tmp_path, text):
    results = stored_results()
    results.cells = [Cell(text, "vjp", "autograd", samples=[1.0])]
    status, out, _ = compare(as_table(results), as_json(results))
    assert status == 0
    assert [timing.model for timing in reading.read(tmp_path / "before").timings.values()] == [text]

    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(out)
    shown = [[(x.type, x.content) for x in t.children] for t in tokens if t.type == "inline"]
    assert shown[7:10] == [[("text", text)], [("text", "vjp")], [("text", "1.0")]]
    assert not out.splitlines()[2].startswith(("| =", "| -"))


def test_a_reason_stays_on_its_line(compare, tmp_path):
    after = edited(status="failed", reason="one\n# two \x1b[2J <i> \ud800")
    out = compare(edited(), after, "--output", tmp_path / "report.md").out
    assert out.endswith(r"(failed: one # two \\x1b\[2J \<i> \\ud800)" + "\n")


def test_pytorchs_speedup_table(compare, tmp_path):
    before = HEADER + "| a | vjp | 2 | 0.5 |\n| a | jvp | 1 | 0 |\n| b | vjp | 1 | nan |\n"
    after = (
        HEADER + "| c | vjp | 1 | 0 |\n| b | vjp | 1 | 0 |\n| a | vhp | 3 | 0 |\n|a|vjp|0.5|0|\n"
    )
    status, out, err = compare(before, after, "--output", tmp_path / "report.md")
    assert status == 0
    assert out == (tmp_path / "report.md").read_text()
    assert out.splitlines() == [
        "| model | task | speedup | mean (before) | var (before) | mean (after) | var (after) |",
        "| -- | -- | -- | -- | -- | -- | -- |",
        "| a | vjp | 4.0 | 2.0 | 0.5 | 0.5 | 0.0 |",
        "| a | jvp | None | 1.0 | 0.0 | None | None |",
        "| a | vhp | None | None | None | 3.0 | 0.0 |",
        "| b | vjp | 1.0 | 1.0 | nan | 1.0 | 0.0 |",
        "| c | vjp | None | None | None | 1.0 | 0.0 |",
    ]
    assert "1 of the 3 rows before have no counterpart" in err


@pytest.mark.parametrize(
    ("cells", "flags", "status", "finding"),
    [
        ("1.25 | 1e-6", (), 1, "- REGRESSION net vjp: 25% slower\n"),
        ("1.25 | nan", (), 1, "- REGRESSION net vjp: 25% slower\n"),
        ("1.25 | 0.5", (), 0, "- note net vjp: 25% slower, within the noise\n"),
        ("1.25 | 1e-6", ("--threshold", "0.3"), 0, ""),
        ("1.1 | 0", (), 0, ""),
        ("0.1 | 0", (), 0, ""),
        ("nan | nan", (), 1, "- REGRESSION net vjp: newly fails (it has no time)\n"),
    ],
)
def test_what_counts_as_a_regression(compare, cells, flags, status, finding):
    outcome = compare(HEADER + "| net | vjp | 1 | 0 |", f"{HEADER}| net | vjp | {cells} |", *flags)
    assert (outcome.status, outcome.out.partition("\n\n")[2]) == (status, finding)


def test_a_new_failure_is_given_with_its_reason_and_an_old_one_is_let_be(compare):
    status, out, _ = compare(edited(), edited(status="mismatch", reason="differs", samples=[]))
    assert status == 1
    assert out.endswith("|\n\n- REGRESSION example jetfold vjp: newly fails (mismatch: differs)\n")


def test_a_functorch_row_that_pytorch_dropped_is_a_new_failure(compare):
    after = TABLE + "| net | jvp | 1 | 0 |\n"
    status, out, _ = compare(after + "| net | functorch jvp | 1 | 0 |\n", after)
    assert status == 1
    assert "net functorch jvp: newly fails" in out


def test_profiles_name_the_kernels(compare):
    kernels = {
        "aten::mm": {"calls": 40, "seconds": 0.451},
        "aten::copy_": {"calls": 2850, "seconds": 0.14},
    }
    status, out, _ = compare(edited(), edited(samples=[0.59] * 3, kernels=kernels))
    assert status == 1
    assert out.endswith("jetfold vjp: 18% slower; `aten::copy_` +18%, 650 → 2850 calls\n")


def test_runs_under_other_conditions_draw_a_warning(compare):
    status, _, err = compare(edited(), edited().replace('"small"', '"full"'))
    assert status == 0
    assert "differ in size: small before, full after" in err


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", "\r\r\n"),
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.encode("utf-16-le"),
        TABLE.encode("utf-16-be"),
        ("Résultats\n" + TABLE).encode("cp1252"),
        TABLE.upper(),
        TABLE.replace("|\n", "| note |\n"),
        TABLE.replace("var |", "var | résumé"),
        TABLE.replace("| model", "\x1b[1m| model").replace("var |", "var |\x1b[0m"),
        TABLE.replace(" | ", "   |\t").replace("--", ":---:"),
        TABLE.replace(" | ", "\u00a0|\u00a0"),
        TABLE.replace(" | ", "\t").replace("| ", "").replace(" |", ""),
        TABLE.replace("\n| ", "\n").replace(" |\n", "\n"),
        TABLE.replace("net", "`net`").replace("mean", "**mean**"),
        f"# Tuesday | main\n\n```text\n{TABLE}```\n\nRun twice | same result.\n",
        "| var | Task | model | mean | by |\n|1e-6|vjp|net|.5|me|\n|NaN|functorch  vjp|net|.25||",
    ],
)
def test_tables_as_people_save_them(compare, saved):
    assert compare(TABLE, saved) == compare(TABLE, TABLE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_json_as_people_save_it(compare, encoding):
    saved = f"```json\n{edited()}\n```\n".replace("\n", "\r\n").encode(encoding)
    assert compare(edited(), saved) == compare(edited(), edited())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace("0.25", "fast"), "after:4: mean is 'fast', not a number"),
        (TABLE.replace("0.25", "0,25"), "decimal point"),
        (TABLE.replace("0.25", ""), "after:4: mean is ''"),
        (TABLE.replace("0.25", "0"), "after:4: mean is '0'"),
        (TABLE.replace("0.25", "inf"), "after:4: mean is 'inf'"),
        (TABLE.replace("1e-06", "-1"), "after:3: var is '-1'"),
        (TABLE.replace("| nan ", ""), "after:4: 3 cells where the header has 4: '| net | functo"),
        (TABLE.replace("functorch ", ""), "after:4: a second result for net vjp"),
        (TABLE.replace("net", ""), "after:3: model is empty"),
        (HEADER, "after: holds no results"),
        ("", "after: is empty"),
        (HEADER + "a\n" * LARGEST_TABLE, "too large to be a table"),
        (bytes(range(256)), "no table"),
        ('{\n"format": oops}', "after:2: bad JSON"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"cells": []}', "not written by"),
        (edited().replace('"version": 1', '"version": 2'), "format version 2"),
        (VERSION_1.read_text().replace("0.75", '"fast"'), 'after: cell 1: "fast" is not a time'),
        (edited(samples=[math.nan]), "NaN is not a time"),
        (edited(samples=[]), "'samples' is empty"),
        (edited(model=3), "'model' must be a string, but is 3"),
        (edited(model=" "), "cell 3: 'model' is empty"),
        (edited(status="done"), 'cell 3: unknown status "done". The known ones are "ok", "failed"'),
        (edited(status=None), "'status' must be a string"),
        (TABLE.replace("net", "réseau").encode("cp1252"), "Save the file as UTF-8"),
        (edited(kernels={"mm": 1}), "expected an object"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_bad_input_is_located(compare, content, message):
    status, out, err = compare(TABLE, content)
    assert (status, out) == (2, "")
    assert message in err


def test_missing_and_huge_files_are_refused(command, tmp_path):
    huge = tmp_path / "huge"
    with huge.open("wb") as file:
        file.truncate(2 * reading.LARGEST_FILE)
    for path, message in [(huge, "too large"), (tmp_path / "absent", "No such file")]:
        status, _, err = command("compare", "--before", VERSION_1, "--after", path)
        assert status == 2
        assert f"{path}: " in err
        assert message in err


@pytest.mark.parametrize("threshold", ["-1", "nan", "10%"])
def test_bad_thresholds_are_refused(compare, threshold):
    status, _, err = compare(TABLE, TABLE, f"--threshold={threshold}")
    assert status == 2
    assert "0.1 for 10%" in err
