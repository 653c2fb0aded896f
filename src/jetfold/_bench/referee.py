"""Holds each back end's result against the first that any back end gave."""

import dataclasses
import math
from pathlib import Path

import torch

from jetfold._bench.agreement import relative_error
from jetfold._bench.contender import Contender
from jetfold._bench.results import MISMATCH
from jetfold._bench.worker import Job, Session

TOLERANCE, FLOAT64_TOLERANCE = 1e-3, 1e-6

# In float32 a deep ReLU network's derivatives move by up to 5% when only the convolution kernel
# changes, because rounding flips units across the kink. A tolerance that wide would hide real
# faults, so up to this limit a difference is excused if it vanishes in float64.
ROUNDING_LIMIT = 0.25


class Referee:
    def __init__(self, folder: Path, may_use_float64: bool) -> None:
        self.folder = folder
        self.may_use_float64 = may_use_float64
        self.reference: Job | None = None

    def result_file(self, job: Job) -> Path:
        return self.folder / f"{job.backend}{'-float64' if job.float64 else ''}.pt"

    def judge(self, contender: Contender) -> None:
        """Fails the contender's cell unless its saved result agrees with the reference."""
        if self.reference is None:
            self.reference = contender.job
            return
        error = self._error(contender.job, self.reference)
        verdict = f"differs from {self.reference.backend}"
        if not math.isfinite(error):
            contender.fail(MISMATCH, f"{verdict} in shape, or one is all zero or not finite")
            return
        contender.cell.relative_error = error
        if error <= TOLERANCE:
            return
        verdict += f" by {error:.1e} of its norm"
        if not self.may_use_float64 or error > ROUNDING_LIMIT:
            contender.fail(MISMATCH, verdict)
            return

        jobs = [dataclasses.replace(job, float64=True) for job in (contender.job, self.reference)]
        for job in jobs:
            if (failure := self._compute(job)) is not None:
                contender.fail(MISMATCH, f"{verdict}; in float64 {job.backend} gave {failure}")
                return
        error = self._error(*jobs)
        if error <= FLOAT64_TOLERANCE:
            contender.cell.reason = f"{verdict}, which is rounding: in float64 it is {error:.0e}"
        else:
            contender.fail(MISMATCH, f"{verdict}, and by {error:.1e} in float64")

    def _error(self, job: Job, reference: Job) -> float:
        got, wanted = (torch.load(self.result_file(j), mmap=True) for j in (job, reference))
        return relative_error(got, wanted)

    def _compute(self, job: Job) -> str | None:
        """Makes sure that the job's result is saved, or says why it cannot be."""
        path = self.result_file(job)
        if path.exists():
            return None
        contender = Contender(job)
        try:
            contender.ask(Session.warm_up, path)
        finally:
            contender.stop()
        if not contender.running:
            path.unlink(missing_ok=True)
        return contender.cell.reason
