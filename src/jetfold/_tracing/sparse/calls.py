"""How a call with a sparse tensor is recorded: by a rule that works on indices and values.

A rule gets the user's arguments, and may decline with `NotImplemented`. A call that no rule takes
runs on the spot, provided that no derivative has to pass through it.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._products.sparse_autograd import CsrTensor
from jetfold._tracing.sparse.tensor import (
    TracedSparse,
    is_traceable,
)
from jetfold._tracing.trace import Trace

Rule = Callable[..., Any]

MAYBE_SPARSE = {Tensor, nn.Parameter, CsrTensor, TracedSparse}
"""The types whose layout the function mode has to look at."""
CONSTRUCTORS: dict[Any, Rule] = {}
"""The function mode's handlers for calls that make a sparse tensor of dense ones."""

_RULES: dict[Any, Rule] = {}
_METADATA = {
    *("dim", "ndimension", "size", "numel", "__len__", "is_floating_point", "is_complex"),
    *("element_size", "get_device", "__hash__"),
}
_ANSWERED = {"_nnz", "is_coalesced", "dense_dim", "sparse_dim", "__repr__"}
_OPERATORS = "set setitem iadd isub imul idiv itruediv ifloordiv imod ipow"
_WRITES = {f"__{name}__" for name in _OPERATORS.split()}
_signature = functools.cache(inspect.signature)


def call(trace: Trace, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record a call that has a sparse argument."""
    found, name = _RULES.get(func), getattr(func, "__name__", str(func))
    if found is None and (name in _METADATA or name == "__get__"):
        return func(*args, **kwargs)
    if name in _ANSWERED:  # a traced tensor answers these itself
        with _torch.Suspended():
            return getattr(args[0], name)(**kwargs)
    matrices = [x for x in (*args, *kwargs.values()) if _is_not_strided(x)]
    if found is not None and all(map(is_traceable, matrices)) and _accepts(found, args, kwargs):
        result = found(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return _run_now(trace, func, name, args, kwargs)


def _is_not_strided(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout is not torch.strided


def _accepts(function: Rule, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _run_now(
    trace: Trace,
    func: Callable[..., object],
    name: str,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> Any:
    what = f"this use of {name} with a sparse tensor"
    remedy = "Use jetfold.sparse's products, work on .values(), or call .to_dense()."
    if (
        name in _WRITES
        or kwargs.get("out") is not None
        or (name.endswith("_") and not name.endswith("__"))
    ):
        raise unsupported(f"the in-place {name} with a sparse tensor", remedy)

    def real(x: Any) -> Any:
        if isinstance(x, TracedSparse):
            indices, values = tuple(map(real, x.structure.indices)), real(x.stored)
            with _torch.Suspended():
                return x.structure._replace(indices=indices).holding(values)
        if _is_not_strided(x):
            if trace.exported or (x.requires_grad and trace.differentiable):
                raise unsupported(what, remedy)
            trace.unrepeatable(f"it gives a sparse tensor to {name}")
            return x
        if not isinstance(x, Tensor):
            return x
        if (x.is_floating_point() or x.is_complex()) and trace.varies(x):
            raise unsupported(f"derivatives of {what}", remedy)
        value = trace.value(x, what)
        with _torch.Suspended():
            return value.clone()

    args, kwargs = _torch.tree_map(real, (args, kwargs))
    with _torch.Suspended():
        return func(*args, **kwargs)


def rule(*targets: Any) -> Callable[[Rule], Rule]:
    """Register a rule. A name stands for the function and the method that have it."""

    def register(function: Rule) -> Rule:
        for target in targets:
            if isinstance(target, str):
                found = [getattr(owner, target, None) for owner in (torch, Tensor)]
                _RULES.update({func: function for func in found if callable(func)})
            else:
                _RULES[target] = function
        return function

    return register


def constructor(*targets: object) -> Callable[[Rule], Rule]:
    """Register a rule for calls that make a sparse tensor of dense ones."""

    def register(function: Rule) -> Rule:
        def construct(
            trace: Trace, func: Callable[..., object], *args: object, **kwargs: object
        ) -> object:
            result = (
                function(*args, **kwargs) if _accepts(function, args, kwargs) else NotImplemented
            )
            if result is NotImplemented:
                return _run_now(trace, func, func.__name__, args, kwargs)
            return result

        CONSTRUCTORS.update(dict.fromkeys(targets, construct))
        return function

    return register
