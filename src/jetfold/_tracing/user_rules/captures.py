"""The tensors that a user's rule or hook reads besides its vectors, and the graph among them.

An equilibrium layer is the hard case. Its hook differentiates a graph from the forward pass:

    before = z.detach().requires_grad_()
    after = layer(before)
    z.register_hook(lambda v: v + torch.autograd.grad(after, before, v)[0])

The hook runs when the program does, and the tape is gone by then. So `before` and `after` become
operands of the hook's node, and the steps between them are kept as a `Link`, whose other inputs
(here the layer's weights) become operands too. From those, the graph can be made again.
"""

import collections
import functools
import itertools
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jetfold._tracing import tape
from jetfold._tracing.placeholder import Placeholder, placeholder, stand_in
from jetfold._tracing.references import Ref
from jetfold._tracing.subclasses import Subclass, subclass_of
from jetfold._tracing.tape import Entry, Input, Meta, Number, Retroactive, Staged
from jetfold._tracing.trace import Trace

_MOST_OBJECTS = 500
"""How far the search for a rule's tensors goes. One that it misses raises when it is used."""


class Read(NamedTuple):
    """A tensor as a rule will find it."""

    value: int
    meta: Meta
    subclass: Subclass | None


class Forward(NamedTuple):
    """The part of the tape that a custom Function's `forward` has recorded."""

    start: int
    bit: int
    """The flag of the values that have a graph of their own, made under `enable_grad`."""


class Link(NamedTuple):
    """The steps that computed one of a rule's tensors from others."""

    entries: dict[int, Entry]
    """By their first value, in order."""
    numbers: dict[int, float]
    inputs: tuple[int, ...]
    result: Read
    partial: frozenset[int]
    """The rule's tensors from which a gradient may also reach the result by another way."""

    def record(self, trace: Trace, tensors: Mapping[int, Tensor]) -> Tensor:
        """Record the steps again, on new tensors for their inputs."""
        new = {value: trace.value_of(tensors[value]) for value in self.inputs}
        for old, (step, operands) in self.entries.items():
            operands = tuple(new[operand] for operand in operands)
            first = trace.record(step, operands, trace.flags_of(operands))
            new.update((old + i, first + i) for i in range(step.count))
            if old in self.numbers:
                trace.numbers[first] = self.numbers[old]
        meta = self.result.meta
        return placeholder(Ref(trace, new[self.result.value], tape.dense(meta.type, meta.strides)))


class Captures:
    """What a rule has saved, and what it can reach through closures, containers and attributes.

    These become operands, so that transforms see them. `values` lists them in that order, followed
    by the other inputs of the links.
    """

    def __init__(
        self,
        trace: Trace,
        roots: Sequence[object],
        saved: Sequence[Read] = (),
        forward: Forward | None = None,
    ) -> None:
        found = _search(trace, roots)
        self.tensors = [weakref.ref(x) for x in found]
        self.saved = len(saved)
        self.reads = [*saved, *(read_of(trace, x) for x in found)]
        known = {read.value: read for read in self.reads}
        graph = _Graph(trace, forward)
        self.computed = {v for v in known if not isinstance(graph.step(v), Input)}
        """The values that are not tensors from outside, which bring their own graph."""
        self.tracked = set(filter(graph.is_tracked, known))
        """The values that require gradients, as PyTorch would have it."""
        self.leaves = set(filter(graph.is_new_leaf, self.tracked))
        self.links = graph.links({v: known[v] for v in self.tracked}, self.leaves)
        others = {value for link in self.links.values() for value in link.inputs} - known.keys()
        self.values = [*(read.value for read in self.reads), *sorted(others)]


def read_of(trace: Trace, tensor: Tensor) -> Read:
    current = stand_in(tensor)
    return Read(trace.value_of(current), trace.ref(current).meta, subclass_of(tensor))


