"""Work that only some samples do: a mapped branch, and a loop that stops for each sample.

All samples run it, and `where` picks the results. That alone would let the others' infinities into
a gradient, as 0 · ∞, and their indices or matrices could make a kernel raise. So those samples'
arguments are replaced on the way in too, and the `where` that replaces them stops their cotangents.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from jetfold import _primitives as p
from jetfold._autodiff.loops.body import Body, pick
from jetfold._autodiff.loops.repeat import UNTILS, until
from jetfold._autodiff.opaque import Flags
from jetfold._graph import Node, Nodes, Type, between, leaf, rebuild, rewrite, substitute
from jetfold._limits.enclosed import Treatment
from jetfold._tracing.loops.regions import Operand, Region, local, tensors_of
from jetfold._tracing.tape import Step


@dataclasses.dataclass(frozen=True)
class Captured:
    """A region, and what the tracer knows of its operands."""

    region: Region
    varies: Flags
    """Whether a derivative may be taken by it."""
    own: Flags
    """Whether each sample has its own, so that replacing it for some of them costs little."""

    def lower(self, taken: Node, given: Sequence[Operand], treatment: Treatment) -> list[Node]:
        """The region's outputs where `taken` is true, and something harmless elsewhere."""
        outputs = self.region.lower(given, "unchecked", treatment)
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
        given = list(map(local, operands[1:]))
        prepare = functools.partial(self._prepare, tensors_of(operands)[0].type, given)
        return self.branch.region.enclosed(given, tensors_of(operands), prepare)

    def _prepare(
        self, mask: Type, given: Sequence[Operand], treatment: Treatment
    ) -> Callable[[Nodes], list[Node]]:
        running, leaves = leaf(mask), tensors_of(given)
        if self.is_inline:  # the rewrites of the whole graph will see its singular points
            outputs = self.branch.lower(running, given, treatment._replace(later=0))
            inputs = [running, *leaves]
            return lambda args: substitute(outputs, dict(zip(inputs, args, strict=True)))
        outputs = self.branch.lower(running, given, treatment)
        state, zeros = [leaf(y.type) for y in outputs], [p.zeros(y.type) for y in outputs]
        following = [p.zeros(mask), *_updated(running, outputs, state)]
        body = Body([running, *state], [], leaves, following)
        return lambda args: until(body, [args[0], *zeros, *args[1:]])[1:]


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
        given = list(map(local, operands[1:]))
        prepare = functools.partial(self._prepare, tensors_of(operands)[0].type, given)
        return self.step.region.enclosed(given, tensors_of(operands), prepare)

    def _prepare(
        self, mask: Type, given: Sequence[Operand], treatment: Treatment
    ) -> Callable[[Nodes], list[Node]]:
        running, leaves = leaf(mask), tensors_of(given)
        outputs = self.step.lower(running, given, treatment)
        state, flags = leaves[: self.carries], [outputs.pop()] if treatment.watches else []
        going, conditions = outputs.pop(), outputs[self.carries :]
        held, met = [leaf(x.type) for x in conditions], [leaf(x.type) for x in flags]
        new = [*outputs[: self.carries], *map(p.AND, held, conditions), *map(p.OR, met, flags)]
        carries = [*state, *held, *met]
        following = [running & p.like(going, running), *_updated(running, new, carries)]
        body = Body([running, *carries], [], leaves[self.carries :], following)
        first = [*(p.full(True, x.type) for x in held), *(p.zeros(x.type) for x in met)]
        count = 1 + self.carries
        return lambda args: until(body, [*args[:count], *first, *args[count:]])[1:]
