"""The dispatcher, autograd's hooks, and the insides of tensors and modules."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

try:
    from torch._functorch import apis as _func_apis
    from torch._functorch import eager_transforms as _func_transforms
    from torch._functorch import pyfunctorch as _pyfunctorch
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.distributions.dirichlet import _Dirichlet
    from torch.utils import _pytree as pytree

    _C: Any = torch._C
    _Key = _C.DispatchKey
    _push_dispatch, _pop_dispatch = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack
    _push_function, _pop_function = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
    _count_functions, _count_dispatches = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
    all_true: Callable[[torch.Tensor], torch.Tensor] = torch._is_all_true
    _get_mode, _FAKE = _C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE
    _Exclude, _SetExcluded = _C._ExcludeDispatchKeyGuard, _C._SetExcludeDispatchKeyGuard
    _FunctionMeta: Any = torch.autograd.function.FunctionMeta
    _NATIVE_APPLY: Any = vars(_C._FunctionBase)["apply"]
    _APPLY_IS_NATIVE = vars(torch.autograd.Function)["apply"] is _NATIVE_APPLY  # from 2.14
    _FunctionBase: Any = torch.autograd.function._SingleLevelFunction
    Unobserved: Callable[[], Any] = _C.DisableTorchFunction
    make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
    DirichletDraw: Any = _Dirichlet
    no_torch_function: Any = _C._disabled_torch_function_impl
    autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
    graph_is_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
    count_write: Callable[[torch.Tensor], None] = torch.autograd.graph.increment_version
    _func_is_active: Callable[[], bool] = _C._are_functorch_transforms_active
    _frames = _C._dynamo.eval_frame
    _SKIP_FRAMES = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    broadcast_prefix: Callable[..., list[Any] | None] = pytree._broadcast_to_and_flatten
    no_autocast: Callable[[], Any] = _C._DisableAutocast
    _PLACES = (
        (_func_apis, "vmap_impl"),
        (_func_transforms, "grad_and_value_impl"),
        (_func_transforms, "_vjp_with_argnums"),
        (_func_transforms, "_jvp_with_argnums"),
        (_C.ScriptFunction, "__call__"),
        (_C.ScriptMethod, "__call__"),
    )
    _USED_BELOW = """_DisableTorchDispatch _PreserveDispatchKeyGuard _RestorePythonTLSSnapshot
    _dispatch_has_kernel _dispatch_keys _functorch _jit_interpret_graph
    _set_meta_in_tls_dispatch_include _swap_tensor_impl _vmapmode_decrement_nesting
    _vmapmode_increment_nesting"""
    for _owner, _name in (*_PLACES, *((_C, name) for name in _USED_BELOW.split())):
        getattr(_owner, _name)
except (ImportError, AttributeError, KeyError) as error:
    raise ImportError(
        f"jetfold needs a private hook that PyTorch {torch.__version__} lacks ({error}). "
        "Install one of the PyTorch releases that jetfold's README lists."
    ) from error

tree_flatten: Callable[[Any], tuple[list[Any], Any]] = pytree.tree_flatten
tree_unflatten: Callable[[Any, Any], Any] = pytree.tree_unflatten
tree_map: Callable[..., Any] = pytree.tree_map

_AUTOGRAD_KEYS = (
    _Key.AutogradFunctionality,
    _Key.AutogradOther,
    _Key.AutogradNestedTensor,
    _Key.ADInplaceOrView,
)
_AUTOCAST_KEYS = [key for name, key in _Key.__members__.items() if name.startswith("Autocast")]


def _key_set(keys: Any) -> Any:
    return functools.reduce(lambda a, b: a | b, map(_C.DispatchKeySet, keys))


_AUTOGRAD, _ABOVE_KERNELS = _key_set(_AUTOGRAD_KEYS), _key_set([*_AUTOGRAD_KEYS, *_AUTOCAST_KEYS])


class _State(threading.local):
    trace: Any = None
    applying: tuple[Any, bool] | None = None
    """The Function that a native `apply` has begun on, and the grad mode of its caller."""
    applied: Any = None


state = _State()
"""`state.trace` is the trace that this thread is recording, if any."""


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
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise cls.refusal()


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


def records_plainly(trace: Any) -> bool:
    """Whether this thread records `trace`, with no other function mode and no autocast."""
    return state.trace is trace and _count_functions() == 1 and not autocast_is_on()


class Recording:
    """A context that sends this thread's operations, composites whole, to two modes.

    The modes need only `__torch_function__` and `__torch_dispatch__`. PyTorch's own base classes
    would import Dynamo, and cost more to enter than a small function does to record.
    """

    def __init__(self, trace: Any, function_mode: Any, dispatch_mode: Any) -> None:
        self.trace, self.function_mode, self.dispatch_mode = trace, function_mode, dispatch_mode

    def __enter__(self) -> None:
        self.guard = _Exclude(_AUTOGRAD)
        self.guard.__enter__()
        _push_function(self.function_mode)
        _push_dispatch(self.dispatch_mode)
        state.trace = self.trace

    def __exit__(self, *_: object) -> None:
        state.trace = None
        _pop_dispatch(None)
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
    with _C._RestorePythonTLSSnapshot():
        _push_dispatch(mode)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_dispatch(None)


def kernel_of(op: OpOverload) -> Callable[..., Any]:
    """The operation without its Python wrapper."""
    return op._op


@functools.cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's definition of an operation in terms of others, if autograd relies on one."""
    key = _Key.CompositeImplicitAutograd
    if _C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key):
        return functools.partial(op._op_dk, key)
    return None


