"""A graph that can be run: whole where it is small, and otherwise in tiles."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.loops.body import Body
from jetfold._backends.python import Code
from jetfold._graph import (
    Graph,
    GuardError,
    Node,
    Size,
    Symbol,
    ancestors,
    at_length,
    broken_guard,
    consumers,
    is_batched,
    require_guards,
    typical,
)
from jetfold._kernels import onednn
from jetfold._kernels.sparse import pattern
from jetfold._primitives import sparse
from jetfold._runtime import loops, written_out
from jetfold._runtime.pieces import call_pieces
from jetfold._runtime.variants import Variant, Variants
from jetfold._schedule import order, tile_sizes, tiling
from jetfold._schedule.layout import Strides
from jetfold._targets.limits import budget_on, device_of, refuse_if_too_large

Function = Callable[..., list[Tensor]]
Compiler = Callable[
    [Graph, Sequence[Tensor], int | None, int | None, int, bool, Sequence[int]], Function | None
]
"""`(graph, example_inputs, unit, n, owned, tile, sizes)` gives a function, or declines.

The function takes the inputs, and then values for the graph's given symbols, of which `sizes` are
examples. A `unit` with no `n` is the last of those. The results of a `tile` may be written over
when the next tile runs.
"""

_TILES_TO_PACK = 4
"""With fewer tiles, rearranging the weights once costs more than it saves."""
_ANY_LENGTH = Variant()
"""A tile's generated Python takes the length as an argument."""


class Call(NamedTuple):
    """What one call adds to its tensors."""

    size: int | None = None
    """The length of the mapped inputs, if there are any."""
    chunk: int | None = None
    symbols: tuple[Symbol, ...] = ()
    """The program's given symbols."""
    sizes: tuple[int, ...] = ()
    """Their values."""

    def weigh(self, size: int) -> float:
        """A size that may be symbolic, as it is in this call."""
        if self.size is None and not self.sizes:
            return typical(size)
        return at_length(size, self.size, self.sizes)

    def require_guards(self) -> None:
        """Each part of a program is built when it is first needed, and may add guards then."""
        if self.symbols and (guard := broken_guard(self.symbols, self.size, self.sizes)):
            raise GuardError(f"this program holds only where {guard}")

    def is_excluded(self, error: Exception) -> bool:
        """Whether a program may have failed only because its sizes are symbolic."""
        return bool(self.symbols) and (
            isinstance(error, GuardError | TypeError)
            or broken_guard(self.symbols, self.size, self.sizes) is not None
        )

    @property
    def plain(self) -> "Call":
        """For a program that has this call's sizes as numbers."""
        return self._replace(symbols=(), sizes=())


def strides_of(tensors: Sequence[Tensor | None]) -> list[Strides | None]:
    return [None if tensor is None else tensor.stride() for tensor in tensors]


