"""`torch.enable_grad()` where the tracer has taken the gradients to be off for good.

It does so in two places, to spare the tape a marker for each step: in a transform that is called
under `no_grad`, and in the `forward` of a custom Function.
"""

from collections.abc import Callable

from jetfold import _torch
from jetfold._tracing import tape
from jetfold._tracing.tape import AUTOGRAD, Input
from jetfold._tracing.trace import Trace


def set_grad_enabled(trace: Trace, func: Callable[[bool], None], enabled: bool) -> None:
    func(enabled)
    if trace.reverse != trace.autograd:  # a reverse transform is open, and has its own mode
        return
    if trace.autograd != AUTOGRAD:
        _switch_in_forward(trace, enabled)
    elif enabled and not (trace.differentiable or trace.inference or _torch.state.stand_ins):
        _begin_tracking(trace)


def _switch_in_forward(trace: Trace, enabled: bool) -> None:
    """A result has a graph only if it is computed from the arguments while gradients are on.

    Otherwise the arguments go without the flag, so that what `forward` saves keeps its derivatives.
    """
    for value in map(trace.read, trace.requiring):
        trace.flags[value] = trace.flags[value] & ~trace.autograd | trace.autograd * enabled


def _begin_tracking(trace: Trace) -> None:
    """From here on results join PyTorch's autograd. What was computed so far is a constant."""
    trace.differentiable = True
    trace.unrepeatable("it switches gradients on under no_grad")
    tracked = {value for value, tensor in trace.tensors.items() if tensor.requires_grad}
    for value in range(len(trace.flags)):
        step, operands = trace.values.producer(value)[0]
        if step in (tape.ALIAS, tape.SAMPLE) and operands[0] in tracked:
            tracked.add(value)
    for value in tracked:
        trace.flags[value] |= AUTOGRAD
    for ref in {x.ref for reference in trace.issued if (x := reference()) is not None}:
        is_input = isinstance(trace.values.producer(ref.value)[0][0], Input)
        if not (is_input or trace.flags[ref.value] & (AUTOGRAD | trace.closed)):
            ref.value = trace.record(tape.NO_GRAD, (ref.value,), trace.flags[ref.value])
