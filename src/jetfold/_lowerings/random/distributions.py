"""The argument checks of `torch.distributions` that branch in Python.

Most of its checks go through one operation, which the tracer turns into an assertion. A few say
`if not valid.all()` instead. Where `vmap` or `jit` leaves that without a value, the branch for
valid arguments is taken, and an assertion makes sure of it on every call.
"""

import inspect

from torch import Tensor

from jetfold._errors import user_line
from jetfold._lowerings.registry import require

_WHEN_VALID = {
    "torch.distributions.constraints._PositiveDefinite.check": True,
    "torch.distributions.constraints._PositiveSemidefinite.check": True,
    "torch.distributions.continuous_bernoulli.ContinuousBernoulli.__init__": True,
    "torch.distributions.geometric.Geometric.__init__": True,
    "torch.distributions.wishart.Wishart.__init__": False,
    "torch.distributions.wishart._mvdigamma": True,
}
"""The functions whose every branch on a tensor is a check, and how it goes for valid arguments."""
_HINT = "torch.nn.modules.transformer._detect_is_causal_mask"
"""It asks whether a mask is causal only to pick a kernel. Told no, the layer applies the mask."""


def _caller() -> str:
    """The full name of the innermost function on the stack that is not jetfold's."""
    frame = inspect.currentframe()
    while frame is not None:
        if not (module := frame.f_globals.get("__name__", "")).startswith("jetfold."):
            return f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return ""


def assumed(condition: Tensor) -> bool | None:
    """The truth of a tensor that has no value, if it is one of these checks that asks."""
    if (caller := _caller()) == _HINT:
        return False
    if caller not in _WHEN_VALID:
        return None
    error = ValueError(f"an argument fails the check in {caller} (at {user_line()})")
    require(condition == _WHEN_VALID[caller], error)
    return _WHEN_VALID[caller]
