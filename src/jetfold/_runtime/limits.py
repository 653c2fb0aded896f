"""Running a program that may meet a singular point, at no cost to the calls that meet none.

The terms that give the limits take time, and nearly always add nothing. So the program first runs
without them, and gives some flags with its results. If a flag is set, the program with the terms
takes over, for that call and the next few. Their number doubles each time that the plain program
fails again, so a function that always meets such a point wastes ever fewer runs.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._config import config
from jetfold._graph import Graph, Node, ancestors
from jetfold._limits.rewrite import Limited, take_limits
from jetfold._runtime.executable import Call


class Runnable(Protocol):
    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]: ...


P = TypeVar("P", bound=Runnable)
T = TypeVar("T")

_FIRST_PAUSE = 4


def tracked(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """The positions of the inputs whose gradients a backward pass may ask for."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([i for i, x in enumerate(tensors) if x.requires_grad])


def _is_repeatable(staged: Graph) -> bool:
    return all(x.op.pure and not x.params.get("rules") for x in ancestors(staged.outputs))


def _tried_first(limited: Limited, may_repeat: bool) -> list[Node]:
    """Reading the flags makes the host wait, as the check for finite results does."""
    if limited.flags and may_repeat and config.check_finite:
        return [*limited.plain, *limited.flags]
    return limited.exact()


def first_graph(staged: Graph, tensors: Sequence[Tensor]) -> Graph:
    """What a first call on these tensors runs: the graph with its flags, or else its limits."""
    limited = take_limits(staged.outputs, [staged.inputs[i] for i in tracked(tensors)])
    return Graph(staged.inputs, _tried_first(limited, _is_repeatable(staged)))


class Limits(Generic[P]):
    """The programs of one staged graph. Which limits they need depends on the tracked inputs."""

    def __init__(self, staged: Graph, build: Callable[[Graph, Sequence[Tensor]], P]) -> None:
        self._staged, self._build = staged, build
        self._repeatable = _is_repeatable(staged)
        self._pause, self._waiting = _FIRST_PAUSE, 0
        """How many calls the exact program takes after a flag, and how many of them are left."""
        self._limited: dict[tuple[tuple[int, ...], int], Limited] = {}
        self._programs: dict[tuple[Node, ...], P] = {}

    def _with_limits(self, wanted: tuple[int, ...], later: int) -> Limited:
        if (wanted, later) not in self._limited:
            inputs = [self._staged.inputs[i] for i in wanted]
            self._limited[wanted, later] = take_limits(self._staged.outputs, inputs, later)
        return self._limited[wanted, later]

    def _program(self, outputs: list[Node], tensors: Sequence[Tensor]) -> P:
        key = tuple(outputs)
        if key not in self._programs:
            self._programs[key] = self._build(Graph(self._staged.inputs, outputs), tensors)
        return self._programs[key]

    def exact(self, wanted: tuple[int, ...], later: int, tensors: Sequence[Tensor]) -> P:
        """The program with its limits, for a caller who differentiates it `later` more times."""
        return self._program(self._with_limits(wanted, later).exact(), tensors)

    def first(self, tensors: Sequence[Tensor]) -> P:
        limited = self._with_limits(tracked(tensors), 1)
        return self._program(_tried_first(limited, self._repeatable), tensors)

    def run(
        self,
        attempt: Callable[[P], tuple[list[Tensor], T]],
        wanted: tuple[int, ...],
        later: int,
        tensors: Sequence[Tensor],
    ) -> tuple[list[Tensor], T]:
        """`attempt` runs a program, and gives its results with whatever else its caller needs."""
        limited, count = self._with_limits(wanted, later), len(self._staged.outputs)
        outputs = _tried_first(limited, self._repeatable and not self._waiting)
        if len(outputs) == count:
            self._waiting = max(self._waiting - 1, 0)
            return attempt(self._program(outputs, tensors))
        # A later decomposition may meet the NaN of a tie. If not, the exact program fails too.
        with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            results, rest = attempt(self._program(outputs, tensors))
            with _torch.bare_kernels():
                if not any(flag.any() for flag in results[count:] if not flag.is_meta):
                    self._pause = _FIRST_PAUSE
                    return results[:count], rest
        self._waiting, self._pause = self._pause, self._pause * 2
        return attempt(self.exact(wanted, later, tensors))

    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
        attempt = lambda program: (program(tensors, call), None)
        return self.run(attempt, tracked(tensors), 1, tensors)[0]
