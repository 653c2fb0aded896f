"""A stretch of a tape as a function of its own: the body of a loop, or a branch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from jetfold import _primitives as p
from jetfold._autodiff.loops.written import unrolled
from jetfold._graph import Graph, Node, Nodes, leaf, source, substitute
from jetfold._limits.enclosed import Enclosure, Treatment, enclosed
from jetfold._limits.rewrite import Limited, has_singular_points, take_limits
from jetfold._planner.search import as_written, plan
from jetfold._tracing.tape import (
    NUMBERS,
    Entry,
    Input,
    Staged,
    Step,
    Tape,
    build,
    dense,
)

Operand: TypeAlias = Node | float
Planning = Literal["best", "unchecked", "as written"]
"""The best plan may need its results checked, which only a whole program can do."""


def local(operand: Operand) -> Operand:
    """A fresh leaf like an operand. A number stays a number, whether it is constant or not."""
    if not isinstance(operand, Node):
        return operand
    return p.WEAK(leaf(operand.type)) if operand.op is p.WEAK else leaf(operand.type)


def tensors_of(operands: Sequence[Operand]) -> list[Node]:
    """The nodes among some operands, without the marker of a number."""
    return [x.args[0] if x.op is p.WEAK else x for x in operands if isinstance(x, Node)]


def untiled(step: Step) -> Step:
    """A region may itself be cut into tiles, and one tiled loop cannot hold another."""
    if not isinstance(step, Staged):
        return step
    params = tuple((name, False if name == "tiled" else value) for name, value in step.params)
    return dataclasses.replace(step, params=params)


@dataclasses.dataclass(frozen=True)
class Region:
    """Its values are numbered as a tape's are, after those of its operands."""

    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]

    def _staged(self, operands: Sequence[Operand]) -> tuple[Graph, list[Node]]:
        """Its graph, and what the inputs stand for. Each operand is `local`."""
        heads: list[Entry] = []
        numbers: list[float | None] = []
        tensors, changing = [], []
        for x in operands:
            if not isinstance(x, Node):
                heads.append((NUMBERS[float], ()))
                numbers.append(x)
            elif x.op is p.WEAK:
                heads.append((NUMBERS[float if x.inexact else int], ()))
                numbers.append(None)
                changing.append(x.args[0])
            else:
                heads.append((Input(dense(x.type)), ()))
                tensors.append(x)
        line = source.line
        staged = build(Tape((*heads, *self.entries), self.outputs), numbers)
        source.line = line
        return staged, [*tensors, *changing]

    def lower(
        self, operands: Sequence[Operand], planning: Planning, treatment: Treatment
    ) -> list[Node]:
        """The outputs, with the transforms inside carried out, and last the flag if it watches."""
        line = source.line
        (inputs, outputs), given = self._staged(operands)
        if has_singular_points(outputs):
            limited = _limits_of(Graph(inputs, outputs), treatment.later)
            outputs = limited.watched() if treatment.watches else limited.exact()
        if planning == "as written":
            outputs = unrolled(outputs)
        plans = [] if planning == "as written" else plan(Graph(inputs, outputs)).candidates
        allowed = [x.outputs for x in plans if planning == "best" or not x.checked]
        outputs = allowed[0] if allowed else as_written(outputs)
        outputs = substitute(outputs, dict(zip(inputs, given, strict=True)))
        source.line = line
        return outputs

    def enclosed(
        self,
        operands: Sequence[Operand],
        args: Nodes,
        prepare: Callable[[Treatment], Callable[[Nodes], list[Node]]],
    ) -> list[Node]:
        """The results of a loop or a branch that reads `args`, and whose body is this region.

        `prepare` lowers the region on `operands`, and gives the function from `args` to results.
        """
        staged, _ = self._staged(operands)
        if not has_singular_points(staged.outputs):
            return prepare(Treatment())(args)
        prepared = functools.cache(prepare)
        can_watch = functools.cache(lambda later: bool(_limits_of(staged, later).flags))
        return enclosed(Enclosure(lambda args, how: prepared(how)(args), can_watch), args)


def _limits_of(staged: Graph, later: int) -> Limited:
    return take_limits(staged.outputs, [x for x in staged.inputs if x.inexact and later], later)
