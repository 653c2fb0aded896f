"""The steps that stand on a tape in place of a Python loop."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from jetfold import _primitives as p
from jetfold._autodiff.loops.body import Body, split
from jetfold._autodiff.loops.repeat import Steps, repeat
from jetfold._autodiff.loops.scan import scan
from jetfold._graph import Node, Nodes, leaf
from jetfold._limits.enclosed import Treatment
from jetfold._tracing.loops.regions import (
    Operand,
    Planning,
    Region,
    local,
    tensors_of,
)
from jetfold._tracing.tape import Step


@dataclasses.dataclass(frozen=True)
class Loop(Step):
    """`(*first, *stacks, *shared)` gives the last carries and other last values, then stacks.

    The region takes `(*carries, *slices, *shared)`, and gives one step's part of those results.
    """

    region: Region
    carries: int
    numeric: tuple[bool, ...]
    """For each stack, whether it holds Python numbers, which promote as numbers do."""
    finals: int
    count: int = dataclasses.field()
    length: int | None = None
    """If `None`, it is a number after the other operands, and so may become a program's input."""

    def lower(self, operands: Sequence[Operand], name: int) -> Sequence[Node]:
        *operands, length = (*operands, self.length) if self.length else operands
        first, stacks, shared = split(operands, self.carries, len(self.numeric))
        rows = list(map(_row_like, tensors_of(stacks), self.numeric))
        given = [*map(local, first), *rows, *map(local, shared)]
        args = tensors_of([*first, *stacks, *shared, length])
        return self.region.enclosed(given, args, functools.partial(self._prepare, given, length))

    def _body(
        self,
        given: Sequence[Operand],
        planning: Planning,
        treatment: Treatment,
        written: Callable[[bool], Body] | None = None,
    ) -> Body:
        carries, slices, others = map(tensors_of, split(given, self.carries, len(self.numeric)))
        outputs = self.region.lower(given, planning, treatment)
        finals, rows, flags = split(outputs, self.finals, self.count - self.finals)
        # A value that is read only after the last step is a carry that no step reads.
        lasts, met = ([leaf(y.type) for y in ys] for ys in (finals[self.carries :], flags))
        finals += [before | flag for before, flag in zip(met, flags, strict=True)]
        return Body([*carries, *lasts, *met], slices, others, finals, rows, written=written)

    def _prepare(
        self, given: Sequence[Operand], length: Operand, treatment: Treatment
    ) -> Callable[[Nodes], list[Node]]:
        @functools.cache
        def written(with_limits: bool) -> Body:
            own = treatment if with_limits else treatment._replace(later=0)
            return self._body(given, "as written", own)

        body = self._body(given, "best", treatment, written)

        def results(args: Nodes) -> list[Node]:
            zeros = [p.zeros(x.type) for x in body.carries[self.carries :]]
            args = [*args[: self.carries], *zeros, *args[self.carries :]]
            if isinstance(length, Node):
                return repeat(Steps(body), args[-1], args[:-1])
            assert isinstance(length, int)
            found = scan(body, args, length)
            return [*found.finals[: self.finals], *found.stacks, *found.finals[self.finals :]]

        return results


def _row_like(stack: Node, numeric: bool) -> Node:
    row = leaf(stack.type.with_shape(stack.shape[1:]))
    return p.WEAK(row) if numeric else row


@dataclasses.dataclass(frozen=True)
class Row(Step):
    """What one step of a loop has added to a stack."""

    index: int

    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        return [p.select(operands[0], 0, self.index)]


class _Stack(Step):
    """What the steps of a loop read, one after another."""

    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        return [_stack(operands)]


class _NumberStack(Step):
    """A Python number for each step of a loop."""

    def lower(self, operands: Sequence[Operand], name: int) -> Sequence[Node]:
        changing = tensors_of(operands)
        is_real = changing[0].inexact if changing else isinstance(operands[0], float)
        dtype = torch.float64 if is_real else torch.int64
        if not changing:
            return [p.table([x for x in operands if not isinstance(x, Node)], dtype, p.CPU)]
        nodes = [x.args[0] if isinstance(x, Node) else p.scalar(x, dtype, p.CPU) for x in operands]
        return [p.stack(nodes)]


STACK, NUMBER_STACK = _Stack(), _NumberStack()


def _stack(nodes: Nodes) -> Node:
    """Windows of one tensor are read from that tensor, however each has been rearranged."""
    one, size = nodes[0], len(nodes)
    if all(x is one for x in nodes):
        return p.broadcast(one, (size, *one.shape))
    if any(x.op is not one.op or x.type != one.type for x in nodes):
        return p.stack(nodes)
    if one.op in (p.RESHAPE, p.PERMUTE) and one.op.batch is not None:
        if all(x.params == one.params and x.args[0].type == one.args[0].type for x in nodes):
            rearranged: Node = one.op.batch(one, [_stack([x.args[0] for x in nodes])], [True], size)
            return rearranged
    elif one.op is p.SLICE and all(x.args == one.args for x in nodes):
        axis, count, step = (one.params[name] for name in ("axis", "count", "step"))
        if all((x.params["axis"], x.params["step"]) == (axis, step) for x in nodes):
            places = [x.params["start"] + k * step for x in nodes for k in range(count)]
            shape = (*one.shape[:axis], size, *one.shape[axis:])
            return p.move(p.reshape(_entries(one.args[0], axis, places), shape), axis, 0)
    return p.stack(nodes)


def _entries(x: Node, axis: int, places: list[int]) -> Node:
    stride = places[1] - places[0]
    if not stride or places != list(range(places[0], places[-1] + stride, stride)):
        return p.take(x, p.table(places, torch.int64, x.device), axis)
    window = p.narrow(x, axis, min(places), len(places), abs(stride))
    return window if stride > 0 else p.flip(window, [axis])
