"""All workloads by name, and the choice among them that the filters make."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jetfold._bench.errors import InputError
from jetfold._bench.workload import BACKWARD, FORWARD, JETFOLD, JIT, Workload
from jetfold._bench.workloads import (
    forces,
    mechanics,
    operators,
    orders,
    products,
    retracing,
    sparsity,
    suite,
    user,
    weights,
    whole_batch,
)

BUILT_IN = (
    *suite.WORKLOADS,
    *operators.WORKLOADS,
    *orders.WORKLOADS,
    *whole_batch.WORKLOADS,
    *weights.WORKLOADS,
    *forces.WORKLOADS,
    *sparsity.WORKLOADS,
    *retracing.WORKLOADS,
    *mechanics.WORKLOADS,
    *products.WORKLOADS,
)


@dataclass(frozen=True)
class Contest:
    """One task of one workload, and the back ends that take turns on it."""

    workload: Workload
    task: str
    backends: tuple[str, ...]


def workloads(files: Iterable[Path] = ()) -> dict[str, Workload]:
    known = {workload.name: workload for workload in BUILT_IN}
    for path in files:
        workload = user.load(path)
        if workload.name in known:
            raise InputError(f"{path}: the name {workload.name} is taken. Rename the file")
        known[workload.name] = workload
    return known


def _matching(text: str, groups: Mapping[str, Sequence[str]], kind: str, listing: str) -> set[str]:
    """The names that a filter selects. `groups` maps each exact word to its names.

    A word that is not exact selects every name that it contains, as in PyTorch's benchmark.
    """
    chosen: set[str] = set()
    for word in re.findall(r"[^,\s]+", text) or [text]:
        names = groups.get(word) or [key for key in groups if key in word and key in groups[key]]
        if not names:
            raise InputError(f"unknown {kind} {word!r}. The known ones are:{listing}")
        chosen.update(names)
    return chosen


def _among(text: str, names: Iterable[str], kind: str) -> set[str]:
    groups = {name: [name] for name in names}
    return _matching(text, groups, kind, " " + ", ".join(groups)) if text else set(groups)


def filtered(known: Mapping[str, Workload], model_filter: str) -> list[Workload]:
    """The workloads whose name, or whose family's name, the filter holds."""
    families: dict[str, list[str]] = {}
    for workload in known.values():
        families.setdefault(workload.family, []).append(workload.name)
    listing = "".join(f"\n  {family}: {', '.join(names)}" for family, names in families.items())
    chosen = _matching(model_filter, families | {name: [name] for name in known}, "model", listing)
    return [workload for name, workload in known.items() if name in chosen]


def _tasks_of(workload: Workload, slow: bool, backward: bool) -> tuple[str, ...]:
    tasks = workload.tasks if slow else workload.default_tasks
    if backward and BACKWARD in workload.tasks:
        return tuple(dict.fromkeys(BACKWARD if task == FORWARD else task for task in tasks))
    return tasks


def select(
    known: Mapping[str, Workload],
    *,
    model_filter: str = "",
    task_filter: str = "",
    backend_filter: str = "",
    slow: bool = False,
    backward: bool = False,
    jit: bool = False,
) -> list[Contest]:
    """What to run, in order. With no model filter: the user's files, or else the nine models."""
    everything = known.values()
    own = [workload for workload in everything if workload.family == user.FAMILY]
    chosen = filtered(known, model_filter) if model_filter else own or list(suite.WORKLOADS)
    tasks = _among(task_filter, (task for w in everything for task in w.tasks), "task")
    backends = _among(backend_filter, (b for w in everything for b in w.backends), "back end")
    if jit:
        backends.add(JIT)

    def contenders_of(workload: Workload) -> tuple[str, ...]:
        """`jit` runs where it is asked for, or where a workload has no other mode of jetfold."""
        unasked = not (jit or backend_filter) and JETFOLD in workload.backends
        return tuple(b for b in workload.backends if b in backends and not (unasked and b == JIT))

    if backward and not any(BACKWARD in workload.tasks for workload in chosen):
        raise InputError(
            "--backward applies to the families operators, whole-batch, forces, matmul and sparse"
        )

    contests = [
        Contest(workload, task, contenders)
        for workload in chosen
        for task in _tasks_of(workload, slow, backward)
        if task in tasks and (contenders := contenders_of(workload))
    ]
    if not contests:
        offers = "".join(
            f"\n  {w.name}: {', '.join(_tasks_of(w, slow, backward))}; on {', '.join(w.backends)}"
            for w in chosen
        )
        hint = "" if slow else " (--run-slow-tasks adds the other tasks)"
        raise InputError(f"the filters leave nothing to run. These are on offer{hint}:{offers}")
    return contests
