"""A loop of a fixed length, with its rules.

With the step f, the loop is `carry, row[i], term[i] = f(carry, slice[i], shared)`. It gives the
last carry, the rows stacked, the terms summed, and the *states*: the carry that each step began on.
Whatever of these nobody reads is never computed.

- Its JVP is a loop that carries the tangents beside the values.
- Its VJP is a loop in the other direction that carries cotangents. Each step reads its state, and
  computes f's intermediate values again. If the states would not fit the budget, the loop is first
  written as √n loops of √n steps: the outer VJP then keeps every √n-th state, and each of its steps
  runs one inner loop again.
- A batch of loops is one loop of batched steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.batching import batch
from jetfold._autodiff.forward import push
from jetfold._autodiff.fused import vjp_of
from jetfold._autodiff.loops.body import Body, pick, split
from jetfold._autodiff.opaque import Flags, spread
from jetfold._autodiff.reverse import pull
from jetfold._graph import (
    Node,
    Nodes,
    Primitive,
    Tangents,
    Type,
    ancestors,
    at_length,
    leaf,
    substitute,
    symbols_in,
)
from jetfold._targets.cost import flops
from jetfold._targets.limits import budget_on

_SHORTEST_TO_NEST = 16


class Scanned(NamedTuple):
    """A loop's results, in the order of its node's parts."""

    finals: list[Node]
    stacks: list[Node]
    sums: list[Node]
    states: list[Node]

    @property
    def flat(self) -> list[Node]:
        return [*self.finals, *self.stacks, *self.sums, *self.states]


def _grouped(body: Body, parts: Nodes) -> Scanned:
    return Scanned(*split(parts, len(body.following), len(body.stacked), len(body.summed)))


def scan(body: Body, args: Nodes, length: int, reverse: bool = False) -> Scanned:
    """`args` match the body's inputs, with a stack for each slice. `length` is at least 1."""
    inner, values = body.hoisted
    first, stacks, shared = body.split_inputs(args)
    shared = substitute(values, dict(zip(body.shared, shared, strict=True)))
    node = SCANS[inner.is_pure](
        *first, *stacks, *shared, body=inner, length=length, reverse=reverse
    )
    return _grouped(body, node.unpack())


def unroll(body: Body, args: Nodes, length: int) -> list[Node]:
    """The last carries and the stacks of a loop, from a copy of its step for each."""
    state, stacks, shared = body.split_inputs(args)
    rows = []
    for index in range(length):
        given = [*state, *(p.select(x, 0, index) for x in stacks), *shared]
        outputs = substitute(body.outputs, dict(zip(body.inputs, given, strict=False)))
        state, row, _ = body.split_outputs(outputs)
        rows.append(row)
    return [*state, *map(p.stack, zip(*rows, strict=True))]


def stack_type(x: Node, length: int) -> Type:
    return x.type.with_shape((length, *x.shape))


def _types(*args: Node, body: Body, length: int, reverse: bool) -> list[Type]:
    return [
        *(x.type for x in body.following),
        *(stack_type(x, length) for x in body.stacked),
        *(x.type for x in body.summed),
        *(stack_type(x, length) for x in body.carries),
    ]


def _leaves(nodes: Nodes) -> list[Node]:
    return [leaf(x.type) for x in nodes]


def _or_zeros(tangents: Tangents, like: Nodes) -> list[Node]:
    return [p.or_zeros(t, x.type) for t, x in zip(tangents, like, strict=True)]


def _present(tangents: Tangents) -> Flags:
    return tuple(tangent is not None for tangent in tangents)


def _joined(primal: Sequence[Nodes], tangent: Sequence[Nodes]) -> list[list[Node]]:
    return [[*a, *b] for a, b in zip(primal, tangent, strict=True)]


def _picked(groups: Sequence[Nodes], flags: Sequence[Sequence[bool]]) -> list[list[Node]]:
    return list(map(pick, groups, flags))


def _jvp(node: Node, tangents: Tangents) -> Tangents:
    body: Body = node.params["body"]
    inputs, outputs = body.reached(_present(tangents), "forward")
    count = len(body.carries)
    outputs = (*inputs[:count], *outputs[count:])
    if not any(outputs):
        return [None] * len(node.parts)

    def build() -> Body:
        seeds = _leaves(body.inputs)
        pushed = push(body.outputs, dict(pick(zip(body.inputs, seeds, strict=True), inputs)))
        ins = _picked(body.split_inputs(seeds), body.split_inputs(inputs))
        results = body.split_outputs(_or_zeros(pushed, body.outputs))
        following, stacked, summed = _picked(results, body.split_outputs(outputs))
        leaves = _joined(body.split_inputs(body.inputs), ins)
        return Body(leaves[0], leaves[1], leaves[2], [*body.following, *following], stacked, summed)

    given = _picked(body.split_inputs(_or_zeros(tangents, node.args)), body.split_inputs(inputs))
    args = [x for group in _joined(body.split_inputs(node.args), given) for x in group]
    found = scan(body.derived(("jvp", inputs), build), args, *_course(node))
    results = [*found.finals[count:], *found.stacks, *found.sums, *found.states[count:]]
    return spread(results, (*outputs, *inputs[:count]))


