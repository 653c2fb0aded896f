"""What PyTorch's own autograd and transforms are doing around a call of ours."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jetfold._torch.modes import Suspended, ordinary_dispatch
from jetfold._torch.release import C as _C
from jetfold._torch.release import required

with required():
    from torch.distributions.dirichlet import _Dirichlet

    DirichletDraw: type[torch.autograd.Function] = _Dirichlet
    graph_is_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
    _func_is_active: Callable[[], bool] = _C._are_functorch_transforms_active
    _functorch = _C._functorch
    _stashed, _is_stashed = _C._get_obj_in_tls, _C._is_key_in_tls
    set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
    tangents_are_on: Callable[[], bool] = _C._is_fwd_grad_enabled
    set_tangents: Callable[[bool], contextlib.AbstractContextManager[None]] = (
        torch.autograd.forward_ad._set_fwd_grad_enabled
    )


def is_inside_func() -> bool:
    """Whether one of `torch.func`'s transforms is running."""
    return _func_is_active()


def is_dual(tensor: torch.Tensor) -> bool:
    """Whether a tensor carries a tangent of `torch.autograd.forward_ad`."""
    level = torch.autograd.forward_ad._current_level
    if level < 0:
        return False
    with Suspended(), ordinary_dispatch():
        return torch._unpack_dual(tensor, level)[1] is not None


def is_once_differentiable(rule: Any) -> bool:
    code = getattr(rule, "__code__", None)
    return code is not None and code.co_qualname.startswith("once_differentiable.")


def defines(cls: Any, method: str) -> bool:
    """Whether a custom `autograd.Function` overrides one of its optional methods."""
    return getattr(cls, method) is not getattr(torch.autograd.Function, method)


def is_batched_grad(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a batch of gradients that `is_grads_batched` has wrapped."""
    return bool(_functorch.is_legacy_batchedtensor(tensor))


@contextlib.contextmanager
def _outside_innermost_transform() -> Iterator[None]:
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        yield
    finally:
        _functorch.push_dynamic_layer_stack(layer)


def _legacy_level(tensor: torch.Tensor) -> int:
    """The innermost level of the `vmap` behind `is_grads_batched` that maps a tensor, or else 0.

    The thread cannot say, since autograd's thread for a device does not inherit the level. Asked to
    remove a level that the tensor lacks, PyTorch adds an axis of the given length in its place.
    """
    levels = range(63, 0, -1) if _functorch.is_legacy_batchedtensor(tensor) else ()
    return next((k for k in levels if len(torch._remove_batch_dim(tensor, k, 0, 0))), 0)


def over_batched_grads(
    backward: Callable[[Any], dict[int, torch.Tensor]], cotangents: Any
) -> dict[int, torch.Tensor]:
    """Call `backward` once, or for each sample if one of PyTorch's `vmap`s maps the cotangents."""
    given = [x for x in cotangents if x is not None]
    outside: Any = contextlib.nullcontext
    if any(map(_functorch.is_legacy_batchedtensor, given)):
        level, owner = max(map(_legacy_level, given)), torch
        mapped: Callable[[torch.Tensor], bool] = lambda x: _legacy_level(x) == level
    elif _func_is_active() and any(map(_functorch.is_batchedtensor, given)):
        level, owner = _functorch.current_level(), _functorch
        mapped = lambda x: _functorch.maybe_get_level(x) == level
        outside = _outside_innermost_transform
    else:
        return backward(cotangents)
    places = [i for i, x in enumerate(cotangents) if x is not None and mapped(x)]
    stacks = {i: owner._remove_batch_dim(cotangents[i], level, 1, 0) for i in places}
    with outside():
        rows = [
            over_batched_grads(
                backward, [stacks[i][k] if i in stacks else x for i, x in enumerate(cotangents)]
            )
            for k in range(len(stacks[places[0]]))
        ]
        stacked = {i: torch.stack([row[i] for row in rows]) for i in rows[0]}
    return {i: owner._add_batch_dim(x, 0, level) for i, x in stacked.items()}


def callers_context() -> contextvars.Context:
    """A copy of the context variables, which hold Inductor's settings.

    In autograd's thread for a device they are those of the thread that called `backward`.
    """
    stashed = _stashed("context") if _is_stashed("context") else None
    return contextvars.copy_context() if stashed is None else contextvars.Context.copy(stashed)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is no subclass, and none of PyTorch's transforms can be following it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and torch.autograd.forward_ad._current_level < 0
        and not _func_is_active()
        and not _functorch.is_legacy_batchedtensor(tensor)
    )
