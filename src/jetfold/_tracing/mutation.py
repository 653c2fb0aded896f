"""In-place and `out=` operations: each is its functional twin, followed by a write."""

import functools
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.trace import Trace
from jetfold._tracing.views import Ref

aten = torch.ops.aten


def _written(op: Any) -> list[Any]:
    return [a for a in _torch.schema(op).arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def twin(op: Any) -> Any:
    """The overload that takes the same arguments but returns its results, if there is one."""
    name, written = op.overloadpacket.__name__, _written(op)
    outs = {argument.name for argument in written if argument.kwarg_only}
    if not outs:
        if [a.name for a in written] != [_torch.schema(op).arguments[0].name] or name[-1] != "_":
            return None
        name = "__" + name[3:] if name.startswith("__i") else name[:-1]

    def described(candidate: Any) -> list[str]:
        skipped = outs | ({"dtype", "layout", "device", "pin_memory"} if outs else set())
        arguments = _torch.schema(candidate).arguments
        return [str(a.type) for a in arguments if not (a.kwarg_only and a.name in skipped)]

    candidates = [c for c in _torch.sibling(op, name) if not _torch.schema(c).is_mutable]
    return next((c for c in candidates if described(c) == described(op)), None)


def assign(trace: Trace, target: Tensor, value: Tensor) -> None:
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if value.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(value.shape)}"
        )
    if value.dtype != target.dtype:
        value = trace.apply(aten._to_copy.default, (value,), {"dtype": target.dtype})
    trace.write(target, trace.value_of(value))


def rebind(tensor: Tensor, ref: Ref, what: Any) -> None:
    """Give a tensor another shape or other strides."""
    if type(tensor) is not Placeholder:
        raise unsupported(f"{what} on a tensor from outside the transform", "Use a view instead.")
    _torch.restride(tensor, ref.meta.shape, ref.meta.strides)
    tensor.ref = ref


def mutate(trace: Trace, call: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`call(op, args, kwargs)` records an operation."""
    functional = twin(op)
    if functional is None:
        return NotImplemented
    outs = [kwargs[a.name] for a in _written(op) if a.kwarg_only]
    if not outs:
        result = call(functional, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            rebind(args[0], result.ref, op)
        elif isinstance(args[0], Tensor):
            assign(trace, args[0], result)
        else:
            for target, value in zip(args[0], result, strict=True):
                assign(trace, target, value)
        return args[0] if _torch.schema(op).returns else None

    names = {argument.name for argument in _torch.schema(functional).arguments}
    kwargs = {name: value for name, value in kwargs.items() if name in names}
    if "dtype" in names and kwargs.get("dtype") is None and len(outs) == 1:
        kwargs["dtype"] = outs[0].dtype
    results = _torch.tree_flatten(call(functional, args, kwargs))[0]
    for target, value in zip(_torch.tree_flatten(outs)[0], results, strict=True):
        if target.shape != value.shape:
            call(aten.resize_.default, (target, value.shape), {})
        assign(trace, target, value)
    if not _torch.schema(op).returns:
        return None
    return outs[0] if len(outs) == 1 else tuple(outs)
