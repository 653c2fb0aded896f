"""The function mode: a short cut for common calls, and calls that never reach the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._lowerings.registry import DECOMPOSITIONS, LOWERINGS, REPLACEMENTS
from jetfold._tracing import grad_modes, sparse, tape
from jetfold._tracing.aliasing import storage, to_python
from jetfold._tracing.aliasing.mutation import rebind
from jetfold._tracing.intercept import subscripts
from jetfold._tracing.loops.operators import cond, scan, while_loop
from jetfold._tracing.placeholder import Placeholder, placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.subclasses import intercepts_calls
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules import autograd, hooks

aten = torch.ops.aten
_TENSORS = {Placeholder, Tensor, nn.Parameter}
_MAYBE_SPARSE, _STRIDED = sparse.calls.MAYBE_SPARSE, torch.strided
_SHORT_CUTS: dict[Any, dict[int, Any]] = {}
"""For a function and a pattern of plain arguments, the ATen operation that it would dispatch to.

A pattern has one digit in base 4 for each argument: 1 for a tensor, 2 for a number.
"""
_DIGITS: dict[type, int] = {**dict.fromkeys(_TENSORS, 1), int: 2, float: 2}
_OPERATORS = {
    **{name: name for name in ("sub", "pow", "eq", "lt", "le", "gt", "ge")},
    **{"add": "add radd", "mul": "mul rmul", "div": "truediv", "__rsub__": "rsub"},
}
"""For a method, the operators that mean the same."""
_NO_KEYWORDS: dict[str, Any] = {}


class Interceptor:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    @_torch.hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = self.trace
        if trace.loans:
            trace.reclaim()
        if trace.replay.on_call is not None:
            trace.replay.on_call(func, (*args, *kwargs.values()) if kwargs else args)
        pattern = 0
        for arg in (*args, *kwargs.values()) if kwargs else args:
            kind = type(arg)
            if kind is Placeholder:
                pattern = pattern * 4 + 1
            elif kind in _MAYBE_SPARSE and arg.layout is not _STRIDED:
                return sparse.calls.call(trace, func, args, kwargs or {})
            else:
                pattern = pattern * 4 + _DIGITS.get(kind, 3)
        for kind in types:
            if intercepts_calls(kind) and _torch.subclasses_are_called():
                return NotImplemented  # the subclass goes first, and its own calls come here
        patterns = _SHORT_CUTS.get(func)
        if patterns is None:
            special = _SPECIAL.get(func)
            if special is not None:
                return (
                    special(trace, func, *args, **kwargs) if kwargs else special(trace, func, *args)
                )
            func = REPLACEMENTS.get(func, func)
        elif not kwargs and (op := patterns.get(pattern)) and not _torch.autocast_is_on():
            result = trace.apply(op, args, _NO_KEYWORDS)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs) if kwargs else func(*args)


def find_short_cuts() -> None:
    """Skipping the dispatcher halves the cost of recording an operation."""

    def add(name: str, patterns: dict[int, object], *aliases: object) -> None:
        usable = {
            int(str(k), 4): op
            for k, op in patterns.items()
            if op in LOWERINGS and op not in DECOMPOSITIONS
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
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        patterns = {11: getattr(aten, name).Tensor, 12: getattr(aten, name).Scalar}
        add(name, patterns, getattr(Tensor, f"__{name}__"))
    add("softplus", {1: aten.softplus.default}, nn.functional.softplus)
    add("__or__", {11: aten.bitwise_or.Tensor})
    add("__and__", {11: aten.bitwise_and.Tensor})
    add("dot", {11: aten.dot.default})
    add("pow", {11: aten.pow.Tensor_Tensor, 12: aten.pow.Tensor_Scalar}, Tensor.__pow__)
    add("__rsub__", {12: aten.rsub.Scalar})
    add("matmul", {11: aten.matmul.default})
    add("linear", dict.fromkeys((11, 111), aten.linear.default), nn.functional.linear)
    for name, operators in _OPERATORS.items():
        for operator in operators.split():
            _add_operator(f"__{operator}__", _SHORT_CUTS[getattr(Tensor, name)])


def _add_operator(name: str, patterns: dict[int, object]) -> None:
    """An operator of a placeholder skips the function mode too, if ours is the only one."""
    inherited = getattr(Placeholder, name)
    # Python gives `tensor + placeholder` to the subclass first. Swapping the operands there would
    # make the first step of a loop differ from the others.
    direct = getattr(Tensor, f"__{name[3:]}") if name.startswith("__r") else None
    ops = {kind: patterns.get(4 + _DIGITS[kind]) for kind in (Placeholder, int, float)}

    def operator(x: Placeholder, other: Any) -> Any:
        op, trace = ops.get(type(other)) if type(x) is Placeholder else None, _torch.state.trace
        if op is not None and _torch.records_plainly(x.ref.trace) and not trace.loans:
            result = trace.apply(op, (x, other), _NO_KEYWORDS)
            if result is not NotImplemented:
                return result
        if direct is not None and type(other) in (Tensor, nn.Parameter):
            return direct(other, x)
        return inherited(x, other)

    setattr(Placeholder, name, operator)


def _get_data(trace: Trace, func: Callable[..., object], tensor: Tensor) -> Tensor:
    with _torch.Unobserved():  # a lazy module's parameter refuses `detach`
        return tensor.detach()


def _set_data(trace: Trace, func: Callable[..., object], tensor: Tensor, new: Tensor) -> None:
    """The tensor takes other memory, and keeps its place in the derivatives."""
    with _torch.Unobserved():
        alike = (tensor.size(), tensor.dtype) == (new.size(), new.dtype)
    if isinstance(tensor, Placeholder):
        operands = (trace.value_of(new.detach()), trace.value_of(tensor))
        value = operands[0]
        if alike:
            value = trace.record(tape.UntrackedWrite(False), operands, trace.flags_of(operands))
        elif trace.varies(tensor):
            what = "assigning another shape or dtype to the .data of a differentiated tensor"
            raise unsupported(what, "Use a new tensor.")
        meta = trace.ref(new).meta
        rebind(tensor, Ref(trace, value, tape.dense(meta.type, meta.strides)), ".data")
    elif not trace.exported:
        what = "assigning to the .data of a tensor from outside"
        trace.outside.replace_data(tensor, trace.value(new, what))
    elif alike:
        tensor.detach().copy_(new.detach())
    else:
        what = "assigning another shape or dtype to .data under make_fx"
        raise unsupported(what, "Call the module once before, to initialise it.")


def _require_grad(
    trace: Trace, func: Callable[..., object], tensor: Tensor, requires_grad: bool = True
) -> object:
    """On a tensor from outside, the flag is set for real, and the tape learns of it."""
    trace.set_requires_grad(trace.ref(tensor), requires_grad)
    with _torch.Suspended():
        return func(tensor, requires_grad)


def _factory(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> object:
    wanted = kwargs.pop("requires_grad", False)
    result = func(*args, **kwargs)
    return result.requires_grad_() if wanted else result


def _tensor(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> object:
    """A short cut for a number, which `torch.distributions` converts all the time."""
    plain = len(args) == 1 and type(args[0]) in (float, int) and "requires_grad" not in kwargs
    if not plain or _torch.has_function_modes():  # one may set the device
        return _factory(trace, func, *args, **kwargs)
    with _torch.Suspended():
        return placeholder(trace.input(func(*args, **kwargs), flags=0))


def _broadcast(trace: Trace, func: Callable[..., object], *tensors: Tensor) -> object:
    if not all(isinstance(x, Placeholder) for x in tensors):
        return func(*tensors)
    shape = max((x.shape for x in tensors), key=len, default=())
    if any(x.shape not in (shape, ()) for x in tensors):
        return func(*tensors)
    return tuple(
        x if x.shape == shape else trace.apply(aten.expand.default, (x, shape), _NO_KEYWORDS)
        for x in tensors
    )


def _transposed(trace: Trace, func: Callable[..., object], tensor: Tensor) -> Any:
    if isinstance(tensor, Placeholder) and tensor.ndim == 2:
        return trace.apply(aten.t.default, (tensor,), {})
    return func(tensor)


def _calling_back(operator: Callable[..., object]) -> Callable[..., object]:
    """This mode is off while it answers a call, but the user's functions need it."""

    def special(trace: Trace, func: object, *args: object) -> object:
        with _torch.function_mode(Interceptor(trace)):
            return operator(trace, *args)

    return special


