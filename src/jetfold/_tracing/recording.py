"""The tape of one outermost call, and the transforms that are open on it.

This is the lowest of the tracer's three layers, and knows values only by their numbers.
`references.py` adds the tensors that hold them, and `trace.py` the operations on those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from jetfold._errors import user_line
from jetfold._tracing import tape
from jetfold._tracing.random.chunked_rng import ChunkedDraws
from jetfold._tracing.replayable import Replayable
from jetfold._tracing.tape import AUTOGRAD, Entry, Job, Step


@dataclass
class Level:
    """An open transform. Values that depend on its sources carry its bit."""

    kind: Literal["reverse", "forward", "map"]
    bit: int
    size: int = 0
    randomness: str = "error"
    at_run_time: bool = False
    """The size is not part of the tape."""
    lasting: bool = False
    """The derivative is taken after the trace has ended, as an outermost `vjp`'s is."""
    draws: ChunkedDraws | None = None
    sources: list[int] = field(default_factory=list)


class Recording:
    def __init__(
        self, run: Callable[[Job], list[Tensor]], exported: bool = False, replayable: bool = False
    ) -> None:
        """An `exported` tape will run without the function whatever happens, so it has no values.

        A `replayable` one may, if what `replay` has noted allows it.
        """
        self.run, self.exported, self.replayable = run, exported, replayable
        self.entries: list[Entry] = []
        self.flags: list[int] = []
        self.tensors: dict[int, Tensor] = {}
        self.numbers: dict[int, float] = {}
        self.lines: list[str] | None = None
        self.checks: list[tuple[int, Exception]] = []
        self.replay = Replayable()
        self.fallbacks: list[str] = []
        self.levels: list[Level] = []
        self.sweeps = 0
        """How many Jacobians are open."""
        self.directions: list[str] = []
        """The `randomness` of each open `jacfwd`."""
        self.size: int | None = None
        self.chunk: int | None = None
        self.reverse, self.forward, self.mapping, self.closed = AUTOGRAD, 0, 0, 0
        self.next_bit = 4
        self.linear = 0
        """The bit of values that Python must not read, because a rule must be linear in them."""
        self.differentiable = torch.is_grad_enabled()
        self.inference = torch.is_inference_mode_enabled()

    def unrepeatable(self, cause: str) -> None:
        """The function did something that its tape will not do again, so `jit` must not replay."""
        if self.replayable and self.replay.obstacle is None:
            self.replay.obstacle = f"{cause} (at {user_line()})"

    def record(self, step: Step, operands: tuple[int, ...], flags: int) -> int:
        """Append an entry, and give the number of its first value."""
        first = len(self.flags)
        self.entries.append((step, operands))
        if step.count == 1:
            self.flags.append(flags)
        else:
            self.flags += [flags] * step.count
        if self.lines is not None:
            self.lines.append(user_line())
        return first

    def flags_of(self, values: Sequence[int]) -> int:
        flags = 0
        for value in values:
            flags |= self.flags[value]
        return flags

    def untracked(self, value: int) -> int:
        """A value as a step made under `no_grad` or `inference_mode` gives it."""
        flags = self.flags[value]
        if torch.is_inference_mode_enabled() and not self.inference:
            return self.record(tape.DETACH, (value,), flags & ~(self.reverse | self.forward))
        if flags & self.reverse:
            return self.record(tape.NO_GRAD, (value,), flags & ~self.reverse)
        return value

    def without_tangents(self, first: int, count: int = 1) -> int:
        """Copies of some values in a row, as a step made while forward mode is off gives them."""
        values = range(first, first + count)
        detached = [self.record(tape.DETACH, (value,), self.flags[value]) for value in values]
        for constant, value in zip(detached, values, strict=True):
            # Such a write has the tangent of its new value, and the cotangent goes to the old one.
            flags = self.flags[value] & ~self.forward
            self.record(tape.UntrackedWrite(True), (constant, value), flags)
        return len(self.flags) - count

    # Levels

    def new_bit(self) -> int:
        self.next_bit <<= 1
        return self.next_bit >> 1

    def open(self, kind: Literal["reverse", "forward", "map"], **options: Any) -> Level:
        level = Level(kind, self.new_bit(), **options)
        self.levels.append(level)
        self._toggle(level)
        return level

    def close(self, level: Level) -> None:
        assert self.levels.pop() is level
        self._toggle(level)
        if level.kind == "map":
            self.closed |= level.bit
            if level.draws is not None:
                level.draws.finish()

    def _toggle(self, level: Level) -> None:
        mask = "mapping" if level.kind == "map" else level.kind
        setattr(self, mask, getattr(self, mask) ^ level.bit)

    @property
    def autograd(self) -> int:
        """The bit of PyTorch's autograd: `AUTOGRAD`, or a new one inside a custom `forward`."""
        return self.reverse & -self.reverse

    @property
    def maps(self) -> list[Level]:
        return [level for level in self.levels if level.kind == "map"]
