"""The colouring of a Jacobian that is being recorded. Its result's size is needed at once.

The tape so far is the key, so a repeated call only compares the indices that the pattern rests on.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.staged import JACOBIAN
from jetfold._errors import user_line
from jetfold._graph import Node, Nodes
from jetfold._sparsity import analysis, colouring, planning
from jetfold._sparsity.sets import Integers
from jetfold._targets import target_of
from jetfold._tracing import tape
from jetfold._tracing.trace import Trace

_KEPT = 32
_BYTES_FOR_AN_ENTRY = 128
"""What the analysis and the colouring hold at their peak, for each entry of a pattern."""


class Block(NamedTuple):
    """The part of a Jacobian that belongs to one output and one variable."""

    offsets: Tensor
    columns: Tensor
    sources: Tensor


class Coloured(NamedTuple):
    """`Colouring`, in tensors on the variables' device.

    The colours are floats, since compiled code compares integers one at a time, and so runs a
    stencil's passes five times as slowly.
    """

    columns: Tensor
    rows: Tensor
    passes: tuple[int, int]
    blocks: list[Block]
    description: str
    assumed: dict[int, Tensor | float]
    """By its number on the tape, each input's value that the pattern rests on."""


_found: dict[tuple[object, ...], Coloured] = {}
"""The most recently used is last."""
_lock = threading.RLock()


def colouring_of(trace: Trace, outputs: Sequence[int], variables: Sequence[int]) -> Coloured:
    count = len(outputs) * len(variables)
    params = (("forward", False), ("tiled", False))
    step = tape.Staged(JACOBIAN, len(outputs), len(variables), count, params)
    entries = (*trace.entries, (step, (*outputs, *variables)))
    with _lock, _torch.Suspended():
        found = _found.pop(entries, None)
        if found is None or not all(_holds(trace, *pair) for pair in found.assumed.items()):
            found = _analysed(trace, tape.Tape(entries, (len(trace.flags),)))
        _found[entries] = found
        while len(_found) > _KEPT:
            del _found[next(iter(_found))]
    return found


def _holds(trace: Trace, value: int, assumed: Tensor | float) -> bool:
    if isinstance(assumed, Tensor):
        return torch.equal(trace.tensors[value], assumed)
    return trace.numbers[value] == assumed


def _analysed(trace: Trace, recorded: tape.Tape) -> Coloured:
    # Every number is an input, so that the pattern holds for any time step or exponent.
    graph = tape.build(recorded, [None] * len(trace.numbers), size=trace.size)
    values = dict(zip(graph.inputs, [*trace.tensors, *trace.numbers], strict=True))
    given = {
        x: trace.tensors[value]
        if value in trace.tensors
        else torch.tensor(trace.numbers[value], dtype=x.dtype, device=x.device)
        for x, value in values.items()
        if not x.inexact and not _torch.is_faking()
    }
    (jacobian,) = graph.outputs[0].args
    count = jacobian.params["count"]
    ys, xs = jacobian.args[:count], jacobian.args[count:]
    limit = target_of(torch.device("cpu")).capacity() // _BYTES_FOR_AN_ENTRY
    try:
        pattern = analysis.find_pattern(ys, xs, given, limit)
    except analysis.TooDense as error:
        raise _too_dense(ys, xs, f"{error.entries:,} entries") from None
    chosen = planning.choose(pattern.matrix, ys, xs, forward=False)[0]
    results = chosen.forward * pattern.matrix.length + chosen.reverse * pattern.matrix.bound
    if results * xs[0].dtype.itemsize > target_of(xs[0].device).capacity() // 2:
        raise _too_dense(ys, xs, f"{chosen.count:,} colours, whose passes give {results:,} entries")

    def tensor(array: Integers) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(np.asarray(array, np.int64), device=xs[0].device)

    parts = colouring.blocks(chosen, [y.size for y in ys], [x.size for x in xs])
    return Coloured(
        tensor(chosen.columns).float(),
        tensor(chosen.rows).float(),
        (chosen.forward, chosen.reverse),
        [Block(*map(tensor, (x.offsets, x.members, sources))) for x, sources in parts],
        planning.describe(chosen),
        {values[x]: _kept(trace, values[x], given, x) for x in pattern.assumed},
    )


def _kept(trace: Trace, value: int, given: dict[Node, Tensor], x: Node) -> Tensor | float:
    return trace.numbers[value] if value in trace.numbers else given[x].clone()


def _too_dense(ys: Nodes, xs: Nodes, size: str) -> torch.OutOfMemoryError:
    height, width = (sum(x.size for x in side) for side in (ys, xs))
    return torch.OutOfMemoryError(
        f"this {height:,} × {width:,} matrix (at {user_line()}) is too dense to fit in memory: its "
        f"pattern has {size}. A mean, a product with a dense matrix, a custom Function or an index "
        "computed from floating-point values joins all entries. Pass such an index as an argument, "
        "or use jetfold.jvp, vjp or hvp for the matrix's product with a vector."
    )
