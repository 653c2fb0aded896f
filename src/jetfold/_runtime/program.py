"""A planned graph as a function of tensors, whose results join PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Graph, Node, ancestors, leaf
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime import memory
from jetfold._runtime.executable import Call, Compiler, Executable
from jetfold._runtime.residuals import Group, groups, residuals, resumed, touched_by_kinks
from jetfold._transforms.planner import Plan, as_written, plan
from jetfold._transforms.reverse import pull

Flags = tuple[bool, ...]

_CPU_KEPT = 96 << 20
"""On a CPU, keeping more than this for a tiled batch is slower than computing it again."""
_CHEAP_TO_KEEP = 4 << 20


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
    program.literal = functools.cache(
        lambda: Program(Graph(staged.inputs, as_written(staged.outputs)), touched)
    )
    program.unassuming = functools.cache(lambda: compile_graph(staged, (), compiler))
    positions = [staged.inputs.index(node) for node in found.assumed]
    program.assumed = {i: tensors[i].clone() for i in positions}
    return program


def all_finite(tensors: Sequence[Tensor | None]) -> bool:
    with _torch.bare_kernels():
        sums = [
            x.sum(dtype=torch.promote_types(x.dtype, torch.float32))
            for x in tensors
            if x is not None and (x.is_floating_point() or x.is_complex()) and not x.is_meta
        ]
        return all(abs(total.item()) < float("inf") for total in sums)


class Program:
    """A graph with no staged transforms, but with the markers that a backward pass needs.

    If `checked`, the plan changed mode across a singular operation, and `literal()` takes over
    whenever a result is not finite. `unassuming()` does if an input is not as `assumed`.
    """

    def __init__(
        self,
        graph: Graph,
        touched: list[frozenset[int]] | None = None,
        compiler: Compiler | None = None,
    ) -> None:
        self.graph, self.compiler = graph, compiler
        self.touched = touched or [frozenset()] * len(graph.outputs)
        self.literal: Callable[[], Program] = lambda: self
        self.unassuming: Callable[[], Program] = lambda: self
        self.checked = False
        self.assumed: dict[int, Tensor] = {}
        self.derived: dict[Any, Any] = {}
        """What callers have built on this program, which lives as long as it does."""
        self._bridges: dict[tuple[int, ...], Bridge] = {}

    @functools.cached_property
    def forward(self) -> Executable:
        return Executable(Graph(self.graph.inputs, drop_markers(self.graph.outputs)), self.compiler)

    def bridge(self, wanted: tuple[int, ...]) -> Bridge:
        if wanted not in self._bridges:
            self._bridges[wanted] = Bridge(self, groups(self.graph, wanted, self.touched))
        return self._bridges[wanted]

    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
        for i, value in self.assumed.items():
            if tensors[i].requires_grad or not torch.equal(tensors[i], value):
                return self.unassuming()(tensors, call)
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
            group = backward.pullback.group
            backward.results = [results[i] for i in group.outputs]
            attached = _attach(backward, *[tensors[i] for i in group.inputs])
            for i, result in zip(group.outputs, attached, strict=True):
                results[i] = result
        return results


class Pullback:
    """The backward programs of one group of outputs, one for each set of cotangents present."""

    def __init__(self, program: Program, group: Group) -> None:
        self.program, self.group = program, group
        self.outputs = [program.graph.outputs[i] for i in group.outputs]
        self.cotangents = [leaf(node.type) for node in self.outputs]
        self.everything = (True,) * len(self.outputs)
        self.gradients = functools.cache(self._gradients)
        self.executable = functools.cache(self._executable)
        self.differentiable = functools.cache(self._differentiable)

    def _pull(self, cotangents: Sequence[Node | None]) -> dict[int, Node]:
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
    def loss(self) -> tuple[Flags, dict[int, Node]] | None:
        """If an output is a scalar: its place, and its gradients for a cotangent of 1."""
        scalars = [i for i, y in enumerate(self.outputs) if not y.shape and not y.dtype.is_complex]
        if not scalars:
            return None
        present = tuple(i == scalars[0] for i in range(len(self.outputs)))
        seeds = [
            p.full(1, y.type) if f else None for y, f in zip(self.outputs, present, strict=True)
        ]
        gradients = self._pull(seeds)
        return present, dict(zip(gradients, drop_markers(list(gradients.values())), strict=True))

    @functools.cached_property
    def residuals(self) -> tuple[Node, ...]:
        later = drop_markers(list(self.gradients(self.everything).values()))
        return tuple(residuals(self.program.forward.graph.outputs, later))

    def _executable(self, present: Flags, kept: tuple[Node, ...]) -> tuple[Executable, list[int]]:
        """The backward pass from some kept values, and the program's inputs that it reads."""
        inputs, outputs = self.program.graph.inputs, list(self.gradients(present).values())
        graph = resumed(inputs, kept, self.cotangents, drop_markers(outputs))
        executable = Executable(graph, self.program.compiler, tiled=not kept)
        read = set(executable.nodes)
        return executable, [i for i, node in enumerate(inputs) if node in read]

    def _differentiable(self, present: Flags) -> Program:
        """The backward pass as a program of its own, from the inputs and cotangents."""
        given = [c for c, flag in zip(self.cotangents, present, strict=True) if flag]
        return Program(
            Graph([*self.program.graph.inputs, *given], list(self.gradients(present).values()))
        )

    @functools.cached_property
    def literal(self) -> Pullback:
        return Pullback(self.program.literal(), self.group)


