"""Handing a graph to Inductor, which fuses the elementwise work between the products."""

import contextlib
import functools
import logging
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._backends.inductor import disk_cache, fingerprint, opaque, private, records, symbolic
from jetfold._backends.inductor.cpu import gemm
from jetfold._backends.inductor.cpu.tanh import tanh
from jetfold._backends.inductor.gathers import for_inductor
from jetfold._backends.inductor.private import Function
from jetfold._backends.python import Code
from jetfold._errors import user_line
from jetfold._graph import (
    LEAF,
    Graph,
    GuardError,
    Node,
    Nodes,
    ancestors,
    leaf,
    substitute,
    symbols_in,
)
from jetfold._kernels import onednn
from jetfold._rewrites.joins import delay_joins
from jetfold._rewrites.stacking import stack_products
from jetfold._schedule import layout, order
from jetfold._targets.cost import node_cost
from jetfold._targets.limits import budget_on, device_of

_LONGEST = 2500
"""Nodes. A longer graph would take minutes to compile."""
_MOST_VERSIONS = 8
_NO_COMPILER = "there is no working C++ compiler"
_NOTHING_TO_FUSE = "it computes nothing that could be fused"
_HEAVY = "it is large, unmapped and nine tenths convolutions and matrix products"
_log, _notices = logging.getLogger("jetfold.compile"), logging.getLogger("jetfold")
_warned: set[str] = set()
_failures: dict[str, str] = {}
"""Inductor's error, by the fingerprint of each graph that it failed on."""


class _Form(NamedTuple):
    """What compiled code is specialised for, besides its graph."""

    strides: list[tuple[int, ...]]
    length: int | None
    threads: int
    role: tuple[object, ...]
    version: int
    """How many earlier codes for symbolic sizes did not hold at this call's."""


_CAUSES = (
    "other strides",
    "another length",
    "another number of threads",
    "another use",
    "sizes that break the guards of its other code",
)
"""One for each field of a form."""
_latest: dict[str, _Form] = {}
"""The form that each graph was last wanted in, by its fingerprint."""


def _gains_little(nodes: Nodes) -> bool:
    """Whether a large graph's time goes to kernels that Inductor would only call, as we do."""
    total = sum(map(node_cost, nodes))
    fusing = sum(node_cost(x) for x in nodes if x.op.elementwise or x.op.view)
    return total > 1e9 and fusing < total / 10 and not any(x.batched for x in nodes)


def why_uncompiled(graph: Graph) -> str | None:
    """Why `jit` would run a graph uncompiled, as a clause that can follow "because", or `None`.

    The graphs of a call are `Executable.compiled_graphs`. Inductor's failure is known only once it
    has been tried. Asking does not import it.
    """
    nodes = ancestors(graph.outputs)
    if all(x.op is LEAF or x.op.view for x in nodes) or any(x.device.type == "meta" for x in nodes):
        return _NOTHING_TO_FUSE
    if _gains_little(nodes):
        return _HEAVY
    if len(nodes) > _LONGEST:
        return f"it has {len(nodes):,} nodes, and over {_LONGEST:,} would take minutes to compile"
    if (opaque := next((x for x in nodes if not x.op.fusible), None)) is not None:
        return (
            f"it has a custom rule, a fallback or the like, unknown to Inductor ({opaque.op.name})"
        )
    if any(x.dtype.is_complex for x in nodes):
        return "it has complex numbers"
    if not any(x.batched for x in nodes):
        peak = order.peak(order.schedule(graph.outputs), graph.outputs)
        if peak > budget_on(device_of(nodes)):
            return "it must recompute values to stay within config.memory_budget"
    if any(x.device.type == "cpu" for x in graph.outputs) and private.cpp_compiler() is None:
        return _NO_COMPILER
    if _failures and (error := _failures.get(fingerprint.of_graph(graph))):
        return f"Inductor failed ({error})"
    return None


