"""Compiling for sizes that each call gives. Such code takes them as integers, after its tensors.

PyTorch has symbolic integers and guards of its own. Ours become its for the compilation, and its
guards become a condition that is checked on each call.
"""

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold._backends.inductor import private
from jetfold._backends.inductor.private import Function
from jetfold._graph import GuardError, Shape, Type, at_length

_REACH, _SMALL = 32, 4096
"""Inductor decides from the examples which loops are worth several threads. So its code serves up
to this many times their sizes, or up to this size if that is more."""


class Inputs:
    """Fake tensors and symbolic integers. The last of `sizes` is also the mapped length."""

    def __init__(self, types: Sequence[Type], strides: Sequence[Shape], sizes: Sequence[int]):
        self._mode, self.sizes = private.symbolic_integers(sizes)
        self._shapes, self._examples = self._mode.shape_env, sizes
        with self._mode:
            self.tensors = [
                torch.empty_strided(
                    at(x.shape, self.sizes), at(steps, self.sizes), dtype=x.dtype, device=x.device
                )
                for x, steps in zip(types, strides, strict=True)
            ]

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        return private.tracing_in(self._mode)

    @property
    def has_fixed_a_size(self) -> bool:
        return any(size.node.expr.is_number for size in self.sizes)

    def condition(self) -> str:
        """What the sizes must satisfy for all that has been traced and compiled, as Python."""
        guards = self._shapes.produce_guards_expression(self.sizes) or "True"
        bounds = [f"L['t{i}'] <= {max(_REACH * n, _SMALL)}" for i, n in enumerate(self._examples)]
        return " and ".join([guards, *bounds])


def at(shape: Shape, sizes: Sequence[int]) -> Shape:
    return tuple([at_length(size, sizes[-1], sizes) for size in shape]) if sizes else shape


def guarded(function: Function, condition: str | None) -> Function:
    """A function that raises `GuardError` in place of running at sizes that fail a condition."""
    if condition is None:
        return function
    code = compile(condition, "<jetfold compiled guards>", "eval")

    def run(*args: Tensor | int) -> Sequence[Tensor]:
        sizes = {f"t{i}": size for i, size in enumerate(x for x in args if type(x) is int)}
        if not eval(code, {"math": math, "torch": torch, "L": sizes}):
            raise GuardError(f"this compiled code holds only where {condition}")
        return function(*args)

    return run
