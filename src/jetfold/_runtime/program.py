"""A planned graph as a function of tensors, whose results join PyTorch's autograd."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.loops.written import has_rolled_loops, unrolled
from jetfold._config import config
from jetfold._graph import Graph, Node, ancestors, example
from jetfold._limits.rewrite import has_singular_points
from jetfold._planner.search import Plan, as_written, plan
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime import checks
from jetfold._runtime.autograd import Backward, Bridge
from jetfold._runtime.capture import as_aten
from jetfold._runtime.executable import Call, Compiler, Executable
from jetfold._runtime.forward_pass import ForwardPass
from jetfold._runtime.groups import groups, touched_by_kinks
from jetfold._runtime.limits import Limits, tracked
from jetfold._runtime.recolouring import Recolouring
from jetfold._runtime.variants import Variants
from jetfold._schedule.order import nbytes
from jetfold._sparsity.planning import is_coloured
from jetfold._targets.limits import refuse_if_too_large

_COST_OF_A_PLAN = 1e11
"""A large graph is analysed and planned in about the time that this much work takes."""


def compile_graph(
    staged: Graph, tensors: Sequence[Tensor] = (), compiler: Compiler | None = None
) -> Program:
    """`tensors` are the first call's, of which the planner may assume some to stay as they are."""
    if _torch.is_capturing():
        with _torch.Suspended():
            return _with_limits(staged, (), compiler)
    for node in staged.outputs:
        refuse_if_too_large(node, example(nbytes(node.type)))
    return _with_limits(staged, tensors, compiler)


def _with_limits(staged: Graph, tensors: Sequence[Tensor], compiler: Compiler | None) -> Program:
    if not has_singular_points(staged.outputs):
        return _compiled(staged, tensors, compiler)
    limits = Limits(staged, functools.partial(_compiled, compiler=compiler))
    program = copy.copy(limits.first(tensors))
    program.limits = limits
    return program


def _compiled(staged: Graph, tensors: Sequence[Tensor], compiler: Compiler | None) -> Program:
    found = plan(staged, assumable(staged, tensors), backward=trains(tensors))
    return planned(staged, found, tensors, compiler)


def trains(tensors: Sequence[Tensor]) -> bool:
    """Whether a call's results will have a backward pass, which the plan should then suit."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def assumable(staged: Graph, tensors: Sequence[Tensor]) -> dict[Node, Tensor]:
    if not config.check_finite:
        return {}
    return {x: t for x, t in zip(staged.inputs, tensors, strict=False) if not t.requires_grad}


def planned(
    staged: Graph, found: Plan, tensors: Sequence[Tensor], compiler: Compiler | None = None
) -> Program:
    touched, best = touched_by_kinks(staged), found.candidates[0]
    program = Program(Graph(staged.inputs, best.outputs), touched, compiler)
    program.checked = best.checked or has_rolled_loops(staged.outputs)
    program.build_literal = functools.cache(
        lambda: Program(Graph(staged.inputs, as_written(unrolled(staged.outputs))), touched)
    )
    program.general = functools.cache(lambda: _compiled(staged, (), compiler))
    positions = [staged.inputs.index(node) for node in found.assumed]
    program.assumed = {i: tensors[i].clone() for i in positions}
    if positions and is_coloured(best.outputs):
        at_once = compiler is None and found.candidates[1].cost - best.cost > _COST_OF_A_PLAN
        build = functools.partial(_compiled, staged, compiler=compiler)
        program.recolouring = Recolouring(positions, build, program.general, at_once)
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
        self._verdicts = [i for i, y in enumerate(graph.outputs) if checks.is_read_by_host(y)]
        """The outputs that the graph leaves on their device, to be read with the other checks."""
        outputs = [y.args[0] if checks.is_read_by_host(y) else y for y in graph.outputs]
        self.graph, self.compiler = Graph(graph.inputs, outputs), compiler
        self.touched = touched or [frozenset()] * len(graph.outputs)
        self.build_literal: Callable[[], Program] = lambda: self
        self.general: Callable[[], Program] = lambda: self
        self.recolouring: Recolouring | None = None
        """It stands in for `general()` where the plan is a colouring."""
        self.limits: Limits[Program] | None = None
        """If the graph has a norm or a spectrum, this picks the program that each call runs."""
        self.checked = False
        self.assumed: dict[int, Tensor] = {}
        self._disproved = False
        """Whether a call has been wasted, because it ran before a false assumption showed."""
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

    @functools.cached_property
    def _checks_afterwards(self) -> bool:
        """Whether the assumptions are read after the pass, which must then be safe to repeat."""
        return not all(x.is_cpu for x in self.assumed.values()) and all(
            x.op.pure and not x.params.get("rules") for x in ancestors(self.graph.outputs)
        )

    def _for_capture(self, tensors: Sequence[Tensor]) -> Program:
        """A program that reads no values. It is not kept, since it may hold fake tensors."""
        wanted = tracked(tensors)
        with _torch.Suspended():
            program = self if self.limits is None else self.limits.exact(wanted, 1, ())
            program = program.general() if program.assumed else program
            program = program.literal() if program.checked else program
        return Program(program.graph, program.touched, as_aten)

    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
        if self.compiler is not as_aten and _torch.is_capturing():
            return self._for_capture(tensors)(tensors, call)
        if self.limits is not None:
            return self.limits(tensors, call)
        pairs: list[tuple[Tensor, Tensor]] = []
        if self.assumed:
            pairs = [(tensors[i], value) for i, value in self.assumed.items()]
            if self._disproved or not config.check_finite or any(x.requires_grad for x, _ in pairs):
                return (self.recolouring or self.general())(tensors, call)
            if not self._checks_afterwards:
                if not checks.read((), pairs)[1]:
                    return (self.recolouring or self.general())(tensors, call)
                pairs = []
        wanted: tuple[int, ...] = ()
        if torch.is_grad_enabled():
            wanted = tuple([i for i, x in enumerate(tensors) if x.requires_grad])
        passes: Sequence[Backward] = ()
        if wanted:
            results, passes = self.bridge(wanted).run(tensors, call)
        else:
            results = self.forward(tensors, call)
        checked = self.checked and config.check_finite
        if checked or pairs or self._verdicts:
            verdicts = [results[i] for i in self._verdicts]
            finite, as_assumed, verdicts = checks.read(results if checked else (), pairs, verdicts)
            if not as_assumed:
                self._disproved = True
                return (self.recolouring or self.general())(tensors, call)
            if not finite:
                return self.literal()(tensors, call)
            for i, verdict in zip(self._verdicts, verdicts, strict=True):
                results[i] = verdict
        for backward in passes:
            backward.attach(results, tensors)
        return results