def _warn_once(kind: str, message: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        warnings.warn(f"jetfold.jit {message}, so it runs the program uncompiled.", stacklevel=2)


@functools.lru_cache(1024)
def _note_uncompiled(line: str, reason: str) -> None:
    """Once for each line and reason. It is a warning where compiling would have gained."""
    level = logging.DEBUG if reason in (_NOTHING_TO_FUSE, _HEAVY, _NO_COMPILER) else logging.WARNING
    _notices.log(level, "jetfold.jit runs a program at %s uncompiled, because %s.", line, reason)


def _is_sent_scalar(x: Node) -> bool:
    """Whether the host works out a number and sends it to a device, as with a changing weight."""
    return (
        x.op is p.CONVERT
        and x.device != p.CPU == x.args[0].device
        and all(y.device == p.CPU and not y.shape for y in ancestors(x.args))
    )


def _computed_first(graph: Graph) -> list[Node]:
    """The values that uncompiled code computes, and hands to the compiled code.

    Inductor would copy each number that is sent to a device, which waits for that device. It would
    compile again for each size of a factory such as `triu_indices`. And on a CPU an index out of
    range would end the process, since its threads cannot raise.
    """
    indices: set[Node] = set()
    found = []
    for x in ancestors(graph.outputs):
        if not x.inexact and x.device == p.CPU and indices.issuperset(x.args):
            indices.add(x)
        factory = not x.args and x.op not in (p.IOTA, p.SIZE, p.BASIS)
        if (
            _is_sent_scalar(x)
            or (factory and symbols_in(tuple(x.params.values())))
            or (x.op is p.POSITION and x in indices)
        ):
            found.append(x)
    return found


def compile_with_inductor(
    graph: Graph,
    examples: Sequence[Tensor],
    unit: int | None,
    n: int | None,
    owned: int,
    tile: bool,
    sizes: Sequence[int] = (),
) -> Callable[..., list[Tensor]] | None:
    """A function of the graph's inputs, or `None` if it is to run uncompiled.

    Given examples of its symbolic `sizes`, the function takes their values after the inputs.
    """
    if (reason := why_uncompiled(graph)) is not None:
        if reason == _NO_COMPILER:
            _warn_once("compiler", "found no working C++ compiler")
        _note_uncompiled(user_line(), reason)
        return None
    if not (first := _computed_first(graph)):
        return _compiled(graph, examples, unit, n, owned, tile, sizes, ())
    compute = Code(Graph(graph.inputs, first), [None] * len(graph.inputs), unit).function
    given, count = {x: leaf(x.type) for x in first}, len(examples)

    def completed(*args: object) -> list[Any]:
        tensors, sizes = args[:count], args[count:]
        return [*tensors, *compute(sizes[-1] if sizes else n, *tensors, sizes=sizes), *sizes]

    rest = Graph([*graph.inputs, *given.values()], substitute(graph.outputs, given))
    checked = [given[x] for x in first if x.op is p.POSITION]
    examples = completed(*examples, *sizes)[: len(rest.inputs)]
    inner = _compiled(rest, examples, unit, n, owned, tile, sizes, checked)
    return inner and (lambda *args: inner(*completed(*args)))


def _compiled(
    graph: Graph,
    examples: Sequence[Tensor],
    unit: int | None,
    n: int | None,
    owned: int,
    tile: bool,
    sizes: Sequence[int],
    checked: Nodes,
) -> Callable[..., list[Tensor]] | None:
    """`checked` are the inputs that hold indices which are known to be in range."""
    read = set(ancestors(graph.outputs))
    used = [i for i, node in enumerate(graph.inputs) if node in read]
    shapes = [graph.inputs[i].shape if sizes else tuple(examples[i].shape) for i in used]
    strides = [layout.packed(x, examples[i].stride()) for i, x in zip(used, shapes, strict=True)]
    graph, count = Graph([graph.inputs[i] for i in used], graph.outputs), len(examples)
    varying = [bool(symbols_in(x)) for x in strides]

    def arranged(args: Sequence[Any]) -> list[Any]:
        """Compiled code is for one layout of each input."""
        sizes, tensors = args[count:], []
        for i, steps, varies in zip(used, strides, varying, strict=True):
            wanted = symbolic.at(steps, sizes) if varies else steps
            tensors.append(x if (x := args[i]).stride() == wanted else _restrided(x, wanted))
        return [*tensors, *sizes]

    def version(number: int, args: Sequence[Any]) -> _Compiled | None:
        sizes = args[count:]

        def build(folder: Path, source: str | None) -> Function:
            stacked = Graph(
                graph.inputs, for_inductor(delay_joins(stack_products(graph.outputs)), checked)
            )
            code = Code(stacked, strides, unit, target="compiler", owned=owned, mm=gemm.traced_mm)
            pairs = zip(arranged(args), strides, strict=False)
            inputs = [_restrided(x.detach().clone(), symbolic.at(s, sizes)) for x, s in pairs]
            if not sizes:
                return _compile(
                    lambda *xs: code.function(n, *xs), inputs, None, folder, source, tile
                )
            fakes, cut = (
                symbolic.Inputs([x.type for x in graph.inputs], strides, sizes),
                len(inputs),
            )
            program = lambda *xs: code.function(xs[-1], *xs[:cut], sizes=xs[cut:])
            return _compile(program, [*inputs, *sizes], fakes, folder, source, tile)

        role = (unit, owned, tile, len(sizes), [x in checked for x in graph.inputs])
        form = _Form(strides, n, torch.get_num_threads(), role, number)
        try:
            function = _torch.callers_context().run(_load_or_build, graph, form, tile, build)
            return _Compiled(function, arranged, owned)
        except Exception as error:
            message = next(iter(str(error).strip().splitlines()), type(error).__name__)
            _failures[fingerprint.of_graph(graph)] = message
            if "failure" in _warned:
                _note_uncompiled(user_line(), f"Inductor failed ({message})")
            _warn_once("failure", f"could not compile ({message})")
            return None

    first = version(0, [*examples, *sizes])
    return _Versions(first, version) if first and sizes else first


class _Versions:
    """The codes of a graph with symbolic sizes. Each holds where Inductor's own guards do."""

    def __init__(
        self, first: "_Compiled", make: Callable[[int, Sequence[object]], "_Compiled | None"]
    ) -> None:
        self.made: dict[int, _Compiled | None] = {0: first}
        self.make = make

    def __call__(self, *args: Tensor | int) -> list[Tensor]:
        for number in range(_MOST_VERSIONS):
            if number not in self.made:
                self.made[number] = self.make(number, args)
            if (code := self.made[number]) is not None:
                with contextlib.suppress(GuardError):
                    return code(*args)
        raise GuardError("no compiled code holds at these sizes")


def _load_or_build(
    graph: Graph, form: _Form, tile: bool, build: Callable[[Path, str | None], Function]
) -> Function:
    """The program from its entry of the disk cache, or else what `build` makes in that folder.

    The entry's description need not be exact, since Inductor's own caches in it have exact keys.
    But a record is trusted without asking Inductor, so one is kept only where the description is.
    """
    private.prepare_for_forks()
    with (
        private.lock,
        _torch.Suspended(),
        _torch.ordinary_dispatch(),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        name, settings = fingerprint.of_graph(graph), private.settings()
        device = fingerprint.of_device(device_of(ancestors(graph.outputs)))
        own_product = onednn.avoids_blas(torch.float32, torch.device("cpu"), even_if_fast=True)
        description = repr((name, form, device, own_product, private.platform(), settings))
        exact = settings is not None and fingerprint.is_exact(graph)
        kept = exact and not torch.compiler.config.force_disable_caches
        source = fingerprint.of_source() if kept else None
        changes = zip(_CAUSES, form, _latest.get(name, form), strict=True)
        cause = " and ".join(words for words, new, old in changes if new != old)
        _latest[name] = form
        with disk_cache.opened(description) as entry:
            if source and disk_cache.consulted and (f := records.load(entry.folder, source, tile)):
                return f
            if entry.damaged:
                cause = "its files in the disk cache were damaged"
            with _reported(graph, cause or "it is not in the disk cache"):
                return build(entry.folder, source)


@contextlib.contextmanager
def _reported(graph: Graph, cause: str) -> Iterator[None]:
    """Log a run of Inductor. Someone at a terminal is also told why the program pauses."""
    on_terminal, start = sys.stderr is not None and sys.stderr.isatty(), time.perf_counter()
    if on_terminal:
        print("jetfold: compiling...", end="", file=sys.stderr, flush=True)
    outcome = "failed to compile"
    try:
        yield
        outcome = "compiled"
    finally:
        seconds, size = time.perf_counter() - start, len(ancestors(graph.outputs))
        if on_terminal:
            print(f" {seconds:.1f} s", file=sys.stderr)
        message = "%s: %s a program of %d nodes in %.2f s (%s)"
        _log.info(message, user_line(), outcome, size, seconds, cause)


def _compile(
    program: Function,
    inputs: list[Any],
    fakes: symbolic.Inputs | None,
    folder: Path,
    source: str | None,
    tile: bool,
) -> Function:
    """Given the hash of jetfold's `source`, this also leaves a record for later processes."""
    traced: list[Any] = inputs if fakes is None else [*fakes.tensors, *fakes.sizes]
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.nullcontext() if fakes is None else fakes.tracing())
        replaced = opaque.replacements() | {torch.ops.aten.tanh.default: tanh}
        module = private.to_fx(program, traced, replaced=replaced)
        if fakes is not None and fakes.has_fixed_a_size:
            raise ValueError("one of its operations would be compiled again for each size")
        if gemm.is_called_by(module):
            stack.enter_context(private.meanwhile(gemm.kernel))
        generated = stack.enter_context(private.loaded_programs())
        compiled = private.inductor_compile(module, traced, folder)
    condition = None if fakes is None else fakes.condition()
    if source is None:
        return symbolic.guarded(compiled, condition)
    return records.save(folder, source, module, compiled, generated, inputs, tile, condition)


class _Compiled:
    """Inductor may return one tensor for two equal results. The first call shows where it does."""

    def __init__(
        self, function: Function, arranged: Callable[[Sequence[object]], list[object]], owned: int
    ) -> None:
        self.function, self.arranged, self.owned = function, arranged, owned
        self.shared: list[int] | None = None

    def __call__(self, *args: Tensor | int) -> list[Tensor]:
        results = list(self.function(*self.arranged(args)))
        if self.shared is None:
            others = [x for x in (*args, *results) if isinstance(x, Tensor)]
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
