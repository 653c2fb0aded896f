"""The function around one point's statements, and the call of it.

    for each chunk of points, on any thread:
        for each vector of points in it:
            load the carries
            for each step: load, compute, store this step's rows, add up its terms
            store the carries and the sums

A graph without a loop is one step with nothing carried. A result without the mapped axis is a sum
over the points. Each chunk adds up its own, so the order does not depend on the threads.
"""

import ctypes
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.loops.body import Body
from jetfold._backends.inductor import disk_cache, private
from jetfold._backends.scalars.expand import at_one_point, expand, is_tiny
from jetfold._backends.scalars.statements import TYPES, Declined, Statements
from jetfold._errors import user_line
from jetfold._graph import Node, ancestors, at_length, is_batched

_CHUNK = 128
"""Points. It is a multiple of every vector's length."""
_WORTH_THREADS = 200_000
"""Statements to run, below which starting threads costs more than it saves."""
_STORED = {"f32": "float", "f64": "double", "i32": "int32_t", "i64": "int64_t", "mask": "bool"}
_FLAGS = ["-O1", "-ftree-loop-vectorize", "-fno-math-errno", "-Wno-psabi", "-lm"]
"""The statements are merged already, and higher levels take several times as long to compile."""


class _Buffer(NamedTuple):
    """An argument or a result, laid out as `[step][point][entry]`."""

    node: Node
    stacked: bool
    axis: int | None
    """The mapped one, within a step."""

    @property
    def entries(self) -> int:
        return math.prod(at_one_point(self.node.shape))

    def address(self, name: str, entry: int, summed: bool = False) -> str:
        row = "step" if self.stacked else "0"
        if self.axis is not None:
            row = f"{row} * points + point"
        elif summed:
            row = f"chunk * steps + {row}" if self.stacked else "chunk"
        return f"{name} + ({row}) * {self.entries} + {entry}"


def _buffer(node: Node, stacked: bool) -> _Buffer:
    axes = [axis for axis, size in enumerate(node.shape) if is_batched(size)]
    if (
        not is_tiny(node)
        or len(axes) > 1
        or any(at_length(node.shape[axis], 1) != 1 for axis in axes)
    ):
        raise Declined
    return _Buffer(node, stacked, next(iter(axes), None))


