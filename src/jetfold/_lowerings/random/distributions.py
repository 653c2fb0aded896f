"""The argument checks of `torch.distributions` that branch in Python.

Most of its checks go through one operation, which the tracer turns into an assertion. A few say
`if not valid.all()` instead. Where `vmap` leaves that without a value, the branch for valid
arguments is taken. There, and under `jit`, the program makes sure of the branch on every call.
"""

from torch import Tensor

from jetfold import _torch
from jetfold._errors import user_line
from jetfold._lowerings.registry import require


def assumed(condition: Tensor) -> bool | None:
    """The truth of a tensor that has no value, if it is one of these checks that asks."""
    if (caller := _torch.calling_function()) == _torch.CAUSAL_HINT:
        return False
    if caller not in _torch.ARGUMENT_CHECKS:
        return None
    if (trace := _torch.state.trace).has_value(condition):
        truth: bool = trace.assume(condition)
        return truth
    error = ValueError(f"an argument fails the check in {caller} (at {user_line()})")
    require(condition == _torch.ARGUMENT_CHECKS[caller], error)
    return _torch.ARGUMENT_CHECKS[caller]