class Bridge:
    """The forward pass for one set of inputs that require gradients, and what it leaves behind.

    It keeps the residuals while they fit, or for a scalar loss its gradients, or else nothing.
    """

    def __init__(self, program: Program, found: list[Group]) -> None:
        self.program = program
        self.pullbacks = [Pullback(program, group) for group in found]
        self.expected = True
        """Whether a backward pass followed the last call. Parameters nearly always require one."""
        self._keeping = functools.cache(self._forward_keeping)

    def _forward_keeping(self, kept: tuple[Node, ...], tiled: bool) -> Executable:
        forward = self.program.forward
        if not kept:
            return forward
        graph = Graph(forward.graph.inputs, [*forward.graph.outputs, *kept])
        return Executable(graph, forward.compiler, tiled, owned=len(forward.graph.outputs))

    @functools.cached_property
    def _residual_sizes(self) -> list[int]:
        nodes = {node for pullback in self.pullbacks for node in pullback.residuals}
        sizes = [memory.nbytes(node.type) for node in nodes]
        tagged = sum(size for size, node in zip(sizes, nodes, strict=True) if node.tagged)
        return [tagged, sum(sizes) - tagged]

    def residual_bytes(self, call: Call) -> int:
        return int(sum(map(call.weigh, self._residual_sizes)))

    def policy(self, call: Call) -> str:
        """What the forward pass keeps: "gradients", "residuals" or "inputs"."""
        forward = self.program.forward
        fused = forward.compiler is not None or forward.is_tiled(call)
        if fused and len(self.pullbacks) == 1 and self._pure and self.pullbacks[0].loss:
            return "gradients" if self.expected else "inputs"
        size = self.residual_bytes(call)
        if not self._pure or size <= min(_CHEAP_TO_KEEP, forward.budget):
            return "residuals"
        limit = forward.budget
        if forward.tileable and forward.device.type == "cpu":
            limit = 0 if call.chunk else min(limit, _CPU_KEPT)
        return "residuals" if size <= limit and self.expected else "inputs"

    def kept(self, policy: str) -> list[tuple[Node, ...]]:
        """For each group, the nodes that the forward pass adds to its outputs."""
        if policy == "gradients" and (loss := self.pullbacks[0].loss):
            return [tuple(loss[1].values())]
        return [pullback.residuals if policy == "residuals" else () for pullback in self.pullbacks]

    @functools.cached_property
    def _pure(self) -> bool:
        return all(
            node.op.pure and not node.params.get("rules")
            for node in ancestors(self.program.graph.outputs)
        )

    def run(self, tensors: Sequence[Tensor], call: Call) -> tuple[list[Tensor], list[Backward]]:
        if not self.pullbacks:
            return self.program.forward(tensors, call), []
        policy = self.policy(call)
        kept = self.kept(policy)
        results = self._keeping(sum(kept, ()), policy == "gradients")(tensors, call)
        start, passes = len(self.program.graph.outputs), []
        for pullback, nodes in zip(self.pullbacks, kept, strict=True):
            values = results[start : start + len(nodes)]
            passes.append(Backward(self, pullback, policy, tensors, values, call))
            start += len(nodes)
        return results[: len(self.program.graph.outputs)], passes


