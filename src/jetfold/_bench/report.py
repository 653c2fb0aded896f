"""What `bench` prints. Times are medians, and every table is Markdown."""

import itertools
import statistics
from collections.abc import Iterable, Sequence

from jetfold._bench import markdown
from jetfold._bench.results import OK, OUTSIDE_KERNELS, Cell, Results
from jetfold._bench.workload import FLOOR, JETFOLD, JIT

OURS = (JETFOLD, JIT)


def contests(cells: Iterable[Cell]) -> list[list[Cell]]:
    return [list(group) for _, group in itertools.groupby(cells, lambda c: (c.model, c.task))]


def fastest_peer(cells: Sequence[Cell]) -> float | None:
    peers = [c for c in cells if c.status == OK and c.backend not in (*OURS, FLOOR)]
    return min((cell.median for cell in peers), default=None)


def speedups(cells: Sequence[Cell]) -> dict[str, float]:
    """How many times faster than the fastest peer each of jetfold's modes is."""
    peer = fastest_peer(cells)
    ours = [cell for cell in cells if cell.status == OK and cell.backend in OURS]
    return {} if peer is None else {cell.backend: peer / cell.median for cell in ours}


def _three_digits(x: float) -> str:
    return f"{x:.0f}" if x >= 99.95 else f"{x:#.3g}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{_three_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{_three_digits(seconds * 1e3)} ms"
    return f"{_three_digits(seconds * 1e6)} us"


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:,.0f} MB"


def _ratio(x: float | None, base: float | None) -> str:
    return f"{x / base:.2f}x" if x is not None and base else "-"


def _hottest_kernels(cell: Cell) -> str:
    kernels = cell.kernels or {}
    total = sum(kernel.seconds for kernel in kernels.values()) or 1.0
    return ", ".join(
        f"{name} {kernel.seconds / total:.0%}"
        + ("" if name == OUTSIDE_KERNELS else f" ({kernel.calls} calls)")
        for name, kernel in itertools.islice(kernels.items(), 3)
    )


def contest_report(cells: Sequence[Cell]) -> str:
    """One line for each back end, with ratios to jetfold, or to the first that ran."""
    finished = [cell for cell in cells if cell.status == OK]
    base = min(finished, key=lambda cell: cell.backend not in OURS, default=None)
    layout = "  {:<13}{:>9}{:>9}{:>13}{:>9}{:>12}{:>9}"
    lines = [
        f"{cells[0].model} {cells[0].task}",
        layout.format("", "time", "ratio", "peak memory", "ratio", "first call", "error"),
    ]
    for cell in cells:
        if base is None or cell.status != OK:
            lines.append(f"  {cell.backend:<13}{cell.status}: {cell.reason}")
            continue
        lines.append(
            layout.format(
                cell.backend,
                duration(cell.median),
                _ratio(cell.median, base.median),
                _megabytes(cell.peak_bytes),
                _ratio(cell.peak_bytes, base.peak_bytes),
                "-" if cell.first_call is None else duration(cell.first_call),
                "-" if cell.relative_error is None else f"{cell.relative_error:.0e}",
            )
        )
        if cell.reason:
            lines.append(f"      {cell.reason}")
        if cell.kernels:
            lines.append(f"      {_hottest_kernels(cell)}")
    return "\n".join(lines) + "\n"


def conditions(results: Results) -> str:
    machine, settings = results.environment, results.settings
    return (
        f"{machine['gpu'] or machine['processor']}, threads: {settings.num_threads}, "
        f"torch {machine['versions']['torch']}, size: {settings.size}, "
        f"median of {settings.num_iters}"
    )


def _entry(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    if cell.status != OK:
        return cell.status
    return f"{duration(cell.median)}, {_megabytes(cell.peak_bytes)}"


def table(measured: Sequence[Cell]) -> str:
    """A row for each task: every back end's time and memory, and jetfold's speedups."""
    backends = list(dict.fromkeys(cell.backend for cell in measured))
    backends.sort(key=lambda backend: (backend in OURS, backend == JIT))
    modes = [mode for mode in OURS if mode in backends]
    rows = []
    for cells in contests(measured):
        by_backend, gains = {cell.backend: cell for cell in cells}, speedups(cells)
        entries = [_entry(by_backend.get(backend)) for backend in backends]
        ratios = [_ratio(gains.get(mode), 1) for mode in modes]
        rows.append([cells[0].model, cells[0].task, *entries, *ratios])
    return markdown.table(["model", "task", *backends, *(f"{m} speedup" for m in modes)], rows)


def averages(measured: Sequence[Cell], mode: str) -> str:
    """One mode's speedups in a few sentences, or nothing if it has no cell that a peer ran too.

    Each model counts once, so that one with many tasks cannot carry the mean. The median, and the
    mean without the best model, show whether one outlier does.
    """
    rows = [cells for cells in contests(measured) if any(c.backend == mode for c in cells)]
    gains: dict[str, dict[str, float]] = {}
    for cells in rows:
        if gain := speedups(cells).get(mode):
            gains.setdefault(markdown.escaped(cells[0].model), {})[cells[0].task] = gain
    if not gains:
        return ""
    means = {model: statistics.geometric_mean(tasks.values()) for model, tasks in gains.items()}
    text = (
        f"For the speedups of `{mode}` the geometric mean is "
        f"{statistics.geometric_mean(means.values()):.2f}x, "
        f"over {sum(map(len, gains.values()))} of {len(rows)} rows."
    )
    if len(means) > 2:
        best = max(means, key=lambda model: means[model])
        others = statistics.geometric_mean(mean for model, mean in means.items() if model != best)
        text += (
            f" Without its best model, {best}, that is {others:.2f}x, and the median model has "
            f"{statistics.median(means.values()):.2f}x."
        )
    return text


def losses(measured: Sequence[Cell], mode: str) -> dict[str, float]:
    """The speedups of the rows in which a peer is faster, to the two decimals that are shown."""
    gains = {f"{c[0].model} {c[0].task}": speedups(c).get(mode, 1.0) for c in contests(measured)}
    return {name: gain for name, gain in gains.items() if round(gain, 2) < 1}


def summary(results: Results) -> str:
    """The whole run in one table, with the geometric means and the cells where jetfold loses."""
    lines = [table(results.cells), f"{conditions(results)}."]
    if any(map(speedups, contests(results.cells))):
        lines.append("Speedups are over the fastest peer, and a mean counts each model once.")
    for mode in OURS:
        lines.append(averages(results.cells, mode))
        if lost := losses(results.cells, mode):
            listed = (f"{markdown.escaped(name)} ({gain:.2f}x)" for name, gain in lost.items())
            lines.append(f"It loses in: {', '.join(listed)}.")
    return "".join(f"{line}\n" for line in lines if line)
