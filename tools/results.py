"""Measure one commit on this machine, and write docs/results.md from what was saved.

    python tools/results.py                     measure the rows that are missing; write the page
    python tools/results.py --run hessian       measure only these parts, again if they are saved
    python tools/results.py --render            only write the page, from the saved rows
    python tools/results.py --render 4b21431    the same for an earlier commit

A part is one `jetfold bench` command. Each of its rows is saved as soon as it is measured, in
build/results/COMMIT. COMMIT is the last one that changed src, so work on the manual or the tests
does not outdate a run.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jetfold._bench import markdown, registry, report
from jetfold._bench.bench import contests_of, settings_of
from jetfold._bench.environment import environment
from jetfold._bench.outputs import write_atomically
from jetfold._bench.plot import plot
from jetfold._bench.results import OK, Cell, Environment, Results, as_json
from jetfold._bench.runner import Runner
from jetfold._bench.workload import JIT, Settings
from jetfold._cli import command_parser

ROOT = Path(__file__).resolve().parents[1]
RUN_MINUTES = 11.5  # writing the page then brings a run to under twelve
CALL_SECONDS = 90  # a cell fails if one call takes longer, compilation included


class Section(NamedTuple):
    """One table. `parts` gives the flags of each part by its name; no two parts share a row."""

    title: str
    text: str
    parts: dict[str, str]
    figure: str | None = None


# The rows are chosen to fit one run on two cores. Most of that is the peers' time on the operators,
# and compilation. JAX is left out even where it is installed.
_OPERATORS = "--backward --backend-filter autograd,torch.func,floor,jetfold"
_MATMULS = ",".join(
    w.name for w in registry.BUILT_IN if w.family == "matmul" and w.name != "matmul_huge_broadcast"
)

SECTIONS = (
    Section(
        "Differential operators",
        "Each is an operator of [a network at many points](benchmarks.md#workloads), and "
        "`backward` is a whole training step. `floor` is only the matrix products that the best "
        "known plan needs, and is no peer. JAX and folx, which can be "
        "[faster than these peers](benchmarks.md#reading-the-figures), were not run.",
        {
            "hessian": f"--model-filter pinn_hessian_tanh {_OPERATORS} --jit --num-iters 1",
            "navier-stokes": "--model-filter navier_stokes --backward --jit "
            "--backend-filter autograd,floor,jetfold --num-iters 1",
            "burgers": f"--model-filter burgers {_OPERATORS} --jit --num-iters 3",
            "laplacians": f"--model-filter laplacian,bilaplacian {_OPERATORS} --num-iters 1",
        },
        figure="operators.png",
    ),
    Section(
        "High orders and many dimensions",
        "The eighth derivative of a network, and a Fokker-Planck generator in 50 dimensions, "
        "without `jit`.",
        {
            "orders": "--model-filter order_8,fokker_planck --backend-filter autograd,jetfold "
            "--num-iters 1"
        },
    ),
    Section(
        "Whole-batch code",
        "A training step that is written with `torch.autograd.grad` on all the points, and is "
        "only wrapped in `jit`. The peer `inductor`, which can be faster than `autograd`, was not "
        "run.",
        {
            "whole-batch": "--model-filter batch_navier_stokes --backend-filter autograd --jit "
            "--num-iters 3"
        },
    ),
    Section(
        "Per-sample gradients",
        "The peer `by-hand` is the factored plan, written out in eager PyTorch. `torch.func` and "
        "jetfold run the same plain code, which only `jit` can "
        "[keep factored](performance.md#per-sample-gradients).",
        {
            "weights": "--model-filter ntk,gauss_newton --backend-filter torch.func,by-hand --jit "
            "--num-iters 3"
        },
    ),
    Section(
        "Large models",
        "The six large models of PyTorch's functional autograd benchmark, without `jit`. Most of "
        "`wav2letter`'s gain comes from one rewrite, which drops the taps of a convolution that "
        "meet only padding.",
        {
            "large": "--model-filter resnet18,wav2letter,transformer --task-filter vjp,vhp "
            "--num-iters 1",
            "largest": "--model-filter fcn_resnet,detr,deepspeech --task-filter vjp --num-iters 1",
        },
    ),
    Section(
        "Small models",
        "The other three models of that benchmark. They have at most 400 parameters, so these "
        "rows time each library's Python, and say nothing about arithmetic.",
        {
            "small": "--model-filter ppl_robust_reg,multiheadattn --task-filter vjp,vhp,hessian "
            "--num-iters 3",
            "small-jit": "--model-filter ppl_simple_reg --task-filter vjp,hessian --jit "
            "--num-iters 3",
        },
    ),
    Section(
        "Recording on every call",
        "Programs of many small operations, which jetfold records on each call without `jit`.",
        {"retracing": "--model-filter log_density,per_sample_cnn,unrolled_3k --num-iters 3"},
    ),
    Section(
        "Products",
        "[`jetfold.matmul`](products.md#jetfoldmatmul), outside any transform.",
        {"matmul": f"--model-filter {_MATMULS} --backward --num-iters 2"},
    ),
    Section(
        "Sparse products",
        "[`jetfold.sparse`](products.md#jetfoldsparse), outside any transform.",
        {"sparse": "--model-filter sparse --backward --num-iters 3"},
    ),
)

METHOD = (
    "A cell holds the median time of a call, and the peak memory. A speedup is over the fastest "
    "peer in its row, whose back ends took turns, and a mean counts each model once. There are few "
    "samples, and only one of the longest calls, so take a ratio near 1 for a tie. "
    "[Benchmarks](benchmarks.md#method) has the method and its limits, and the last section has "
    "the commands."
)


class Row(NamedTuple):
    contest: registry.Contest
    settings: Settings

    @property
    def name(self) -> str:
        return f"{self.contest.workload.name} {self.contest.task}"

    def file(self, commit: str) -> Path:
        return ROOT / "build" / "results" / commit / f"{self.name.replace(' ', '-')}.json"


class OutOfTime(BaseException):
    """It can be raised anywhere, so like `KeyboardInterrupt` it must pass ordinary handlers."""


def rows_of(parts: Iterable[str]) -> list[Row]:
    """The rows of some parts, each given by its flags."""
    commands = [command_parser().parse_args(["bench", *shlex.split(flags)]) for flags in parts]
    return [Row(c, settings_of(options)) for options in commands for c in contests_of(options)]


def all_sections() -> list[Section]:
    """A family that has no section of its own is shown by its first workload."""
    shown = rows_of(flags for section in SECTIONS for flags in section.parts.values())
    families = {row.contest.workload.family for row in shown}
    others: dict[str, str] = {}
    for w in registry.BUILT_IN:
        if w.family not in families:
            others.setdefault(w.family, f"--model-filter {w.name} --jit --num-iters 2")
    text = "One workload of each other [family](benchmarks.md#workloads)."
    return [*SECTIONS, Section("Other families", text, others)] if others else list(SECTIONS)


def all_parts() -> dict[str, str]:
    return {name: flags for section in all_sections() for name, flags in section.parts.items()}


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def source_commit() -> str:
    if git("status", "--porcelain", "--", "src"):
        sys.exit("src has changes that are not committed, so no commit would describe the figures")
    return git("log", "-1", "--format=%H", "--", "src")[:7]


def load(path: Path) -> Results:
    saved = json.loads(path.read_bytes())
    cells = [Cell(**cell) for cell in saved["cells"]]
    return Results(saved["environment"], Settings(**saved["settings"]), cells)


@contextlib.contextmanager
def for_at_most(minutes: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    previous = signal.signal(signal.SIGALRM, stop)
    with contextlib.suppress(OutOfTime):
        try:
            signal.setitimer(signal.ITIMER_REAL, 60 * minutes)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)


def measure(commit: str, rows: list[Row]) -> None:
    for number, row in enumerate(rows, 1):
        start = time.monotonic()
        cells = Runner(row.settings, lambda _: None, time_limit=CALL_SECONDS).run(row.contest)
        if source_commit() != commit:
            sys.exit(f"src changed while {row.name} ran, so that row is discarded")
        results = Results(environment(row.settings.device), row.settings, cells)
        row.file(commit).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(row.file(commit), as_json(results).encode())
        took = f"[{number}/{len(rows)}, {time.monotonic() - start:.0f} s]"
        print(took, report.contest_report(cells), flush=True)


def machine(environment: Environment, settings: Settings) -> str:
    versions = environment["versions"]
    return (
        f"{environment['processor']} (cores: {environment['cores']}, threads used: "
        f"{settings.num_threads}), {environment['memory_bytes'] / 1e9:.0f} GB, "
        f"{environment['gpu'] or 'no GPU'}, {environment['system']}, "
        f"Python {versions['python']}, torch {versions['torch']}"
    )


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    """The order of a single run, in which a model's tasks lie together."""
    rows = [(w.name, task) for w in registry.BUILT_IN for task in w.tasks]
    return sorted(cells, key=lambda cell: rows.index((cell.model, cell.task)))


