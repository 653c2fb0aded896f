"""The tape: a hashable list of steps, which is both the cache key and the source of the graph.

Each entry is a step and the numbers of its operands. It defines the next `step.count` values.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._autodiff.staged import ELEMENT, MAPPED
from jetfold._graph import (
    Graph,
    Node,
    Primitive,
    Shape,
    Type,
    leaf,
    run_time_length,
    source,
    substitute,
)

AUTOGRAD = 1
"""A value's flag for PyTorch's own autograd, which is a reverse level around all of ours."""
EXTERNAL = 2
"""The flag of values that depend on a tensor from outside, which may differ in the next call."""


Sizes = tuple[int, ...]
"""The sizes that could become symbols. A 0 or a 1 changes what operations mean, and cannot."""


def with_sizes(shape: Shape, sizes: Iterator[int]) -> Shape:
    """A shape with the next of some sizes in place of each of its own."""
    return tuple([next(sizes) if size > 1 else size for size in shape])


class Meta:
    """What Python can see of a tensor besides its values. Interned, so it hashes by identity."""

    __slots__ = (
        "__weakref__",
        "_family",
        "device",
        "dtype",
        "shape",
        "size",
        "sizes",
        "strides",
        "type",
    )

    def __init__(
        self, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.type, self.size = Type(shape, dtype, device), torch.Size(shape)
        self.sizes: Sizes = tuple([size for size in shape if size > 1])
        self._family: Hashable = None

    @property
    def family(self) -> Hashable:
        """All but the sizes. Each axis has its stride's rank, and whether it leaves a gap."""
        if self._family is None:
            pairs = list(zip(self.shape, self.strides, strict=True))
            ranks, flush = (
                sorted({0, *self.strides}),
                {1, *(n * step for n, step in pairs if n > 1)},
            )
            axes = [(min(n, 2), ranks.index(step), step in flush) for n, step in pairs]
            self._family = (self.dtype, self.device, *axes)
        return self._family


_metas: weakref.WeakValueDictionary[Hashable, Meta] = weakref.WeakValueDictionary()


