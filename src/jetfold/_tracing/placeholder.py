"""The tensor that the user's function sees: shape, strides and dtype, but no values."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from jetfold import _torch
from jetfold._errors import unsupported, user_line

if TYPE_CHECKING:
    from jetfold._tracing.views import Ref


class Placeholder(torch.Tensor):
    ref: Ref

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise escaped()  # in its own trace, the recorder comes first

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self.ref.trace.requires_grad(self.ref)

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Placeholder:  # type: ignore[override]
        self.ref.trace.set_requires_grad(self.ref, requires_grad)
        return self

    @property  # type: ignore[override]
    def grad_fn(self) -> Any:
        return self.__dict__.get("context")

    @property
    def grad(self) -> None:  # type: ignore[override]
        return None

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        ref = self.ref
        if ref.trace is _torch.state.trace and ref.trace.has_value(self):
            value = ref.trace.value(self)
            with _torch.Suspended():
                return repr(value)
        return f"traced_tensor(shape={list(ref.meta.shape)}, dtype={ref.meta.dtype})"

    def __format__(self, spec: str) -> str:
        if self.ref.meta.shape == () and (spec or self.ref.trace.has_value(self)):
            return format(self.item(), spec)
        return repr(self)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise unsupported("pickling a tensor inside a transform", "Return it, and save it then.")

    def data_ptr(self) -> int:
        raise unsupported("the address of a traced tensor", "Use a custom operator.")


def placeholder(ref: Ref) -> Placeholder:
    meta = ref.meta
    tensor: Placeholder = _torch.make_wrapper(
        Placeholder, meta.shape, meta.strides, 0, None, meta.dtype, torch.strided, meta.device
    )
    tensor.ref = ref
    ref.trace.issued.append(weakref.ref(tensor))
    return tensor


def escaped() -> RuntimeError:
    return RuntimeError(
        f"a tensor from inside a jetfold transform was used outside it (at {user_line()}): after "
        "the vmap that mapped it, after a call that failed, in another thread, or in a custom "
        "backward or hook that did not save it. Return it from the function instead."
    )
