"""Loops whose length is known only when the program runs.

A loop's VJP reads a stack of states, and a graph has no type for a stack of unknown length. So the
derivatives wait for the length. `repeat` holds a *recipe*, which builds a graph of scans for any
length, and a transform of it is the recipe that transforms that graph. A body keeps the steps that
were derived from it, so a new length costs a few nodes, and no planning or compiling.

`until` runs its step until no sample is running. Its derivatives are those of `repeat`, for the
number of steps that it took.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from jetfold import _primitives as p
from jetfold._autodiff.batching import batch, vmapped
from jetfold._autodiff.forward import push
from jetfold._autodiff.fused import vjp_of
from jetfold._autodiff.loops.body import Body, pick
from jetfold._autodiff.loops.scan import loop_primitives, scan, stack_type, unroll
from jetfold._autodiff.opaque import Flags, spread
from jetfold._graph import Node, Nodes, Tangents, Type, leaf, substitute


class Recipe(Protocol):
    @property
    def is_pure(self) -> bool: ...

    def __hash__(self) -> int: ...

    def __call__(self, length: int, args: Nodes) -> list[Node]: ...


@dataclass(frozen=True)
class Steps:
    """The last state of a loop that reads and gives no stacks."""

    body: Body
    unrolled: bool = False

    @property
    def is_pure(self) -> bool:
        return self.body.is_pure

    def __call__(self, length: int, args: Nodes) -> list[Node]:
        body = self.body
        if not any(x.batched for x in args) and any(x.batched for x in body.inputs):
            body = body.at_known_lengths
        if length and not self.unrolled:
            return scan(body, args, length).finals
        return unroll(body, args, length)


@dataclass(frozen=True)
class _Derivative:
    """`(*args, *vectors)` gives the JVP or the VJP between some arguments and some results."""

    inner: Recipe
    forward: bool
    inputs: Flags
    outputs: Flags

    @property
    def is_pure(self) -> bool:
        return self.inner.is_pure

    def __call__(self, length: int, args: Nodes) -> list[Node]:
        primals, vectors = args[: len(self.inputs)], args[len(self.inputs) :]
        if not self.forward:
            function = lambda *xs: self.inner(length, xs)
            return vjp_of(function, primals, spread(vectors, self.outputs), self.inputs)
        local = [leaf(x.type) for x in primals]
        results = pick(self.inner(length, local), self.outputs)
        pushed = push(results, dict(zip(pick(local, self.inputs), vectors, strict=True)))
        tangents = [p.or_zeros(t, y.type) for t, y in zip(pushed, results, strict=True)]
        return substitute(tangents, dict(zip(local, primals, strict=True)))


@dataclass(frozen=True)
class _Mapped:
    inner: Recipe
    mapped: Flags

    @property
    def is_pure(self) -> bool:
        return self.inner.is_pure

    def __call__(self, length: int, args: Nodes) -> list[Node]:
        size = args[self.mapped.index(True)].shape[0]
        return list(vmapped(lambda *xs: self.inner(length, xs), args, self.mapped, size))


def repeat(recipe: Recipe, length: Node, args: Nodes) -> list[Node]:
    """Where `length` has axes its largest entry counts, so further steps must change nothing."""
    return REPEATS[recipe.is_pure](length, *args, recipe=recipe).unpack()


def _repeat_types(length: Node, *args: Node, recipe: Recipe) -> list[Type]:
    return [y.type for y in recipe(1, [leaf(x.type) for x in args])]


def _push(recipe: Recipe, length: Node, args: Nodes, results: Nodes, given: Tangents) -> Tangents:
    inputs, outputs = tuple(t is not None for t in given), tuple(y.inexact for y in results)
    vectors = [t for t in given if t is not None]
    derivative = _Derivative(recipe, True, inputs, outputs)
    return spread(repeat(derivative, length, [*args, *vectors]), outputs)


def _pull(
    recipe: Recipe, length: Node, args: Nodes, given: Tangents, wanted: Sequence[bool]
) -> Tangents:
    derivative = _Derivative(recipe, False, tuple(wanted), tuple(x is not None for x in given))
    vectors = [x for x in given if x is not None]
    return spread(repeat(derivative, length, [*args, *vectors]), wanted)


def _repeat_batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> list[Node]:
    if not any(mapped[1:]):
        args, mapped = [args[0], *p.all_mapped(args[1:], mapped[1:], size)], [True] * len(args)
    return repeat(_Mapped(node.params["recipe"], tuple(mapped[1:])), args[0], args[1:])


REPEATS = loop_primitives(
    "repeat",
    _repeat_types,
    lambda x, tangents: _push(x.params["recipe"], x.args[0], x.args[1:], x.unpack(), tangents[1:]),
    lambda x, given, wanted: [
        None,
        *_pull(x.params["recipe"], x.args[0], x.args[1:], given, wanted[1:]),
    ],
    _repeat_batch,
)
"""`(length, *args)`, with the parameter `recipe`."""


def until(body: Body, args: Nodes) -> list[Node]:
    """The first state in which no entry of the first carry, which is boolean, is true.

    The step must leave the state as it is where that carry is false.
    """

    def counting() -> Body:
        running = body.carries[0]
        steps = leaf(running.type.with_dtype(torch.int64))
        following = steps + p.like(running, steps)
        return Body([*body.carries, steps], [], body.shared, [*body.following, following])

    first, _, shared = body.split_inputs(args)
    step = body.derived("counting", counting)
    steps = p.zeros(step.carries[-1].type)
    return UNTILS[step.is_pure](*first, steps, *shared, body=step).unpack()[:-1]


def _until_batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> list[Node]:
    body: Body = node.params["body"]
    count = len(body.carries)
    inputs = (*[True] * count, *mapped[count:])

    def build() -> Body:
        stacks = {x: leaf(stack_type(x, size)) for x in pick(body.inputs, inputs)}
        leaves = [stacks.get(x, x) for x in body.inputs]
        return body.with_graph(leaves, batch(body.following, stacks, size))

    first = p.all_mapped(args[:count], mapped[:count], size)
    step = body.derived(("all batched", inputs, size), build)
    return node.op(*first, *args[count:], body=step).unpack()


def _steps(node: Node) -> tuple[Steps, Node, Nodes]:
    return Steps(node.params["body"]), node.unpack()[-1], node.args


UNTILS = loop_primitives(
    "until",
    lambda *_, body: [y.type for y in body.following],
    lambda node, tangents: _push(*_steps(node), node.unpack(), tangents),
    lambda node, cotangents, wanted: _pull(*_steps(node), cotangents, wanted),
    _until_batch,
)
"""`(*first, *shared)`, with the parameter `body`. Its last carry counts each sample's steps."""
