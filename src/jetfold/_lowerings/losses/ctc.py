"""Connectionist temporal classification (Graves et al., 2006).

The loss is minus the log of a sum over alignments, and its gradient is minus the posterior of each
class at each frame. Both run on PyTorch's kernels. Higher orders differentiate the recursion.

The primitives take scores `[..., frames, classes]`, labels `[..., longest]`, and the numbers of
frames and of labels that count, `[...]`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._autodiff.fused import fused, vjp_of
from jetfold._graph import Node, Primitive, Tangents, axis_rules
from jetfold._lowerings.indexing.indexing import counting, position
from jetfold._lowerings.movement.padding import pad
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.softmax import logsumexp
from jetfold._lowerings.registry import aten, decomposition, emit, require

_IMPOSSIBLE = -1e30
"""Stands for log 0. With -∞, the weights among states that no path reaches would be NaN."""


def _recursion(scores: Node, labels: Node, frames: Node, lengths: Node, blank: int) -> Node:
    """The states are the labels, with a blank before, between and after them."""
    last = labels.ndim - 1
    pairs = p.stack([p.full(blank, labels.type), labels], -1)
    states = pad(p.reshape(pairs, (*labels.shape[:-1], 2 * labels.shape[-1])), (0, 1), blank)
    state = counting(states, last)
    may_skip = p.eq(state & p.like(1, state), 1) & p.ne(states, pad(states, (2, -2), -1))
    emitted = p.gather(scores, p.unsqueeze(states, -2), -1)
    counts = counting(emitted, last) < p.reshape(frames, (*frames.shape, 1, 1))
    emitted = p.where(counts & ~(emitted < _IMPOSSIBLE), emitted, _IMPOSSIBLE)
    alpha = p.broadcast(p.where(p.eq(state, 0), p.like(0, scores), _IMPOSSIBLE), states.shape)
    for frame, live in zip(p.unbind(emitted, -2), p.unbind(counts, -2), strict=True):
        skipped = p.where(may_skip, pad(alpha, (2, -2), _IMPOSSIBLE), _IMPOSSIBLE)
        arrived = logsumexp(p.stack([alpha, pad(alpha, (1, -1), _IMPOSSIBLE), skipped], -2), -2)
        alpha = p.where(live, arrived + frame, alpha)
    end = p.unsqueeze(lengths, -1) * 2
    total = logsumexp(p.where((state <= end) & (state >= end - 1), alpha, _IMPOSSIBLE), -1)
    return p.where(total < _IMPOSSIBLE / 2, math.inf, -total)


def _arguments(scores: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor) -> list[Any]:
    """As PyTorch's kernels take them: one batch axis, behind the frames."""
    count = frames.numel()
    return [
        scores.reshape(count, *scores.shape[-2:]).transpose(0, 1),
        labels.reshape(count, labels.shape[-1]),
        frames.reshape(-1),
        lengths.reshape(-1),
    ]


def _loss_kernel(scores: Tensor, *rest: Tensor, blank: int) -> Tensor:
    if scores.is_meta or not scores.numel():
        return scores.new_zeros(scores.shape[:-2])
    losses: Tensor = aten._ctc_loss.Tensor(*_arguments(scores, *rest), blank)[0]
    return losses.reshape(scores.shape[:-2])


def _gradient_kernel(scores: Tensor, *rest: Tensor, blank: int, forgiving: bool) -> Tensor:
    """PyTorch's backward kernel gives exp(scores) - posterior, which is right only after a softmax.

    Normalising each frame leaves the posterior as it is, and keeps the difference accurate.
    """
    if scores.is_meta or not scores.numel():
        return scores.new_zeros(scores.shape)
    absent = scores == -math.inf
    logs = scores.log_softmax(-1).masked_fill_(absent, -math.inf)
    arguments = _arguments(logs, *rest)
    losses, alpha = aten._ctc_loss.Tensor(*arguments, blank)
    biased = aten._ctc_loss_backward.Tensor(
        torch.ones_like(losses), *arguments, losses, alpha, blank, False
    )
    unused = torch.arange(scores.shape[-2], device=scores.device) >= rest[1].unsqueeze(-1)
    if forgiving:
        unused |= (losses == math.inf).reshape(*rest[1].shape, 1)
    gradient: Tensor = biased.transpose(0, 1).reshape(scores.shape) - logs.exp_()
    return gradient.masked_fill_(absent | unused.unsqueeze(-1), 0).contiguous()


