"""Inductor's private interfaces. Importing them takes seconds, so each function does that itself.

`_torch/patches.py` has the methods of Inductor that are replaced during a compilation.
"""

import concurrent.futures.thread
import contextlib
import ctypes
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._backends.inductor import disk_cache, folders

Function = Callable[..., Sequence[Tensor]]

lock = threading.RLock()
"""Held by whoever runs Inductor, whose patches and folder are the whole process's."""
_headers: dict[str, str] = {}
_headers_lock = threading.Lock()


# Forks


def _before_fork() -> None:
    """Wait for any compilation, whose locks and patches the child could never release.

    A child has none of its parent's threads, but GNU's OpenMP would wait for them at its next
    parallel loop. So they are ended here, and either process starts new ones when it needs them.
    """
    lock.acquire()
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(1)  # `omp_pause_soft`, which keeps the settings


def _in_child() -> None:
    """Inductor's pool of builders would also wait for threads that only the parent has."""
    lock.release()
    if (module := sys.modules.get("torch._inductor.async_compile")) is not None:
        module.AsyncCompile.pool.cache_clear()


@functools.cache
def prepare_for_forks() -> None:
    """The handler that is registered last runs first, and ours must wait before others lock.

    Those are the handlers of `logging`, `filelock` and `concurrent.futures`, which a compilation
    needs and which are imported by now.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=lock.release, after_in_child=_in_child
        )


# What can be known without importing Inductor


@functools.cache
def _version_of(path: str) -> str | None:
    with contextlib.suppress(OSError):
        answer = subprocess.run([path, "--version"], capture_output=True, stdin=subprocess.DEVNULL)
        if answer.returncode == 0 or os.name == "nt":  # Microsoft's compiler has no such flag
            return repr((path, answer.stdout))
    return None


def cpp_compiler() -> str | None:
    """The path and version of the C++ compiler that Inductor would use, if that runs."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    names: str | Sequence[str | None] = os.environ.get("CXX", default)
    if os.name != "nt" and (config := sys.modules.get("torch._inductor.config")):
        names = config.cpp.cxx
    paths = [shutil.which(x) for x in ([names] if isinstance(names, str) else names) if x]
    return next(filter(None, map(_version_of, filter(None, paths))), None)


def platform() -> str:
    """Everything that native code is tied to. Inductor builds for all of the processor."""
    release = torch.__version__, torch.version.git_version
    return repr((sys.version, release, _torch.processor(), cpp_compiler()))


def settings() -> str | None:
    """PyTorch's settings that change compiled code, or `None` if no text describes them."""
    changed = {}
    if config := sys.modules.get("torch._inductor.config"):
        touched = config._get_dict(skip_default=True)  # with those that were changed back
        changed = {name: x for name, x in touched.items() if x != config._config[name].default}
    try:
        described = json.dumps(changed, sort_keys=True)
    except (TypeError, ValueError):  # such as a custom pass
        return None
    names = sorted(x for x in os.environ if x.startswith(("TORCHINDUCTOR_", "TORCH_COMPILE_")))
    variables = [(name, os.environ[name]) for name in names if name != "TORCHINDUCTOR_CACHE_DIR"]
    modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    backends = torch.backends.cpu.get_cpu_capability(), torch.backends.cuda.matmul.fp32_precision
    return repr((described, variables, modes, backends))


def program_globals() -> dict[str, object]:
    """The names that Inductor's CPU programs import, apart from the kernels."""
    guards: Any = torch._C._dynamo.guards
    return {
        "torch": torch,
        "aten": torch.ops.aten,
        "device": torch.device,
        "inf": math.inf,
        "nan": math.nan,
        "empty_strided_cpu": guards._empty_strided_cpu,
        "reinterpret_tensor": guards._reinterpret_tensor,
        "assert_size_stride": guards.assert_size_stride,
        "assert_alignment": guards.assert_alignment,
    }


