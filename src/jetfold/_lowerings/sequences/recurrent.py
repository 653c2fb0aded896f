"""RNN, GRU and LSTM layers, on padded or packed sequences, and their cells.

A layer is unrolled into core primitives. Its input meets the weights in one product for all steps,
and reverse mode gathers the steps' contributions to the recurrent weights into another. Where
the device has a kernel for a whole layer, a first derivative takes that instead.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._autodiff.fused import fused, vjp_of
from jetfold._graph import Node, Nodes, Shape, Tangents, Type
from jetfold._kernels.pullbacks import by_autograd
from jetfold._lowerings.pointwise.activations import RELU, SIGMOID, TANH
from jetfold._lowerings.products.products import linear
from jetfold._lowerings.registry import Computed, aten, decomposition, emit
from jetfold._lowerings.sequences.packing import integers
from jetfold._targets import target_of

Cell = Callable[..., list[Node]]
"""`(from_input, from_state, *state)` gives the next state, from two linear layers' results."""


def _gates(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [p.narrow(x, -1, i * width, width) for i in range(count)]


def _tanh_cell(from_input: Node, from_state: Node, hidden: Node) -> list[Node]:
    return [TANH(from_input + from_state)]


def _relu_cell(from_input: Node, from_state: Node, hidden: Node) -> list[Node]:
    return [RELU(from_input + from_state)]


def _gru_cell(from_input: Node, from_state: Node, hidden: Node) -> list[Node]:
    x, h = _gates(from_input, 3), _gates(from_state, 3)
    reset, update = SIGMOID(x[0] + h[0]), SIGMOID(x[1] + h[1])
    candidate = TANH(x[2] + reset * h[2])
    return [candidate + update * (hidden - candidate)]


def _lstm_cell(from_input: Node, from_state: Node, hidden: Node, memory: Node) -> list[Node]:
    write, keep, candidate, read = _gates(from_input + from_state, 4)
    memory = SIGMOID(keep) * memory + SIGMOID(write) * TANH(candidate)
    return [SIGMOID(read) * TANH(memory), memory]


def _sweep(
    cell: Cell, x: Node, sizes: Shape, start: Nodes, weights: Nodes, backwards: bool
) -> tuple[Node, list[Node]]:
    """One direction of one layer, on packed rows: its outputs, and each sequence's last state."""
    into, across, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    input_bias, state_bias = rest or (None, None)
    if input_bias is not None and cell is not _gru_cell:  # only a GRU keeps the two apart
        input_bias, state_bias = input_bias + rest[1], None
    gates = linear(p.like(x, into), into, input_bias)
    steps = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))

    # Sequences are sorted by length, so the running ones are always the first rows.
    state = [p.narrow(each, 0, 0, sizes[-1 if backwards else 0]) for each in start]
    outputs, finished = [], []
    for offset, size in steps[::-1] if backwards else steps:
        running = state[0].shape[0]
        if size < running:
            finished.append([p.narrow(each, 0, size, running - size) for each in state])
            state = [p.narrow(each, 0, 0, size) for each in state]
        elif size > running:
            joining = [p.narrow(each, 0, running, size - running) for each in start]
            state = [_joined(pair) for pair in zip(state, joining, strict=True)]
        from_state = linear(p.like(state[0], across), across, state_bias)
        state = cell(p.narrow(gates, 0, offset, size), from_state, *state)
        if projection is not None:
            state[0] = linear(p.like(state[0], projection), projection, None)
        outputs.append(state[0])
    last = [_joined(parts) for parts in zip(state, *finished[::-1], strict=True)]
    return p.concat(outputs[::-1] if backwards else outputs), last


def _joined(parts: Nodes) -> Node:
    return p.concat(p.like(part, parts[0]) for part in parts)


