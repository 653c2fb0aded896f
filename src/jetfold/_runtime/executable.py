"""A graph that can be run: whole where it is small, and otherwise in tiles."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._backends.python import Code
from jetfold._graph import (
    Graph,
    Size,
    ancestors,
    at_length,
    consumers,
    require_guards,
    typical,
)
from jetfold._kernels import onednn
from jetfold._kernels.sparse import pattern
from jetfold._primitives import sparse
from jetfold._runtime.variants import Variant, Variants
from jetfold._schedule import order, tile_sizes, tiling
from jetfold._schedule.layout import Strides
from jetfold._targets.limits import budget_on, device_of, refuse_if_too_large

Function = Callable[..., list[Tensor]]
Compiler = Callable[[Graph, Sequence[Tensor], int | None, int | None, int, bool], Function | None]
"""`(graph, example_inputs, unit, n, owned, tile)` gives a function of the inputs, or declines.

The results of a `tile` may be written over when the next tile runs.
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

    def weigh(self, size: int) -> float:
        """A size that may be symbolic, as it is in this call."""
        return typical(size) if self.size is None else at_length(size, self.size)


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
        self.footprint = tile_sizes.footprint(body.graph.outputs, body.extent)
        device = device_of(body.graph.outputs)
        self.longest = min(tile_sizes.longest(self.footprint, device, budget), chunk or sys.maxsize)
        users = consumers(ancestors(body.graph.outputs))
        self.streamed = [
            not x.batched and any(user.op.elementwise for user in users.get(x, ()))
            for x in body.graph.inputs
        ]

    def __call__(self, *args: Tensor) -> list[Tensor]:
        # A shared operand with gaps, such as a column of weights, would stop vectorising.
        operands = [x.contiguous() if s else x for x, s in zip(args, self.streamed, strict=True)]
        count = next(
            x.shape[axis] for x, axis in zip(args, self.body.axes, strict=True) if axis is not None
        )
        compiling, summing = self.compiler is not None, None in self.body.exits
        tiles = tile_sizes.tiles(count, self.longest, equal=compiling, overlapping=not summing)
        compiled = self._compiled(operands, usual := len(tiles[0]))
        graph, extent = self.body.graph, self.body.extent

        def kernel(length: int, *tile: Tensor) -> list[Tensor]:
            if compiled is not None and length == usual:
                return compiled(*tile)
            generate = lambda: Code(graph, strides_of(tile), extent).function
            function: Function = self.variants.get(self, _ANY_LENGTH, generate)
            return function(length, *tile)

        packing = len(tiles) >= _TILES_TO_PACK and compiled is None
        with onednn.reusing(self._shared(operands) if packing else ()):
            results = tiling.run_loop(self.body, operands, tiles, kernel)
        for length in (usual, len(tiles[-1])):  # generating a tile's code may have added a guard
            require_guards(extent, length)
        return results

    def _compiled(self, operands: Sequence[Tensor], length: int) -> Function | None:
        if (compiler := self.compiler) is None:
            return None

        def compile_first_tile() -> Function | None:
            pairs = zip(operands, self.body.axes, strict=True)
            tile = [x if axis is None else x.narrow(axis, 0, length) for x, axis in pairs]
            return compiler(self.body.graph, tile, self.body.extent, length, 0, True)

        return self.variants.get(self, Variant(length=length), compile_first_tile)

    def _shared(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The operands whose memory every tile reads alike."""
        pairs = list(zip(operands, self.body.axes, strict=True))
        cut = {_torch.storage_id(x) for x, axis in pairs if axis is not None}
        return [x for x, _ in pairs if _torch.storage_id(x) not in cut]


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
        return next((size for size in sizes if isinstance(size, Size)), None)

    @functools.cached_property
    def _longest_axis(self) -> tuple[int, tile_sizes.Footprint]:
        extent = max(tiling.lengths(self.nodes), key=typical)
        return extent, tile_sizes.footprint(self.graph.outputs, extent)

    def is_tiled(self, call: Call) -> bool:
        if not self.tileable:
            return False
        extent, footprint = self._longest_axis
        longest = tile_sizes.longest(footprint, self.device, self.budget)
        return call.weigh(extent) > min(
            longest * 3 // 2, call.chunk or sys.maxsize, max(self.budget // footprint.peak, 1)
        )

    def outer(self, call: Call) -> Graph:
        """The graph that a call runs: with loops, if it is tiled."""
        if not self.is_tiled(call):
            return self.graph
        loop = functools.partial(
            Loop,
            budget=self.budget,
            chunk=call.chunk,
            compiler=self.compiler,
            variants=self.variants,
        )
        return Graph(self.graph.inputs, tiling.cut(self.graph.outputs, loop))

    def compiled_graphs(self, call: Call) -> list[Graph]:
        """The graphs that a call hands to the compiler: each loop's body, or else the whole."""
        if not self.is_tiled(call):
            return [self.graph]
        loops = [x for x in ancestors(self.outer(call).outputs) if x.op is tiling.LOOP]
        return [x.params["body"].run.body.graph for x in loops]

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
                return function(call.size, *given)
            with pattern.unchanging(given):
                return function(call.size, *given)

    def _variant(self, call: Call, threads: int | None) -> Variant:
        self._require_guards(call)
        if (call.size or 0) > self._largest_call:
            self._refuse_the_impossible(call)
        tiled = self.is_tiled(call)
        length = call.size if self.compiler and not tiled else None
        return Variant(tiled, self.budget, call.chunk, threads, length)

    def _generate(self, tensors: Sequence[Tensor], call: Call, tiled: bool) -> Function:
        _keep_freed_memory()
        graph, unit = self.outer(call), None if call.size is None else self._length
        if self.compiler is not None and not tiled:
            compiled = self.compiler(graph, tensors, unit, call.size, self.owned, False)
            if compiled is not None:
                self._require_guards(call)
                return lambda _, *args: compiled(*args)
        budget = self.budget if unit is None else None
        code = Code(graph, strides_of(tensors), unit, owned=self.owned, budget=budget)
        self._require_guards(call)
        return code.function

    def _require_guards(self, call: Call) -> None:
        """Generating code rewrites the graph, and so may add guards to those of the plan."""
        if call.size is not None and self._length is not None:
            require_guards(self._length, call.size)

    def _refuse_the_impossible(self, call: Call) -> None:
        for node in self.graph.outputs:
            refuse_if_too_large(node, call.weigh(order.nbytes(node.type)))
        for node in self.nodes:
            refuse_if_too_large(node, 0 if node.batched else order.allocation(node))
        self._largest_call = call.size or 0