class _Graph:
    """The tape, as PyTorch's autograd would see it."""

    def __init__(self, trace: Trace, forward: Forward | None) -> None:
        self.trace, self.flags = trace, trace.flags
        self.forward = forward or Forward(len(trace.flags), 0)

    def step(self, value: int) -> tape.Step:
        return self.trace.values.producer(value)[0][0]

    def is_tracked(self, value: int) -> bool:
        inside = value >= self.forward.start and not isinstance(self.step(value), Input)
        return bool(self.flags[value] & (self.forward.bit if inside else self.trace.reverse))

    def is_new_leaf(self, value: int) -> bool:
        """Whether `requires_grad_()` made this value."""
        step, operands = self.trace.values.producer(value)[0]
        added = step is tape.ALIAS and self.flags[value] & ~self.flags[operands[0]]
        return bool(added & (self.trace.autograd | self.forward.bit))

    def links(self, known: Mapping[int, Read], leaves: set[int]) -> dict[int, Link]:
        """Only a graph that was made to be differentiated by itself is kept.

        That is one from a new leaf, or one inside `forward`. Keeping every path between two of the
        tensors would make each step of a recurrent network hold all the steps before it.
        """
        start = min([self.forward.start, *leaves])
        wanted = [v for v in known if v >= start and v not in leaves and not self._is_given(v)]
        found = {value: self._link(known[value], start, set(known), leaves) for value in wanted}
        return {value: link for value, link in found.items() if link is not None}

    def _is_given(self, value: int) -> bool:
        """Whether a link takes this value as an input, wherever it lies on the tape."""
        step, flags = self.step(value), self.flags[value]
        if isinstance(step, Input) or (step is tape.SAMPLE and not flags & self.trace.closed):
            return True
        # What `forward` computes under `no_grad` has no marker to stop a gradient. Flags are dealt
        # in rising order, so the values of a transform inside `forward` do not count as such.
        constant = value >= self.forward.start and flags < self.forward.bit
        return constant and not isinstance(step, Number)

    def _walk(self, result: int, start: int, stops: set[int]) -> tuple[dict[int, Entry], set[int]]:
        entries: dict[int, Entry] = {}
        inputs, pending = set(), [result]
        while pending:
            value = pending.pop()
            if value != result and (value < start or value in stops or self._is_given(value)):
                inputs.add(value)
            elif (found := self.trace.values.producer(value))[1] not in entries:
                entries[found[1]] = found[0]
                pending += found[0][1]
        return dict(sorted(entries.items())), inputs

    def _link(self, result: Read, start: int, known: set[int], leaves: set[int]) -> Link | None:
        entries, inputs = self._walk(result.value, start, known)
        sources = [v for s, ops in entries.values() if type(s) is Staged for v in s.sources(ops)]
        if sources:  # a transform needs its whole function, so the link cannot be cut in pieces
            entries, inputs = self._walk(result.value, start, leaves)
        inside = {first + i for first, (step, _) in entries.items() for i in range(step.count)}
        if min(sources, default=start) < start or self._is_hooked(inside | leaves):
            return None
        # A gradient may pass through an input that was computed, to anything recorded before it.
        computed = [
            value
            for value in inputs
            if (value < start or value not in known)
            and self.is_tracked(value)
            and not isinstance(self.step(value), Input)
        ]
        earlier = max(computed, default=0) if start < self.forward.start else 0
        partial = {v for v in known - leaves if v < earlier or v in inside} - {result.value}
        numbers = {
            first: self.trace.numbers[first] for first in entries.keys() & self.trace.numbers
        }
        return Link(entries, numbers, tuple(sorted(inputs)), result, frozenset(partial))

    def _is_hooked(self, values: set[int]) -> bool:
        later = (self.trace.values.producer(v)[0] for v in range(min(values), len(self.flags)))
        return any(isinstance(step, Retroactive) and ops[0] in values for step, ops in later)


def _search(trace: Trace, roots: Sequence[object]) -> list[Tensor]:
    tensors: list[Tensor] = []
    seen: set[int] = set()
    pending = collections.deque((root, False) for root in roots)
    while pending and len(seen) < _MOST_OBJECTS:
        item, listed = pending.popleft()
        if item is None or type(item) in (bool, int, float, str) or id(item) in seen:
            continue
        seen.add(id(item))
        if not isinstance(item, Tensor):
            found = itertools.islice(_referents(item), _MOST_OBJECTS)
            pending += ((x, listed or type(item) is list) for x in found)
        elif _matters(trace, stand_in(item), listed):
            tensors.append(item)
    trace.replay.held |= seen - set(map(id, tensors))
    return tensors


def _matters(trace: Trace, tensor: Tensor, listed: bool) -> bool:
    if isinstance(tensor, Placeholder):
        return tensor.ref.trace is trace and not trace.flags[tensor.ref.value] & trace.closed
    # A list of real tensors is most often a log, and each new entry would change the tape.
    return not listed and tensor.layout is torch.strided and tensor.requires_grad


def _referents(item: object) -> Iterable[object]:
    if isinstance(item, list | tuple | set | collections.deque):
        return item
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, types.FunctionType):
        cells = [c.cell_contents for c in item.__closure__ or () if not _is_empty(c)]
        return [*cells, item.__defaults__, item.__kwdefaults__]
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, types.BuiltinMethodType):
        return (item.__self__,) if isinstance(item.__self__, Tensor) else ()
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, type | types.ModuleType | Trace):
        return ()
    attributes = getattr(item, "__dict__", None)
    return attributes.values() if type(attributes) is dict else ()


def _is_empty(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False
