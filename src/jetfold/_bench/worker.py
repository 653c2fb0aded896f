"""The process that runs one cell, so that its memory, its caches and its crashes are its own."""

import contextlib
import math
import os
import random
import signal
import time
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity

from jetfold._backends.inductor import disk_cache
from jetfold._bench import registry
from jetfold._bench.agreement import quantities
from jetfold._bench.errors import describe
from jetfold._bench.memory import PeakMeter
from jetfold._bench.results import FAILED, OK, OUT_OF_MEMORY, OUTSIDE_KERNELS, Kernel
from jetfold._bench.workload import JIT, Settings, synchronize
from jetfold._runtime.autograd import PATIENCE

SHORTEST_SAMPLE = 0.1  # seconds; a shorter call is repeated, to outweigh the change of turn
_MOST_PROFILED_CALLS = 10  # a short call is averaged, but reading many events back is slow


@dataclass(frozen=True)
class Job:
    """`time_limit` is the seconds that any one request, such as the warm-up, may take."""

    files: tuple[Path, ...]
    model: str
    task: str
    backend: str
    settings: Settings
    time_limit: float = math.inf
    float64: bool = False


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Session:
    """A prepared call. Each public method answers a request from the runner."""

    def __init__(self, job: Job) -> None:
        self.settings, self.backend = job.settings, job.backend
        if job.float64:
            torch.set_default_dtype(torch.float64)
        _seed(job.settings.seed)
        workload = registry.workloads(job.files)[job.model]
        _seed(job.settings.seed)
        self.call = workload.prepare(job.task, job.backend, job.settings)
        synchronize(job.settings.device)
        self.calls_per_sample = 1
        self.meter = PeakMeter(job.settings.device)

    def warm_up(self, result_file: Path | None) -> float:
        """Times the first call, and saves its result for the comparison."""
        _seed(self.settings.seed)
        start = time.perf_counter()
        result = self.call()
        synchronize(self.settings.device)
        seconds = time.perf_counter() - start
        if result_file is not None:
            torch.save(quantities(result), result_file)
        if self.backend == JIT:
            del result
            for _ in range(PATIENCE):  # calls without a backward pass then compile a leaner program
                self.call()
            synchronize(self.settings.device)
        return seconds

    def sample(self) -> float:
        if self.settings.device != "cpu":  # the allocator's cache was emptied after the last turn
            self.call()
            synchronize(self.settings.device)
        calls, seconds = 0, 0.0
        start = time.perf_counter()
        while seconds < SHORTEST_SAMPLE:
            self.call()
            synchronize(self.settings.device)
            calls, seconds = calls + 1, time.perf_counter() - start
        self.calls_per_sample = calls
        return seconds / calls

    def peak_bytes(self) -> int | None:
        return self.meter.read()

    def profile(self, trace_file: Path | None) -> dict[str, Kernel]:
        on_gpu = self.settings.device != "cpu"
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
        calls = min(self.calls_per_sample, _MOST_PROFILED_CALLS)
        with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
            for _ in range(calls):
                with torch.profiler.record_function(OUTSIDE_KERNELS):
                    self.call()
                    synchronize(self.settings.device)
        if trace_file is not None:
            profiler.export_chrome_trace(str(trace_file))
        kernels = {}
        for event in profiler.key_averages():
            # On a GPU each kernel's time is also charged to the operation that launched it.
            if event.device_type.name == "CPU":
                spent = event.self_device_time_total if on_gpu else event.self_cpu_time_total
                kernels[event.key] = Kernel(round(event.count / calls), max(spent, 0) / calls / 1e6)
        return dict(sorted(kernels.items(), key=lambda item: -item[1].seconds))


def _status_of(error: BaseException) -> str:
    refusals = ("can't allocate memory", "not enough memory", "bad_alloc", "RESOURCE_EXHAUSTED")
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return OUT_OF_MEMORY if exhausted or any(text in str(error) for text in refusals) else FAILED


def _set_up_process(settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the runner handles Ctrl-C
    with contextlib.suppress(OSError):  # if the kernel must kill, let it be a worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(2, 1)  # what a workload prints stays out of the report
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    disk_cache.consulted = False  # or peak memory would hang on what earlier runs have left
    torch.set_num_threads(settings.num_threads)
    torch.set_num_interop_threads(settings.num_threads)
    if settings.device != "cpu":
        torch.cuda.set_device(settings.device)


def serve(pipe: Connection, job: Job) -> None:
    """Answers each `(method, args, kwargs)` with `(OK, value)`, and stops at the first failure."""
    session = None
    with contextlib.suppress(EOFError, ConnectionError):  # the runner is done, or gone
        _set_up_process(job.settings)
        while True:
            method, args, kwargs = pipe.recv()
            try:
                session = session or Session(job)
                answer = method(session, *args, **kwargs)
            except Exception as error:
                pipe.send((_status_of(error), describe(error)))
                return
            if job.settings.device != "cpu":  # the other back ends' workers share the card
                torch.cuda.empty_cache()
            pipe.send((OK, answer))
