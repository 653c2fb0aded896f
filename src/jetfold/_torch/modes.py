"""The stacks of function and dispatch modes, and the dispatch keys that a thread skips."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from jetfold._torch.release import C as _C
from jetfold._torch.release import required

with required():
    _Key = _C.DispatchKey
    _push_dispatch, _pop_dispatch = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack
    _push_function, _pop_function = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
    _count_functions, _count_dispatches = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
    _get_mode, _FAKE = _C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE
    _PROXY = _C._TorchDispatchModeKey.PROXY
    _Exclude, _SetExcluded = _C._ExcludeDispatchKeyGuard, _C._SetExcludeDispatchKeyGuard
    _RestoreKeys = _C._RestorePythonTLSSnapshot
    _frames = _C._dynamo.eval_frame
    _SKIP_FRAMES = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    Unobserved: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
    subclasses_are_called: Callable[[], bool] = _C._is_torch_function_enabled
    _any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
    no_autocast: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast

_AUTOGRAD_KEYS = (
    _Key.AutogradFunctionality,
    _Key.AutogradOther,
    _Key.AutogradNestedTensor,
    _Key.ADInplaceOrView,
)
_AUTOCAST_KEYS = [key for name, key in _Key.__members__.items() if name.startswith("Autocast")]


def _key_set(keys: Any) -> object:
    return functools.reduce(lambda a, b: a | b, map(_C.DispatchKeySet, keys))


_AUTOGRAD, _ABOVE_KERNELS = _key_set(_AUTOGRAD_KEYS), _key_set([*_AUTOGRAD_KEYS, *_AUTOCAST_KEYS])


class _State(threading.local):
    trace: Any = None
    stand_ins: Any = None
    """While a user's derivative rule runs, the tensors that replace those that it captured."""


state = _State()
"""`state.trace` is the trace that this thread is recording, if any."""


def _any_autocast_or_apples() -> bool:
    return _any_autocast() or torch.is_autocast_enabled("mps")


autocast_is_on = _any_autocast_or_apples if torch.backends.mps.is_built() else _any_autocast
"""PyTorch's own answer leaves out Apple's GPU. Every recorded operation asks."""


def is_tracing() -> bool:
    return state.trace is not None


def bare_kernels() -> Any:
    """A context in which operations skip autograd, view tracking and autocast."""
    return _Exclude(_ABOVE_KERNELS)


@contextlib.contextmanager
def ordinary_dispatch() -> Iterator[None]:
    """Undo `bare_kernels`, or the recorder's exclusions, for Python that needs autograd."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_SetExcluded(key, False))
        yield


class DispatchMode:
    """What PyTorch asks of a mode besides `__torch_dispatch__`. Dynamo stands aside for it."""

    supports_higher_order_operators = False

    def is_infra_mode(self) -> bool:
        return False

    def ignore_compile_internals(self) -> bool:
        return False


@contextlib.contextmanager
def function_mode(mode: Any) -> Iterator[None]:
    _push_function(mode)
    try:
        yield
    finally:
        _pop_function()


def has_function_modes() -> bool:
    return bool(_count_functions())


def records_plainly(trace: object) -> bool:
    """Whether this thread records `trace`, with no other function mode and no autocast."""
    return state.trace is trace and _count_functions() == 1 and not autocast_is_on()


class Recording:
    """A context that sends this thread's operations, composites whole, to two modes.

    The modes need only `__torch_function__` and `__torch_dispatch__`. PyTorch's own base classes
    would import Dynamo, and cost more to enter than a small function does to record.
    """

    def __init__(self, trace: object, function_mode: object, dispatch_mode: object) -> None:
        self.trace, self.function_mode, self.dispatch_mode = trace, function_mode, dispatch_mode

    def __enter__(self) -> None:
        self.guard = _Exclude(_AUTOGRAD)
        self.guard.__enter__()
        _push_function(self.function_mode)
        self.in_rule = state.stand_ins is not None
        if self.in_rule:  # what the rule has captured must be replaced before it is recorded
            _push_function(state.stand_ins)
        _push_dispatch(self.dispatch_mode)
        state.trace = self.trace

    def __exit__(self, *_: object) -> None:
        state.trace = None
        _pop_dispatch(None)
        for _mode in range(1 + self.in_rule):
            _pop_function()
        self.guard.__exit__(None, None, None)


class Suspended:
    """A context in which nothing is recorded, and operations run on bare kernels."""

    __slots__ = ("dispatches", "functions", "guard", "trace")

    def __enter__(self) -> None:
        self.trace, state.trace = state.trace, None
        self.functions: tuple[Any, ...] = ()
        self.dispatches: tuple[Any, ...] = ()
        while _count_functions():
            self.functions = (_pop_function(), *self.functions)
        while _count_dispatches():
            self.dispatches = (_pop_dispatch(None), *self.dispatches)
        self.guard = _Exclude(_ABOVE_KERNELS)
        self.guard.__enter__()

    def __exit__(self, *_: object) -> None:
        self.guard.__exit__(None, None, None)
        for mode in self.dispatches:
            _push_dispatch(mode)
        for mode in self.functions:
            _push_function(mode)
        state.trace = self.trace


def redispatch(mode: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """From inside a dispatch mode, run a function whose operations reach that mode again."""
    with _RestoreKeys():
        _push_dispatch(mode)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_dispatch(None)


def is_faking() -> bool:
    """Whether a `FakeTensorMode` is active, so that a program's constants would be fake."""
    return _get_mode(_FAKE) is not None


def is_capturing() -> bool:
    """Whether PyTorch's `make_fx` or fake tensors follow a call, and so give it no values."""
    return bool(_count_dispatches()) and (is_faking() or _get_mode(_PROXY) is not None)


def is_observed() -> bool:
    """Whether any dispatch mode is active."""
    return bool(_count_dispatches())


_Function = TypeVar("_Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the import of Dynamo."""
    vars(function)["_torchdynamo_disable"] = True
    _frames.set_code_exec_strategy(function.__code__, _SKIP_FRAMES)
    return function
