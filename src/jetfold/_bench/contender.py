"""The runner's handle on one worker process."""

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar, cast

from jetfold._bench import worker
from jetfold._bench.memory import available_bytes
from jetfold._bench.results import FAILED, OK, OUT_OF_MEMORY, Cell

if TYPE_CHECKING:  # Windows has no fork server
    from multiprocessing.context import ForkServerContext, SpawnContext

P = ParamSpec("P")
R = TypeVar("R")

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 2
_RESERVE_BYTES = 256 << 20  # more than a worker can take between two polls


def _process_context(device: str) -> "SpawnContext | ForkServerContext":
    """A fork server starts a worker in milliseconds, but CUDA does not survive a fork."""
    if device != "cpu" or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jetfold._bench.preload"])
    return context


class Contender:
    """A worker and its cell. Whatever goes wrong in the one is written into the other."""

    def __init__(self, job: worker.Job) -> None:
        self.job = job
        self.cell = Cell(job.model, job.task, job.backend)
        context = _process_context(job.settings.device)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(theirs, job))
        self._process.start()
        theirs.close()

    @property
    def running(self) -> bool:
        return self.cell.status == OK

    def ask(
        self, method: Callable[Concatenate[worker.Session, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R | None:
        """Calls a method of the worker's `Session`. Gives None if the cell has failed."""
        if not self.running:
            return None
        try:
            self._pipe.send((method, args, kwargs))
            status, answer = self._wait()
        except (EOFError, ConnectionError):
            status, answer = self._cause_of_death()
        if status == OK:
            return cast(R, answer)
        self.fail(status, str(answer))
        return None

    def _wait(self) -> tuple[str, object]:
        deadline = time.monotonic() + self.job.time_limit
        while not self._pipe.poll(_POLL_SECONDS):
            if not self._process.is_alive() and not self._pipe.poll():  # a child holds the pipe
                raise EOFError
            if time.monotonic() > deadline:
                return FAILED, f"stopped after {self.job.time_limit:g} s"
            # Left to the kernel, the machine may thrash for minutes or lose the whole container.
            available = available_bytes()
            if available < _RESERVE_BYTES:
                return OUT_OF_MEMORY, f"stopped with {available / 1e6:.0f} MB left on the machine"
        answer: tuple[str, object] = self._pipe.recv()
        return answer

    def _cause_of_death(self) -> tuple[str, str]:
        self._process.join(5)
        code = self._process.exitcode
        if code is None or code >= 0:
            return FAILED, f"the process exited with status {code}"
        if -code == signal.SIGKILL:
            return OUT_OF_MEMORY, "killed by SIGKILL, as the system does when memory runs out"
        return FAILED, f"killed by signal {-code} ({signal.strsignal(-code)})"

    def fail(self, status: str, reason: str) -> None:
        self.cell.status, self.cell.reason, self.cell.samples = status, reason, []
        self.stop()

    def finish(self) -> None:
        """Lets the worker exit by itself, since one that is killed leaks its semaphores."""
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)

    def stop(self) -> None:
        self._pipe.close()
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        self._process.join()