def intern(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Meta:
    key = (shape, strides, dtype, device)
    if (meta := _metas.get(key)) is None:
        meta = _metas[key] = Meta(tuple(shape), strides, dtype, device)
    return meta


def meta_of(tensor: torch.Tensor) -> Meta:
    return intern(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def dense(type: Type, like: Sequence[int] | None = None) -> Meta:
    """A layout without gaps: contiguous, or with its axes in the order of the strides `like`."""
    axes = list(range(len(type.shape)))
    if like is not None:
        axes.sort(key=lambda axis: -like[axis])
    strides, step = [1] * len(axes), 1
    for axis in reversed(axes):
        strides[axis], step = step, step * max(type.shape[axis], 1)
    return intern(type.shape, tuple(strides), type.dtype, type.device)


class Step:
    __slots__ = ()
    count: int = 1
    heavy: bool = False
    """Whether a value that Python has asked for is worth feeding to the final program."""

    @property
    def family(self) -> Hashable:
        """What it shares with the steps that differ from it only in their `sizes`."""
        return self

    @property
    def sizes(self) -> Sizes:
        return ()

    def resized(self, sizes: Iterator[int]) -> "Step":
        """For `build` alone: the step with the next of some sizes, which may be symbolic."""
        return self

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        """`name` is unique to the entry."""
        raise NotImplementedError

    def needs(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        """The operands that `replay` takes."""
        return operands

    def replay(self, operands: Sequence[object]) -> Sequence[torch.Tensor] | None:
        """The results on real tensors, or `None` if that takes a compiled program."""
        return None

    def sources(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        """The operands whose uses, upstream of the other operands, this step transforms."""
        return ()


@dataclass(frozen=True)
class Input(Step):
    """A tensor. If `mapped`, one sample of a tensor whose length is known only at run time."""

    meta: Meta
    mapped: bool = False
    shape: Shape | None = None
    """The shape, where that is symbolic."""

    @property
    def family(self) -> Hashable:
        return self.meta.family, self.mapped

    @property
    def sizes(self) -> Sizes:
        return self.meta.sizes

    def resized(self, sizes: Iterator[int]) -> Step:
        return replace(self, shape=with_sizes(self.meta.shape, sizes))


@dataclass(frozen=True, eq=False)
class Number(Step):
    dtype: torch.dtype


NUMBERS = {float: Number(torch.float64), int: Number(torch.int64)}


@dataclass(frozen=True, eq=False)
class Mark(Step):
    """A value under a new number, through a marker or unchanged."""

    op: Primitive | None

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        return [self.op(*operands) if self.op else operands[0]]

    def replay(self, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        return operands[:1]


ALIAS, DETACH, NO_GRAD = Mark(None), Mark(p.DETACH), Mark(p.NO_GRAD)


@dataclass(frozen=True)
class UntrackedWrite(Step):
    forward: bool

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        return [p.UNTRACKED_WRITE(*operands, forward=self.forward)]

    def replay(self, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        return operands[:1]


class _Element(Step):
    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        return [ELEMENT(operands[0], name=name)]


SAMPLE = _Element()


class _Failures(Step):
    """For each of some conditions, whether an entry is false. Python reads them all at once."""

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        devices = [x.device for x in operands if x.device.type not in ("cpu", "meta")]
        passed = p.zeros(Type((), torch.bool, (*devices, p.CPU)[0]))
        failed = [
            passed if x.device.type == "meta" else p.like(p.sum_(~x), passed) for x in operands
        ]
        return [p.convert(p.stack(failed), torch.bool, p.CPU)]


FAILURES = _Failures()


@dataclass(frozen=True)
class Staged(Step):
    """A transform. Its operands are `outputs` values, then `variables` sources, then vectors."""

    op: Primitive
    outputs: int
    variables: int
    count: int = field()
    params: tuple[tuple[str, Any], ...] = ()

    @property
    def family(self) -> Hashable:
        return self.resized(itertools.repeat(2))

    @property
    def sizes(self) -> Sizes:
        size = dict(self.params)["size"] if self.op is MAPPED else None
        return (size,) if size and size > 1 else ()

    def resized(self, sizes: Iterator[int]) -> Step:
        if not self.sizes:
            return self
        return replace(self, params=tuple({**dict(self.params), "size": next(sizes)}.items()))

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        params = dict(self.params)
        if self.op is MAPPED and params["size"] is None:  # its samples have the run-time length
            params["size"] = operands[self.outputs].args[0].shape[0]
        return self.op(*operands, count=self.outputs, **params).unpack()

    def sources(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        return operands[self.outputs : self.outputs + self.variables]


class Retroactive(Step):
    """A step whose result also replaces its first operand in the uses made so far."""

    def sources(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        return operands[:2]


@dataclass(frozen=True)
class _Unused(Step):
    count: int = field()

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        return [p.zeros(Type((), torch.bool, p.CPU))] * self.count


Entry = tuple[Step, tuple[int, ...]]


class Tape(NamedTuple):
    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]
    known: tuple[int, ...] = ()
    """Values that were computed while tracing. They follow the tensors among the inputs."""

    def outline(self) -> tuple[Hashable, Sizes]:
        """All but its sizes, and those."""
        steps = tuple([(step.family, operands) for step, operands in self.entries])
        sizes = itertools.chain.from_iterable([step.sizes for step, _ in self.entries])
        return (steps, *self[1:]), tuple(sizes)

    def resized(self, sizes: Sequence[int]) -> "Tape":
        """For `build` alone: the tape with other sizes, which may be symbolic."""
        remaining = iter(sizes)
        entries = [(step.resized(remaining), operands) for step, operands in self.entries]
        # What only Python has read, such as a search for neighbours, must leave no guard.
        live, first = self.live(), 0
        for i, (step, _) in enumerate(entries):
            if not isinstance(step, Input | Number) and live.isdisjoint(
                range(first, first + step.count)
            ):
                entries[i] = (_Unused(step.count), ())
            first += step.count
        return self._replace(entries=tuple(entries))

    def live(self) -> set[int]:
        """The values that the outputs may depend on."""
        live, end = set(self.outputs), sum(step.count for step, _ in self.entries)
        for step, operands in reversed(self.entries):
            values, end = range(end - step.count, end), end - step.count
            if isinstance(step, Retroactive) or not live.isdisjoint(values):
                live.update(values, operands)
        return live


class Job(NamedTuple):
    """A tape and all that one run of it needs."""

    tape: Tape
    tensors: list[torch.Tensor]
    numbers: tuple[float, ...]
    size: int | None
    """The length of the mapped inputs, if there are any."""
    chunk: int | None = None
    read: tuple[int, ...] = ()
    """The costly values that were computed while tracing, even if no output needs them."""
    unrolled: "Job | None" = None
    """The job as it was recorded, if its loops have been rolled since."""


def build(
    tape: Tape,
    numbers: Sequence[float | None],
    lines: Sequence[str] | None = None,
    size: int | None = None,
) -> Graph:
    """The graph of a tape, with its transforms still staged.

    The inputs are the tensors, then the known values, then each number that is `None`. If some
    are mapped, `size` is an example of their length.
    """
    length = run_time_length(size or 0)
    marked = {
        value
        for step, operands in tape.entries
        if not (isinstance(step, Staged) and step.op is MAPPED)
        for value in step.sources(operands)
    }
    known: dict[int, Any] = dict.fromkeys(tape.known)
    values: list[Any] = []
    variables: dict[int, Node] = {}
    elements: dict[int, Node] = {}
    tensors, changing, remaining = [], [], iter(numbers)
    for name, (step, operands) in enumerate(tape.entries):
        source.line = lines[name] if lines else None
        results: Sequence[Any]
        if isinstance(step, Input):
            type = step.meta.type.with_shape(step.shape or step.meta.shape)
            tensors.append(leaf(type.with_shape((length, *type.shape)) if step.mapped else type))
            results = [ELEMENT(tensors[-1], name=name) if step.mapped else tensors[-1]]
        elif isinstance(step, Number):
            if (number := next(remaining)) is None:
                changing.append(leaf(Type((), step.dtype, p.CPU)))
            results = [p.WEAK(changing[-1]) if number is None else number]
        else:
            nodes = [values[value] for value in operands]
            if isinstance(step, Staged):  # differentiate upstream of any hook on a variable
                for i, value in enumerate(step.sources(operands), step.outputs):
                    nodes[i] = (elements if step.op is MAPPED else variables)[value]
            results = step.lower(nodes, name)
            if isinstance(step, Retroactive):
                _replace(values, operands[0], results[0])
        for node in results:
            value = len(values)
            if isinstance(node, Node) and node.op is ELEMENT:
                elements[value] = node
            if value in known:
                known[value] = leaf(node.type)
                node = p.PRECOMPUTED(node, known[value])
            if value in marked:
                node = variables[value] = p.VARIABLE(node, name=value)
            values.append(node)
    source.line = None
    return Graph([*tensors, *known.values(), *changing], [values[v] for v in tape.outputs])


def _replace(values: list[Any], first: int, new: Node) -> None:
    later = [v for v in range(first, len(values)) if isinstance(values[v], Node)]
    replaced = substitute([values[v] for v in later], {values[first]: new})
    for value, node in zip(later, replaced, strict=True):
        values[value] = node
