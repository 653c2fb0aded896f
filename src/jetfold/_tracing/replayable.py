"""What a recording notes beside its tape, so that the tape can run again without the function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Draw(NamedTuple):
    """A random input of the tape, and how to draw it again."""

    value: int
    entry: int
    sample: Callable[[Sequence[Tensor]], Tensor]
    """From the distribution's parameters."""
    parameters: tuple[int, ...]
    generator: torch.Generator | None


class Independence(NamedTuple):
    """A derivative by the input `variable` took the inputs `others` to be unrelated to it."""

    variable: int
    others: frozenset[int]


@dataclass
class Replayable:
    obstacle: str | None = None
    """The first thing that the function did which its tape would not do again."""
    has_read: bool = False
    """Whether Python has seen values that may differ in the next call."""
    assumed: list[tuple[int, bool]] = field(default_factory=list)
    """The conditions that Python has branched on, and whether each was true throughout."""
    draws: list[Draw] = field(default_factory=list)
    independent: set[Independence] = field(default_factory=set)
    origins: dict[int, Tensor] = field(default_factory=dict)
    """The user's tensor for each input, where the tape may hold a copy or a plain view of it."""
    made: list[Tensor] = field(default_factory=list)
    """The tensors that the function made on NumPy's memory."""
    held: set[int] = field(default_factory=set)
    """The `id` of each object that a hook or a custom rule on the tape refers to."""
    on_call: Callable[[object, Sequence[object]], None] | None = None
    """Shown each function, with its arguments, that the function mode is asked to call."""
