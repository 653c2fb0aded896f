"""A stretch of a tape as a function of its own: the body of a loop, or a branch."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeAlias

from jetfold import _primitives as p
from jetfold._autodiff.loops.written import unrolled
from jetfold._graph import Graph, Node, leaf, source, substitute
from jetfold._limits.rewrite import has_singular_points, take_limits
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
LATER_DERIVATIVES = 2
"""A loop's body is planned before the derivatives around the loop are known, for this many."""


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

    def lower(self, operands: Sequence[Operand], planning: Planning, later: int = 0) -> list[Node]:
        """The outputs, with the transforms inside carried out. Each operand is `local`.

        They take the limits at singular points that `later` more derivatives would need.
        """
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
        outputs = staged.outputs
        if planning == "as written":
            outputs = unrolled(outputs, with_limits=False)
        if has_singular_points(outputs):
            tracked = [x for x in staged.inputs if x.inexact and later]
            outputs = take_limits(outputs, tracked, later).outputs
        plans = [] if planning == "as written" else plan(Graph(staged.inputs, outputs)).candidates
        allowed = [x.outputs for x in plans if planning == "best" or not x.checked]
        outputs = allowed[0] if allowed else as_written(outputs)
        outputs = substitute(outputs, dict(zip(staged.inputs, [*tensors, *changing], strict=True)))
        source.line = line
        return outputs