def stock_decomposition(op: OpOverload) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    function: Callable[..., Any] = decomposition_table[op]
    return function


def schema(op: OpOverload) -> Any:
    return op._schema


def sibling(op: OpOverload, name: str) -> list[OpOverload]:
    """The overloads of the operation `name` in the namespace of `op`."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    return [] if packet is None else overloads(packet)


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    found = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in found if _C._dispatch_has_kernel(op.name())]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Enough entries of memory for a tensor with these strides, and at least one."""
    return 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))


def restride(wrapper: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Change the shape and strides of a wrapper tensor in place."""
    with Suspended(), _C._DisableTorchDispatch(), _C._PreserveDispatchKeyGuard():
        _C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.resize_.default(wrapper, [span(shape, strides)])
        torch.ops.aten.as_strided_.default(wrapper, shape, strides, 0)


def become(wrapper: torch.Tensor, tensor: torch.Tensor) -> None:
    """Turn a wrapper, which others may refer to, into an ordinary tensor that nobody else does."""
    wrapper.__class__, tensor.__class__ = tensor.__class__, wrapper.__class__
    _C._swap_tensor_impl(wrapper, tensor)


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


_Function = TypeVar("_Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the import of Dynamo."""
    vars(function)["_torchdynamo_disable"] = True
    _frames.set_code_exec_strategy(function.__code__, _SKIP_FRAMES)
    return function


def _interpret(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [script.owner, *args] if isinstance(script, _C.ScriptMethod) else list(args)
    for argument in script.schema.arguments[len(given) :]:
        if argument.name not in kwargs and not argument.has_default_value():
            raise RuntimeError(f"{script.name}() is missing the argument {argument.name!r}")
        given.append(kwargs.pop(argument.name, argument.default_value))
    if kwargs or len(given) > len(script.schema.arguments):
        raise RuntimeError(f"{script.name}() got arguments that it does not take")
    return _C._jit_interpret_graph(script.inlined_graph, tuple(given))


class Detours:
    """While any thread records, what neither mode sees comes here. Other threads pass through.

    `transforms` replace the four functions in which those of `torch.func` end, whatever name they
    were imported under. `function(trace, cls, ...)` replaces a custom Function's `apply`.
    TorchScript runs unoptimised: its differentiable subgraphs would detach their inputs.
    """

    transforms: tuple[Callable[..., Any], ...]
    function: Callable[..., Any]

    def __init__(self) -> None:
        self._detours = [self._detour(i) for i in range(len(_PLACES))]
        self._apply: Any = classmethod(
            lambda cls, /, *args, **kwargs: self._function(cls, args, kwargs)
        )
        self._originals: list[Any] = []
        self._users, self._lock = 0, threading.Lock()

    def _detour(self, index: int) -> Callable[..., Any]:
        def detour(*args: Any, **kwargs: Any) -> Any:
            if state.trace is None:
                return self._originals[index](*args, **kwargs)
            return (*self.transforms, _interpret, _interpret)[index](*args, **kwargs)

        return detour

    def _function(self, cls: Any, args: Any, kwargs: Any) -> Any:
        if state.trace is None:
            return _NATIVE_APPLY.__get__(None, cls)(*args, **kwargs)
        if _APPLY_IS_NATIVE and defines(cls, "setup_context"):
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return self.function(state.trace, cls, *args, **kwargs)

    def _attribute(self, cls: Any, name: str) -> Any:
        """A native `apply` that was bound beforehand shows only by what it looks up on its class.

        It asks for `_backward_cls`, turns grad mode off, and calls `forward` and `setup_context`.
        """
        if state.trace is not None:
            if name == "_backward_cls":
                state.applying = cls, torch.is_grad_enabled()
            elif name == "forward" and state.applying and state.applying[0] is cls:
                tracked, state.applying = state.applying[1], None
                return functools.partial(self._native_forward, cls, tracked)
            elif name == "setup_context" and state.applied is cls:
                state.applied = None
                return lambda *_: None
        return type.__getattribute__(cls, name)

    def _native_forward(self, cls: Any, tracked: bool, /, *args: Any, **kwargs: Any) -> Any:
        takes_context = not defines(cls, "setup_context")
        with torch.set_grad_enabled(tracked):
            result = self.function(state.trace, cls, *args[takes_context:], **kwargs)
        state.applied = None if takes_context else cls
        return result

    def _install(self, functions: list[Any]) -> None:
        for (owner, name), function in zip(_PLACES, functions, strict=True):
            setattr(owner, name, function)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._originals = [vars(owner)[name] for owner, name in _PLACES]
                self._install(self._detours)
                _FunctionBase.apply = self._apply
                if _APPLY_IS_NATIVE:
                    setattr(torch.autograd.Function, "apply", self._apply)  # noqa: B010
                    _FunctionMeta.__getattribute__ = lambda cls, name: self._attribute(cls, name)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._install(self._originals)
                del _FunctionBase.apply
                if _APPLY_IS_NATIVE:
                    setattr(torch.autograd.Function, "apply", _NATIVE_APPLY)  # noqa: B010
                    del _FunctionMeta.__getattribute__


detours = Detours()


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


def intercepts_kernels(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class has its own `__torch_dispatch__`."""
    return bool(_C._dispatch_keys(tensor).has(_Key.Python))


def lacks_memory(error: Exception) -> bool:
    """Whether compiled code failed because it asked a wrapper for its data."""
    return "data is not allocated" in str(error)


def is_once_differentiable(rule: Any) -> bool:
    code = getattr(rule, "__code__", None)
    return code is not None and code.co_qualname.startswith("once_differentiable.")


def defines(cls: Any, method: str) -> bool:
    """Whether a custom `autograd.Function` overrides one of its optional methods."""
    return getattr(cls, method) is not getattr(torch.autograd.Function, method)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`x @ weight.T + bias` by oneDNN, on ordinary CPU tensors. It has no derivative."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return result


def onednn_packed(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """A copy of a weight in the order that `onednn_linear` reads it, for about so many rows."""
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight.default(weight, rows)
    return packed


def is_batched_grad(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a batch of gradients that `is_grads_batched` has wrapped."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def over_batched_grads(
    backward: Callable[[Any], dict[int, torch.Tensor]], cotangents: Any
) -> dict[int, torch.Tensor]:
    """Call `backward` once, or for each sample if one of PyTorch's `vmap`s maps the cotangents."""
    given, functorch = [x for x in cotangents if x is not None], _C._functorch
    outside: Any = contextlib.nullcontext
    if any(map(functorch.is_legacy_batchedtensor, given)):
        level, owner = _C._vmapmode_increment_nesting() - 1, torch
        _C._vmapmode_decrement_nesting()
        mapped = functorch.is_legacy_batchedtensor
    elif _func_is_active() and any(map(functorch.is_batchedtensor, given)):
        level, owner = functorch.current_level(), functorch
        mapped = lambda x: functorch.maybe_get_level(x) == level
        outside = _pyfunctorch.temporarily_pop_interpreter_stack
    else:
        return backward(cotangents)
    places = [i for i, x in enumerate(cotangents) if x is not None and mapped(x)]
    stacks = {i: owner._remove_batch_dim(cotangents[i], level, 1, 0) for i in places}
    with outside():
        rows = [
            backward([stacks[i][k] if i in stacks else x for i, x in enumerate(cotangents)])
            for k in range(len(stacks[places[0]]))
        ]
        stacked = {i: torch.stack([row[i] for row in rows]) for i in rows[0]}
    return {i: owner._add_batch_dim(x, 0, level) for i, x in stacked.items()}


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is no subclass, and none of PyTorch's transforms can be following it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and torch.autograd.forward_ad._current_level < 0
        and not _func_is_active()
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def is_faking() -> bool:
    """Whether a `FakeTensorMode` is active, so that a program's constants would be fake."""
    return _get_mode(_FAKE) is not None


def is_observed() -> bool:
    """Whether any dispatch mode is active."""
    return bool(_count_dispatches())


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


def module_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Where a module keeps its parameters, buffers, children and plain attributes."""
    return [module._parameters, module._buffers, module._modules, module.__dict__]


def module_hooks(module: torch.nn.Module) -> list[dict[Any, Any]]:
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]


def assert_all(condition: torch.Tensor, message: str) -> None:
    """A check that a traced graph keeps."""
    torch._assert_async(condition.all(), message)
