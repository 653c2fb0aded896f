"""In-place and `out=` operations: each is its functional twin, followed by a write."""

import functools
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported, user_line
from jetfold._tracing.aliasing.views import WriteBack, overlaps
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.tape import UntrackedWrite
from jetfold._tracing.trace import Trace

aten = torch.ops.aten


def _written(op: _torch.OpOverload) -> list[torch.Argument]:
    return [a for a in _torch.schema(op).arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def twin(op: _torch.OpOverload) -> _torch.OpOverload | None:
    """The overload that takes the same arguments but returns its results, if there is one."""
    name, written = op.overloadpacket.__name__, _written(op)
    outs = {argument.name for argument in written if argument.kwarg_only}
    if not outs:
        if [a.name for a in written] != [_torch.schema(op).arguments[0].name] or name[-1] != "_":
            return None
        name = "__" + name[3:] if name.startswith("__i") else name[:-1]

    def described(candidate: _torch.OpOverload) -> list[str]:
        skipped = outs | ({"dtype", "layout", "device", "pin_memory"} if outs else set())
        arguments = _torch.schema(candidate).arguments
        return [str(a.type) for a in arguments if not (a.kwarg_only and a.name in skipped)]

    candidates = [c for c in _torch.sibling(op, name) if not _torch.schema(c).is_mutable]
    return next((c for c in candidates if described(c) == described(op)), None)


def write(trace: Trace, ref: Ref, value: int) -> None:
    """Make a tensor, and all that shares its memory, hold a value of its own type."""
    _check_write(trace, ref, value)
    root, link = ref.root or ref, ref
    trace.read(ref)
    # Under `no_grad`, the whole tensor keeps its reverse derivatives, and its views follow it.
    unseen = not torch.is_grad_enabled() and trace.flags[root.value] & trace.reverse
    root.version += 1
    while link.root is not None:
        parent, step, index, _ = link.origin
        operands = (parent.value, value, *link.place)
        flags = trace.flags[parent.value] | trace.passed(step, value)
        # Only an unusual view can refuse a write, so only that pays for finding the line.
        line = user_line() if any(map(overlaps, step.metas)) else ""
        whole = trace.record(WriteBack(step, index, line), operands, flags)
        if not unseen:
            link.value, link.version, link.seen = value, root.version, whole
        link, value = parent, whole
    if unseen:
        value = trace.record(
            UntrackedWrite(True), (value, root.value), trace.flags_of((value, root.value))
        )
    root.value = value
    trace.outside.written(root)
    for loan in list(trace.loans):
        loan.refresh(root)


def _check_write(trace: Trace, ref: Ref, value: int) -> None:
    root, meta = ref.root or ref, ref.meta
    fence = trace.outside.fence
    if fence and (root.value < fence.first or root in trace.outside.originals):
        what = f"changing a tensor from outside {fence.what}"
        raise unsupported(what, "Return the new value instead.")
    if trace.flags[value] & trace.mapping & ~root.levels:
        raise RuntimeError(
            f"vmap: cannot write a mapped value in place into a tensor that is not mapped (at "
            f"{user_line()}). Use an out-of-place operation, or create the tensor inside. For a "
            "batch norm's statistics, call eval() or replace_all_batch_norm_modules_."
        )
    if any(step == 0 and size > 1 for size, step in zip(meta.shape, meta.strides, strict=True)):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    tangents_off = not (_torch.tangents_are_on() or torch.is_inference_mode_enabled())
    if tangents_off and trace.flags[root.value] & trace.forward:
        what = "changing a tensor that has a tangent while forward mode is switched off"
        raise unsupported(what, "Use an out-of-place operation.")
    real = trace.outside.originals.get(root)
    if real is not None and trace.requires_grad(ref):
        check_not_leaf(real)


def check_not_leaf(tensor: Tensor) -> None:
    if torch.is_grad_enabled() and tensor.is_leaf and tensor.requires_grad:
        raise RuntimeError(
            "a leaf Variable that requires grad is being used in an in-place operation."
        )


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
    write(trace, trace.ref(target), trace.value_of(value))


def rebind(tensor: Tensor, ref: Ref, what: object) -> None:
    """Give a tensor another shape or other strides."""
    if not isinstance(tensor, Placeholder):
        raise unsupported(f"{what} on a tensor from outside the transform", "Use a view instead.")
    _torch.restride(tensor, ref.meta.shape, ref.meta.strides)
    tensor.ref = ref


def mutate(
    trace: Trace, call: Any, op: _torch.OpOverload, args: Any, kwargs: dict[str, Any]
) -> object:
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
