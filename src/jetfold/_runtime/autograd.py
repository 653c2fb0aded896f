"""How a program's results join PyTorch's autograd, and what a call keeps for its backward pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._config import config
from jetfold._graph import Graph, Node, ancestors
from jetfold._runtime import checks
from jetfold._runtime.executable import Call, Executable
from jetfold._runtime.groups import Group
from jetfold._runtime.pullback import Differentiable, Flags, Pullback
from jetfold._runtime.snapshot import Snapshot
from jetfold._runtime.variants import Keep, Variant
from jetfold._schedule import order
from jetfold._targets import target_of
from jetfold._targets.cost import flops

_CHEAP_TO_KEEP = 4 << 20
"""Bytes. Up to this much is kept even for a backward pass that is not expected."""
_DEAR = 16
"""Floating-point operations for each byte of residuals, as in layers some hundreds wide."""
PATIENCE = 3
"""So many calls in a row prepare for a backward pass, although none has followed yet."""


class Expectation:
    """Whether a backward pass is likely to follow a program's next call.

    Parameters nearly always require gradients, in a validation loop too, so only the calls can
    tell. A backward pass may come several calls late, as in `(loss(a) + loss(b)).backward()`, so
    the patience grows to the longest wait that has been seen.
    """

    def __init__(self) -> None:
        self.calls = self._calls_at_last_backward = 0
        self._patience = PATIENCE

    def __bool__(self) -> bool:
        return self.calls - self._calls_at_last_backward < self._patience

    @property
    def is_confirmed(self) -> bool:
        """Whether any call has had a backward pass."""
        return self._calls_at_last_backward > 0

    def meet(self, call: int) -> None:
        """The backward pass of a call has come. Calls are counted from 0."""
        self._calls_at_last_backward = self.calls
        self._patience = max(self._patience, self.calls - call)


class Bridge:
    """The forward pass for one set of inputs that require gradients, and what it leaves behind.

    It keeps the residuals while they fit, or for a scalar loss its gradients, or else the inputs.
    """

    def __init__(self, program: Differentiable, found: list[Group]) -> None:
        self.program = program
        self.pullbacks = [Pullback(program, group) for group in found]
        self.expected = Expectation()

    @functools.cached_property
    def _residual_sizes(self) -> list[int]:
        nodes = {node for pullback in self.pullbacks for node in pullback.residuals}
        sizes = [order.nbytes(node.type) for node in nodes]
        batched = sum(size for size, node in zip(sizes, nodes, strict=True) if node.batched)
        return [batched, sum(sizes) - batched]

    @functools.cached_property
    def _pure(self) -> bool:
        return all(
            node.op.pure and not node.params.get("rules")
            for node in ancestors(self.program.graph.outputs)
        )

    @functools.cached_property
    def _may_compute_ahead(self) -> bool:
        """Whether the forward pass may give a loss's gradients, for a cotangent of 1.

        The true cotangent multiplies them later. In float16 it is what keeps them from
        underflowing (a loss scale) or overflowing (an average), so it must come first there.
        """
        if len(self.pullbacks) != 1 or not self._pure or not self.pullbacks[0].loss:
            return False
        nodes = ancestors(self.pullbacks[0].outputs)
        dtypes = {t.dtype.to_real() for x in nodes for t in x.parts or (x.type,)}
        smallest = torch.finfo(torch.float32).tiny
        return all(torch.finfo(t).tiny <= smallest for t in dtypes if t.is_floating_point)

    def keeps(self, call: Call) -> Keep:
        """What the next call's forward pass keeps."""
        forward = self.program.forward
        if (forward.compiler is not None or forward.is_tiled(call)) and self._may_compute_ahead:
            return Keep.GRADIENTS if self.expected else Keep.INPUTS
        size, limit = sum(map(call.weigh, self._residual_sizes)), forward.budget
        if not self._pure or size <= min(_CHEAP_TO_KEEP, limit):
            return Keep.RESIDUALS
        if forward.tileable:
            tiles = target_of(forward.device).tiles
            # Wide layers cost far more to compute again than to read back, so they may keep more.
            # That waits for a first backward pass, unless changing over would cost a compilation.
            is_trained = self.expected.is_confirmed or forward.compiler is not None
            is_over = is_trained and size > tiles.kept
            is_dear = is_over and flops(forward.nodes, call.weigh) > _DEAR * size
            limit = 0 if call.chunk else min(limit // tiles.share, tiles.kept * (1 + is_dear))
        return Keep.RESIDUALS if size <= limit and self.expected else Keep.INPUTS

    def kept(self, keep: Keep) -> list[tuple[Node, ...]]:
        """For each group, the nodes that the forward pass adds to its outputs."""
        if keep is Keep.GRADIENTS and (loss := self.pullbacks[0].loss):
            return [tuple(loss.gradients.values())]
        return [pullback.residuals if keep is Keep.RESIDUALS else () for pullback in self.pullbacks]

    def forward(self, keep: Keep) -> Executable:
        """The forward pass, which gives what it keeps after the program's results."""
        plain = self.program.forward

        def build() -> Executable:
            inputs, outputs = plain.graph
            if not (kept := list(itertools.chain(*self.kept(keep)))):
                return plain
            graph, tiled = Graph(inputs, [*outputs, *kept]), keep is Keep.GRADIENTS
            return Executable(graph, plain.compiler, tiled, len(outputs), plain.variants)

        return plain.variants.get(self, Variant(keep=keep), build)

    def run(self, tensors: Sequence[Tensor], call: Call) -> tuple[list[Tensor], list[Backward]]:
        """The program's results, which have no place in the autograd graph yet."""
        if not self.pullbacks:
            return self.program.forward(tensors, call), []
        if call.symbols and self.program.checked:
            self.program.literal()  # its guards must be known while another program can take over
        keep = self.keeps(call)
        results = self.forward(keep)(tensors, call)
        count, passes = len(self.program.graph.outputs), []
        # A pass that recomputes everything also reads what PyTorch would not have saved.
        inputs = Snapshot(tensors, copy_up_to=_CHEAP_TO_KEEP if keep is Keep.INPUTS else 0)
        kept = iter(results[count:])
        for pullback, nodes in zip(self.pullbacks, self.kept(keep), strict=True):
            values = list(itertools.islice(kept, len(nodes)))
            passes.append(Backward(self.expected, pullback, keep, inputs, values, call))
        self.expected.calls += 1
        return results[:count], passes


class Backward:
    """The state of one call for one group of outputs."""

    def __init__(
        self,
        expected: Expectation,
        pullback: Pullback,
        keep: Keep,
        inputs: Snapshot,
        kept: list[Tensor],
        call: Call,
    ) -> None:
        self.expected, self.number = expected, expected.calls
        self.pullback, self.keep, self.call = pullback, keep, call
        self.inputs: Snapshot | None = inputs
        self.kept = kept
        self.results: list[Tensor] = []
        self.waiting = set(range(len(pullback.outputs)))
        """The outputs that have had no cotangent yet."""
        self.freed = False

    def attach(self, results: list[Tensor], tensors: Sequence[Tensor]) -> None:
        """Replace this group's results by tensors that backpropagate to the call's inputs."""
        group = self.pullback.group
        self.results = [results[i] for i in group.outputs]
        apply: Callable[..., Sequence[Tensor]] = _Attach.apply
        attached = apply(self, *[tensors[i] for i in group.inputs])
        for i, result in zip(group.outputs, attached, strict=True):
            results[i] = result

    def gradients(
        self, cotangents: Sequence[Tensor | None], kept: Sequence[Tensor] | None
    ) -> dict[int, Tensor]:
        """`kept` is `None` if it has been freed."""
        self.expected.meet(self.number)
        try:
            found = self._checked(self.pullback, cotangents, kept)
            self.call.require_guards()
            return found
        except Exception as error:
            if not self.call.is_excluded(error):
                raise
        self.pullback = self.pullback.at_sizes(self.call.sizes)
        self.call, self.keep = self.call.plain, Keep.INPUTS
        return self._checked(self.pullback, cotangents, None)

    def _checked(
        self, pullback: Pullback, cotangents: Sequence[Tensor | None], kept: Sequence[Tensor] | None
    ) -> dict[int, Tensor]:
        present = tuple([cotangent is not None for cotangent in cotangents])
        found = self._by(pullback, present, cotangents, kept)
        checked = pullback.program.checked and config.check_finite
        if checked and not checks.read(list(found.values()))[0]:
            return self._by(pullback.literal, present, cotangents, None)
        return found

    def _by(
        self,
        pullback: Pullback,
        present: Flags,
        cotangents: Sequence[Tensor | None],
        kept: Sequence[Tensor] | None,
    ) -> dict[int, Tensor]:
        if self.inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True the first time."
            )
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if torch.is_grad_enabled():
            self.inputs.check(pullback.executable(present, ())[1].reads)
            program, resumed = pullback.differentiable(present)
            self.call.require_guards()
            results = program([*map(self.inputs.tracked, resumed.reads), *given], self.call)
        elif (
            kept is not None
            and self.keep is Keep.GRADIENTS
            and (loss := pullback.loss)
            and loss.present == present
        ):
            self.inputs.check(pullback.group.inputs)
            pairs = zip(loss.gradients, kept, strict=True)
            return {i: x * given[0].to(x.device) for i, x in pairs}
        else:
            if kept is None or self.keep is not Keep.RESIDUALS:
                kept = ()
            executable, resumed = pullback.executable(present, pullback.residuals if kept else ())
            self.inputs.check(resumed.reads)
            results = executable(resumed.arguments(self.inputs.values, kept, cotangents), self.call)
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
            # Outputs that the user computed apart may be in one group, because equal nodes merge.
            # PyTorch would let each of them backpropagate once, so the inputs stay until all have.
            state.freed = True
            state.waiting.difference_update(i for i, c in enumerate(cotangents) if c is not None)
            if not state.waiting:
                state.inputs = None
        return (None, *map(found.get, state.pullback.group.inputs))
