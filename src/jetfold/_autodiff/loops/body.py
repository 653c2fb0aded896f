"""One step of a loop, as a closed graph, and the steps that are derived from it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

from jetfold._autodiff.activity import activity
from jetfold._autodiff.opaque import CUSTOM, Flags
from jetfold._graph import (
    LEAF,
    PART,
    Graph,
    Node,
    Nodes,
    ancestors,
    between,
    carry_over,
    leaf,
    rewrite,
    without_loops,
)

T = TypeVar("T")


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive groups of these sizes, and then the rest."""
    groups, start = [], 0
    for count in counts:
        groups.append(list(items[start : start + count]))
        start += count
    return [*groups, list(items[start:])]


class Restricted(NamedTuple):
    """A body that computes some of another's outputs, from some of its inputs."""

    body: Body
    inputs: Flags
    outputs: Flags


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """The first three fields are its leaves, and the others what it computes from them.

    Transposing a step swaps the roles in pairs: `slices` with `stacked`, `shared` with `summed`.
    """

    carries: Nodes
    """The state that the step before has left."""
    slices: Nodes
    """This step's rows of the stacks that the loop reads."""
    shared: Nodes
    """What every step reads alike."""
    following: Nodes
    """The state for the next step, with the types of `carries`."""
    stacked: Nodes = ()
    """This step's rows of the stacks that the loop gives."""
    summed: Nodes = ()
    """This step's terms of the sums that the loop gives."""
    written: Callable[[bool], Body] | None = dataclasses.field(default=None, kw_only=True)
    """For a Python loop that was rolled, the step with its derivatives as the user wrote them.

    That reads the first of this one's `shared`. The argument says whether it is to take the limits
    at singular points that the derivatives around the loop need.
    """
    _derived: dict[Hashable, object] = dataclasses.field(default_factory=dict, init=False)

    @property
    def inputs(self) -> list[Node]:
        return [*self.carries, *self.slices, *self.shared]

    @property
    def outputs(self) -> list[Node]:
        return [*self.following, *self.stacked, *self.summed]

    @property
    def graph(self) -> Graph:
        return Graph(self.inputs, self.outputs)

    def split_inputs(self, items: Sequence[T]) -> list[list[T]]:
        return split(items, len(self.carries), len(self.slices))

    def split_outputs(self, items: Sequence[T]) -> list[list[T]]:
        return split(items, len(self.following), len(self.stacked))

    def with_graph(self, inputs: Nodes, outputs: Nodes) -> Body:
        return Body(*self.split_inputs(inputs), *self.split_outputs(outputs))

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gave for this key. So equal loops merge, and share their compiled code."""
        if key not in self._derived:
            self._derived[key] = build()
        return cast(T, self._derived[key])

    @functools.cached_property
    def is_pure(self) -> bool:
        return all(x.op.pure and x.op is not CUSTOM for x in ancestors(self.outputs))

    def reads(self, derivative: str | None = None) -> list[int]:
        """For each output, a bit for each input that it reads in one step.

        With "forward" or "reverse", only those by which that mode can differentiate it.
        """
        return self.derived(("reads", derivative), lambda: self._reads(derivative))

    def _reads(self, derivative: str | None) -> list[int]:
        marks = {x: 1 << i for i, x in enumerate(self.inputs) if x.inexact or not derivative}
        if derivative:
            marks = activity(marks, self.outputs, reverse=derivative == "reverse").marks
        else:
            for node in ancestors(self.outputs):
                for arg in node.args:
                    marks[node] = marks.get(node, 0) | marks.get(arg, 0)
        return [marks.get(y, 0) for y in self.outputs]

    def reached(self, inputs: Flags, derivative: str | None = None) -> tuple[Flags, Flags]:
        """The inputs and the outputs that some inputs affect, over any number of steps."""
        reads, mask, before = self.reads(derivative), _mask(inputs), -1
        while mask != before:
            before = mask
            mask |= _mask(bool(own & mask) for own in reads[: len(self.carries)])
        return _flags(mask, len(inputs)), tuple(bool(own & mask) for own in reads)

    def needed(self, outputs: Flags, derivative: str | None = None) -> tuple[Flags, Flags]:
        """The inputs and the outputs that some outputs need, over any number of steps."""
        reads, count = self.reads(derivative), len(self.carries)
        wanted, mask, before = _mask(outputs), 0, -1
        while wanted != before:
            before = wanted
            for own in pick(reads, _flags(wanted, len(reads))):
                mask |= own
            wanted |= mask & ((1 << count) - 1)
        mask |= wanted & ((1 << count) - 1)
        return _flags(mask, len(self.inputs)), _flags(wanted, len(reads))

    def restricted(self, outputs: Flags) -> Restricted:
        def build() -> Restricted:
            read, kept = self.needed(outputs)
            groups = [*self.split_inputs(self.inputs), *self.split_outputs(self.outputs)]
            flags = [*self.split_inputs(read), *self.split_outputs(kept)]
            return Restricted(Body(*map(pick, groups, flags)), read, kept)

        return self.derived(("restricted", outputs), build)

    @functools.cached_property
    def hoisted(self) -> tuple[Body, list[Node]]:
        """The step without the work that is the same every time, and what it then shares.

        Those are nodes on this body's `shared`. Views stay inside, where a product sees them.
        """
        fixed, cuts = set(self.shared), set(self.shared)
        for node in ancestors(self.outputs):
            movable = node.op is not LEAF and node.op.pure and node.op is not CUSTOM
            if movable and fixed.issuperset(node.args):
                fixed.add(node)
        for node in between(self.shared, self.outputs):
            if node in fixed and not node.parts and (not node.op.view or node.op is PART):
                cuts.add(node)
        values = [x for x in ancestors(self.outputs, cuts) if x in cuts]
        values = list(dict.fromkeys([*self.shared, *values])) if self.written else values
        leaves: dict[Node, Node] = {x: x if x.op is LEAF else leaf(x.type) for x in values}
        shared = list(leaves.values())
        following, stacked, summed = self.split_outputs(carry_over(self.outputs, dict(leaves)))
        step = Body(
            self.carries, self.slices, shared, following, stacked, summed, written=self.written
        )
        return step, values

    @functools.cached_property
    def at_known_lengths(self) -> Body:
        """With each length of a tiled loop as the number that it stands for."""
        done = {x: leaf(x.type.with_shape(without_loops(x.shape))) for x in self.inputs}

        def rule(node: Node, args: list[Node]) -> Node | None:
            params = {name: without_loops(value) for name, value in node.params.items()}
            return None if node.op is PART else node.op(*args, **params)

        return self.with_graph(list(done.values()), rewrite(self.outputs, rule, dict(done)))


def _mask(flags: Iterable[bool]) -> int:
    return sum(flag << i for i, flag in enumerate(flags))


def _flags(mask: int, count: int) -> Flags:
    return tuple(bool(mask >> i & 1) for i in range(count))
