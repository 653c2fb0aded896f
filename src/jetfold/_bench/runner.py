"""Runs one contest: warm up, compare the results, then take turns."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jetfold._bench.contender import Contender
from jetfold._bench.referee import Referee
from jetfold._bench.registry import Contest
from jetfold._bench.results import Cell
from jetfold._bench.worker import Job, Session
from jetfold._bench.workload import FLOOR, Settings, Workload


@dataclass(frozen=True)
class Runner:
    settings: Settings
    progress: Callable[[str], None]
    files: tuple[Path, ...] = ()
    profile: bool = False
    trace_folder: Path | None = None
    time_limit: float = math.inf

    def run(self, contest: Contest) -> list[Cell]:
        with contextlib.ExitStack() as stack:
            contenders, row = [], (contest.workload.name, contest.task)
            for backend in contest.backends:
                job = Job(self.files, *row, backend, self.settings, self.time_limit)
                contenders.append(Contender(job))
                stack.callback(contenders[-1].stop)
            self._warm_up(contenders, contest.workload)
            self._take_turns(contenders)
            if self.profile:
                self._profile(contenders)
            for contender in contenders:
                contender.finish()
        return [contender.cell for contender in contenders]

    def _warm_up(self, contenders: Sequence[Contender], workload: Workload) -> None:
        comparable = [contender for contender in contenders if contender.cell.backend != FLOOR]
        with tempfile.TemporaryDirectory(prefix="jetfold-bench-") as folder:
            referee = Referee(Path(folder), may_use_float64=workload.follows_default_dtype)
            for contender in contenders:
                self.progress(f"warming up {contender.cell.backend}")
                compared = len(comparable) > 1 and contender in comparable
                saved = referee.result_file(contender.job) if compared else None
                contender.cell.first_call = contender.ask(Session.warm_up, saved)
                if compared and contender.running:
                    referee.judge(contender)

    def _take_turns(self, contenders: Sequence[Contender]) -> None:
        """One sample from each in every round, so that a drifting machine slows all alike."""
        for turn in range(self.settings.num_iters):
            self.progress(f"round {turn + 1} of {self.settings.num_iters}")
            for contender in contenders:
                if (seconds := contender.ask(Session.sample)) is not None:
                    contender.cell.samples.append(seconds)
        for contender in contenders:
            contender.cell.peak_bytes = contender.ask(Session.peak_bytes)

    def _profile(self, contenders: Sequence[Contender]) -> None:
        for contender in contenders:
            cell = contender.cell
            self.progress(f"profiling {cell.backend}")
            trace = self.trace_file(cell.model, cell.task, cell.backend)
            cell.kernels = contender.ask(Session.profile, trace)

    def trace_file(self, model: str, task: str, backend: str) -> Path | None:
        return self.trace_folder and self.trace_folder / f"{model}-{task}-{backend}.json"
