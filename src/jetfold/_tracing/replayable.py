"""What a recording notes beside its tape, so that `jit` can tell whether to run the tape again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Draw(NamedTuple):
    """A random input of the tape, and how to draw it again."""

    value: int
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
    draws: list[Draw] = field(default_factory=list)
    independent: list[Independence] = field(default_factory=list)
    held: set[int] = field(default_factory=set)
    """The `id` of each object that a hook or a custom rule on the tape refers to."""
    on_attribute: Callable[[Tensor, str], None] | None = None
    """Called before Python reads or sets the autograd state of a tensor from outside."""
