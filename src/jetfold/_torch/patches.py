"""Every change that jetfold makes to PyTorch, and the private functions that it knows by name.

`docs/architecture.md` lists them. No patch outlasts the trace or the compilation that needs it.
"""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from jetfold._torch.autograd import defines, set_tangents
from jetfold._torch.modes import state
from jetfold._torch.release import C as _C
from jetfold._torch.release import required
from jetfold._torch.tensors import Wrapper, has_plain_kernels

with required():
    from torch._functorch import apis as _func_apis
    from torch._functorch import eager_transforms as _func_transforms

    _interpret_graph = _C._jit_interpret_graph
    _FunctionMeta: Any = torch.autograd.function.FunctionMeta
    _NATIVE_APPLY: Any = vars(_C._FunctionBase)["apply"]
    _APPLY_IS_NATIVE = vars(torch.autograd.Function)["apply"] is _NATIVE_APPLY  # from 2.14
    _FunctionBase: Any = torch.autograd.function._SingleLevelFunction
    _PLACES = (
        (_func_apis, "vmap_impl"),
        (_func_transforms, "grad_and_value_impl"),
        (_func_transforms, "_vjp_with_argnums"),
        (_func_transforms, "_jvp_with_argnums"),
        (_C.ScriptFunction, "__call__"),
        (_C.ScriptMethod, "__call__"),
        (torch.Tensor, "as_subclass"),
        (torch.Tensor, "_make_subclass"),
        (torch.Tensor, "__new__"),
        (torch.nn.Parameter, "__new__"),
        (torch, "compile"),
        (torch.nn.RNNBase, "flatten_parameters"),
    )
    _STATIC = ("_make_subclass", "__new__")
    for _owner, _name in _PLACES:
        getattr(_owner, _name)


# While a function is traced


class _Native(threading.local):
    """How far a native `apply` has got on this thread."""

    applying: tuple[type, bool] | None = None
    """The Function that it has begun on, and the grad mode of its caller."""
    applied: type | None = None
    """The Function whose `forward` has run, and whose `setup_context` it asks for next."""


_native = _Native()


