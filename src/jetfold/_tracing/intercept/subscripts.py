"""Subscripts that hold a tensor with no axes, whose value `vmap` lacks and `jit` avoids.

PyTorch turns such a tensor into a Python number before any operation is dispatched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold._graph import Node
from jetfold._lowerings.indexing.indexing import MASKS, index
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.trace import Trace

_BOUNDS = (int, type(None))


def _lacks_values(trace: Trace) -> bool:
    return bool(trace.mapping or trace.exported or trace.replayable)


def _is_unknown(trace: Trace, item: object) -> bool:
    return isinstance(item, Tensor) and not item.ndim and not trace.is_constant(item)


def _axes_taken(item: object) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if isinstance(item, int | slice):
        return 1
    tensor = torch.as_tensor(item)
    return tensor.ndim if tensor.dtype in MASKS else 1


def _first_unknown(trace: Trace, x: Tensor, subscript: object) -> tuple[int, Tensor, object] | None:
    """The axis and the value of the first unknown integer, and the subscript without it."""
    items = subscript if type(subscript) is tuple else (subscript,)
    for k, item in enumerate(items):
        if _is_unknown(trace, item) and item.dtype in (torch.int64, torch.int32):
            from_end = any(other is Ellipsis for other in items[:k])
            taken = sum(map(_axes_taken, items[k:] if from_end else items[:k]))
            axis = x.ndim - taken if from_end else taken
            if not 0 <= axis < x.ndim:
                raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
            return axis, item, items[:k] + items[k + 1 :]
    return None


def _at(x: Node, place: Node, axis: int) -> Node:
    return index(x, [*[None] * axis, place])


def _select(trace: Trace, x: Tensor, place: Tensor, axis: int) -> Tensor:
    """A view, as for a number. A mapped index gives a copy, as it does in `torch.func`."""
    entry = len(trace.entries)
    result = trace.apply(_at, (x, place, axis), {})
    if not trace.flags[trace.value_of(place)] & trace.mapping:
        step, operands = next(
            (step, operands)
            for step, operands in reversed(trace.entries[entry:])
            if len(operands) == 2
        )
        result.ref.view_of(trace.ref(x), step, 0, operands[0], torch.is_grad_enabled())
        result.ref.place = operands[1:]
    selected: Tensor = result
    return selected


def get_item(trace: Trace, func: Callable[..., object], x: Tensor, subscript: object) -> object:
    if type(x) is Placeholder and x.ndim:  # the two commonest subscripts skip the dispatcher
        length = x.shape[0]
        if type(subscript) is int and -length <= subscript < length:
            return trace.apply(torch.ops.aten.select.int, (x, 0, subscript), {})
        if type(subscript) is slice and subscript.step is None:
            start, stop = subscript.start, subscript.stop
            if type(start) in _BOUNDS and type(stop) in _BOUNDS:
                return trace.apply(torch.ops.aten.slice.Tensor, (x, 0, start, stop), {})
    if _lacks_values(trace) and (found := _first_unknown(trace, x, subscript)):
        axis, place, rest = found
        return get_item(trace, func, _select(trace, x, place, axis), rest)
    return func(x, subscript)


def set_item(
    trace: Trace, func: Callable[..., object], x: Tensor, subscript: Any, value: object
) -> None:
    if not _lacks_values(trace):
        func(x, subscript, value)
    elif _is_unknown(trace, subscript) and subscript.dtype in MASKS:
        written = x.clone()
        func(written, True, value)
        x.copy_(torch.where(subscript.bool(), written, x))
    elif found := _first_unknown(trace, x, subscript):
        axis, place, rest = found
        part = trace.apply(_at, (x, place, axis), {})
        set_item(trace, func, part, rest, value)
        torch.ops.aten.index_put_.default(x, [*[None] * axis, place], part)
    else:
        func(x, subscript, value)
