"""The backward passes of a program, as graphs and as things to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.reverse import pull
from jetfold._graph import Graph, Node, Tangents, leaf, resize
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.executable import Call, Executable
from jetfold._runtime.forward_pass import ForwardPass, Resumed
from jetfold._runtime.groups import Group

Flags = tuple[bool, ...]
"""For each output of a group, whether it has a cotangent."""


class Differentiable(Protocol):
    """A `Program`, as its backward passes see it. They are programs too, under `create_graph`."""

    graph: Graph
    touched: list[frozenset[int]]
    checked: bool
    build_literal: Callable[[], Any]

    @property
    def forward(self) -> Executable: ...
    @property
    def forward_pass(self) -> ForwardPass: ...
    def literal(self) -> Differentiable: ...
    def derivative(self, graph: Graph) -> Differentiable: ...
    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]: ...


def _at_sizes(program: Differentiable, sizes: Sequence[int]) -> Differentiable:
    exact = program.derivative(resize(program.graph, sizes))
    exact.touched, exact.checked = program.touched, program.checked
    exact.build_literal = lambda: _at_sizes(program.literal(), sizes)
    return exact


class Loss(NamedTuple):
    """A scalar output, whose gradients can be computed before its cotangent is known."""

    present: Flags
    gradients: dict[int, Node]
    """For a cotangent of 1, by position among the program's inputs."""


class Pullback:
    """The backward passes of one group of outputs, one for each set of cotangents present."""

    def __init__(self, program: Differentiable, group: Group) -> None:
        self.program, self.group = program, group
        self.outputs = [program.graph.outputs[i] for i in group.outputs]
        self.cotangents = [leaf(node.type) for node in self.outputs]
        self.gradients = functools.cache(self._gradients)
        self.executable = functools.cache(self._executable)
        self.differentiable = functools.cache(self._differentiable)

    def _pull(self, cotangents: Tangents) -> dict[int, Node]:
        inputs = [self.program.graph.inputs[i] for i in self.group.inputs]
        zero: set[int] = set()
        for i, cotangent in zip(self.group.outputs, cotangents, strict=True):
            zero.update(() if cotangent is None else self.program.touched[i])
        triples = zip(
            self.group.inputs, inputs, pull(self.outputs, cotangents, inputs), strict=True
        )
        return {i: p.or_zeros(g, x.type) for i, x, g in triples if g is not None or i in zero}

    def _gradients(self, present: Flags) -> dict[int, Node]:
        """By position among the program's inputs, leaving out those that are absent."""
        return self._pull([c if f else None for c, f in zip(self.cotangents, present, strict=True)])

    @functools.cached_property
    def loss(self) -> Loss | None:
        """The first output that is a real scalar."""
        scalars = [i for i, y in enumerate(self.outputs) if not y.shape and not y.dtype.is_complex]
        if not scalars:
            return None
        present = tuple(i == scalars[0] for i in range(len(self.outputs)))
        seeds = [
            p.full(1, y.type) if f else None for y, f in zip(self.outputs, present, strict=True)
        ]
        found = self._pull(seeds)
        return Loss(present, dict(zip(found, drop_markers(list(found.values())), strict=True)))

    @functools.cached_property
    def residuals(self) -> tuple[Node, ...]:
        later = drop_markers(list(self.gradients((True,) * len(self.outputs)).values()))
        return tuple(self.program.forward_pass.residuals(later))

    def _executable(self, present: Flags, kept: tuple[Node, ...]) -> tuple[Executable, Resumed]:
        """The backward pass from some kept values."""
        outputs = drop_markers(list(self.gradients(present).values()))
        resumed = self.program.forward_pass.resumed(kept, self.cotangents, outputs)
        forward = self.program.forward
        run = Executable(resumed.graph, forward.compiler, tiled=not kept, variants=forward.variants)
        return run, resumed

    def _differentiable(self, present: Flags) -> tuple[Differentiable, Resumed]:
        """The backward pass as a program of its own, from the inputs and cotangents."""
        given = [c for c, flag in zip(self.cotangents, present, strict=True) if flag]
        gradients = list(self.gradients(present).values())
        resumed = self.program.forward_pass.resumed((), given, gradients)
        return self.program.derivative(resumed.graph), resumed

    def at_sizes(self, sizes: Sequence[int]) -> Pullback:
        """With numbers for the given symbols, for a call that breaks a backward pass's guard."""
        return Pullback(_at_sizes(self.program, sizes), self.group)

    @functools.cached_property
    def literal(self) -> Pullback:
        return Pullback(self.program.literal(), self.group)
