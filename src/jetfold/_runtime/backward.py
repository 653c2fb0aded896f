"""One call's backward pass, as PyTorch's autograd sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._runtime.executable import Call

if TYPE_CHECKING:
    from jetfold._runtime.bridge import Bridge, Pullback

Flags = tuple[bool, ...]


def all_finite(tensors: Sequence[Tensor | None]) -> bool:
    with _torch.bare_kernels():
        sums = [
            x.sum(dtype=torch.promote_types(x.dtype, torch.float32))
            for x in tensors
            if x is not None and (x.is_floating_point() or x.is_complex()) and not x.is_meta
        ]
        return all(abs(total.item()) < float("inf") for total in sums)


class Inputs(NamedTuple):
    """One call's tensors with their versions, which all of its backward passes share."""

    tensors: Sequence[Tensor]
    versions: Sequence[int]


class Backward:
    """The state of one call for one group of outputs."""

    results: list[Tensor]

    def __init__(
        self,
        bridge: Bridge,
        pullback: Pullback,
        policy: str,
        inputs: Inputs,
        kept: list[Tensor],
        call: Call,
    ) -> None:
        self.bridge, self.pullback, self.policy, self.call = bridge, pullback, policy, call
        self.nodes = pullback.residuals if policy == "residuals" else ()
        self.inputs: Inputs | None = inputs
        self.kept = kept
        self.waiting = set(range(len(pullback.outputs)))
        self.freed = self.used = False

    def __del__(self) -> None:
        if not self.used:
            self.bridge.expected = False

    def _unchanged(self, positions: Sequence[int]) -> Sequence[Tensor]:
        if self.inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True the first time."
            )
        tensors, versions = self.inputs
        for i in positions:
            if _torch.version(tensors[i]) != versions[i]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensors[i].shape)} that a "
                    "jetfold transform read."
                )
        return tensors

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
            inputs = self._unchanged(pullback.executable(present, ())[1].reads)
            program, resumed = pullback.differentiable(present)
            results = program(resumed.arguments(inputs, (), given), self.call)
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
            executable, resumed = pullback.executable(present, nodes)
            inputs = self._unchanged(resumed.reads)
            results = executable(
                resumed.arguments(inputs, kept if nodes else (), cotangents), self.call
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


def attach(backward: Backward, *inputs: Tensor) -> Sequence[Tensor]:
    apply: Callable[..., Sequence[Tensor]] = _Attach.apply
    return apply(backward, *inputs)