def _course(node: Node) -> tuple[int, bool]:
    return node.params["length"], node.params["reverse"]


def _exceeds_budget(states: Nodes, length: int) -> bool:
    """A mapped axis counts as one sample, since the schedule cuts it into tiles that fit."""
    sizes = [at_length(x.size, 1) * x.dtype.itemsize for x in states]
    return bool(states) and length * sum(sizes) > budget_on(states[0].device) // 2


class _Backward(NamedTuple):
    body: Body
    states: Flags
    """Which states it reads. Those are its first slices, before the loop's own."""


def _pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    body: Body = node.params["body"]
    count, (length, reverse) = len(body.carries), _course(node)
    present = _present(cotangents)
    seeded = [a or b for a, b in zip(present[:count], present[-count:], strict=False)]
    needed = body.needed((*seeded, *present[count : len(body.outputs)]), "reverse")[0]
    reached = body.reached(tuple(wanted), "reverse")[0]
    active = tuple(a and b for a, b in zip(needed, reached, strict=True))
    if not any(active):
        return [None] * len(wanted)
    backward = body.derived(("vjp", present, active), lambda: _transposed(body, present, active))

    if length >= _SHORTEST_TO_NEST and _exceeds_budget(pick(body.carries, backward.states), length):
        nested = lambda *args: _nested(body, args, length, reverse).flat
        flags = [a and b for a, b in zip(active, wanted, strict=True)]
        return spread(vjp_of(nested, node.args, cotangents, flags), flags)

    results = _grouped(body, node.unpack())
    finals, stacks, sums, states = split(cotangents, *map(len, results[:3]))
    _, slices, shared = body.split_inputs(node.args)
    args = [
        *pick(_or_zeros(finals, results.finals), active[:count]),
        *pick(results.states, backward.states),
        *slices,
        *(x for x in (*stacks, *states) if x is not None),
        *shared,
        *(x for x in sums if x is not None),
    ]
    return spread(scan(backward.body, args, length, not reverse).flat, active)


def _transposed(body: Body, present: Flags, active: Flags) -> _Backward:
    """The step of the VJP, for cotangents of the `present` results and by the `active` inputs."""
    count = len(body.carries)
    results = [*body.outputs, *body.carries]
    flags = (*active[:count], *present[count:])
    seeds = pick(_leaves(results), flags)
    variables = pick(body.inputs, active)
    gradients = _or_zeros(pull(pick(results, flags), seeds, variables), variables)
    own = split(flags, count, len(body.stacked), len(body.summed))
    carries, stacked, summed, states = split(seeds, *map(sum, own[:3]))
    outputs = split(gradients, *map(sum, body.split_inputs(active)[:2]))
    read = set(ancestors(gradients))
    used = tuple(x in read for x in body.carries)
    slices = [*pick(body.carries, used), *body.slices, *stacked, *states]
    return _Backward(Body(carries, slices, [*body.shared, *summed], *outputs), used)


def _nested(body: Body, args: Nodes, length: int, reverse: bool) -> Scanned:
    """The same loop as an outer loop of inner ones, and then the steps that are left over."""
    inner = math.isqrt(length)
    outer, rest = divmod(length, inner)

    def build() -> Body:
        carries, shared = _leaves(body.carries), _leaves(body.shared)
        slices = [leaf(stack_type(x, inner)) for x in body.slices]
        own = scan(body, [*carries, *slices, *shared], inner, reverse)
        return Body(carries, slices, shared, own.finals, [*own.stacks, *own.states], own.sums)

    first, stacks, shared = body.split_inputs(args)
    main, other = (rest, 0) if reverse else (0, outer * inner)
    blocks = [
        p.reshape(p.narrow(x, 0, main, outer * inner), (outer, inner, *x.shape[1:])) for x in stacks
    ]
    step = body.derived(("nested", inner, reverse), build)
    finals, rows, sums, _ = scan(step, [*first, *blocks, *shared], outer, reverse)
    rows = [p.reshape(x, (outer * inner, *x.shape[2:])) for x in rows]
    if rest:
        slices = [p.narrow(x, 0, other, rest) for x in stacks]
        last = scan(body, [*finals, *slices, *shared], rest, reverse)
        pairs = zip(rows, [*last.stacks, *last.states], strict=True)
        rows = [p.concat(pair[::-1] if reverse else pair) for pair in pairs]
        finals, sums = last.finals, [a + b for a, b in zip(sums, last.sums, strict=True)]
    return Scanned(finals, rows[: len(body.stacked)], sums, rows[len(body.stacked) :])


