"""`jetfold compare`: PyTorch's speedup table, then what got worse and why."""

import dataclasses
import math
import sys
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from jetfold._bench import markdown
from jetfold._bench.errors import InputError
from jetfold._bench.outputs import check_outputs, holds_data, write_atomically
from jetfold._bench.reading import read
from jetfold._bench.reading.run import Key, Run, Timing
from jetfold._bench.results import OUTSIDE_KERNELS, Kernel

COLUMNS = (
    *("model", "task", "speedup"),
    *("mean (before)", "var (before)", "mean (after)", "var (after)"),
)

_STANDARD_ERRORS = 3  # a run has over a hundred cells, and at two some would alarm by chance
_SMALLEST_SHARE = 0.02
_KERNELS_SHOWN = 3
_FUNCTORCH = "functorch "


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _matched(*runs: Run) -> list[Run]:
    """The runs under keys that ignore letter case, except where it tells two rows apart."""
    ambiguous = set()
    for run in runs:
        spellings = Counter((_folded(model), task) for model, task in run.timings)
        ambiguous |= {folded for folded, count in spellings.items() if count > 1}

    def key(model: str, task: str) -> Key:
        folded = _folded(model), task
        return (model, task) if folded in ambiguous else folded

    return [
        dataclasses.replace(run, timings={key(*old): t for old, t in run.timings.items()})
        for run in runs
    ]


def _in_order(before: Run, after: Run) -> list[Key]:
    """The order of `before`, with the rows that only `after` has last within their model."""
    by_model: dict[str, list[Key]] = {}
    for key in before.timings | after.timings:
        by_model.setdefault(key[0], []).append(key)
    return [key for keys in by_model.values() for key in keys]


def _timed(timing: Timing | None) -> Timing | None:
    return timing if timing is not None and timing.failure is None else None


def speedup_table(before: Run, after: Run) -> str:
    rows = []
    for key in _in_order(before, after):
        named = before.timings.get(key) or after.timings[key]
        old, new = _timed(before.timings.get(key)), _timed(after.timings.get(key))
        row = [named.model, named.task, old.mean / new.mean if old and new else None]
        for side in (old, new):
            row += [side.mean, side.variance] if side else [None, None]
        rows.append(row)
    return markdown.table(COLUMNS, rows)


def _noise(old: Timing, new: Timing) -> float:
    """How far the two means may differ by chance. A single sample measures no noise."""
    squares = [t.variance / t.samples for t in (old, new) if not math.isnan(t.variance)]
    return _STANDARD_ERRORS * math.sqrt(sum(squares))


def _kernel_changes(old: Mapping[str, Kernel], new: Mapping[str, Kernel]) -> list[str]:
    """The kernels that grew most, as shares of the time before.

    Counts have no noise, so the kernels that run more often are named however their times fell.
    """
    total = sum(kernel.seconds for kernel in old.values()) or math.inf
    absent = Kernel(0, 0.0)
    growth = {name: (new[name].seconds - old.get(name, absent).seconds) / total for name in new}
    ranked = sorted(growth, key=lambda name: -growth[name])
    slower = [name for name in ranked if growth[name] >= _SMALLEST_SHARE]
    more_often = [name for name in ranked if new[name].calls > old.get(name, absent).calls]
    shown = {*slower[:_KERNELS_SHOWN], *more_often[:_KERNELS_SHOWN]}

    def line(name: str) -> str:
        if name == OUTSIDE_KERNELS:
            return f"time outside kernels {growth[name]:+.0%}"
        counts = f"{old.get(name, absent).calls} → {new[name].calls}"
        return f"{markdown.code(name)} {growth[name]:+.0%}, {counts} calls"

    return [line(name) for name in ranked if name in shown]


def _runs_more_kernels(old: Mapping[str, Kernel], new: Mapping[str, Kernel]) -> bool:
    return sum(k.calls for k in new.values()) > sum(k.calls for k in old.values())


def _dropped_by_pytorch(after: Run) -> set[Key]:
    """PyTorch's script reports a failure of functorch by writing only the row beside it."""
    if after.conditions or not any(task.startswith(_FUNCTORCH) for _, task in after.timings):
        return set()
    return {(model, _FUNCTORCH + task) for model, task in after.timings} - after.timings.keys()


def findings(before: Run, after: Run, threshold: float) -> Iterator[tuple[bool, str]]:
    """A line for each cell that got worse, and whether that counts as a regression."""
    dropped = _dropped_by_pytorch(after)
    for key, old in before.timings.items():
        new, name = after.timings.get(key), markdown.escaped(f"{old.model} {old.task}")
        if old.failure is not None:
            continue
        if new is None:
            if key in dropped:
                yield True, f"REGRESSION {name}: newly fails (its row is gone)"
            continue
        if new.failure is not None:
            yield True, f"REGRESSION {name}: newly fails ({markdown.escaped(new.failure)})"
            continue

        causes, busier = "", False
        if old.kernels and new.kernels:
            causes = "".join(f"; {line}" for line in _kernel_changes(old.kernels, new.kernels))
            busier = _runs_more_kernels(old.kernels, new.kernels)
        slowdown = new.mean / old.mean - 1
        if new.mean > old.mean * (1 + threshold):
            if new.mean - old.mean > _noise(old, new):
                yield True, f"REGRESSION {name}: {slowdown:.0%} slower{causes}"
            else:
                yield False, f"note {name}: {slowdown:.0%} slower, within the noise{causes}"
        elif busier:
            yield False, f"note {name}: runs more kernels{causes}"


def _warnings(before: Run, after: Run) -> Iterator[str]:
    for name, run in (("before", before), ("after", after)):
        if run.partial:
            yield f"the run {name} is partial: it did not finish"
    for name, old in before.conditions.items():
        if (new := after.conditions.get(name, old)) != old:
            yield f"the runs differ in {name}: {old} before, {new} after"
    if missing := len(before.timings.keys() - after.timings.keys()):
        yield f"{missing} of the {len(before.timings)} rows before have no counterpart after"


def _holds_results(path: Path) -> bool:
    try:
        return holds_data(path) and bool(read(path).timings)
    except InputError:
        return False


def compare(options: Namespace) -> int:
    if options.output:
        check_outputs([options.output], [options.before, options.after])
        if _holds_results(options.output):
            raise InputError(
                f"{options.output}: holds a run's results. Give the report another name"
            )
    before, after = _matched(read(options.before), read(options.after))
    for warning in _warnings(before, after):
        print(f"jetfold compare: warning: {markdown.printable(warning)}", file=sys.stderr)

    text = speedup_table(before, after)
    found = sorted(findings(before, after, options.threshold), key=lambda finding: not finding[0])
    if found:
        text += "\n" + "".join(f"- {line}\n" for _, line in found)
    if options.output:
        write_atomically(options.output, text.encode())
    print(text, end="")
    if any(is_regression for is_regression, _ in found):
        return 1
    if after.partial and before.timings.keys() - after.timings.keys():
        raise InputError(f"{options.after}: is partial, so it cannot rule out a regression")
    return 0