class Kernel:
    """Raises `Declined` unless the body suits. Calling it takes a successful `build`."""

    def __init__(self, body: Body) -> None:
        self.body, self._code = body, Statements()
        rows = range(len(body.carries), len(body.carries) + len(body.slices))
        self.inputs = [_buffer(x, i in rows) for i, x in enumerate(body.inputs)]
        rows = range(len(body.carries), len(body.carries) + len(body.stacked))
        self.outputs = [_buffer(y, i in rows) for i, y in enumerate(body.outputs)]
        self.has_points = any(x.axis is not None for x in self.inputs)
        if not self.has_points and any(x.batched for x in ancestors(body.outputs)):
            raise Declined
        with _torch.Suspended():
            self.source = self._source()

    def _load(self, index: int, entry: int) -> str:
        x, type = self.inputs[index], TYPES[self.inputs[index].node.dtype]
        if x.axis is None:
            return f"all_{type}(*({x.address(f'x{index}', entry)}))"
        return f"load<{type}>({x.address(f'x{index}', entry)}, {x.entries}, count)"

    def _store(self, index: int, entry: int, value: str) -> str:
        y = self.outputs[index]
        address = y.address(f"y{index}", entry, summed=True)
        if y.axis is None:
            return f"add_to({address}, count, {value});"
        return f"store({address}, {y.entries}, count, {value});"

    def _source(self) -> str:
        body, code, carried = self.body, self._code, len(self.body.carries)
        before, during, after, given = [], [], [], {}
        for i, x in enumerate(self.inputs):
            texts = [self._load(i, entry) for entry in range(x.entries)]
            if i < carried:
                before += [f"{TYPES[x.node.dtype]} s{i}_{k} = {y};" for k, y in enumerate(texts)]
                texts = [f"s{i}_{entry}" for entry in range(x.entries)]
            variables = np.array([code.new(x.node.dtype, text) for text in texts], np.int64)
            given[x.node] = variables.reshape(at_one_point(x.node.shape))

        results = []
        for i, entries in enumerate(expand(code, body.outputs, given)):
            y = self.outputs[i]
            for k, variable in enumerate(entries.ravel().tolist()):
                results.append(code.typed(y.node.dtype, variable))
                if y.stacked:
                    during.append(self._store(i, k, f"v{results[-1]}"))
                    continue
                update = "=" if i < carried else "|=" if y.node.dtype is torch.bool else "+="
                before += [f"{TYPES[y.node.dtype]} s{i}_{k}{{}};"] * (i >= carried)
                during.append(f"s{i}_{k} {update} v{results[-1]};")
                after.append(self._store(i, k, f"s{i}_{k}"))
        statements = code.text(results)
        self.statements = len(statements)

        pointers = [f"x{i}" for i in range(len(self.inputs))]
        pointers += [f"y{i}" for i in range(len(self.outputs))]
        types = [_STORED[TYPES[x.node.dtype]] for x in (*self.inputs, *self.outputs)]
        wide = any(x.dtype is torch.float64 for x in ancestors(body.outputs))
        return _FUNCTION.format(
            real="double" if wide else "float",
            points=int(self.has_points),
            prelude=resources.files(__package__).joinpath("prelude.cpp").read_text("utf-8"),
            pointers="\n".join(
                f"{type}* __restrict {name} = ({type}*)buffers[{i}];"
                for i, (type, name) in enumerate(zip(types, pointers, strict=True))
            ),
            chunk=_CHUNK,
            before="\n".join(before),
            during="\n".join([*statements, *during]),
            after="\n".join(after),
        )

    def build(self) -> bool:
        """Says whether there is a C++ compiler that takes it. `make_fx` could not see it run."""
        if _torch.is_capturing():
            return False
        return private.cpp_compiler() is not None and self._function is not None

    @functools.cached_property
    def _function(self) -> Callable[..., None] | None:
        private.prepare_for_forks()
        try:
            with (
                private.lock,
                disk_cache.opened(f"{private.platform()}{_FLAGS}{self.source}") as entry,
            ):
                if not (built := entry.folder / "kernel.so").exists():
                    start = time.perf_counter()
                    (file := built.with_suffix(".cpp")).write_text(self.source, "utf-8")
                    with _torch.Suspended():
                        private.build_library(file, _FLAGS)
                    message = "%s: compiled %d scalar statements in %.2f s (not in the disk cache)"
                    seconds = time.perf_counter() - start
                    logging.getLogger("jetfold.compile").info(
                        message, user_line(), self.statements, seconds
                    )
                library = ctypes.CDLL(str(built))
        except (OSError, RuntimeError) as error:
            message = "jetfold could not build its code for tiny tensors, so they run slower: %s"
            logging.getLogger("jetfold").warning(message, error)
            return None
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 2, *[ctypes.c_int] * 2)(
            ("run", library)
        )

    def __call__(
        self, args: Sequence[Tensor], steps: int = 1, reverse: bool = False
    ) -> list[Tensor]:
        """The last carries, the stacks and the sums, as new tensors."""
        assert self._function is not None
        points, given = 1, []
        for x, tensor in zip(self.inputs, args, strict=False):
            if x.axis is not None:
                tensor = tensor.movedim(x.axis + x.stacked, int(x.stacked)) if x.axis else tensor
                points = tensor.shape[x.stacked]
            given.append(tensor.contiguous())
        results = [self._allocated(y, steps, points) for y in self.outputs]
        addresses = [x.data_ptr() for x in (*given, *results)]
        threads = (
            torch.get_num_threads() if points * steps * self.statements > _WORTH_THREADS else 1
        )
        buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._function(buffers, points, steps, reverse, threads if points > _CHUNK else 1)
        return list(map(self._finished, self.outputs, results))

    def _allocated(self, y: _Buffer, steps: int, points: int) -> Tensor:
        rows, shape = (steps,) * y.stacked, y.node.shape
        if y.axis is not None:
            shape = (*rows, points, *shape[: y.axis], *shape[y.axis + 1 :])
            return torch.empty(shape, dtype=y.node.dtype, device="cpu")
        chunks = (-(-points // _CHUNK),) * self.has_points
        return torch.zeros((*chunks, *rows, *shape), dtype=y.node.dtype, device="cpu")

    def _finished(self, y: _Buffer, result: Tensor) -> Tensor:
        if y.axis is None:
            return result.sum(0, dtype=result.dtype) if self.has_points else result
        return result.movedim(int(y.stacked), y.axis + y.stacked).contiguous() if y.axis else result


def kernel_for(body: Body) -> Kernel | None:
    """A body without markers, written out but not yet built, or `None` if it does not suit."""
    try:
        return Kernel(body)
    except Declined:
        return None


_FUNCTION = """#define REAL {real}
#define POINTS {points}
{prelude}
static void run_chunk(void** buffers, int64_t points, int64_t steps, bool reverse, int64_t chunk) {{
{pointers}
const int64_t start = chunk * {chunk};
for (int64_t point = start; point < points && point < start + {chunk}; point += W) {{
const int count = points - point < W ? points - point : W;
{before}
for (int64_t done = 0; done < steps; done++) {{
const int64_t step = reverse ? steps - 1 - done : done;
{during}
}}
{after}
}}
}}

extern "C" void run(void** buffers, int64_t points, int64_t steps, int reverse, int threads) {{
#pragma omp parallel for num_threads(threads) if (threads > 1)
for (int64_t chunk = 0; chunk < (points + {chunk} - 1) / {chunk}; chunk++)
  run_chunk(buffers, points, steps, reverse, chunk);
}}
"""