def _layer(
    cell: Cell,
    x: Node,
    sizes: Shape,
    start: Nodes,
    weights: Nodes,
    rows: Shape,
    precision: torch.dtype | None,
) -> list[Node]:
    """The output and the last states. `rows` picks each direction's first state from `start`."""
    if precision is None and any(each.dtype != x.dtype for each in (*start, *weights)):
        raise RuntimeError("a recurrent layer's input, state and weights must have the same dtype")
    if any(each.ndim != 3 or each.shape[1] != sizes[0] for each in start):
        raise RuntimeError(f"a recurrent layer's state must hold the input's {sizes[0]} sequences")
    weights, count = [p.convert(each, precision) for each in weights], len(weights) // len(rows)
    flat = p.reshape(x, (sum(sizes), x.shape[-1]))
    outputs, states = zip(
        *(
            _sweep(
                cell,
                flat,
                sizes,
                [p.select(each, 0, row) for each in start],
                weights[i * count : (i + 1) * count],
                backwards=i == 1,
            )
            for i, row in enumerate(rows)
        ),
        strict=True,
    )
    output = p.concat(outputs, 1)
    output = p.reshape(output, x.shape[:-1] + output.shape[1:])
    return [output, *(p.stack(parts) for parts in zip(*states, strict=True))]


_CELLS: dict[str, Cell] = {
    "rnn_tanh": _tanh_cell,
    "rnn_relu": _relu_cell,
    "gru": _gru_cell,
    "lstm": _lstm_cell,
}


def _states(name: str) -> int:
    return 2 if name == "lstm" else 1


def _whole_definition(x: Node, *rest: Node, name: str) -> list[Node]:
    start, weights = rest[: _states(name)], rest[_states(name) :]
    sizes, rows = (x.shape[1],) * x.shape[0], tuple(range(start[0].shape[0]))
    return _layer(_CELLS[name], x, sizes, start, weights, rows, None)


def _whole_type(x: Node, *rest: Node, name: str) -> list[Type]:
    directions, _, width = rest[0].shape
    output = x.type.with_shape((*x.shape[:2], directions * width))
    return [output, *(state.type for state in rest[: _states(name)])]


def _whole_kernel(x: Tensor, *rest: Tensor, name: str) -> Sequence[Tensor]:
    start, weights = [state.contiguous() for state in rest[: _states(name)]], rest[_states(name) :]
    directions, state = len(start[0]), start if name == "lstm" else start[0]
    biased, saving = len(weights) >= 4 * directions, torch.is_grad_enabled() and x.requires_grad
    with warnings.catch_warnings():  # cuDNN copies the weights into one block, and says so
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        layer = getattr(torch, name)
        results: Sequence[Tensor] = layer(
            x, state, weights, biased, 1, 0.0, saving, directions == 2, False
        )
    return results


def _whole_pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    given = [p.or_zeros(ct, part) for ct, part in zip(cotangents, node.parts, strict=True)]
    return WHOLE_BACKWARD(*given, *node.args, **node.params).unpack()


def _backward_definition(*nodes: Node, name: str) -> list[Node]:
    cotangents, args = nodes[: 1 + _states(name)], nodes[1 + _states(name) :]
    layer = functools.partial(_whole_definition, name=name)
    return vjp_of(layer, args, cotangents, [True] * len(args))


def _backward_kernel(*tensors: Tensor, name: str) -> Sequence[Tensor]:
    cotangents, args = tensors[: 1 + _states(name)], tensors[1 + _states(name) :]
    return by_autograd(functools.partial(_whole_kernel, name=name), args, cotangents, len(args))


def _flops(x: Node, *rest: Node) -> int:
    """Each step of each sequence meets every weight once."""
    return 2 * x.shape[0] * x.shape[1] * sum(w.size for w in rest if w.ndim == 2)


WHOLE = fused(
    "recurrent_layer",
    _whole_kernel,
    _whole_definition,
    infer=_whole_type,
    pullback=_whole_pullback,
    flops=lambda node: _flops(*node.args),
    singular=False,
    fusible=False,
)
"""One layer, from (time, batch, features), its first states and its weights, all in one dtype."""