def _storage_offset(trace: Trace, func: Callable[..., object], tensor: Tensor) -> object:
    return storage.storage_offset(tensor.ref) if isinstance(tensor, Placeholder) else func(tensor)


def _backward(trace: Trace, func: Callable[..., object], *args: object, **kwargs: object) -> None:
    raise unsupported("backward() inside a transform", "Use jetfold.grad or torch.autograd.grad.")


def _ignore(trace: Trace, func: Callable[..., object], tensor: Tensor) -> None:
    if not isinstance(tensor, Placeholder):
        func(tensor)


_FACTORIES = """arange empty empty_like eye full full_like linspace logspace ones ones_like rand
rand_like randn randn_like zeros zeros_like"""
_METHOD_FACTORIES = "new_empty new_full new_ones new_tensor new_zeros"
_SPECIAL: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: subscripts.get_item,
    Tensor.__setitem__: subscripts.set_item,
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), to_python.to_array),
    **dict.fromkeys((Tensor.tolist, Tensor.item, Tensor.__bool__), to_python.to_python),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__), to_python.on_real),
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), to_python.by_entries),
    _torch.set_grad_enabled: grad_modes.set_grad_enabled,
    _torch.all_true: to_python.all_true,
    Tensor.data.__get__: _get_data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.detach_: lambda trace, func, tensor: aten.detach_.default(tensor),
    Tensor.requires_grad_: _require_grad,
    Tensor.requires_grad.__set__: _require_grad,  # type: ignore[attr-defined]
    Tensor.storage_offset: _storage_offset,
    Tensor.retain_grad: _ignore,
    Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    Tensor.register_hook: hooks.register_hook,
    torch.autograd.grad: autograd.autograd_grad,
    **sparse.calls.CONSTRUCTORS,
    **{getattr(torch, name): _factory for name in _FACTORIES.split()},
    **{getattr(Tensor, name): _factory for name in _METHOD_FACTORIES.split()},
    torch.tensor: _tensor,
    torch.ops.higher_order.cond: _calling_back(cond),
    torch.ops.higher_order.while_loop: _calling_back(while_loop),
    torch.ops.higher_order.scan: _calling_back(scan),
    torch.broadcast_tensors: _broadcast,
    Tensor.T.__get__: _transposed,  # type: ignore[attr-defined]
}
