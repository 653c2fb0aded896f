"""What `jit` takes on trust. Whatever is not listed here makes it record every call.

A call is pure if its result and its effects depend only on its arguments. It may change a container
or an array, since those are compared before and after the recording.
"""

import abc
import collections
import contextvars
import decimal
import enum
import fractions
import functools
import pathlib
import re
import sys
import threading
import types
from typing import Literal

import numpy as np
import torch

from jetfold import _torch

Origin = Literal["jetfold", "torch", "library", "user"]
"""Whose code a module is. Any other project's is held to the same rules as the user's."""


@functools.cache
def origin(module: str | None) -> Origin:
    package, *rest = str(module).split(".")
    if package == "jetfold":
        # The benchmark's models and the trainers' adapters are ordinary programs under `jit`.
        return "user" if rest[:1] == ["_bench"] or rest[:2] == ["_api", "trainers"] else "jetfold"
    if package == "torch":
        return "torch"
    if package in _DEPENDENCIES:
        return "library"
    if package in sys.stdlib_module_names:
        # A user's module may take the name of one of Python's, such as `code` or `profile`.
        file = getattr(sys.modules.get(package), "__file__", None)
        if file is None or pathlib.Path(file).is_relative_to(_PYTHON):
            return "library"
    return "user"


_DEPENDENCIES = ("numpy", "opt_einsum", "typing_extensions")
_PYTHON = pathlib.Path(functools.__file__).parent

# Values

_SCALARS = frozenset(
    {
        *(type(None), types.EllipsisType, bool, int, float, complex, str, bytes, range),
        *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
        *(torch.finfo, torch.iinfo, decimal.Decimal, fractions.Fraction),
    }
)


def is_value(item: object) -> bool:
    """Whether an object cannot change, and its type and `repr` say all there is to know of it."""
    if type(item) in _SCALARS:
        return True
    if type(item) is tuple or type(item) is frozenset:
        return all(map(is_value, item))
    if type(item) is slice:
        return is_value((item.start, item.stop, item.step))
    return issubclass(type(item), np.number | np.bool_ | np.dtype | pathlib.PurePath)


def same(a: object, b: object) -> bool:
    """Whether `a` may stand for `b`. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is bytes or type(a) is str or type(a) is int:
        return a == b
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return is_value(b) and repr(a) == repr(b)


def is_users(item: object) -> bool:
    """Whether a function, or an instance's class, is defined in the user's code."""
    if isinstance(item, types.FunctionType):
        return origin(item.__globals__.get("__name__")) == "user"
    return origin(type(item).__module__) == "user"


def is_data(item: object) -> bool:
    """Whether one of a library's globals may be a setting or a registry, and not just its code."""
    if is_users(item) and not isinstance(item, type):
        return True
    return not (callable(item) or isinstance(item, types.ModuleType) or is_stateless(item))


# Objects

_STATELESS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.NotImplementedType),
    *(type(threading.Lock()), type(threading.RLock()), re.Pattern, enum.Enum),
    *(type(vars(abc.ABC)["_abc_impl"]), int, float, str, np.ufunc, type(np.sum)),
    type(collections.namedtuple("_", "field").field),  # type: ignore[attr-defined]
    *(torch.Generator, torch.jit.ScriptFunction, _torch.OpOverload, _torch.OpOverloadPacket),
)


def is_stateless(item: object) -> bool:
    """Whether it is enough to see the same object again.

    A generator of PyTorch's has state, but the tape holds each draw, and its methods are not pure.
    """
    kind = type(item)
    if kind is object or issubclass(kind, _STATELESS):
        return True
    return kind.__module__ == "typing" or hasattr(kind, "__members__")  # or an enumeration in C++


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_python_class(cls: type) -> bool:
    """Whether a class adds only attributes and slots to its bases, and no state in C."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not isinstance(
        vars(cls).get("__new__"), types.BuiltinFunctionType
    )


def is_native(cls: type) -> bool:
    """Whether a class has state of its own in C."""
    return not is_python_class(cls) and cls.__module__ != "typing"


_PURE_CLASSES = frozenset(
    """builtins collections _collections contextlib itertools functools _functools operator types
    typing weakref _weakref _thread re decimal numpy torch pybind11_builtins""".split()  # noqa: SIM905
)


def is_pure_class(cls: type) -> bool:
    """Whether making an instance is pure. A profiler does not see a class in C being called."""
    if is_python_class(cls) or issubclass(cls, BaseException):
        return True
    module = str(cls.__module__)
    random = module.startswith("numpy.random")
    return module.partition(".")[0] in _PURE_CLASSES and not random and cls is not np.datetime64


# Calls of functions in C

_PURE_FUNCTIONS = {
    "builtins": """__build_class__ abs all any ascii bin callable chr delattr dir divmod format
        getattr hasattr hash hex id isinstance issubclass iter len max min next oct ord pow repr
        round setattr sorted sum vars""",
    "_abc": "_abc_init _abc_instancecheck _abc_subclasscheck get_cache_token",
    "_collections": "_count_elements",
    "_functools": "reduce cmp_to_key",
    "_thread": "get_ident",
    "_weakref": "getweakrefcount",
    "sys": "exc_info getrecursionlimit intern",
}
_PURE_CALLS = {(m, name) for m, names in _PURE_FUNCTIONS.items() for name in names.split()}
_PURE_MODULES = frozenset({"math", "cmath", "_operator", "_bisect", "_heapq", "itertools"})
_PURE_RECEIVERS: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice),
    *(collections.deque, types.MappingProxyType, types.GeneratorType, type({}.keys())),
    *(re.Pattern, re.Match, type(threading.RLock()), BaseException, property, decimal.Decimal),
    *(np.generic, np.ufunc, np.dtype, torch.dtype, torch.device),
)
_PURE_FOR_ANY_RECEIVER = frozenset(
    {"__new__", "__init_subclass__", "__instancecheck__", "__subclasscheck__", "__subclasshook__"}
)
_IMPURE_IN_NUMPY = frozenset({"fromfile", "tofile", "dump"})


def has_receiver(function: types.BuiltinFunctionType) -> bool:
    """Whether a function in C is a method that is bound to some data."""
    receiver = function.__self__
    if receiver is None or isinstance(receiver, types.ModuleType | type):
        return False
    return not _torch.is_binding(receiver)


def is_pure_call(function: types.BuiltinFunctionType) -> bool:
    name, receiver = function.__name__, function.__self__
    module = function.__module__ or type(receiver).__module__
    if (verdict := _torch.is_pure_call(function)) is not None:
        return verdict
    if module.partition(".")[0] == "numpy":
        return name not in _IMPURE_IN_NUMPY and not module.startswith("numpy.random")
    if receiver is None or isinstance(receiver, types.ModuleType):
        return module in _PURE_MODULES or (module, name) in _PURE_CALLS
    owner = receiver if isinstance(receiver, type) else type(receiver)
    return issubclass(owner, _PURE_RECEIVERS) or name in _PURE_FOR_ANY_RECEIVER


def is_pure_in_a_library(function: types.BuiltinFunctionType) -> bool:
    """Whether a call is harmless in a library's code, though it would not be in the user's."""
    if function.__name__ == "warn":
        return True
    return (
        type(function.__self__) is contextvars.ContextVar
    )  # such as `np.errstate` sets and resets
