"""The insides of tensors: wrappers without memory, versions, storages and sparse parts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from jetfold._torch.modes import Suspended
from jetfold._torch.release import C as _C
from jetfold._torch.release import required

with required():
    make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
    no_torch_function: Any = _C._disabled_torch_function_impl
    _NoPython, _PreserveKeys = _C._DisableTorchDispatch, _C._PreserveDispatchKeyGuard
    _include_meta = _C._set_meta_in_tls_dispatch_include
    _swap, _keys_of = _C._swap_tensor_impl, _C._dispatch_keys

set_class: Callable[[object, type], None] = vars(object)["__class__"].__set__
"""Assigns to `__class__`, even where a class defines that attribute itself."""
count_write: Callable[[torch.Tensor], None] = torch.autograd.graph.increment_version

if TYPE_CHECKING:
    _Tensor: Any = torch.Tensor  # wrappers replace attributes that the stubs declare as data
else:
    _Tensor = torch.Tensor


class Wrapper(_Tensor):  # type: ignore[misc]
    """A tensor without memory. Only a mode can answer an operation on it."""

    __torch_function__ = no_torch_function

    @classmethod
    def refusal(cls) -> Exception:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: object = None,
    ) -> object:
        raise cls.refusal()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Enough entries of memory for a tensor with these strides, and at least one."""
    return 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))


def restride(wrapper: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Change the shape and strides of a wrapper tensor in place."""
    with Suspended(), _NoPython(), _PreserveKeys():
        _include_meta(True)
        # Unlike the meta kernel of `resize_`, this one grows a storage on any device.
        set_ = torch.ops.aten.set_.source_Storage_storage_offset
        set_(wrapper, wrapper.untyped_storage(), 0, [span(shape, strides)], [1])
        torch.ops.aten.as_strided_.default(wrapper, shape, strides, 0)


def become(wrapper: torch.Tensor, tensor: torch.Tensor) -> None:
    """Turn a wrapper, which others may refer to, into an ordinary tensor that nobody else does."""
    own, other = type(wrapper), type(tensor)
    set_class(wrapper, other)
    set_class(tensor, own)
    _swap(wrapper, tensor)


def is_marked_parameter(wrapper: torch.Tensor) -> bool:
    return "_is_param" in vars(wrapper)


def unmark_parameter(wrapper: torch.Tensor) -> bool:
    """Remove the mark that `nn.Parameter(wrapper)` leaves, and say whether it was there."""
    return bool(vars(wrapper).pop("_is_param", False))


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def materialised(tensors: Sequence[Any]) -> list[Any]:
    """Tensors whose memory holds their values. `None` passes through.

    The gradient of `sgn` is a zero without memory, and `z.conj().imag` only notes its minus sign.
    """
    return [
        x.clone() if x is not None and (x._is_zerotensor() or x.is_neg()) else x for x in tensors
    ]


def storage_id(tensor: torch.Tensor) -> int:
    identity: int = tensor.untyped_storage()._cdata
    return identity


def intercepts_kernels(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class has its own `__torch_dispatch__`."""
    return bool(_keys_of(tensor).has(_C.DispatchKey.Python))


def has_plain_kernels(cls: Any) -> bool:
    """Whether a subclass of `Tensor` leaves `__torch_dispatch__` alone."""
    return cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def lacks_memory(error: Exception) -> bool:
    """Whether compiled code failed because it asked a wrapper for its data."""
    return "data is not allocated" in str(error)


def stored_indices(matrix: torch.Tensor) -> torch.Tensor:
    """A COO tensor's indices, whether or not it is coalesced."""
    return matrix._indices()


def stored_count(matrix: torch.Tensor) -> int:
    """The number of entries in a COO tensor, or in each matrix of a compressed one."""
    return matrix._nnz()


def stored_values(matrix: torch.Tensor) -> torch.Tensor:
    """A sparse tensor's values as stored, in a plain tensor on the same memory."""
    values = matrix._values() if matrix.is_sparse else torch.Tensor.values(matrix)
    return values.data
