"""Handing a graph to Inductor, which fuses the elementwise work between the products."""

import functools
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._backends.inductor import disk_cache, private
from jetfold._backends.inductor.cpu import gemm, standalone
from jetfold._backends.inductor.fingerprint import key_of
from jetfold._backends.python import Code
from jetfold._graph import LEAF, Graph, Nodes, ancestors
from jetfold._rewrites.stacking import stack_products
from jetfold._schedule import layout, order
from jetfold._targets.cost import node_cost
from jetfold._targets.limits import budget_on, device_of

_LONGEST = 2500
"""Nodes. A longer graph would take minutes to compile."""
_GEMM = "jetfold_gemm"
_EXTERNS = {_GEMM: gemm.mm}
_lock = threading.RLock()
_warned: set[str] = set()


@functools.cache
def _library() -> Any:
    """Our product kernel as an operator."""

    def shape(a: Any, b: Any, *_: Any) -> list[Any]:
        return [a[0], b[1]]

    def empty(a: Tensor, b: Tensor, *_: Any) -> Tensor:
        return a.new_empty(shape(a.shape, b.shape))

    library = torch.library.Library("jetfold", "DEF")
    library.define("gemm(Tensor a, Tensor b, Tensor? bias) -> Tensor")
    library.impl("gemm", lambda *args: gemm.mm(*args, out=empty(*args)), "CPU")
    library.impl("gemm", empty, "Meta")
    private.inductor_calls(torch.ops.jetfold.gemm.default, _GEMM, gemm.mm, shape)
    return library


def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    if gemm.suits(a, b):
        gemm.build()
        _library()
        return torch.ops.jetfold.gemm.default(a, b, bias)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _tanh(x: Tensor) -> Any:
    """Within three units in the last place, and several times faster than the vector library's.

    Near zero it is Lambert's continued fraction, and elsewhere (1 - e) / (1 + e), e = exp(-2|x|).
    """
    if x.dtype is not torch.float32 or x.device.type != "cpu":
        return NotImplemented
    size, z = x.abs(), x * x
    e, small = torch.exp(size * -2), size < 0.7
    above = torch.where(small, x * ((z + 105) * z + 945), torch.where(x < 0, e - 1, 1 - e))
    below = torch.where(small, (z * 15 + 420) * z + 945, 1 + e)
    return above / below


def _gains_little(nodes: Nodes) -> bool:
    """Whether a large graph's time goes to kernels that Inductor would only call, as we do."""
    total = sum(map(node_cost, nodes))
    fusing = sum(node_cost(x) for x in nodes if x.op.elementwise or x.op.view)
    return total > 1e9 and fusing < total / 10 and not any(x.tagged for x in nodes)


def _suits(graph: Graph) -> bool:
    nodes = ancestors(graph.outputs)
    return (
        any(node.op is not LEAF and not node.op.view for node in nodes)
        and len(nodes) <= _LONGEST
        and not _gains_little(nodes)
        and all(x.op.fusible and not x.dtype.is_complex and x.device.type != "meta" for x in nodes)
        and (
            any(x.tagged for x in nodes)
            or order.peak(order.schedule(graph.outputs), graph.outputs)
            <= budget_on(device_of(nodes))
        )
    )


def _warn_once(kind: str, message: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        warnings.warn(f"jetfold.jit {message}, so it runs the program uncompiled.", stacklevel=2)


def compile_with_inductor(
    graph: Graph, examples: Sequence[Any], unit: int | None, n: int | None, owned: int, tile: bool
) -> Callable[..., Any] | None:
    """A function of the graph's inputs, or `None` if it is to run uncompiled."""
    if not _suits(graph):
        return None
    read = set(ancestors(graph.outputs))
    used = [i for i, node in enumerate(graph.inputs) if node in read]
    strides = [layout.packed(tuple(examples[i].shape), examples[i].stride()) for i in used]
    graph = Graph([graph.inputs[i] for i in used], graph.outputs)

    def arranged(args: Sequence[Any]) -> list[Tensor]:
        """Compiled code is for one layout of each input."""
        return [
            x if (x := args[i]).stride() == wanted else _restrided(x, wanted)
            for i, wanted in zip(used, strides, strict=True)
        ]

    key = key_of(graph, strides, unit, n, owned, tile)
    compiled = standalone.restored(disk_cache.read(key), _EXTERNS, tile)
    if compiled is None:
        if any(x.device.type == "cpu" for x in graph.outputs) and not private.has_cpp_compiler():
            _warn_once("compiler", "found no working C++ compiler")
            return None
        graph = Graph(graph.inputs, stack_products(graph.outputs))
        program = Code(graph, strides, unit, target="compiler", owned=owned, mm=_mm).function
        inputs = [x.detach().clone() for x in arranged(examples)]
        inputs = [_restrided(x, wanted) for x, wanted in zip(inputs, strides, strict=True)]
        compiled = _compile(lambda *xs: program(n, *xs), inputs, key, tile)
    return None if compiled is None else _Compiled(compiled, arranged, owned)


def _compile(
    program: Callable[..., Any], inputs: list[Tensor], key: str | None, tile: bool
) -> Callable[..., Any] | None:
    """Also keeps the result under `key`, for later processes."""
    on_terminal, start = sys.stderr is not None and sys.stderr.isatty(), time.perf_counter()
    if on_terminal:
        print("jetfold: compiling...", end="", file=sys.stderr, flush=True)
    try:
        with (
            _lock,
            _torch.Suspended(),
            _torch.ordinary_dispatch(),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            module = private.to_fx(program, inputs, replaced={torch.ops.aten.tanh.default: _tanh})
            with private.loaded_programs() as loaded:
                compiled = private.inductor_compile(module, inputs)
            if key is not None and len(loaded) == 1:
                kept = standalone.recorded(loaded[0], module, compiled, inputs, _EXTERNS, tile)
                if kept is not None:
                    record, compiled = kept
                    disk_cache.write(key, record)
            return compiled
    except Exception as error:
        _warn_once("failure", f"could not compile ({str(error).strip().splitlines()[0]})")
        return None
    finally:
        if on_terminal:
            print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr)


class _Compiled:
    """Inductor may return one tensor for two equal results. The first call shows where it does."""

    def __init__(self, function: Callable[..., Any], arranged: Callable[..., Any], owned: int):
        self.function, self.arranged, self.owned = function, arranged, owned
        self.shared: list[int] | None = None

    def __call__(self, *args: Any) -> list[Tensor]:
        results = list(self.function(*self.arranged(args)))
        if self.shared is None:
            others = [x for x in (*args, *results) if x is not None]
            counts = Counter(map(_torch.storage_id, others))
            self.shared = [
                i for i in range(self.owned) if counts[_torch.storage_id(results[i])] > 1
            ]
        for i in self.shared:
            results[i] = results[i].clone()
        return results


def _restrided(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    if layout.same(tuple(x.shape), x.stride(), strides):
        return x.as_strided(x.shape, strides)
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
