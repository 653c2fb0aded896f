"""The function mode: a short cut for common calls, and the calls that never reach the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._lowerings.registry import DECOMPOSITIONS, LOWERINGS, REPLACEMENTS
from jetfold._tracing import custom, sparse, storage, subscripts
from jetfold._tracing.mutation import rebind
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.trace import Trace

aten = torch.ops.aten
_TENSORS = {Placeholder, Tensor, nn.Parameter}
_MAYBE_SPARSE, _STRIDED = sparse.calls.MAYBE_SPARSE, torch.strided
_SHORT_CUTS: dict[Any, dict[int, Any]] = {}
"""For a function and a pattern of plain arguments, the ATen operation that it would dispatch to.

A pattern has one digit for each argument: 1 for a tensor, 2 for a number.
"""
_DIGITS = {**dict.fromkeys(_TENSORS, 1), int: 2, float: 2}


class Interceptor:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if type(arg) in _MAYBE_SPARSE and arg.layout is not _STRIDED:
                return sparse.calls.call(self.trace, func, args, kwargs or {})
        patterns = _SHORT_CUTS.get(func)
        if patterns is None:
            special = _SPECIAL.get(func)
            if special is not None:
                return special(self.trace, func, *args, **(kwargs or {}))
            func = REPLACEMENTS.get(func, func)
        elif not kwargs:
            pattern = 0
            for arg in args:
                pattern = pattern * 10 + _DIGITS.get(type(arg), 9)
            op = patterns.get(pattern)
            if op is not None and not _torch.autocast_is_on():
                result = self.trace.apply(op, args, {})
                if result is not NotImplemented:
                    return result
        return func(*args, **kwargs) if kwargs else func(*args)


def find_short_cuts() -> None:
    """Skipping the dispatcher halves the cost of recording an operation."""

    def add(name: str, patterns: dict[int, Any], *aliases: Any) -> None:
        usable = {
            k: op for k, op in patterns.items() if op in LOWERINGS and op not in DECOMPOSITIONS
        }
        for function in (getattr(torch, name, None), getattr(Tensor, name, None), *aliases):
            if function is not None:
                _SHORT_CUTS[function] = usable

    unary = """abs cos exp expm1 lgamma log log1p mean neg reciprocal relu rsqrt sigmoid sin sqrt
    square sum t tanh"""
    for name in unary.split():
        add(name, {1: getattr(aten, name).default})
    for name in ("add", "sub", "mul", "div"):
        add(name, dict.fromkeys((11, 12), getattr(aten, name).Tensor))
    for name in ("lt", "le", "gt", "ge"):
        add(name, {11: getattr(aten, name).Tensor, 12: getattr(aten, name).Scalar})
    add("pow", {11: aten.pow.Tensor_Tensor, 12: aten.pow.Tensor_Scalar}, Tensor.__pow__)
    add("__rsub__", {12: aten.rsub.Scalar})
    add("matmul", {11: aten.matmul.default})
    add("linear", dict.fromkeys((11, 111), aten.linear.default), nn.functional.linear)


def _export(trace: Trace, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Values leave for Python or NumPy."""
    if type(tensor) is not Placeholder and not trace.once:
        trace.flush_aliases(tensor, itself=True)
        if func is not Tensor.tolist:
            trace.snapshot(tensor)  # NumPy may write to it
        with _torch.Suspended():
            return func(tensor, *args, **kwargs)
    forced = func is Tensor.tolist or kwargs.get("force")
    if not forced and tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    value = trace.value(tensor, "handing a tensor's values to Python or NumPy")
    with _torch.Suspended():
        return func(value.clone(), *args, **kwargs)


def _show(trace: Trace, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not trace.once:
        trace.flush_aliases(tensor, itself=True)
    with _torch.Suspended():
        return func(tensor, *args, **kwargs)


def _get_data(trace: Trace, func: Any, tensor: Tensor) -> Tensor:
    return tensor.detach()


def _set_data(trace: Trace, func: Any, tensor: Tensor, new: Tensor) -> None:
    if tensor.shape == new.shape and tensor.dtype == new.dtype:
        tensor.detach().copy_(new.detach())
    else:
        rebind(tensor, trace.ref(new.detach()), "assigning another shape or dtype to .data")


def _detach_in_place(trace: Trace, func: Any, tensor: Tensor) -> Tensor:
    rebind(tensor, trace.ref(tensor.detach()), "detach_")
    return tensor


def _require_grad(trace: Trace, func: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    """On a tensor from outside, the flag is set for real, and the tape learns of it."""
    trace.set_requires_grad(trace.ref(tensor), requires_grad)
    with _torch.Suspended():
        return func(tensor, requires_grad)


def _factory(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    wanted = kwargs.pop("requires_grad", False)
    result = func(*args, **kwargs)
    return result.requires_grad_() if wanted else result


def _storage_offset(trace: Trace, func: Any, tensor: Tensor) -> Any:
    return storage.storage_offset(tensor.ref) if type(tensor) is Placeholder else func(tensor)


def _backward(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> None:
    raise unsupported("backward() inside a transform", "Use jetfold.grad or torch.autograd.grad.")


def _ignore(trace: Trace, func: Any, tensor: Tensor) -> None:
    if type(tensor) is not Placeholder:
        func(tensor)


_FACTORIES = """arange empty empty_like eye full full_like linspace ones ones_like rand rand_like randn
randn_like tensor zeros zeros_like"""
_SPECIAL: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: subscripts.get_item,
    Tensor.__setitem__: subscripts.set_item,
    Tensor.numpy: _export,
    Tensor.__array__: _export,
    Tensor.tolist: _export,
    Tensor.__repr__: _show,
    Tensor.__format__: _show,
    Tensor.data.__get__: _get_data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.detach_: _detach_in_place,
    Tensor.requires_grad_: _require_grad,
    Tensor.requires_grad.__set__: _require_grad,  # type: ignore[attr-defined]
    Tensor.storage_offset: _storage_offset,
    Tensor.retain_grad: _ignore,
    Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    Tensor.register_hook: custom.register_hook,
    torch.autograd.grad: custom.autograd_grad,
    **sparse.calls.CONSTRUCTORS,
    **{getattr(torch, name): _factory for name in _FACTORIES.split()},
}