def verdict(cells: list[Cell], mode: str) -> str:
    """The table has each loss's figure, so here they are only counted."""
    waits = sorted(c.first_call for c in cells if c.backend == mode and c.first_call)
    span = " to ".join(dict.fromkeys(map(report.duration, waits[:1] + waits[-1:])))
    return (
        f"{report.averages(cells, mode)} "
        f"A peer is faster in {len(report.losses(cells, mode)) or 'none'} of the rows. "
        f"A first call takes {span}{', with an empty disk cache' if mode == JIT else ''}."
    )


def section_blocks(section: Section, commit: str, saved: dict[str, Results]) -> list[str]:
    names = [row.name for row in rows_of(section.parts.values())]
    cells = in_order(cell for name in names if name in saved for cell in saved[name].cells)
    blocks = [f"## {section.title}\n", paragraph(section.text)]
    blocks += [report.table(cells)] if cells else []
    blocks += [paragraph(verdict(cells, m)) for m in report.OURS if report.averages(cells, m)]
    if missing := [f"`{name}`" for name in names if name not in saved]:
        blocks.append(paragraph(f"Not measured: {', '.join(missing)}."))
    if section.figure and any(cell.samples for cell in cells):
        plot(cells, f"{section.title}, at commit {commit}", ROOT / "docs" / section.figure)
        blocks.append(
            f"![Speed of each back end, relative to the fastest peer]({section.figure})\n"
        )
    return blocks


