"""A planned graph as a function of tensors, whose results join PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from jetfold._graph import Graph, Node
from jetfold._planner.search import Plan, as_written, plan
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.autograd import Bridge
from jetfold._runtime.executable import Call, Compiler, Executable
from jetfold._runtime.finite import all_finite
from jetfold._runtime.forward_pass import ForwardPass
from jetfold._runtime.groups import groups, touched_by_kinks
from jetfold._runtime.variants import Variants


def compile_graph(
    staged: Graph, tensors: Sequence[Tensor] = (), compiler: Compiler | None = None
) -> Program:
    """`tensors` are the first call's, of which the planner may assume some to stay as they are."""
    return planned(staged, plan(staged, assumable(staged, tensors)), tensors, compiler)


def assumable(staged: Graph, tensors: Sequence[Tensor]) -> dict[Node, Tensor]:
    return {x: t for x, t in zip(staged.inputs, tensors, strict=False) if not t.requires_grad}


def planned(
    staged: Graph, found: Plan, tensors: Sequence[Tensor], compiler: Compiler | None = None
) -> Program:
    touched, best = touched_by_kinks(staged), found.candidates[0]
    program = Program(Graph(staged.inputs, best.outputs), touched, compiler)
    program.checked = best.checked
    program.build_literal = functools.cache(
        lambda: Program(Graph(staged.inputs, as_written(staged.outputs)), touched)
    )
    program.general = functools.cache(lambda: compile_graph(staged, (), compiler))
    positions = [staged.inputs.index(node) for node in found.assumed]
    program.assumed = {i: tensors[i].clone() for i in positions}
    return program


class Program:
    """A graph with no staged transforms, but with the markers that a backward pass needs.

    If `checked`, the plan changed mode across a singular operation, and `literal()` takes over
    whenever a result is not finite. `general()` does if an input is not as `assumed`.
    """

    def __init__(
        self,
        graph: Graph,
        touched: list[frozenset[int]] | None = None,
        compiler: Compiler | None = None,
    ) -> None:
        self.graph, self.compiler = graph, compiler
        self.touched = touched or [frozenset()] * len(graph.outputs)
        self.build_literal: Callable[[], Program] = lambda: self
        self.general: Callable[[], Program] = lambda: self
        self.checked = False
        self.assumed: dict[int, Tensor] = {}
        self.derived: dict[Hashable, object] = {}
        """What callers have built on this program, which lives as long as it does."""
        self.variants = Variants()
        self._bridges: dict[tuple[int, ...], Bridge] = {}

    @functools.cached_property
    def forward(self) -> Executable:
        graph = Graph(self.graph.inputs, drop_markers(self.graph.outputs))
        return Executable(graph, self.compiler, variants=self.variants)

    def literal(self) -> Program:
        return self.build_literal()

    def derivative(self, graph: Graph) -> Program:
        """A backward pass as a program, for `create_graph`. It is not compiled."""
        return Program(graph)

    @functools.cached_property
    def forward_pass(self) -> ForwardPass:
        return ForwardPass(self.forward.graph)

    def bridge(self, wanted: tuple[int, ...]) -> Bridge:
        if wanted not in self._bridges:
            self._bridges[wanted] = Bridge(self, groups(self.graph, wanted, self.touched))
        return self._bridges[wanted]

    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
        for i, value in self.assumed.items():
            if tensors[i].requires_grad or not torch.equal(tensors[i], value):
                return self.general()(tensors, call)
        wanted: tuple[int, ...] = ()
        if torch.is_grad_enabled():
            wanted = tuple([i for i, x in enumerate(tensors) if x.requires_grad])
        if not wanted:
            results = self.forward(tensors, call)
            if self.checked and not all_finite(results):
                return self.literal()(tensors, call)
            return results
        bridge = self.bridge(wanted)
        results, passes = bridge.run(tensors, call)
        if self.checked and not all_finite(results):
            return self.literal()(tensors, call)
        for backward in passes:
            backward.attach(results, tensors)
        return results