@functools.cache
def _keep_freed_memory() -> None:
    """Have the C library keep freed tensors for the next tile or call, up to 31 MB each.

    glibc gives a large block back to the system when it is freed, and the next use faults every
    page in again. But "large" rises, as far as 32 MB, to the largest block freed so far. So freeing
    one untouched block does what any program's first large tensor would. It takes no memory.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class Loop:
    """The tiles of one loop. Its code is generated when the strides of its operands are known."""

    def __init__(
        self,
        body: tiling.Body,
        budget: int,
        chunk: int | None,
        compiler: Compiler | None,
        variants: Variants,
    ) -> None:
        self.body, self.compiler, self.variants = body, compiler, variants
        self._footprints = tile_sizes.Footprints(body.graph.outputs, body.extent)
        self._device, self._budget, self._chunk = device_of(body.graph.outputs), budget, chunk
        users = consumers(ancestors(body.graph.outputs))
        self.streamed = [
            not x.batched and any(user.op.elementwise for user in users.get(x, ()))
            for x in body.graph.inputs
        ]

    @property
    def longest(self) -> int:
        return self._longest_at(())

    def _longest_at(self, sizes: Sequence[int]) -> int:
        fastest = tile_sizes.longest(self._footprints.at(sizes), self._device, self._budget)
        return min(fastest, self._chunk or fastest)

    def __call__(self, *args: Tensor, sizes: Sequence[int] = ()) -> list[Tensor]:
        # A shared operand with gaps, such as a column of weights, would stop vectorising.
        operands = [x.contiguous() if s else x for x, s in zip(args, self.streamed, strict=True)]
        count = next(
            x.shape[axis] for x, axis in zip(args, self.body.axes, strict=True) if axis is not None
        )
        # Code is compiled for one length of tile, unless its sizes change from call to call anyway.
        equal, summing = self.compiler is not None and not sizes, None in self.body.exits
        tiles = tile_sizes.tiles(count, self._longest_at(sizes), equal, overlapping=not summing)
        compiled = self._compiled(operands, usual := len(tiles[0]), sizes)
        graph, extent = self.body.graph, self.body.extent

        def kernel(length: int, *tile: Tensor) -> list[Tensor]:
            if compiled is not None and sizes and length > 1:
                return compiled(*tile, *sizes, length)
            if compiled is not None and not sizes and length == usual:
                return compiled(*tile)
            generate = lambda: Code(graph, strides_of(tile), extent).function
            function: Function = self.variants.get(self, _ANY_LENGTH, generate)
            return function(length, *tile, sizes=sizes)

        packing = len(tiles) >= _TILES_TO_PACK and compiled is None
        with onednn.reusing(self._shared(operands) if packing else ()):
            results = tiling.run_loop(self.body, operands, tiles, kernel)
        for length in (usual, len(tiles[-1])):  # generating a tile's code may have added a guard
            require_guards(extent, length, sizes)
        return results

    def _compiled(
        self, operands: Sequence[Tensor], length: int, sizes: Sequence[int]
    ) -> Function | None:
        if (compiler := self.compiler) is None or (sizes and length == 1):
            return None

        def compile_first_tile() -> Function | None:
            pairs = zip(operands, self.body.axes, strict=True)
            tile = [x if axis is None else x.narrow(axis, 0, length) for x, axis in pairs]
            if sizes:
                return compiler(
                    self.body.graph, tile, self.body.extent, None, 0, False, (*sizes, length)
                )
            return compiler(self.body.graph, tile, self.body.extent, length, 0, True, ())

        return self.variants.get(self, Variant(length=0 if sizes else length), compile_first_tile)

    def _shared(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The operands whose memory every tile reads alike."""
        pairs = list(zip(operands, self.body.axes, strict=True))
        cut = {_torch.storage_id(x) for x, axis in pairs if axis is not None}
        return [x for x, _ in pairs if _torch.storage_id(x) not in cut]


class _Host(NamedTuple):
    compiler: Compiler | None

    def step(self, graph: Graph, owned: bool) -> loops.Run:
        if self.compiler and (run := written_out.whole(graph)):
            return run
        executable = Executable(graph, self.compiler, owned=None if owned else 0)
        return lambda tensors, size: executable(tensors, Call(size))

    def whole_scan(self, body: Body, length: int, reverse: bool) -> loops.Run | None:
        return written_out.over_steps(body, length, reverse) if self.compiler else None


