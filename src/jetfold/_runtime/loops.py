"""Running `scan`, `repeat` and `until`: each step is a call of the body's own program."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from jetfold._autodiff.loops.body import Body, pick
from jetfold._autodiff.loops.repeat import REPEATS, UNTILS, Recipe
from jetfold._autodiff.loops.scan import SCANS, stack_type
from jetfold._autodiff.opaque import Flags, spread
from jetfold._graph import (
    Graph,
    Node,
    Nodes,
    Primitive,
    Type,
    ancestors,
    at_length,
    graph_pass,
    is_batched,
    leaf,
    rewrite,
)
from jetfold._rewrites.markers import drop_markers

LOOPS = frozenset(op for kind in (SCANS, REPEATS, UNTILS) for op in kind.values())
_LENGTHS_KEPT = 64

Run = Callable[[Sequence[Tensor], int | None], list[Tensor]]
"""A graph as a function of its inputs, and of the length of its mapped axis if it has one."""


class Host(Hashable, Protocol):
    """How the program around a loop runs its graphs."""

    def step(self, graph: Graph, owned: bool) -> Run:
        """Only `owned` results are contiguous, and share no memory."""

    def whole_scan(self, body: Body, length: int, reverse: bool) -> Run | None:
        """Code for all the steps of a scan, if there is any."""


class Callee:
    """The parameter of a call. Its `steps` are for `explain`."""

    def __init__(
        self, run: Run, args: Nodes, types: Sequence[Type], steps: Sequence[tuple[str, Body]] = ()
    ) -> None:
        self.run, self.types, self.steps = run, list(types), steps
        places = [(i, axis, n) for i, x in enumerate(args) for axis, n in enumerate(x.shape)]
        self.mapped = next((place for place in places if is_batched(place[2])), None)

    def __call__(self, *args: Tensor) -> list[Tensor]:
        if self.mapped is None:
            return self.run(args, None)
        index, axis, size = self.mapped
        return self.run(args, args[index].shape[axis] // at_length(size, 1))


CALL = Primitive(
    "call",
    lambda *_, callee: callee.types,
    lambda *args, callee: callee(*args),
    barrier=True,
    fusible=False,
    pure=False,
)


def closed(body: Body) -> Graph:
    return Graph(body.inputs, drop_markers(body.outputs))


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _scan(body: Body, length: int, reverse: bool, host: Host) -> Run:
    step = body.derived(("step", host), lambda: host.step(closed(body), owned=False))

    def run(args: Sequence[Tensor], size: int | None) -> list[Tensor]:
        state, stacks, shared = body.split_inputs(args[: len(body.inputs)])
        slices = [x.unbind() for x in stacks]
        results: list[Tensor] = []
        totals: list[Tensor] = []
        for count, i in enumerate(reversed(range(length)) if reverse else range(length)):
            outputs = step([*state, *(x[i] for x in slices), *shared], size)
            state, rows, terms = body.split_outputs(outputs)
            if not count:
                results = [x.new_empty((length, *x.shape)) for x in rows]
                totals = [x.new_zeros(x.shape, dtype=_wide(x.dtype)) for x in terms]
            for result, row in zip(results, rows, strict=True):
                result[i] = row
            for total, term in zip(totals, terms, strict=True):
                total.add_(term)
        sums = [total.to(y.dtype) for total, y in zip(totals, body.summed, strict=True)]
        return [*_fresh(state), *results, *sums]

    return host.whole_scan(body, length, reverse) or run


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Half precision would lose a sum's later terms."""
    return torch.promote_types(dtype, torch.float32)


def _until(body: Body, host: Host) -> Run:
    step = body.derived(("step", host), lambda: host.step(closed(body), owned=False))

    def run(args: Sequence[Tensor], size: int | None) -> list[Tensor]:
        state, _, shared = body.split_inputs(args)
        while not state[0].is_meta and state[0].any():
            state = step([*state, *shared], size)
        return _fresh(state)

    return run


