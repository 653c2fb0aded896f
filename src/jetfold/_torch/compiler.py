"""FX tracing and Inductor. Importing them takes seconds, so each function does that itself."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch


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


def cpp_library(source: str, flags: list[str]) -> Any:
    """C++ built with OpenMP and kept in Inductor's disk cache, or `None` if it does not build."""
    from torch._inductor import codecache, exc

    try:
        return codecache.CppCodeCache.load_async(source, extra_flags=flags)()
    except (exc.CppCompileError, OSError):
        return None


def inductor_calls(op: Any, function: Callable[..., Any], shape: Callable[..., Any]) -> None:
    """Have compiled code run `function(*tensors, out=buffer)` for `op`, without the dispatcher.

    The tensors come with any strides. The buffer is contiguous, and `shape(*shapes)` its size.
    """
    from torch._inductor import ir, lowering, select_algorithm

    algorithms: Any = select_algorithm
    choice = algorithms.ExternKernelChoice(function, name=op.name().replace("::", "_"))

    def lower(*args: Any) -> Any:
        given = [algorithms.realize_inputs(x) for x in args if x is not None]
        size = shape(*(x.get_size() for x in given))
        result = ir.FixedLayout(given[0].get_device(), given[0].get_dtype(), size)
        return choice.bind(given, result).output_node()

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


@contextlib.contextmanager
def _outer_loops_in_parallel() -> Iterator[None]:
    """Inductor counts a loop shorter than a vector as no steps, and so every nest around it.

    It would then start its threads afresh for each short sum inside.
    """
    from torch._inductor.codegen import cpp

    nests: Any = cpp.LoopNest
    original = nests.max_parallel_depth

    def corrected(nest: Any) -> Any:
        depth = original(nest)
        if depth.start_depth:
            *outer, inner = (-(-x.size // x.steps) for x in nest.loops[: depth.start_depth + 1])
            if math.prod(outer) >= inner:
                return cpp.ParallelDepth(parallel_depth=depth.start_depth, start_depth=0)
        return depth

    nests.max_parallel_depth = corrected
    try:
        yield
    finally:
        nests.max_parallel_depth = original


def inductor_compile(module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
    """Unlike `torch._inductor.compile`, this uses the disk cache across processes.

    The code is for the present number of threads. One thread at a time may call this.
    """
    from torch._inductor import standalone_compile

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
    with _outer_loops_in_parallel():
        compiled: Callable[..., Any] = standalone_compile(
            module, inputs, dynamic_shapes="from_example_inputs", options=options
        )
    return compiled