def prepare_for_kernels() -> None:
    """As it is loaded, a kernel reads the address of one function from the environment."""
    name = "_torchinductor_pyobject_tensor_data_ptr"
    os.environ[name.upper()] = str(getattr(torch._C._dynamo.guards, name))


# Running Inductor


def to_fx(
    function: Callable[..., object],
    args: Sequence[object],
    fake: bool = True,
    replaced: Mapping[Any, Callable[..., object]] | None = None,
) -> torch.fx.GraphModule:
    """The ATen operations that a function runs, or their definitions in the table `replaced`.

    With `fake`, no kernel runs.
    """
    import_dynamo()
    from torch.fx.experimental.proxy_tensor import make_fx

    module: torch.fx.GraphModule = make_fx(
        function, replaced, tracing_mode="fake" if fake else "real", _allow_non_fake_inputs=True
    )(*args)
    return module


@functools.cache
def import_dynamo() -> None:
    """Inductor and `make_fx` import it, which makes Inductor's folder or fails. So we pick one."""
    with lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # tracing alone loads no code, so any folder will do
            stack.enter_context(folders.redirected(folders.root()))
        import torch._dynamo  # noqa: F401


def symbolic_integers(examples: Sequence[int]) -> tuple[Any, list[Any]]:
    """A new mode of fake tensors, and one of its symbols, named t0 and so on, for each example."""
    import_dynamo()
    from torch._dynamo.source import LocalSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes, integers = ShapeEnv(), []
    for i, size in enumerate(examples):
        source = LocalSource(f"t{i}")
        symbol = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        integers.append(shapes.create_symintnode(symbol, hint=size, source=source))
    return FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True), integers


def tracing_in(mode: Any) -> contextlib.AbstractContextManager[object]:
    """A context in which Inductor takes its symbols from a mode of fake tensors."""
    return torch._guards.tracing(torch._guards.TracingContext(mode))


def _checked_header(description: str, build: Callable[[Path], str]) -> str:
    """The path of a precompiled header, which `build` makes in a folder or finds there."""
    with _headers_lock:
        if not os.path.exists(_headers.get(description, "")):
            with disk_cache.opened(platform() + description, movable=False) as entry:
                _headers[description] = build(entry.folder)
        return _headers[description]


def _shared_kernel(target: Path, build: Callable[[], None]) -> None:
    """Put a kernel at `target`. Its name is a hash of its source and of the compiler's flags.

    Each kernel also has an entry of its own, so that a program that changes in one place builds
    only the kernels that differ.
    """
    with disk_cache.opened(platform() + target.name) as entry:
        if (kept := entry.folder / target.name).exists():
            Path(shutil.copy(kept, target.with_suffix(".part"))).replace(target)
        else:
            build()
            shutil.copy(target, kept)


