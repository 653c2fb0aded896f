"""Work that only some samples do: a mapped branch, and a loop that stops for each sample.

All samples run it, and `where` picks the results. That alone would let the others' infinities into
a gradient, as 0 · ∞, and their indices or matrices could make a kernel raise. So those samples'
arguments are replaced on the way in too, and the `where` that replaces them stops their cotangents.
"""

import dataclasses
from collections.abc import Sequence

import torch

from jetfold import _primitives as p
from jetfold._autodiff.loops.body import Body, pick
from jetfold._autodiff.loops.repeat import UNTILS, until
from jetfold._autodiff.opaque import Flags
from jetfold._graph import Node, Nodes, between, leaf, rebuild, rewrite, substitute
from jetfold._tracing.loops.regions import LATER_DERIVATIVES, Operand, Region, local, tensors_of
from jetfold._tracing.tape import Step


@dataclasses.dataclass(frozen=True)
class Captured:
    """A region, and what the tracer knows of its operands."""

    region: Region
    varies: Flags
    """Whether a derivative may be taken by it."""
    own: Flags
    """Whether each sample has its own, so that replacing it for some of them costs little."""

    def lower(self, taken: Node, given: Sequence[Operand], later: int) -> list[Node]:
        """The region's outputs where `taken` is true, and something harmless elsewhere."""
        outputs = self.region.lower(given, "unchecked", later)
        varying, own = (set(tensors_of(pick(given, flags))) for flags in (self.varies, self.own))
        shared = set(tensors_of(given)) - own
        own.update(between(own, outputs))
        for node in between(shared, outputs):  # such as a weight, transposed
            if (node.op.view or node.op is p.CONVERT) and shared.issuperset(node.args):
                shared.add(node)

        def only_taken(x: Node, otherwise: int) -> Node:
            return p.where(p.convert(taken, torch.bool, x.device), x, otherwise)

        def rule(node: Node, args: list[Node]) -> Node | None:
            op, pairs = node.op, list(zip(node.args, args, strict=True))
            if node in varying and node.inexact:
                return only_taken(node, 1)
            if op in UNTILS.values():  # on the wrong numbers it might never stop
                return op(args[0] & p.like(taken, args[0]), *args[1:], **node.params)
            if op.barrier or op.view or node not in own:
                return None
            if op.linear and not node.parts and not shared.isdisjoint(node.args):
                # Replacing a weight would give each sample a copy. Its gradient is a product of
                # the other factor and the cotangent, so it is enough that both of those are zero.
                factors = [old if old in shared else only_taken(new, 0) for old, new in pairs]
                return only_taken(rebuild(node, factors), 0)
            if op.elementwise:  # an integer may be a divisor
                divides = len(args) == 2 and _is_integer(node) and args[1].op is not p.SCALAR
                return rebuild(node, [args[0], only_taken(args[1], 1)]) if divides else None
            factorises = (op.flops is not None or not op.fusible) and not op.linear
            safe = [
                only_taken(new, int(old.inexact))
                if old in own and (_is_integer(old) or (factorises and old.inexact))
                else new
                for old, new in pairs
            ]
            rebuilt: Node = rebuild(node, safe)
            return rebuilt

        return rewrite(outputs, rule)


def _is_integer(x: Node) -> bool:
    return not x.inexact and x.dtype is not torch.bool


@dataclasses.dataclass(frozen=True)
class Masked(Step):
    """`(taken, *captured)` gives a branch's results, which count only where it is taken."""

    branch: Captured
    count: int = dataclasses.field()
    is_inline: bool = True
    """Otherwise the branch runs only if it is taken, as a loop of one step or of none."""

    def lower(self, operands: Sequence[Operand], name: int) -> Sequence[Node]:
        (taken,), given = tensors_of(operands[:1]), list(map(local, operands[1:]))
        running, leaves, args = leaf(taken.type), tensors_of(given), tensors_of(operands[1:])
        outputs = self.branch.lower(running, given, 0 if self.is_inline else LATER_DERIVATIVES)
        if self.is_inline:
            return substitute(outputs, dict(zip([running, *leaves], [taken, *args], strict=True)))
        state = [leaf(y.type) for y in outputs]
        following = [p.zeros(taken.type), *_updated(running, outputs, state)]
        body = Body([running, *state], [], leaves, following)
        return until(body, [taken, *(p.zeros(y.type) for y in outputs), *args])[1:]


class _Excused(Step):
    """`(condition, taken)`: a check in a branch holds wherever the branch is not taken."""

    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        condition, taken = operands
        return [condition | ~p.like(taken, condition)]


EXCUSED = _Excused()


def _updated(running: Node, new: Nodes, old: Nodes) -> list[Node]:
    pairs = zip(new, old, strict=True)
    return [p.where(p.convert(running, torch.bool, a.device), a, b) for a, b in pairs]


@dataclasses.dataclass(frozen=True)
class Until(Step):
    """`(running, *first, *captured)` gives the last state, and then whether each check has held.

    The region takes the state and what it has captured. It gives the next state, the conditions
    that it checks, and whether to go on.
    """

    step: Captured
    carries: int
    count: int = dataclasses.field()

    def lower(self, operands: Sequence[Operand], name: int) -> Sequence[Node]:
        (first,), given = tensors_of(operands[:1]), list(map(local, operands[1:]))
        running, leaves, args = leaf(first.type), tensors_of(given), tensors_of(operands[1:])
        *outputs, going = self.step.lower(running, given, LATER_DERIVATIVES)
        state, conditions = leaves[: self.carries], outputs[self.carries :]
        held = [leaf(x.type) for x in conditions]
        new = [*outputs[: self.carries], *(a & b for a, b in zip(held, conditions, strict=True))]
        following = [running & p.like(going, running), *_updated(running, new, [*state, *held])]
        body = Body([running, *state, *held], [], leaves[self.carries :], following)
        passed = [p.full(True, x.type) for x in held]
        return until(body, [first, *args[: self.carries], *passed, *args[self.carries :]])[1:]
