"""The record that every family of workloads fills in."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import ParamSpec, TypeAlias, TypeVar

import torch

AUTOGRAD, FUNC, JETFOLD, JIT, FLOOR = "autograd", "torch.func", "jetfold", "jetfold-jit", "floor"
FORWARD, BACKWARD = "forward", "backward"

# The timed call. Each element of its result is one quantity (a value, a gradient), held in a
# tensor or in nested sequences of tensors, and is compared with its counterpart as a whole.
Call: TypeAlias = Callable[[], tuple[object, ...]]

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Settings:
    """The choices that all cells of a run share."""

    size: str = "small"
    device: str = "cpu"
    num_threads: int = 1
    num_iters: int = 10
    seed: int = 0


@dataclass(frozen=True)
class Workload:
    """A computation that several back ends can run.

    `prepare(task, backend, settings)` does the untimed work. It runs right after seeding, and must
    draw the same numbers for every back end. `backends` lists the peers first, since the first
    result is the reference. `follows_default_dtype` says that `prepare` can be asked for float64.
    """

    name: str
    family: str
    tasks: tuple[str, ...]
    default_tasks: tuple[str, ...]
    backends: tuple[str, ...]
    prepare: Callable[[str, str, Settings], Call]
    count_parameters: Callable[[], int]
    follows_default_dtype: bool = False


def transforms_of(backend: str) -> ModuleType:
    """`torch.func` or `jetfold`: the same code runs on both, with the import changed."""
    return importlib.import_module("torch.func" if backend == FUNC else "jetfold")


def compiled_for(backend: str, function: Callable[P, R], retrace: bool = False) -> Callable[P, R]:
    """`function`, under `jit` if the back end asks for that."""
    if backend == JIT:
        function = transforms_of(backend).jit(function, retrace=retrace)
    return function


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)
