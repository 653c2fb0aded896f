"""A program's backward programs, and what its forward pass keeps for them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._autodiff.reverse import pull
from jetfold._graph import Graph, Node, ancestors, leaf
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.backward import Backward, Flags, Inputs
from jetfold._runtime.executable import Call, Executable
from jetfold._runtime.forward_pass import Resumed
from jetfold._runtime.groups import Group
from jetfold._schedule import order

if TYPE_CHECKING:
    from jetfold._runtime.program import Program

_CPU_KEPT = 96 << 20
"""On a CPU, keeping more than this for a tiled batch is slower than computing it again."""
_CHEAP_TO_KEEP = 4 << 20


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
        return tuple(self.program.forward_pass.residuals(later))

    def _executable(self, present: Flags, kept: tuple[Node, ...]) -> tuple[Executable, Resumed]:
        """The backward pass from some kept values."""
        outputs = drop_markers(list(self.gradients(present).values()))
        resumed = self.program.forward_pass.resumed(kept, self.cotangents, outputs)
        return Executable(resumed.graph, self.program.compiler, tiled=not kept), resumed

    def _differentiable(self, present: Flags) -> tuple[Program, Resumed]:
        """The backward pass as a program of its own, from the inputs and cotangents."""
        given = [c for c, flag in zip(self.cotangents, present, strict=True) if flag]
        gradients = list(self.gradients(present).values())
        resumed = self.program.forward_pass.resumed((), given, gradients)
        return type(self.program)(resumed.graph), resumed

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
        sizes = [order.nbytes(node.type) for node in nodes]
        batched = sum(size for size, node in zip(sizes, nodes, strict=True) if node.batched)
        return [batched, sum(sizes) - batched]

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
        results = self._keeping(tuple(itertools.chain(*kept)), policy == "gradients")(tensors, call)
        start, passes = len(self.program.graph.outputs), []
        inputs = Inputs(tuple(tensors), [_torch.version(x) for x in tensors])
        for pullback, nodes in zip(self.pullbacks, kept, strict=True):
            values = results[start : start + len(nodes)]
            passes.append(Backward(self, pullback, policy, inputs, values, call))
            start += len(nodes)
        return results[: len(self.program.graph.outputs)], passes
