"""`jetfold compare`, and the files that it reads. `data/results_v1.json` must never change."""

import json
import math
from pathlib import Path

import pytest

from jetfold._bench import reading, report
from jetfold._bench.results import Cell, Kernel, Results, as_json, as_table

VERSION_1 = Path(__file__).parent / "data" / "results_v1.json"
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
    return Results(document["environment"], document["settings"], cells)


def test_version_1_opens():
    plain, failed, ours = reading.read(VERSION_1).timings.values()
    assert plain == reading.Timing("example", "vjp", 1.0, 0.0625, 3)
    assert (failed.task, failed.failure) == ("functorch vjp", "failed: RuntimeError: no storage")
    assert (ours.task, ours.mean, ours.kernels["aten::copy_"]) == ("jetfold vjp", 0.5, (650, 0.05))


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
        (HEADER + "a\n" * reading.LARGEST_TABLE, "too large to be a table"),
        (bytes(range(256)), "no table"),
        ('{\n"format": oops}', "after:2: bad JSON"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"cells": []}', "not written by"),
        (edited().replace('"version": 1', '"version": 2'), "format version 2"),
        (VERSION_1.read_text().replace("0.75", '"fast"'), 'after:15: "fast" is not a time'),
        (edited(samples=[math.nan]), "NaN is not a time"),
        (edited(samples=[]), "'samples' is empty"),
        (edited(model=3), "'model' must be a string, but is 3"),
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
