"""`jetfold bench`."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from jetfold._bench import registry, report
from jetfold._bench.environment import environment, usable_cores
from jetfold._bench.errors import InputError, describe
from jetfold._bench.outputs import ResultsFile, check_outputs, holds_data
from jetfold._bench.plot import check_plottable, plot
from jetfold._bench.results import Results, as_json, as_table
from jetfold._bench.runner import Runner
from jetfold._bench.workload import Settings, Workload


class _Progress:
    """One line on stderr for each contest. On a terminal it also shows the step, in place."""

    def __init__(self) -> None:
        self.live = sys.stderr.isatty()
        self.heading = ""

    def begin(self, heading: str) -> None:
        self.heading = heading
        if self.live:
            self.step("starting")
        else:
            print(heading, file=sys.stderr, flush=True)

    def step(self, text: str) -> None:
        self._overwrite(f"{self.heading}: {text}")

    def clear(self) -> None:
        self._overwrite("")

    def _overwrite(self, text: str) -> None:
        if self.live:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _device(gpu: int) -> str:
    if gpu == -1 or (gpu == -2 and not torch.cuda.is_available()):
        return "cpu"
    index = 0 if gpu == -2 else gpu
    if not 0 <= index < torch.cuda.device_count():
        raise InputError(f"--gpu {gpu}: there is no such CUDA device. -1 selects the CPU")
    return f"cuda:{index}"


def _list(workloads: Iterable[Workload]) -> None:
    layout = "{:<24} {:<10} {:>12}  {}"
    print(layout.format("model", "family", "parameters", "default tasks"))
    for workload in workloads:
        try:
            count = f"{workload.count_parameters():,}"
        except Exception as error:
            raise InputError(f"{workload.name}: {describe(error)}") from None
        tasks = ", ".join(workload.default_tasks)
        print(layout.format(workload.name, workload.family, count, tasks), flush=True)


def _notice(text: str) -> None:
    print(f"jetfold bench: {text}", file=sys.stderr)


def _close(files: Sequence[ResultsFile], results: Results) -> list[Path]:
    """Saves the run as it ended, and gives the paths at which an earlier file was kept."""
    kept = [file.path for file in files if not file.close(results)]
    for file in files:
        if results.partial and file.partial_path is not None:
            _notice(f"the partial results are in {file.partial_path}")
    return kept


def contests_of(options: Namespace) -> list[registry.Contest]:
    return registry.select(
        registry.workloads(options.files),
        model_filter=options.model_filter,
        task_filter=options.task_filter,
        backend_filter=options.backend_filter,
        slow=options.run_slow_tasks,
        backward=options.backward,
        jit=options.jit,
    )


def settings_of(options: Namespace) -> Settings:
    threads = options.num_threads or usable_cores()
    return Settings(options.size, _device(options.gpu), threads, options.num_iters, options.seed)


def bench(options: Namespace) -> int:
    if options.list:
        known, model_filter = registry.workloads(options.files), options.model_filter
        _list(registry.filtered(known, model_filter) if model_filter else known.values())
        return 0

    contests, settings = contests_of(options), settings_of(options)
    progress = _Progress()
    profile = options.profile or options.trace is not None
    runner = Runner(settings, progress.step, tuple(options.files), profile, options.trace)

    outputs = [path for path in dict.fromkeys(options.output) if path is not None]
    traces = [runner.trace_file(c.workload.name, c.task, b) for c in contests for b in c.backends]
    if options.plot:
        check_plottable(options.plot)
    if options.trace:
        options.trace.mkdir(parents=True, exist_ok=True)
    check_outputs(filter(None, [*outputs, options.plot, *traces]), options.files)

    files = [ResultsFile(p, as_json if p.suffix.lower() == ".json" else as_table) for p in outputs]
    results = Results(environment(settings.device), settings, partial=True)
    try:
        for number, contest in enumerate(contests, 1):
            progress.begin(f"[{number}/{len(contests)}] {contest.workload.name} {contest.task}")
            cells = runner.run(contest)
            results.cells += cells
            results.partial = number < len(contests)
            if results.partial:
                for file in files:
                    file.save_partial(results)
            progress.clear()
            print(report.contest_report(cells), flush=True)
    finally:
        progress.clear()
        kept = _close(files, results) if results.cells else []

    print(report.summary(results), end="")
    if options.plot and holds_data(options.plot) and not results.has_samples:
        kept.append(options.plot)
    elif options.plot:
        plot(results.cells, report.conditions(results), options.plot)
    for path in kept:
        _notice(f"nothing was measured, so {path} still holds the earlier run")
    return int(bool(kept))  # or a script would go on to take the earlier run for this one