WHOLE_BACKWARD = fused(
    "recurrent_layer_backward",
    _backward_kernel,
    _backward_definition,
    infer=lambda *nodes, name: [x.type for x in nodes[1 + _states(name) :]],
    flops=lambda node: 3 * _flops(*node.args),
    singular=False,
    fusible=False,
)


def _whole_layer(
    name: str, x: Node, start: Nodes, weights: Nodes, rows: Shape, precision: torch.dtype | None
) -> Sequence[Node]:
    own = [p.narrow(state, 0, rows[0], len(rows)) for state in start]
    return WHOLE(*(p.convert(each, precision) for each in (x, *own, *weights)), name=name).unpack()


def _runs_whole(x: Tensor) -> bool:
    """The kernel serves no other derivative and no `vmap`, which would unroll the layer as well."""
    kinds = [level.kind for level in _torch.state.trace.levels]
    padded = x.ndim == 3 and x.numel() > 0
    return target_of(x.device).kernels.fused_recurrent and padded and kinds in ([], ["reverse"])


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts and x.dtype != torch.float64 else None


def _layers(
    name: str,
    x: Tensor,
    sizes: Shape,
    state: Tensor | tuple[Tensor, ...],
    weights: Sequence[Tensor],
    *options: Any,
) -> Computed:
    _, depth, dropout, training, bidirectional = options
    start = state if isinstance(state, tuple) else (state,)
    count, directions, last = len(weights) // depth, 1 + bidirectional, []
    for i in range(depth):
        if i and dropout and training:
            x = torch.dropout(x, dropout, True)
        rows, own = tuple(range(i * directions, (i + 1) * directions)), weights[i * count :][:count]
        if _runs_whole(x):
            x, *states = emit(_whole_layer, name, x, start, own, rows, _autocast_dtype(x))
        else:
            x, *states = emit(_layer, _CELLS[name], x, sizes, start, own, rows, _autocast_dtype(x))
        last.append(states)
    return x, *(torch.cat(parts) for parts in zip(*last, strict=True))


def _register(name: str, cell: Cell) -> None:
    @decomposition(getattr(aten, name).input)
    def padded(
        x: Tensor, state: Tensor | tuple[Tensor, ...], weights: Sequence[Tensor], *options: Any
    ) -> Computed:
        batch_first = options[-1]
        x = x.transpose(0, 1) if batch_first else x
        if not x.shape[0]:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        y, *last = _layers(name, x, (x.shape[1],) * x.shape[0], state, weights, *options[:-1])
        return y.transpose(0, 1) if batch_first else y, *last

    @decomposition(getattr(aten, name).data)
    def packed(
        x: Tensor,
        sizes: Tensor,
        state: Tensor | tuple[Tensor, ...],
        weights: Sequence[Tensor],
        *options: Any,
    ) -> Computed:
        return _layers(name, x, tuple(integers(sizes)), state, weights, *options)

    @decomposition(getattr(aten, f"{name}_cell"))
    def step(
        x: Tensor,
        state: Tensor | tuple[Tensor, ...],
        into: Tensor,
        across: Tensor,
        *biases: Tensor | None,
    ) -> Computed:
        start = state if isinstance(state, tuple) else (state,)
        expected = (x.shape[0], across.shape[1])
        if any(each.shape != expected for each in start):
            shapes = [tuple(each.shape) for each in start]
            raise RuntimeError(f"{name}_cell expects a state of shape {expected}, not {shapes}")
        gates = F.linear(x, into, biases[0]), F.linear(start[0], across, biases[1])
        result = emit(cell, *gates, *start)
        return tuple(result) if isinstance(state, tuple) else result[0]


for _name, _cell in _CELLS.items():
    _register(_name, _cell)