def _repeat(recipe: Recipe, args: Nodes, live: Flags, host: Host) -> Run:
    @functools.lru_cache(_LENGTHS_KEPT)
    def program(length: int) -> Run:
        inputs = [leaf(x.type) for x in args]
        outputs = drop_markers(pick(recipe(length, inputs), live))
        return host.step(Graph(inputs, outputs), owned=True)

    def run(tensors: Sequence[Tensor], size: int | None) -> list[Tensor]:
        lengths = tensors[0]
        length = int(lengths.max()) if lengths.numel() and not lengths.is_meta else 0
        return program(length)(tensors[1:], size)

    return run


class _Use(NamedTuple):
    """What a program needs of a loop."""

    arguments: Flags
    parts: Flags
    body: Body | None
    """For a scan, the step that computes only that. The states that are read are stacked."""


def _use_of(node: Node, live: Flags) -> _Use:
    everything = (True,) * len(node.args)
    if node.op not in SCANS.values():
        return _Use(everything, live if "recipe" in node.params else (True,) * len(live), None)
    body: Body = node.params["body"]
    count = len(body.outputs) - len(body.summed)
    ends = slice(count, len(body.outputs))

    def stacking_states() -> Body:
        stacked = [*body.stacked, *body.carries]
        return Body(body.carries, body.slices, body.shared, body.following, stacked, body.summed)

    wanted = (*live[:count], *live[ends.stop :], *live[ends])
    step, inputs, outputs = body.derived("states", stacking_states).restricted(wanted)
    return _Use(inputs, outputs, step)


@graph_pass(removes=LOOPS)
def call_loops(outputs: Nodes, host: Host) -> list[Node]:
    """Each loop as a call that computes only the parts which are read."""
    live, uses = set(outputs), {}
    for node in reversed(ancestors(outputs)):
        if node in live and node.op in LOOPS:
            uses[node] = _use_of(node, tuple(part in live for part in node.unpack()))
            live.update(_arguments(node, node.args, uses[node]))
        elif node in live:
            live.update(node.args)

    def rule(node: Node, args: list[Node]) -> Node | list[Node | None] | None:
        if node not in live:
            return node
        return (
            _call(node, _arguments(node, args, uses[node]), uses[node], host)
            if node in uses
            else None
        )

    return rewrite(outputs, rule)


def _arguments(node: Node, args: Nodes, use: _Use) -> list[Node]:
    """A batched loop keeps a batched argument, since that tells it the length of the batch."""
    needed = pick(args, use.arguments)
    if any(x.batched for x in needed):
        return needed
    return needed + [x for x in args if x.batched][:1]


def _call(node: Node, args: Nodes, use: _Use, host: Host) -> list[Node | None]:
    if use.body is not None:
        return _call_scan(node, args, use.parts, use.body, host)
    types = pick(node.parts, use.parts)
    if body := node.params.get("body"):
        callee = Callee(_until(body, host), args, types, [("the steps until it stops", body)])
    else:
        recipe: Recipe = node.params["recipe"]
        example = drop_markers(pick(recipe(1, [leaf(x.type) for x in args[1:]]), use.parts))
        steps = steps_in(call_loops(example, host))
        steps = [("a number of steps that is known at run time", body) for _, body in steps]
        callee = Callee(_repeat(recipe, args[1:], use.parts, host), args, types, steps)
    return spread(CALL(*args, callee=callee).unpack(), use.parts)


def _call_scan(node: Node, args: Nodes, kept: Flags, body: Body, host: Host) -> list[Node | None]:
    length, whole = node.params["length"], node.params["body"]
    types = [x.type for x in body.following] + [stack_type(x, length) for x in body.stacked]
    types += [x.type for x in body.summed]
    run = _scan(body, length, node.params["reverse"], host)
    callee = Callee(run, args, types, [(f"{length} steps", body)])
    results = spread(CALL(*args, callee=callee).unpack(), kept)
    count, sums = len(whole.following) + len(whole.stacked), len(results) - len(whole.summed)
    return [*results[:count], *results[sums:], *results[count:sums]]  # the states go last again


def steps_in(outputs: Nodes) -> list[tuple[str, Body]]:
    """The body of each loop that a graph calls, after words for how often it runs."""
    return [step for x in ancestors(outputs) if x.op is CALL for step in x.params["callee"].steps]
