"""The tensor that the user's function sees: shape, strides and dtype, but no values."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn, SupportsIndex

import torch

from jetfold import _torch
from jetfold._errors import AddressError, unsupported, user_line
from jetfold._tracing.references import Ref, escaped
from jetfold._tracing.tape import ALIAS, Input


class _Node:
    """Stands for the `grad_fn` of a traced tensor. There is no autograd graph to walk."""

    def name(self) -> str:
        return "TracedBackward"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        remedy = "Use Tensor.register_hook, or a module's register_full_backward_hook."
        raise unsupported(f"grad_fn.{name} inside a transform", remedy)


class Placeholder(_torch.Wrapper):
    ref: Ref

    def _set_class(self, cls: type) -> None:
        """A traced tensor has to remain a placeholder, so it takes the class of a traced view."""
        _torch.set_class(self, type(self.as_subclass(cls)))

    __class__ = property(type, _set_class)

    @classmethod
    def refusal(cls) -> Exception:
        return escaped()  # in its own trace, the recorder comes first

    # These are asked for often, and the function mode would make them slow.

    @property
    def shape(self) -> torch.Size:
        return self.ref.meta.size

    @property
    def dtype(self) -> torch.dtype:
        return self.ref.meta.dtype

    @property
    def device(self) -> torch.device:
        return self.ref.meta.device

    @property
    def layout(self) -> torch.layout:
        return torch.strided

    def size(self, dim: int | None = None) -> Any:
        size = self.ref.meta.size
        if dim is None:
            return size
        return size[dim] if type(dim) is int and 0 <= dim < len(size) else super().size(dim)

    def dim(self) -> int:
        return len(self.ref.meta.shape)

    ndim = property(dim)

    # Autograd's view of it.

    def _is_tracked(self) -> bool:
        trace = self.ref.trace
        return trace is _torch.state.trace and trace.requires_grad(self.ref)

    @property
    def requires_grad(self) -> bool:
        stand_ins = _torch.state.stand_ins
        return self._is_tracked() or (stand_ins is not None and stand_ins.requires_grad(self))

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Placeholder:
        if (trace := self.ref.trace) is _torch.state.trace:
            trace.set_requires_grad(self.ref, requires_grad)
        elif (replacement := stand_in(self)) is not self:
            replacement.requires_grad_(requires_grad)
        else:
            raise escaped()
        return self

    @property
    def is_leaf(self) -> bool:
        if not self._is_tracked():
            return True
        trace, value = self.ref.trace, self.ref.value
        step = trace.values.producer(value)[0][0]
        return trace.tensors[value].is_leaf if isinstance(step, Input) else step is ALIAS

    @property
    def grad_fn(self) -> object:
        return vars(self).get("context") or (None if self.is_leaf else _Node())

    @property
    def grad(self) -> torch.Tensor | None:
        stand_ins = _torch.state.stand_ins
        return None if stand_ins is None else stand_ins.grad(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None:
            raise unsupported("setting .grad inside a transform", "Return the gradient instead.")

    # `torch.tensor([x, y])` calls these with both modes switched off.

    def item(self) -> Any:
        if self.ref.trace is not _torch.state.trace:
            return super().item()
        return self.ref.trace.answer(self.ref, torch.Tensor.item)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.is_floating_point or self.dtype.is_complex or self.shape.numel() != 1:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self.item())

    # What needs memory.

    def _has_value(self) -> bool:
        return self.ref.trace is _torch.state.trace and self.ref.trace.is_readable(self.ref)

    def __repr__(self, *, tensor_contents: object = None) -> str:
        if self._has_value():
            return str(self.ref.trace.answer(self.ref, repr))
        return f"traced_tensor(shape={list(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        if not self.shape and (spec or self._has_value()):
            return format(self.item(), spec)
        return repr(self)

    def __copy__(self) -> object:
        return self.detach()

    def __deepcopy__(self, memo: object) -> object:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.ref.trace is not _torch.state.trace:
            raise escaped()
        trace, what = self.ref.trace, "saving a tensor"
        value = trace.evaluate(trace.unmapped(self.ref, what), what)
        with _torch.Suspended():
            return value.clone().__reduce_ex__(protocol)

    def data_ptr(self) -> int:
        raise AddressError(
            f"jetfold does not support the address of a traced tensor (at {user_line()}). "
            "Take it in the forward of a custom autograd.Function, or in a custom operator."
        )


def placeholder(ref: Ref) -> Placeholder:
    meta = ref.meta
    tensor: Placeholder = _torch.make_wrapper(
        Placeholder, meta.shape, meta.strides, 0, None, meta.dtype, torch.strided, meta.device
    )
    tensor.ref = ref
    ref.trace.issued.append(weakref.ref(tensor))
    return tensor


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or its replacement if the derivative rule that runs has captured it."""
    stand_ins = _torch.state.stand_ins
    found: torch.Tensor = tensor if stand_ins is None else stand_ins.find(tensor)
    return found
