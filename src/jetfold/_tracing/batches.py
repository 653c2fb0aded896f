"""Between a batch and its samples: the ways into and out of an open `vmap`."""

from collections.abc import Sequence

from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.staged import MAPPED
from jetfold._tracing import tape
from jetfold._tracing.placeholder import Placeholder, placeholder
from jetfold._tracing.recording import Level
from jetfold._tracing.references import Ref
from jetfold._tracing.trace import Trace


def sample(trace: Trace, level: Level, batch: Tensor) -> Placeholder:
    """One sample along the first axis."""
    with _torch.Unobserved():
        whole = batch.ref.meta if type(batch) is Placeholder else tape.meta_of(batch)
        meta = tape.dense(whole.type.with_shape(whole.shape[1:]), whole.strides[1:])
        if level.at_run_time:
            ref = trace.input(batch, tape.EXTERNAL | level.bit, meta)
        else:
            value = trace.value_of(batch)
            value = trace.record(tape.SAMPLE, (value,), trace.flags[value] | level.bit)
            ref = Ref(trace, value, meta)
    level.sources.append(ref.value)
    return placeholder(ref)


def stack(trace: Trace, level: Level, values: Sequence[int]) -> list[int]:
    """Some values for all of a level's samples, along a new first axis."""
    if not values:
        return []
    outermost = level is trace.maps[0] and not level.at_run_time
    size = None if level.at_run_time else level.size
    params = (("size", size), ("tiled", outermost))
    step = tape.Staged(MAPPED, len(values), len(level.sources), len(values), params)
    first = trace.record(step, (*values, *level.sources), 0)
    trace.flags[first:] = [trace.flags[value] & ~level.bit for value in values]
    return list(range(first, first + len(values)))


def stacked(trace: Trace, tensor: Tensor, levels: Sequence[Level]) -> int:
    """A tensor's value, with a leading axis for each of some open `vmap`s."""
    value = trace.value_of(tensor)
    for level in reversed(levels):
        if level.draws is not None:
            level.draws.finish()
        (value,) = stack(trace, level, [value])
    return value


def physical(trace: Trace, tensor: Tensor, levels: Sequence[Level], what: str) -> Tensor:
    """The real values of `stacked`."""
    if trace.outside.fence is not None:
        trace.outside.fence.refuse_effect(what)
    return trace.evaluate(stacked(trace, tensor, levels), what)


def from_physical(trace: Trace, tensor: Tensor, levels: Sequence[Level]) -> Tensor:
    """The inverse of `physical`."""
    if not (levels and levels[0].at_run_time):
        with _torch.Unobserved():
            tensor = placeholder(trace.input(tensor))
    for level in levels:
        tensor = sample(trace, level, tensor)
    return tensor