def _batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> list[Node]:
    """What no sample affects runs once, in a loop of its own, whose states the batched loop reads.

    The schedule relies on that: it takes a batched loop's result without the mapped axis for a sum
    over that axis.
    """
    body: Body = node.params["body"]
    count, (length, reverse) = len(body.carries), _course(node)
    inputs, outputs = body.reached(tuple(mapped))
    if _exceeds_budget([x for x, m in zip(body.carries, inputs, strict=False) if not m], length):
        inputs, outputs = body.reached((*[True] * count, *mapped[count:]))
    outputs = (*inputs[:count], *outputs[count:])
    flags = (*outputs, *inputs[:count])

    alone = body.restricted(tuple(not flag for flag in outputs))
    common = Scanned([], [], [], [])
    if any(alone.outputs):
        common = scan(alone.body, pick(args, alone.inputs), length, reverse)
    results = [p.broadcast(x, (size, *x.shape)) for x in common.flat]
    if not any(outputs):
        return results

    def build() -> Body:
        stacks = {x: leaf(stack_type(x, size)) for x in pick(body.inputs, inputs)}
        carries, slices, shared = body.split_inputs([stacks.get(x, x) for x in body.inputs])
        unmapped = [x for x in carries if x not in stacks.values()]
        ys = batch(pick(body.outputs, outputs), stacks, size)
        groups = split(ys, *map(sum, body.split_outputs(outputs)[:2]))
        return Body(pick(carries, inputs[:count]), [*unmapped, *slices], shared, *groups)

    first, stacks, shared = body.split_inputs(args)
    first = pick(p.all_mapped(first, mapped[:count], size), inputs[:count])
    stacks = [p.move(x, 0, 1) if m else x for x, m in zip(stacks, mapped[count:], strict=False)]
    step = body.derived(("batch", inputs, size), build)
    own = scan(step, [*first, *common.states, *stacks, *shared], length, reverse)
    rows, states = ([p.move(x, 1, 0) for x in group] for group in (own.stacks, own.states))
    batched, others = iter([*own.finals, *rows, *own.sums, *states]), iter(results)
    return [next(batched if flag else others) for flag in flags]


def _flops(node: Node) -> int:
    """Of one step, where their number is not known."""
    body: Body | None = node.params.get("body")
    length: int = node.params.get("length", 1)
    return length * (
        0 if body is None else body.derived("flops", lambda: flops(ancestors(body.outputs)))
    )


def loop_primitives(
    name: str,
    infer: Callable[..., list[Type]],
    jvp: Callable[[Node, Tangents], Tangents],
    pullback: Callable[[Node, Tangents, Sequence[bool]], Tangents],
    batch: Callable[[Node, Nodes, Sequence[bool], int], list[Node]],
) -> dict[bool, Primitive]:
    """A kind of loop, by whether its body is pure.

    The planner cannot see into the body, so it leaves the derivatives across a loop as written.
    """

    def checked(*args: Node, **params: object) -> list[Type]:
        if any(not symbol.mapped for x in args for symbol in symbols_in(x.shape)):
            raise TypeError("a loop's body is planned for sizes that are numbers")
        return infer(*args, **params)

    def retyped(*args: Node, body: Body, **params: int) -> Node | None:
        """`staged` may take a node out of a tiled loop, which changes its arguments' types."""
        if any(x.batched for x in body.inputs) and not any(x.batched for x in args):
            return found[body.is_pure](*args, body=body.at_known_lengths, **params)
        return None

    found = {
        pure: Primitive(
            name if pure else f"impure_{name}",
            checked,
            None,
            jvp=jvp,
            pullback=pullback,
            batch=batch,
            simplify=lambda *args, **params: retyped(*args, **params) if "body" in params else None,
            flops=_flops,
            barrier=True,
            fusible=False,
            pure=pure,
        )
        for pure in (True, False)
    }
    return found


SCANS = loop_primitives("scan", _types, _jvp, _pullback, _batch)
"""`(*first, *stacks, *shared)`, with the parameters `body`, `length` and `reverse`."""