def render(commit: str) -> None:
    rows = rows_of(all_parts().values())
    saved = {row.name: load(row.file(commit)) for row in rows if row.file(commit).exists()}
    if not any(results.has_samples for results in saved.values()):
        sys.exit(f"Nothing is measured for {commit}, so docs/results.md stays as it is")
    machines = {machine(results.environment, results.settings) for results in saved.values()}
    if len(machines) > 1:
        sys.exit("The rows come from several machines:\n" + "\n".join(sorted(machines)))
    broken = [
        f"{cell.model} {cell.task} {cell.backend}: {cell.status}: {cell.reason}"
        for results in saved.values()
        for cell in results.cells
        if cell.backend in report.OURS and cell.status != OK
    ]

    date = max(results.environment["date"] for results in saved.values())[:10]
    blocks = [
        "# Results\n",
        paragraph(
            f"`make results` wrote this page, from a run of commit `{commit}` on {date}. Every "
            f"figure is from one machine: {markdown.escaped(machines.pop())}."
        ),
        paragraph(METHOD),
    ]
    for section in all_sections():
        blocks += section_blocks(section, commit, saved)
    commands = "".join(f"jetfold bench {flags}\n" for flags in all_parts().values())
    blocks += ["## Commands\n", f"```sh\n{commands}```\n"]
    write_atomically(ROOT / "docs" / "results.md", "\n".join(blocks).encode())
    print("Wrote docs/results.md.", *broken, sep="\n")
    if missing := len(rows) - len(saved):
        print(f"{missing} of its {len(rows)} rows are not measured. Another run will add them.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--minutes", type=float, default=RUN_MINUTES, help="stop measuring after this long"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--run", nargs="+", choices=all_parts(), metavar="PART", help="any of %(choices)s")
    add("--render", nargs="?", const="", metavar="COMMIT", help="default: the current source's")
    options = parser.parse_args(arguments)

    commit = options.render[:7] if options.render else source_commit()
    if options.render is None:
        rows = rows_of(all_parts()[part] for part in options.run or all_parts())
        with for_at_most(options.minutes):
            measure(commit, [row for row in rows if options.run or not row.file(commit).exists()])
    if options.run is None:
        render(commit)


if __name__ == "__main__":
    # The compiler's cache starts empty, so that first calls do not depend on earlier runs.
    with tempfile.TemporaryDirectory(prefix="jetfold-results-") as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