def _script_arguments(script: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    given = [script.owner, *args] if isinstance(script, _C.ScriptMethod) else list(args)
    for argument in script.schema.arguments[len(given) :]:
        if argument.name not in kwargs and not argument.has_default_value():
            raise RuntimeError(f"{script.name}() is missing the argument {argument.name!r}")
        given.append(kwargs.pop(argument.name, argument.default_value))
    if kwargs or len(given) > len(script.schema.arguments):
        raise RuntimeError(f"{script.name}() got arguments that it does not take")
    return tuple(given)


def _is_native(schema: torch.FunctionSchema) -> bool:
    """Whether a method belongs to a class that is written in C++, and so has no graph."""
    return str(schema.arguments[0].type).startswith("__torch__.torch.classes.")


def _compile(function: object = None, /, **options: object) -> object:
    """`torch.cond` and its kin compile a function of theirs, and Dynamo would skip it for a trace.

    It would then skip it for good, and they would fail outside a trace too.
    """
    is_pytorchs = inspect.isfunction(function) and function.__module__.startswith("torch.")
    return function if is_pytorchs and options.get("fullgraph") else NotImplemented


def _can_be_traced(cls: type) -> bool:
    return issubclass(cls, Wrapper) or (issubclass(cls, torch.Tensor) and has_plain_kernels(cls))


class Patches:
    """While any thread records, what neither mode sees comes here. Other threads pass through.

    `transforms` replace the four functions in which those of `torch.func` end, whatever name they
    were imported under, and also do so inside a user's derivative rule.
    `function(trace, cls, ...)` replaces a custom Function's `apply`.
    `subclass(tensor, cls)` gives a traced view of another class, and serves every way to make one.
    TorchScript runs unoptimised: its differentiable subgraphs would detach their inputs.
    `reroute(graph)` first replaces its calls of autograd.
    A recurrent layer does not move its weights into one block for cuDNN, which takes addresses.
    """

    transforms: tuple[Callable[..., Any], ...]
    function: Callable[..., Any]
    reroute: Callable[[torch.Graph], None]
    subclass: Callable[[torch.Tensor, type], torch.Tensor]

    def __init__(self) -> None:
        self._replacements = [self._replacement(i) for i in range(len(_PLACES))]
        self._apply: Any = classmethod(
            lambda cls, /, *args, **kwargs: self._function(cls, args, kwargs)
        )
        self._methods: tuple[Callable[..., Any], ...] = (
            *(self._interpret, self._interpret),
            *(self._as_subclass, self._make_subclass, self._new, self._parameter),
            _compile,
            lambda layer: None,
        )
        self._originals: list[Callable[..., Any]] = []
        self._own: list[object] = []
        """What each owner's own table held, which is `None` for a method that it inherits."""
        self._users, self._lock = 0, threading.Lock()

    def _replacement(self, index: int) -> object:
        def replacement(*args: object, **kwargs: object) -> object:
            in_rule = index < len(self.transforms) and state.stand_ins is not None
            if state.trace is not None or in_rule:
                handler = (*self.transforms, *self._methods)[index]
                if (result := handler(*args, **kwargs)) is not NotImplemented:
                    return result
            return self._originals[index](*args, **kwargs)

        return staticmethod(replacement) if _PLACES[index][1] in _STATIC else replacement

    def _interpret(self, script: Any, /, *args: object, **kwargs: object) -> object:
        if isinstance(script, _C.ScriptMethod) and _is_native(script.schema):
            return NotImplemented
        graph = script.inlined_graph  # a copy
        self.reroute(graph)
        return _interpret_graph(graph, _script_arguments(script, args, kwargs))

    def _as_subclass(self, tensor: torch.Tensor, cls: type) -> object:
        if tensor.layout is not torch.strided or not _can_be_traced(cls):
            return NotImplemented
        return self.subclass(tensor, cls)

    def _make_subclass(
        self, cls: type, data: torch.Tensor, require_grad: bool = False, **options: object
    ) -> object:
        """This makes a new leaf, so PyTorch's own version is right for a real tensor."""
        if not (isinstance(data, Wrapper) and _can_be_traced(cls)):
            return NotImplemented
        return self.subclass(data.detach(), cls).requires_grad_(require_grad)

    def _new(self, cls: type, /, *args: object, **kwargs: object) -> object:
        if cls is torch.Tensor or not _can_be_traced(cls):
            return NotImplemented
        return self.subclass(_C.TensorBase.__new__(torch.Tensor, *args, **kwargs), cls)

    def _parameter(self, cls: type, data: Any = None, requires_grad: bool = True) -> object:
        """PyTorch only marks a traced tensor as a parameter, which would lose a subclass."""
        if cls is torch.nn.Parameter:
            return NotImplemented
        return self._make_subclass(cls, data, requires_grad)

    def _function(self, cls: Any, args: Any, kwargs: Any) -> Any:
        if state.trace is None:
            return _NATIVE_APPLY.__get__(None, cls)(*args, **kwargs)
        if _APPLY_IS_NATIVE and defines(cls, "setup_context"):
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return self.function(state.trace, cls, *args, **kwargs)

    def _attribute(self, cls: type, name: str) -> object:
        """A native `apply` that was bound beforehand shows only by what it looks up on its class.

        It asks for `_backward_cls`, turns grad mode off, and calls `forward` and `setup_context`.
        """
        if state.trace is not None:
            if name == "_backward_cls":
                _native.applying = cls, torch.is_grad_enabled()
            elif name == "forward" and _native.applying and _native.applying[0] is cls:
                tracked, _native.applying = _native.applying[1], None
                return functools.partial(self._native_forward, cls, tracked)
            elif name == "setup_context" and _native.applied is cls:
                _native.applied = None
                return lambda *_: None
        return type.__getattribute__(cls, name)

    def _native_forward(
        self, cls: type, tracked: bool, /, *args: object, **kwargs: object
    ) -> object:
        takes_context = not defines(cls, "setup_context")
        with torch.set_grad_enabled(tracked), set_tangents(True):
            result = self.function(state.trace, cls, *args[takes_context:], **kwargs)
        _native.applied = None if takes_context else cls
        return result

    def _install(self, functions: list[object]) -> None:
        for (owner, name), function in zip(_PLACES, functions, strict=True):
            if function is None:
                delattr(owner, name)
            else:
                setattr(owner, name, function)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._originals = [getattr(owner, name) for owner, name in _PLACES]
                self._own = [vars(owner).get(name) for owner, name in _PLACES]
                self._install(self._replacements)
                _FunctionBase.apply = self._apply
                if _APPLY_IS_NATIVE:
                    setattr(torch.autograd.Function, "apply", self._apply)  # noqa: B010
                    _FunctionMeta.__getattribute__ = lambda cls, name: self._attribute(cls, name)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._install(self._own)
                del _FunctionBase.apply
                if _APPLY_IS_NATIVE:
                    setattr(torch.autograd.Function, "apply", _NATIVE_APPLY)  # noqa: B010
                    del _FunctionMeta.__getattribute__


patched = Patches()


# While Inductor compiles. It is imported only then, because that takes seconds.


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _outer_loops_in_parallel() -> contextlib.AbstractContextManager[None]:
    """Inductor gives its threads an inner loop if that has far more steps than those around it.

    But it rounds a loop that is shorter than a vector down to no steps, and so also their product.
    It would then start its threads afresh for each short sum inside. We count again, rounding up.
    """
    from torch._inductor.codegen import cpp

    original: Any = cpp.LoopNest.max_parallel_depth

    def corrected(nest: Any) -> object:
        depth = original(nest)
        if depth.start_depth:
            *outer, inner = (-(-x.size // x.steps) for x in nest.loops[: depth.start_depth + 1])
            if math.prod(outer) >= inner:
                return cpp.ParallelDepth(parallel_depth=depth.start_depth, start_depth=0)
        return depth

    return _replaced(cpp.LoopNest, "max_parallel_depth", corrected)


@contextlib.contextmanager
def _scatters_on_one_thread() -> Iterator[None]:
    """Inductor shares a scatter among its threads, which must then add each entry atomically.

    That is tens of times slower than adding whole vectors, and the order of the sums changes from
    run to run. So such a loop runs on one thread, with the stores that Inductor writes for that
    case.
    """
    from torch._inductor.codegen import cpp

    def plain(store: Callable[..., None]) -> Callable[..., None]:
        def patched(
            kernel: Any, name: str, index: object, value: object, mode: object = None
        ) -> None:
            kernel.scatters = mode is not None or getattr(kernel, "scatters", False)
            with _replaced(kernel, "num_threads", 1 if mode else kernel.num_threads):
                store(kernel, name, index, value, mode)

        return patched

    def scatters(kernel: object) -> bool:
        nested = [nest.get_kernel() for nest in getattr(kernel, "inner", ())]
        inside = [*nested, *getattr(kernel, "kernels", ())]
        return getattr(kernel, "scatters", False) or any(map(scatters, inside))

    def serial(decide: Callable[..., object]) -> Callable[..., object]:
        def patched(kernel: object, deepest: Any, threads: int) -> object:
            if scatters(kernel):
                return cpp.ParallelDepth(parallel_depth=0, start_depth=deepest.start_depth)
            return decide(kernel, deepest, threads)

        return patched

    with contextlib.ExitStack() as stack:
        for kind in (cpp.CppKernel, cpp.CppVecKernel, cpp.CppTile2DKernel):
            stack.enter_context(_replaced(kind, "store", plain(kind.store)))
        for nest in (cpp.CppKernel, cpp.OuterLoopFusedKernel):
            stack.enter_context(
                _replaced(nest, "decide_parallel_depth", serial(nest.decide_parallel_depth))
            )
        yield


def _long_sums_assumed() -> contextlib.AbstractContextManager[None]:
    """Inductor adds in blocks from 4,096 terms on, and compiles again if a size crosses that.

    So a sum whose length is symbolic is added in blocks whatever its length.
    """
    from torch._inductor.codegen import cpp

    original: Callable[..., bool] = cpp.CppKernel.need_use_acc_helper

    def in_blocks(kernel: Any, reduction: str, dtype: torch.dtype, *args: object) -> bool:
        if reduction == "sum" and dtype == torch.float32:
            lengths = kernel.call_ranges[kernel.reduction_depth :]
            if any(getattr(length, "free_symbols", None) for length in lengths):
                return True
        return original(kernel, reduction, dtype, *args)

    return _replaced(cpp.CppKernel, "need_use_acc_helper", in_blocks)


def _kernels_built_as_written() -> contextlib.AbstractContextManager[None]:
    """Inductor writes every kernel, on one core, before it builds any. Others can build meanwhile.

    A kernel's definition is the Python call by which the finished program asks for it. Making that
    call now starts the build, and the program then finds it under way.
    """
    from torch._inductor import async_compile
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    original: Callable[..., None] = PythonWrapperCodegen.define_kernel

    def define(writer: object, name: str, body: str, *args: object, **kwargs: object) -> None:
        if body.startswith("async_compile.cpp_pybinding("):
            eval(body, {"async_compile": async_compile.AsyncCompile()})
        original(writer, name, body, *args, **kwargs)

    return _replaced(PythonWrapperCodegen, "define_kernel", define)


@contextlib.contextmanager
def _analyses_remembered() -> Iterator[None]:
    """For each operation that it writes, Inductor rebuilds its one table of dtype rules, and has
    SymPy intersect the same few ranges of values. That is a quarter of its time on a long graph.
    """
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler as Rules
    from torch.utils._sympy.value_ranges import ValueRanges

    with (
        _replaced(Rules, "__init__", functools.cache(Rules.__init__)),
        _replaced(ValueRanges, "tighten", functools.cache(ValueRanges.tighten)),
    ):
        yield


@contextlib.contextmanager
def inductor_patched(
    header: Callable[[str, Callable[[Path], str]], str],
    kernel: Callable[[Path, Callable[[], None]], None],
) -> Iterator[None]:
    """Inductor with the corrections above, and with its built files in the caller's hands.

    It would keep precompiled headers in its default folder, whoever owns that. Here it asks
    `header(description, build)`, where `build(folder)` gives the path. For a kernel that its folder
    lacks, it asks `kernel(path, build)`, even if it has loaded that kernel from elsewhere before.
    """
    from torch._inductor import codecache

    precompile: Callable[..., str] = codecache._precompile_header.__wrapped__
    run_builders = codecache._worker_compile_cpp

    def precompiled(name: str, command: str, **options: object) -> str:
        def build(folder: Path) -> str:
            with (
                _replaced(codecache, "_HEADER_DIR", str(folder)),
                _replaced(codecache, "_HEADER_LOCK_DIR", str(folder / "locks")),
            ):
                return precompile(name, command, **options)

        return header(f"{name} {command}", build)

    def built(lock: str, builders: Any) -> None:
        target = Path(builders[-1].get_target_file_path())
        if target.suffix in (".gch", ".pch"):
            run_builders(lock, builders)
        elif not target.exists():
            kernel(target, lambda: run_builders(lock, builders))

    with (
        _outer_loops_in_parallel(),
        _scatters_on_one_thread(),
        _long_sums_assumed(),
        _kernels_built_as_written(),
        _analyses_remembered(),
        _replaced(codecache, "_precompile_header", precompiled),
        _replaced(codecache, "_worker_compile_cpp", built),
        _replaced(codecache.CppPythonBindingsCodeCache, "cache", {}),
    ):
        yield


# Functions of PyTorch that branch on a tensor which may have no value yet

ARGUMENT_CHECKS = {
    "torch.distributions.constraints._PositiveDefinite.check": True,
    "torch.distributions.constraints._PositiveSemidefinite.check": True,
    "torch.distributions.continuous_bernoulli.ContinuousBernoulli.__init__": True,
    "torch.distributions.geometric.Geometric.__init__": True,
    "torch.distributions.wishart.Wishart.__init__": False,
    "torch.distributions.wishart._mvdigamma": True,
}
"""The functions whose every branch on a tensor is a check, and how it goes for valid arguments."""
CAUSAL_HINT = "torch.nn.modules.transformer._detect_is_causal_mask"
"""It asks whether a mask is causal only to pick a kernel. Told no, the layer applies the mask."""


def calling_function() -> str:
    """The full name of the innermost function on the stack that is not jetfold's."""
    frame = inspect.currentframe()
    while frame is not None:
        if not (module := frame.f_globals.get("__name__", "")).startswith("jetfold."):
            return f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return ""
