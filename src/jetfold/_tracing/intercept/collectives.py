"""The operations of `torch.distributed`. Each runs on the spot, on real values.

Ranks must make their calls in one order. Python's order is the same on all of them, and a plan's
need not be, so no collective is left to the program. Under `vmap` one call serves all samples. The
mapped axes go last, because some collectives join or cut their tensors along the first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported, user_line
from jetfold._tracing import tape
from jetfold._tracing.aliasing.mutation import write
from jetfold._tracing.batches import from_physical, physical
from jetfold._tracing.recording import Level
from jetfold._tracing.trace import Trace

IN_PLACE = "c10d"
"""The namespace of `dist.all_reduce` and its kin, which write to their first argument."""
FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd")
"""The namespaces of the collectives that return their results, and have derivatives."""

Options = tuple[Any, ...]
"""A functional collective's arguments after its tensor. The last is the group's name."""

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_SUMMING = ("allreduce_", "allreduce_coalesced_", "reduce_")
_functional: Any = torch.ops._c10d_functional


def refuse_wrapper(range_name: str) -> None:
    """DDP and FSDP show only by the profiler range that their `forward` opens.

    They hook into PyTorch's autograd graph to exchange gradients, and a trace has no such graph.
    """
    sharded = range_name.startswith(("FullyShardedDataParallel", "FSDP::"))
    if sharded or (range_name == "DistributedDataParallel.forward" and torch.is_grad_enabled()):
        what = f"calling a module that {'FSDP' if sharded else 'DDP'} wraps inside a transform"
        raise unsupported(what, "Put the transform inside the forward of the wrapped module.")


def in_place(trace: Trace, op: _torch.OpOverload, args: Any, kwargs: dict[str, object]) -> object:
    name = op.overloadpacket.__name__
    tensors = [x for x in _torch.tree_flatten(args)[0] if isinstance(x, Tensor)]
    targets = _torch.tree_flatten(args[0])[0] if name.endswith("_") else []
    named = dict(zip((a.name for a in _torch.schema(op).arguments), args, strict=False))
    if name not in _SUMMING or named["reduce_op"].op() != dist.ReduceOp.SUM.value:
        _refuse_derivative(trace, op, targets)
    levels: list[Level] = []
    if trace.maps and name in _POINT_TO_POINT:
        raise unsupported(f"{op} under vmap", "Exchange the whole batch, outside the vmap.")
    if trace.maps and "barrier" not in name and "process_group" in named:
        group = dist.ProcessGroup.unbox(named["process_group"])
        levels = _common_levels(trace, op, tensors, group.group_name)

    real = {id(x): _to_real(trace, op, x, levels) for x in tensors}
    with _torch.Suspended():
        result = op(*_torch.tree_map(lambda x: real.get(id(x), x), args), **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        # Two ranks that both waited to receive would never send. The user waits for that, and the
        # tape reads the buffer no earlier than the user does.
        if work is not None and name not in _POINT_TO_POINT:
            work.wait()
    for target in targets:
        _overwrite(trace, target, _from_real(trace, real[id(target)], levels))
    return (args[0], work) if isinstance(result, tuple) else result


def _overwrite(trace: Trace, target: Tensor, new: Tensor) -> None:
    """Autograd does not see the write. That is right for a sum's derivative by its own term."""
    ref, value = trace.ref(target), trace.value_of(new)
    if trace.varies(target):
        operands = (value, trace.value_of(target))
        value = trace.record(tape.UntrackedWrite(False), operands, trace.flags_of(operands))
    is_outside = (ref.root or ref) in trace.outside.originals
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_outside):
        write(trace, ref, value)


def _refuse_derivative(trace: Trace, op: _torch.OpOverload, tensors: Sequence[Tensor]) -> None:
    transforms = (trace.reverse | trace.forward) & ~trace.autograd
    if torch.is_grad_enabled() and trace.flags_of(list(map(trace.value_of, tensors))) & transforms:
        remedy = "Detach the tensor, or call the collective in a custom autograd.Function."
        raise unsupported(f"a derivative through this use of {op}", remedy)