@functools.cache
def _choose_instructions() -> None:
    """Have Inductor choose its vector instructions, which it remembers for the whole process.

    It builds and loads a trial for each set, and some builds of PyTorch fail it. The trials have an
    entry of their own, so a machine builds them once. Where the widest set passes, the narrower
    ones are not tried, since each takes as long as a small program.
    """
    from torch._inductor import config, cpu_vec_isa

    widest = "AVX512" if torch.cpu._is_avx512_supported() else "AVX2"
    with disk_cache.opened(platform(), movable=False) as entry, folders.redirected(entry.folder):
        passed = (
            torch.backends.cpu.get_cpu_capability() == widest
            and config.cpp.vec_isa_ok is None
            and bool(getattr(cpu_vec_isa, f"Vec{widest}")())
        )
        with config.patch({"cpp.vec_isa_ok": True} if passed else {}):
            cpu_vec_isa.pick_vec_isa()


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Meanwhile Inductor reads code only from `folder` and from other entries of the disk cache."""
    import_dynamo()
    with lock:
        _choose_instructions()
        with folders.redirected(folder), _torch.inductor_patched(_checked_header, _shared_kernel):
            yield


@contextlib.contextmanager
def meanwhile(task: Callable[[], object]) -> Iterator[None]:
    """Start early on something that is needed later, and whose failure is reported then."""
    with concurrent.futures.thread.ThreadPoolExecutor(1) as pool:
        pool.submit(_torch.callers_context().run, task)
        yield


def build_library(source: Path, flags: Sequence[str]) -> None:
    """Build C++ with OpenMP into a `.so` file beside the source, or raise `RuntimeError`."""
    import_dynamo()
    from torch._inductor import cpp_builder

    options = cpp_builder.CppTorchDeviceOptions(device_type="cpu", extra_flags=flags)
    cpp_builder.CppBuilder(source.stem, str(source), options, str(source.parent)).build()


@contextlib.contextmanager
def loaded_programs() -> Iterator[list[ModuleType]]:
    """A list that afterwards holds the generated modules that Inductor loaded meanwhile."""
    from torch._inductor.codecache import PyCodeCache

    PyCodeCache.modules_no_attr.clear()  # or a module that was loaded before would not show
    before = len(PyCodeCache.modules)
    modules: list[ModuleType] = []
    yield modules
    modules += PyCodeCache.modules[before:]


def example(size: int | torch.SymInt) -> int:
    """A size as it is in the call that is being compiled for. It leaves no guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def inductor_calls(
    op: Callable[..., Tensor],
    name: str,
    function: Callable[..., Tensor],
    shape: Callable[..., list[int]],
) -> None:
    """Have compiled code run `function(*tensors, out=buffer)` for `op`, without the dispatcher.

    The code knows it by `name`. The tensors come with any strides. The buffer is contiguous, and
    `shape(*shapes)` its size.
    """
    import_dynamo()
    from torch._inductor import ir, lowering, select_algorithm

    algorithms: Any = select_algorithm
    choice = algorithms.ExternKernelChoice(function, name=name)

    def lower(*args: ir.TensorBox | None) -> object:
        given = [algorithms.realize_inputs(x) for x in args if x is not None]
        size = shape(*(x.get_size() for x in given))
        result = ir.FixedLayout(given[0].get_device(), given[0].get_dtype(), size)
        return choice.bind(given, result).output_node()

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def inductor_stores(op: Callable[..., Tensor]) -> None:
    """Have compiled code write the argument of `op` to memory, and take that for its result."""
    import_dynamo()
    from torch._inductor import ir, lowering

    def lower(x: ir.TensorBox) -> ir.TensorBox:
        x.realize()
        return x

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def inductor_compile(
    module: torch.fx.GraphModule, inputs: Sequence[Tensor], folder: Path
) -> Function:
    """Code for the present number of threads, built in the folder of an open entry."""
    changes = {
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
    with _working_in(folder), contextlib.ExitStack() as stack:
        from torch._inductor import codecache, standalone_compile

        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not _headers and {x.device.type for x in tensors} == {"cpu"}:
            # Asking for any kernel precompiles the header that all of them will wait for.
            ask = codecache.CppPythonBindingsCodeCache.load_pybinding_async
            stack.enter_context(meanwhile(lambda: ask([], "// never built")))
        options = {"config_patches": changes}
        compiled: Function = standalone_compile(
            module,
            list(inputs),
            dynamic_shapes="from_example_inputs"
            if len(tensors) == len(inputs)
            else "from_tracing_context",
            options=options,
        )
    return compiled


@runtime_checkable
class _Artifact(Protocol):
    def save(self, *, path: str) -> None: ...


def save_artifact(compiled: Function, path: Path) -> bool:
    """Says whether it could. PyTorch cannot save a graph that its own caches pass over."""
    if isinstance(compiled, _Artifact):
        with contextlib.suppress(RuntimeError):
            compiled.save(path=str(path))
            return True
    return False


def load_artifact(path: Path) -> Function:
    """A function of the module's buffers and then its inputs. The kernels lie beside `path`."""
    with _working_in(path.parent):
        from torch._inductor.standalone_compile import CompiledArtifact

        return CompiledArtifact.load(path=str(path))
