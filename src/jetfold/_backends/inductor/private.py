"""FX tracing and Inductor. Importing them takes seconds, so each function does that itself."""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any

import torch

from jetfold._backends.inductor import disk_cache


def to_fx(
    function: Callable[..., Any], args: Any, fake: bool = True, replaced: Any = None
) -> torch.fx.GraphModule:
    """The ATen operations that a function runs, or their definitions in the table `replaced`.

    With `fake`, no kernel runs.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    module: torch.fx.GraphModule = make_fx(
        function, replaced, tracing_mode="fake" if fake else "real", _allow_non_fake_inputs=True
    )(*args)
    return module


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError, RuntimeError):
        return False
    return True


def _choose_instructions() -> None:
    """Inductor would build a trial for each set of instructions, to see that PyTorch has it too.

    That takes as long as a small program, and is known already where PyTorch uses the widest set.
    """
    from torch._inductor import config, cpu_vec_isa

    widest = "AVX512" if torch.cpu._is_avx512_supported() else "AVX2"
    known = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == widest
    if known and config.cpp.vec_isa_ok is None:
        with config.patch({"cpp.vec_isa_ok": True}):
            cpu_vec_isa.pick_vec_isa()  # it remembers its choice


def _in_background(function: Callable[..., Any], *args: Any) -> Future[Any]:
    builder = ThreadPoolExecutor(1)
    try:
        return builder.submit(function, *args)
    finally:
        builder.shutdown(wait=False)


@functools.cache
def _start_header() -> None:
    """The first kernel on a machine waits for a precompiled header, so it is begun early."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    # If this fails, so does the first kernel, which reports it.
    _in_background(CppPythonBindingsCodeCache.load_pybinding_async, [], "// never built")


def cpp_library(source: str, flags: list[str]) -> Callable[[], ctypes.CDLL | None]:
    """Start to build C++ with OpenMP. The result waits for it, and gives `None` if it failed."""
    key = disk_cache.key(repr((source, flags)))
    if isinstance(file := disk_cache.read(key), str):
        with contextlib.suppress(OSError):
            kept = ctypes.CDLL(str(disk_cache.root() / file))
            return lambda: kept

    from torch._inductor import codecache, exc

    _choose_instructions()
    try:
        load = codecache.CppCodeCache.load_async(
            source, submit_fn=_in_background, extra_flags=flags
        )
    except (exc.InvalidCxxCompiler, OSError):
        return lambda: None

    def finished() -> ctypes.CDLL | None:
        try:
            library: ctypes.CDLL = load()
        except (exc.CppCompileError, OSError):
            return None
        disk_cache.write(key, disk_cache.relative(library._name))
        return library

    return finished


@contextlib.contextmanager
def loaded_programs() -> Iterator[list[ModuleType]]:
    """A list that afterwards holds the generated modules that Inductor loaded meanwhile."""
    from torch._inductor.codecache import PyCodeCache

    before = len(PyCodeCache.modules)
    modules: list[ModuleType] = []
    yield modules
    modules += PyCodeCache.modules[before:]


def inductor_calls(
    op: Any, name: str, function: Callable[..., Any], shape: Callable[..., Any]
) -> None:
    """Have compiled code run `function(*tensors, out=buffer)` for `op`, without the dispatcher.

    The code knows it by `name`. The tensors come with any strides. The buffer is contiguous, and
    `shape(*shapes)` its size.
    """
    from torch._inductor import ir, lowering, select_algorithm

    algorithms: Any = select_algorithm
    choice = algorithms.ExternKernelChoice(function, name=name)

    def lower(*args: Any) -> Any:
        given = [algorithms.realize_inputs(x) for x in args if x is not None]
        size = shape(*(x.get_size() for x in given))
        result = ir.FixedLayout(given[0].get_device(), given[0].get_dtype(), size)
        return choice.bind(given, result).output_node()

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


@contextlib.contextmanager
def _wrapping(owner: type, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the method runs as `wrapper(original, self, ...)`."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, method, original)


def _outer_loops_in_parallel() -> contextlib.AbstractContextManager[None]:
    """Inductor counts a loop shorter than a vector as no steps, and so every nest around it.

    It would then start its threads afresh for each short sum inside.
    """
    from torch._inductor.codegen import cpp

    def corrected(original: Any, nest: Any) -> Any:
        depth = original(nest)
        if depth.start_depth:
            *outer, inner = (-(-x.size // x.steps) for x in nest.loops[: depth.start_depth + 1])
            if math.prod(outer) >= inner:
                return cpp.ParallelDepth(parallel_depth=depth.start_depth, start_depth=0)
        return depth

    return _wrapping(cpp.LoopNest, "max_parallel_depth", corrected)


def _kernels_built_as_written() -> contextlib.AbstractContextManager[None]:
    """Inductor writes every kernel, on one core, before it builds any. Others can build meanwhile.

    Each is asked for just as the finished program will ask, which then finds it in the cache.
    """
    from torch._inductor import async_compile
    from torch._inductor.codegen import wrapper

    def eager(original: Any, writer: Any, name: str, body: str, *args: Any, **kwargs: Any) -> Any:
        if body.startswith("async_compile.cpp_pybinding("):
            eval(body, {"async_compile": async_compile.AsyncCompile()})
        return original(writer, name, body, *args, **kwargs)

    return _wrapping(wrapper.PythonWrapperCodegen, "define_kernel", eager)


def inductor_compile(module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
    """Unlike `torch._inductor.compile`, this uses the disk cache across processes.

    The code is for the present number of threads. One thread at a time may call this, and for a
    CPU only if it `has_cpp_compiler`.
    """
    from torch._inductor import standalone_compile

    if {x.device.type for x in inputs} == {"cpu"}:
        _choose_instructions()
        _start_header()
    settings = {
        # The layouts and kernels are chosen already, and the callers check strides.
        "size_asserts": False,
        "pattern_matcher": False,
        "layout_optimization": False,
        # Otherwise a sum may take more threads than it has made room for.
        "cpp.threads": torch.get_num_threads(),
        # A longer expression is stored, not repeated in each reader. High derivatives share many,
        # and with the default they compile for several times as long, and run no faster.
        "realize_opcount_threshold": 24,
    }
    options = {"config_patches": settings}
    with _outer_loops_in_parallel(), _kernels_built_as_written():
        compiled: Callable[..., Any] = standalone_compile(
            module, inputs, dynamic_shapes="from_example_inputs", options=options
        )
    return compiled
