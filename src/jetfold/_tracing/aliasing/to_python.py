"""Values that leave for Python or NumPy."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._lowerings.random.distributions import assumed
from jetfold._tracing.aliasing.captured import same_bits
from jetfold._tracing.aliasing.mutation import write
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.trace import Trace

_WHAT = "handing a tensor's values to Python or NumPy"


class Loan:
    """An array stands for a traced tensor's memory, so a write to either must reach the other."""

    def __init__(
        self, trace: Trace, ref: Ref, memory: Tensor, value: Tensor, array: object
    ) -> None:
        self.trace = trace
        self.ref, self.memory, self.seen, self.array = ref, memory, value, weakref.ref(array)

    def reclaim(self) -> bool:
        """Record what has been written to the array, and say whether more can follow."""
        alive, trace = self.array() is not None, self.trace
        with _torch.Suspended():
            if same_bits(self.memory, self.seen):
                return alive
            self.seen = self.memory.clone()
            new = trace.input(self.seen)
        write(trace, self.ref, new.value)
        return alive

    def refresh(self, root: Ref) -> None:
        """`root` has been written to."""
        trace = self.trace
        if root is (self.ref.root or self.ref) and self.array() is not None:
            value = trace.read(self.ref)
            if trace.flags[value] & trace.mapping:
                what = "writing a mapped value to a tensor whose memory a NumPy array shares"
                raise unsupported(what, "Copy the array.")
            self.seen = trace.evaluate(value, _WHAT)
            with _torch.Suspended():
                self.memory.copy_(self.seen)


def to_array(
    trace: Trace, func: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object
) -> object:
    if not isinstance(tensor, Placeholder) and not trace.exported:
        trace.outside.forget(tensor)
        trace.outside.snapshot(tensor)  # NumPy may write to it
        with _torch.Suspended():
            return func(tensor, *args, **kwargs)
    if tensor.requires_grad and torch.is_grad_enabled() and not kwargs.get("force"):
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    value = trace.value(tensor, _WHAT)
    with _torch.Suspended():
        memory = value.clone()
        array = func(memory, *args, **kwargs)
    if func is not Tensor.__dlpack__:
        trace.loans.append(Loan(trace, trace.ref(tensor), memory, value, array))
    return array


def to_python(trace: Trace, func: Callable[..., object], tensor: Tensor) -> object:
    doubtful = func is Tensor.__bool__ and (trace.mapping or trace.exported or trace.replayable)
    if doubtful and not trace.is_constant(tensor) and (truth := assumed(tensor)) is not None:
        return truth
    if (
        isinstance(tensor, Placeholder)
        or trace.exported
        or trace.replayable
        or trace.outside.mutated
    ):
        return trace.ask(tensor, func)
    with _torch.Suspended():
        return func(tensor)


def all_true(trace: Trace, func: Callable[..., object], tensor: Tensor) -> object:
    """The argument checks of `torch.distributions`, which only branch on the result."""
    return trace.assume(tensor) if trace.is_constant(tensor) else func(tensor)


def on_real(
    trace: Trace, func: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object
) -> object:
    """Print or copy a tensor from outside."""
    if not trace.exported:
        trace.outside.flush(tensor, itself=True)
    elif func is Tensor.__deepcopy__:
        return tensor.detach().clone()
    with _torch.Suspended():
        return func(tensor, *args, **kwargs)


def by_entries(trace: Trace, func: Any, *args: Any) -> Tensor:
    """`apply_`, `map_` and `map2_`, which call Python on each entry."""
    *tensors, callback = args
    if any(map(trace.varies, tensors)):
        raise RuntimeError(f"Can't call {func.__name__}() on a tensor that is being differentiated")
    values = [trace.value(x, _WHAT) for x in tensors]
    with _torch.Suspended():
        result = func(values[0].clone(), *values[1:], callback)
    target: Tensor = tensors[0].copy_(result)
    return target