def _gradient(
    scores: Node, labels: Node, frames: Node, lengths: Node, blank: int, **_: object
) -> Node:
    ones = p.full(1, scores.type.with_shape(scores.shape[:-2]))
    losses = functools.partial(
        _recursion, labels=labels, frames=frames, lengths=lengths, blank=blank
    )
    return vjp_of(losses, [scores], [ones], [True])[0]


def _flops(node: Node) -> int:
    scores, labels = node.args[:2]
    return 20 * math.prod(scores.shape[:-1]) * (2 * labels.shape[-1] + 1)


CTC_GRADIENT = fused(
    "ctc_gradient",
    _gradient_kernel,
    _gradient,
    infer=lambda scores, *_, **__: scores.type,
    batch=p.batch_leading(),
    axes=axis_rules.leading(2),
    flops=_flops,
    fusible=False,
)


def _loss_jvp(node: Node, tangents: Tangents) -> Node:
    assert tangents[0] is not None
    return p.sum_(tangents[0] * CTC_GRADIENT(*node.args, **node.params), (-2, -1))


CTC = Primitive(
    "ctc",
    lambda scores, *_, **__: scores.type.with_shape(scores.shape[:-2]),
    lambda *args, blank, forgiving: _loss_kernel(*args, blank=blank),
    jvp=_loss_jvp,
    batch=p.batch_leading(),
    axes=axis_rules.leading(2),
    flops=_flops,
    fusible=False,
)
"""With `forgiving`, a target that has no alignment has a zero gradient, and not NaN."""


def _losses(
    scores: Node, labels: Node, frames: Node, lengths: Node, blank: int, forgiving: bool
) -> Node:
    labels, frames, lengths = (
        p.convert(x, torch.int64, scores.device) for x in (labels, frames, lengths)
    )
    labels = p.where(counting(labels, 1) < p.unsqueeze(lengths, 1), labels, blank)
    labels = position(labels, scores, scores.shape[2])
    by_sample = p.swap(widened(scores), 0, 1)
    losses = CTC(by_sample, labels, frames, lengths, blank=blank, forgiving=forgiving)
    return p.like(p.where(p.eq(losses, math.inf), 0, losses) if forgiving else losses, scores)


def _padded(targets: Tensor, lengths: Tensor) -> Tensor:
    """Targets that are given end to end, as rows."""
    total = len(targets)
    require(
        lengths.sum() == total,
        RuntimeError("ctc_loss: target_lengths must add up to the length of targets"),
    )
    longest = int(lengths.max()) if _torch.state.trace.is_constant(lengths) else total
    places = (lengths.cumsum(0) - lengths).unsqueeze(1) + torch.arange(
        longest, device=lengths.device
    )
    return targets[places.clamp(max=total - 1)]


@decomposition(aten.ctc_loss)
def _ctc_loss(
    scores: Tensor,
    targets: Tensor,
    frame_counts: Tensor | Sequence[int],
    label_counts: Tensor | Sequence[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    # As tensors, the lengths are inputs of the program and no part of its key.
    frames, lengths = (torch.as_tensor(x).reshape(-1) for x in (frame_counts, label_counts))
    batch = scores.unsqueeze(1) if scores.ndim == 2 else scores
    if batch.ndim != 3 or not batch.numel() or targets.ndim not in (1, 2):
        raise RuntimeError("ctc_loss needs log_probs [T, N, C] or [T, C], and 1D or 2D targets")
    if not 0 <= blank < batch.shape[2]:
        raise RuntimeError("blank must be in label range")
    if frames.is_floating_point() or lengths.is_floating_point():
        raise RuntimeError("input_lengths and target_lengths must be integral")
    if not len(frames) == len(lengths) == batch.shape[1]:
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    labels = targets if targets.ndim == 2 else _padded(targets, lengths)
    if len(labels) != len(lengths):
        raise RuntimeError("ctc_loss: padded targets must have one row for each sample")
    for name, counts, most in (("input", frames, len(batch)), ("target", lengths, labels.shape[1])):
        message = f"ctc_loss: {name}_lengths must lie between 0 and {most}"
        require((counts >= 0) & (counts <= most), RuntimeError(message))
    losses: Tensor = emit(_losses, batch, labels, frames, lengths, blank, zero_infinity)
    if reduction == 1:
        return (losses / lengths.clamp(min=1).to(losses)).mean()
    return losses.sum() if reduction == 2 else losses if scores.ndim == 3 else losses.squeeze(0)