def functional(trace: Trace, op: _torch.OpOverload, args: Any) -> object:
    name = op.overloadpacket.__name__
    first, *options = args
    if name in ("wait_tensor", "_wrap_tensor_autograd"):  # every result has arrived already
        return first
    single = name.removesuffix("_coalesced")
    if single != name:
        return [getattr(_functional, single)(x, *options) for x in first]
    if name not in _ADJOINTS and name != "broadcast":
        raise unsupported(f"the operation {op}", "Use the functions of torch.distributed.")
    if name == "broadcast" or any(x in ("max", "min", "product") for x in options[:-1]):
        _refuse_derivative(trace, op, [first])
        return _Linear.forward(name, tuple(options), first)
    return _Linear.apply(name, tuple(options), first)  # type: ignore[no-untyped-call]


_ADJOINTS: dict[str, Callable[..., tuple[str, Options]]] = {
    "all_reduce": lambda how, group: ("all_reduce", (how, group)),
    "all_gather_into_tensor": lambda size, group: ("reduce_scatter_tensor", ("sum", size, group)),
    "reduce_scatter_tensor": lambda how, size, group: ("all_gather_into_tensor", (size, group)),
    "all_to_all_single": lambda got, sent, group: ("all_to_all_single", (sent, got, group)),
}


class _Linear(torch.autograd.Function):
    """A functional collective, as a linear map between the tensors of all ranks."""

    @staticmethod
    def forward(name: str, options: Options, x: Tensor) -> Tensor:
        op, trace = getattr(_functional, name).default, _torch.state.trace
        run = functools.partial(_run_and_wait, op, options)
        if trace is None:
            return run(x.contiguous())
        levels = _common_levels(trace, op, [x], options[-1]) if trace.maps else []
        return _from_real(trace, run(_to_real(trace, op, x, levels)), levels)

    @staticmethod
    def setup_context(ctx: Any, inputs: Options, output: Tensor) -> None:
        ctx.operation, ctx.options = inputs[:2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        if ctx.operation == "reduce_scatter_tensor" and ctx.options[0] == "avg":
            gradient = gradient / ctx.options[1]
        adjoint = _ADJOINTS[ctx.operation](*ctx.options)
        return None, None, _Linear.apply(*adjoint, gradient)  # type: ignore[no-untyped-call]


def _run_and_wait(op: _torch.OpOverload, options: Options, x: Tensor) -> Tensor:
    with _torch.Suspended():
        result: Tensor = _functional.wait_tensor(op(x, *options))
    return result


def _common_levels(
    trace: Trace, op: _torch.OpOverload, tensors: Sequence[Tensor], group: object
) -> list[Level]:
    """The open `vmap`s that map the call on any rank. A receiver's own buffer may not show it."""
    flags, maps = trace.flags_of(list(map(trace.value_of, tensors))), trace.maps
    with _torch.Suspended():
        facts = [[bool(flags & level.bit), level.size, -level.size] for level in maps]
        own = torch.tensor(facts, device=tensors[0].device)
        found = _run_and_wait(_functional.all_reduce.default, ("max", group), own).tolist()
    for mapped, longest, negated_shortest in found:
        if mapped and longest != -negated_shortest:
            raise RuntimeError(
                f"vmap: {op} (at {user_line()}) pairs each sample with those of the other ranks, "
                f"but their batches have from {-negated_shortest} to {longest} samples."
            )
    return [level for level, (mapped, *_) in zip(maps, found, strict=True) if mapped]


def _to_real(trace: Trace, op: _torch.OpOverload, x: Tensor, levels: Sequence[Level]) -> Tensor:
    trace.unrepeatable(f"it calls {op}")
    value, count = physical(trace, x, levels, str(op)), len(levels)
    with _torch.Suspended():
        moved = value.permute((*range(count, value.ndim), *range(count)))
        return moved.clone(memory_format=torch.contiguous_format)


def _from_real(trace: Trace, x: Tensor, levels: Sequence[Level]) -> Tensor:
    rank = x.ndim - len(levels)
    with _torch.Suspended():
        moved = x.permute((*range(rank, x.ndim), *range(rank))).contiguous()
    return from_physical(trace, moved, levels)
