"""Users' subclasses of `Tensor`, whose operators and `__torch_function__` are part of the function.

A traced tensor of the user's class `Pose` has a class that derives from both `Pose` and
`Placeholder`. So Python finds the user's methods first, and the tracer still finds the `Ref`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._tracing.placeholder import Placeholder

_PLAIN = (Placeholder, Tensor, nn.Parameter)
_TRACERS_OWN = ("ref", "context")
"""The attributes of a placeholder that are not the user's."""


def intercepts_calls(cls: type) -> bool:
    """Whether a class has a `__torch_function__` that PyTorch calls before the operation."""
    own = getattr(cls, "__torch_function__", _torch.no_torch_function)
    return cls is not Tensor and own is not _torch.no_torch_function


def _users(cls: type) -> type:
    """The user's class that a traced class was made of, or else the class itself."""
    return cls.__bases__[0] if issubclass(cls, Placeholder) and cls is not Placeholder else cls


@functools.lru_cache(maxsize=256)
def _traced(cls: Any) -> type:
    def torch_function(
        _: type, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        if inspect.isfunction(cls.__torch_function__):  # a plain method, which wants an instance
            first = next(x for x in _torch.tree_flatten((args, kwargs))[0] if isinstance(x, cls))
            return cls.__torch_function__(first, func, tuple(map(_users, types)), args, kwargs)
        return cls.__torch_function__(func, tuple(map(_users, types)), args, kwargs)

    members = {
        "__module__": cls.__module__,
        "__class__": property(lambda _: cls, _set_class),
        # `Placeholder` switches `__torch_function__` off, and precedes `Tensor`, whose version of
        # it gives each result the class of the operands.
        "__torch_function__": (
            classmethod(torch_function) if intercepts_calls(cls) else _torch.no_torch_function
        ),
    }
    traced: type = type(cls)(cls.__name__, (cls, Placeholder), members)
    return traced


def _set_class(tensor: Tensor, cls: type) -> None:
    cls = _users(cls)
    _torch.set_class(tensor, Placeholder if cls in (Tensor, Placeholder) else _traced(cls))


def as_subclass(tensor: Tensor, cls: type) -> Tensor:
    """`Tensor.as_subclass` while tracing. PyTorch's own hides its view from every mode."""
    alias: Tensor = _torch.state.trace.apply(torch.ops.aten.alias.default, (tensor,), {})
    _set_class(alias, cls)
    return alias


class Subclass(NamedTuple):
    """What a tensor of a user's class has besides its values."""

    cls: type
    attributes: dict[str, object]

    def of_a_sample(self) -> "Subclass":
        """An attribute that is a tensor may describe the whole batch, so a sample lacks it."""
        kept = {name: x for name, x in self.attributes.items() if not isinstance(x, Tensor)}
        return Subclass(self.cls, kept)


def subclass_of(tensor: Tensor) -> Subclass | None:
    """`None` also for a class with its own `__torch_dispatch__`, which the kernels will meet."""
    cls = type(tensor)
    if cls in _PLAIN or not (isinstance(tensor, Placeholder) or _torch.has_plain_kernels(cls)):
        return None
    return Subclass(_users(cls), attributes_of(tensor))


def attributes_of(tensor: Tensor) -> dict[str, object]:
    """Those that the user's code has set."""
    return {name: x for name, x in vars(tensor).items() if name not in _TRACERS_OWN}


def with_subclass(fresh: Tensor, subclass: Subclass | None) -> Tensor:
    """Give a class and its attributes to a tensor, traced or real, that nobody else refers to."""
    if subclass is not None:
        (_set_class if isinstance(fresh, Placeholder) else _torch.set_class)(fresh, subclass.cls)
        vars(fresh).update(subclass.attributes)
    return fresh


def _yielding(name: str, reflected: str) -> Callable[[Tensor, object], object]:
    inherited, usual = getattr(Tensor, name), getattr(Tensor, reflected)

    def operator(x: Tensor, other: Any) -> Any:
        if isinstance(other, Tensor) and type(x) is Placeholder:
            own = getattr(type(other), reflected)
            overrides = own is not usual and not isinstance(other, Placeholder)
            if overrides and (result := own(other, x)) is not NotImplemented:
                return result
        return inherited(x, other)

    return operator


def install() -> None:
    """Make `Placeholder` behave as `Tensor` does towards its subclasses.

    In `x * pose`, Python tries `Pose.__rmul__` first because `Pose` derives from the class of `x`.
    It does not derive from `Placeholder`, so a placeholder's operators give way by themselves.
    """
    arithmetic = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
    mirrored = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
    for name, other in {**{x: f"r{x}" for x in arithmetic.split()}, **mirrored}.items():
        setattr(Placeholder, f"__{name}__", _yielding(f"__{name}__", f"__{other}__"))
    _torch.patched.subclass = as_subclass
