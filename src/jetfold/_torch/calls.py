"""What PyTorch's functions in C read and change besides tensors, which `jit` needs to know."""

import types
from collections.abc import Callable
from typing import Any

import torch

from jetfold._torch.modes import autocast_is_on
from jetfold._torch.release import C as _C
from jetfold._torch.release import required

with required():
    _function_mode_at: Callable[[int], object] = _C._get_function_stack_at
    _count_functions, _count_dispatches = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
    _func_is_active = _C._are_functorch_transforms_active
    _tangents_are_on = _C._is_fwd_grad_enabled
    _tracing_state = _C._get_tracing_state
    _OPERATORS = (_C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special, _C._sparse)
    _script_members = _C._jit_debug_module_iterators
    SCRIPT_OBJECTS: tuple[type, ...] = (_C.ScriptModule, _C.ScriptMethod)
    SCRIPT_VIEWS: tuple[type, ...] = (_C.ParameterDict, _C.BufferDict, _C.ModuleDict)
    """These only show parts of a scripted module."""
    _forward_ad = torch.autograd.forward_ad

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""Where an `nn.Module` keeps the attributes that its `__getattr__` gives."""
SCRIPT_OBJECT = "_c"
"""Where a scripted module keeps its state, as one of `SCRIPT_OBJECTS`."""
PLUMBING = (
    *("torch.overrides", "torch._ops", "torch._VF", "torch._jit_internal", "torch.utils._pytree"),
    *("torch.autograd.function", "torch.jit._script", "torch._library.custom_ops"),
)
"""Modules that only pass a call on."""
OPERATOR_WRAPPERS = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch.autograd")
"""Modules whose functions first hand themselves to the function mode, and have no state."""
STATEFUL = ("torch.nn.modules", "torch.nn.utils", "torch.distributions")
"""Packages whose code reads the attributes of the user's objects."""

_PURE = frozenset(
    """is_grad_enabled _set_grad_enabled is_inference_mode_enabled _is_fwd_grad_enabled
    _set_fwd_grad_enabled get_default_dtype _set_default_dtype is_autocast_enabled
    set_autocast_enabled get_autocast_dtype set_autocast_dtype is_autocast_cache_enabled
    set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting
    clear_autocast_cache _is_autocast_available _is_any_autocast_enabled
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic
    _is_torch_function_enabled _is_torch_function_mode_enabled _disabled_torch_function_impl
    _len_torch_function_stack _get_function_stack_at _push_on_torch_function_stack
    _pop_torch_function_stack _len_torch_dispatch_stack _get_dispatch_stack_at _get_dispatch_mode
    _get_tracing_state _is_tracing _are_functorch_transforms_active _log_api_usage_once _parse_to
    _infer_size _get_privateuse1_backend_name _functionality_to_backend_keys __enter__ __exit__
    _make_saved_tensor get_state
    get_dynamic_layer_stack_depth pop_dynamic_layer_stack_and_undo_to_depth
    _dispatch_tls_local_include_set _dispatch_tls_local_exclude_set
    _push_saved_tensors_default_hooks _pop_saved_tensors_default_hooks
    _top_saved_tensors_default_hooks _accelerator_getAccelerator
    """.split()  # noqa: SIM905
)
"""These read or set only what `thread_modes` holds, or what is the same in every recording.

A generator's `get_state` gives a tensor to which no path leads, so using that is noticed.
"""


def is_binding(receiver: object) -> bool:
    """Whether the `__self__` of a function in C is only pybind11's record of it."""
    return type(receiver).__name__.startswith(("PyCapsule", "pybind11_detail_function_record"))


def is_pure_call(function: types.BuiltinFunctionType) -> bool | None:
    """`None` if the function is not PyTorch's. An operator is pure, since the tape holds it."""
    receiver, name = function.__self__, function.__name__
    if isinstance(receiver, torch.Tensor | torch.Size) or receiver is torch.Tensor:
        return True
    owner = receiver if isinstance(receiver, type) else type(receiver)
    module = function.__module__ or owner.__module__
    if module.partition(".")[0] != "torch":
        return None
    if isinstance(receiver, torch.dtype | torch.device) or name.endswith(("check__", "__new__")):
        return True
    is_operator = any(getattr(owner, name, None) == function for owner in _OPERATORS)
    # Dynamo's hook is switched around a compiled or excluded function, but stands aside for us.
    return is_operator or name in _PURE or module.startswith("torch._C._dynamo")


def reads_setting(function: types.BuiltinFunctionType) -> bool:
    """Whether a function may be the getter of one of PyTorch's global settings."""
    is_getter = function.__name__.lstrip("_").startswith(("get_", "is_", "cuda_get"))
    return is_getter and getattr(_C, function.__name__, None) is function


def thread_modes() -> tuple[object, ...] | None:
    """The state of this thread that a recording depends on, or `None` if that cannot be told."""
    if _count_dispatches() or _func_is_active() or _forward_ad._current_level >= 0:
        return None
    if _tracing_state() is not None:
        return None
    modes: tuple[object, ...] = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        _tangents_are_on(),
        torch.get_default_dtype(),
    )
    for index in range(_count_functions()):
        mode = _function_mode_at(index)
        if type(mode).__module__ != "torch.utils._device":
            return None
        modes += (vars(mode)["device"],)
    if torch.cuda.is_initialized():  # "cuda" without an index means the current device
        modes += (torch.cuda.current_device(),)
    if autocast_is_on():
        for kind in ("cpu", "cuda", "xpu", "mps"):
            modes += (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
    return modes


def generator_id(generator: torch.Generator) -> int:
    """The same for every Python object that stands for one generator."""
    identity: int = generator._cdata  # type: ignore[attr-defined]
    return identity


def script_code(script: Any) -> tuple[object, str]:
    """What decides the code of a scripted module or method."""
    is_method = isinstance(script, _C.ScriptMethod)
    return (script.owner if is_method else script)._type(), script.name if is_method else ""


def script_state(script: Any) -> list[tuple[str, object]]:
    """All the attributes of a scripted module and its children, or of a method's module."""
    owner = script.owner if isinstance(script, _C.ScriptMethod) else script
    found = _script_members(owner)["named_attributes_r"]
    return [(name, x) for name, x in found if not isinstance(x, _C.ScriptModule)]