class Executable:
    """The graph holds no markers. Inputs that it does not read may be given as `None`."""

    def __init__(
        self,
        graph: Graph,
        compiler: Compiler | None = None,
        tiled: bool = True,
        owned: int | None = None,
        variants: Variants | None = None,
    ) -> None:
        """The first `owned` outputs, by default all, are for the user; the rest are residuals.

        `variants` is the table of the program that this graph is a part of.
        """
        self.owned = len(graph.outputs) if owned is None else owned
        self.graph, self.compiler = graph, compiler
        self.nodes = ancestors(graph.outputs)
        self.tileable = tiled and tiling.can_tile(self.nodes)
        self.has_loops = any(node.op in loops.LOOPS for node in self.nodes)
        self.variants = Variants() if variants is None else variants
        self._chosen: tuple[object, Variant] = (None, Variant())
        """The last call's conditions and variant. Choosing costs half as much as a small call."""
        self._largest_call = -1
        self.device = device_of(self.nodes)
        self._has_sparse_products = any(x.op in (sparse.SDDMM, sparse.SPMM) for x in self.nodes)

    @property
    def budget(self) -> int:
        return budget_on(self.device)

    @functools.cached_property
    def _length(self) -> Size | None:
        """The symbol of the mapped inputs, which come before any residual."""
        sizes = (size for x in (*self.graph.inputs, *self.nodes) for size in x.shape)
        return next((size for size in sizes if isinstance(size, Size) and is_batched(size)), None)

    @functools.cached_property
    def _longest_axis(self) -> tuple[int, tile_sizes.Footprints]:
        extent = max(tiling.lengths(self.nodes), key=typical)
        return extent, tile_sizes.Footprints(self.graph.outputs, extent)

    def is_tiled(self, call: Call) -> bool:
        if not self.tileable:
            return False
        extent, footprints = self._longest_axis
        footprint = footprints.at(call.sizes)
        longest = tile_sizes.longest(footprint, self.device, self.budget)
        return call.weigh(extent) > min(
            longest * 3 // 2, call.chunk or sys.maxsize, max(self.budget // footprint.peak, 1)
        )

    def outer(self, call: Call) -> Graph:
        """The graph that a call runs: with loops, if it is tiled."""
        if not self.is_tiled(call):
            return self.with_calls
        loop = functools.partial(
            Loop,
            budget=self.budget,
            chunk=call.chunk,
            compiler=None if self.has_loops else self.compiler,
            variants=self.variants,
        )
        return Graph(self.graph.inputs, tiling.cut(self.with_calls.outputs, loop))

    @functools.cached_property
    def with_calls(self) -> Graph:
        if not self.has_loops:
            return self.graph
        return self._in_pieces(loops.call_loops(self.graph.outputs, _Host(self.compiler)))

    def _in_pieces(self, outputs: list[Node]) -> Graph:
        pieces = call_pieces(outputs, _Host(self.compiler)) if self.compiler else outputs
        return Graph(self.graph.inputs, pieces)

    @functools.cached_property
    def _written_out(self) -> Graph | None:
        """The graph with its mapped work as scalar C++, if `jit` compiles it and it suits."""
        suits = self.compiler is not None and self.tileable and not self.has_loops
        found = written_out.over_points(self.graph.outputs) if suits else None
        if found is None or not all(kernel.build() for kernel in found[1]):
            return None
        return self._in_pieces(found[0])

    def compiled_graphs(self, call: Call) -> list[Graph]:
        """The graphs that a call hands to the compiler: each loop's body, or else the whole."""
        if not self.is_tiled(call):
            return [self.graph]
        tiled = [x for x in ancestors(self.outer(call).outputs) if x.op is tiling.LOOP]
        return [x.params["body"].run.body.graph for x in tiled]

    def __call__(self, tensors: Sequence[Tensor | None], call: Call) -> list[Tensor]:
        threads = torch.get_num_threads() if self.compiler else None
        conditions, variant = self._chosen
        if conditions != (now := (call, self.budget, threads)):
            variant = self._variant(call, threads)
            self._chosen = now, variant
        with _torch.bare_kernels():
            given = _torch.materialised(tensors)
            generate = lambda: self._generate(given, call, variant.tiled)
            function = self.variants.get(self, variant, generate)
            if not self._has_sparse_products:
                return function(call.size, *given, sizes=call.sizes)
            with pattern.unchanging(given):
                return function(call.size, *given, sizes=call.sizes)

    def _variant(self, call: Call, threads: int | None) -> Variant:
        self._require_guards(call)
        if (call.size or 0) > self._largest_call:
            self._refuse_the_impossible(call)
        tiled = self.is_tiled(call)
        if call.sizes:
            self._require_memory(call, tiled)
        length = call.size if self.compiler and not tiled else None
        return Variant(tiled, self.budget, call.chunk, threads, length)

    def _generate(self, tensors: Sequence[Tensor], call: Call, tiled: bool) -> Function:
        _keep_freed_memory()
        graph = self._written_out or self.outer(call)
        unit = None if call.size is None else self._length
        if self.compiler is not None and graph is self.graph:
            compiled = self.compiler(graph, tensors, unit, call.size, self.owned, False, call.sizes)
            if compiled is not None:
                self._require_guards(call)
                return lambda _, *args, sizes: compiled(*args, *sizes)
        budget = self.budget if unit is None and not call.sizes else None
        code = Code(graph, strides_of(tensors), unit, owned=self.owned, budget=budget)
        self._require_guards(call)
        return code.function

    def _require_guards(self, call: Call) -> None:
        """Generating code rewrites the graph, and so may add guards to those of the plan."""
        if call.size is not None and self._length is not None:
            require_guards(self._length, call.size, call.sizes)
        call.require_guards()

    @functools.cached_property
    def _allocated(self) -> int:
        return sum(map(order.allocation, self.nodes))

    def _require_memory(self, call: Call, tiled: bool) -> None:
        """What to recompute depends on the sizes, so past the budget they get their own program."""
        if call.weigh(self._allocated) > self.budget:
            self._refuse_the_impossible(call)
            flat = tiled or call.size is not None
            weigh = lambda size: 0 if flat and is_batched(size) else call.weigh(size)
            outputs = self.graph.outputs
            if order.peak(order.schedule(outputs), outputs, weigh) > self.budget:
                raise GuardError("at these sizes the program needs more than config.memory_budget")

    def _refuse_the_impossible(self, call: Call) -> None:
        for node in self.graph.outputs:
            refuse_if_too_large(node, call.weigh(order.nbytes(node.type)))
        for node in self.nodes:
            refuse_if_too_large(node, 0 if node.batched else call.weigh(order.allocation(node)))
        self._largest_call = call.size or 0