class Backward:
    """The state of one call for one group of outputs."""

    results: list[Tensor]

    def __init__(
        self,
        bridge: Bridge,
        pullback: Pullback,
        policy: str,
        tensors: Sequence[Tensor],
        kept: list[Tensor],
        call: Call,
    ) -> None:
        self.bridge, self.pullback, self.policy, self.call = bridge, pullback, policy, call
        self.nodes = pullback.residuals if policy == "residuals" else ()
        self.inputs: list[Tensor] | None = list(tensors)
        self.versions = [_torch.version(x) for x in tensors]
        self.kept = kept
        self.waiting = set(range(len(pullback.outputs)))
        self.freed = self.used = False

    def __del__(self) -> None:
        if not self.used:
            self.bridge.expected = False

    def _unchanged(self, positions: Any) -> list[Tensor]:
        if self.inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True the first time."
            )
        for i in positions:
            if _torch.version(self.inputs[i]) != self.versions[i]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(self.inputs[i].shape)} that a "
                    "jetfold transform read."
                )
        return self.inputs

    def gradients(
        self, cotangents: Sequence[Tensor | None], kept: Sequence[Tensor] | None
    ) -> dict[int, Tensor]:
        """`kept` is `None` if it has been freed."""
        self.used = self.bridge.expected = True
        present = tuple([cotangent is not None for cotangent in cotangents])
        found = self._by(self.pullback, present, cotangents, kept)
        if self.pullback.program.checked and not all_finite(list(found.values())):
            return self._by(self.pullback.literal, present, cotangents, None)
        return found

    def _by(
        self, pullback: Pullback, present: Flags, cotangents: Any, kept: Any
    ) -> dict[int, Tensor]:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if torch.is_grad_enabled():
            inputs = self._unchanged(pullback.executable(present, ())[1])
            results = pullback.differentiable(present)([*inputs, *given], self.call)
        elif (
            kept is not None
            and self.policy == "gradients"
            and (loss := pullback.loss)
            and loss[0] == present
        ):
            self._unchanged(pullback.group.inputs)
            return {i: x * given[0].to(x.device) for i, x in zip(loss[1], kept, strict=True)}
        else:
            nodes = () if kept is None else self.nodes
            executable, read = pullback.executable(present, nodes)
            results = executable(
                [*self._unchanged(read), *(kept if nodes else ()), *cotangents], self.call
            )
        return dict(zip(pullback.gradients(present), results, strict=True))


class _Attach(torch.autograd.Function):
    """Gives results that have been computed already their place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.state = backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*backward.kept)
        results, backward.results, backward.kept = backward.results, [], []
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        state: Backward = ctx.state
        kept = None if state.freed else ctx.saved_tensors
        found = _torch.over_batched_grads(lambda cts: state.gradients(cts, kept), cotangents)
        if not _torch.graph_is_retained():
            # Merging may have joined outputs that the user computed apart, so each gets one turn.
            state.freed = True
            state.waiting.difference_update(i for i, c in enumerate(cotangents) if c is not None)
            if not state.waiting:
                state.inputs = None
        return (None, *map(found.get, state.pullback.group.inputs))


def _attach(backward: Backward, *inputs: Tensor) -> Sequence[Tensor]:
    apply: Callable[..., Sequence[Tensor]] = _Attach.apply
    return apply(backward, *inputs)
