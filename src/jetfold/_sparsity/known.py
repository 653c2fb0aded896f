"""The indices and masks on which a pattern may rest. Floating-point inputs never count."""

from collections.abc import Mapping

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import LEAF, Node, ancestors

_LARGEST = 1 << 28


class Known:
    """The values of nodes that follow exactly from constants and from integer or boolean inputs."""

    def __init__(self, given: Mapping[Node, Tensor]) -> None:
        self._given = given
        self._values: dict[Node, Tensor | None] = {}
        self._can_know: dict[Node, bool] = {}
        self.read: dict[Node, None] = {}
        """The inputs that a pattern rests on."""

    def peek(self, node: Node) -> Tensor | None:
        """The value, on the CPU. Whoever draws a conclusion from it must call `rely_on`."""
        for x in ancestors([node], self._can_know):
            if x not in self._can_know:
                self._can_know[x] = self._is_plain(x) and all(self._can_know[a] for a in x.args)
        if not self._can_know[node]:
            return None
        for x in ancestors([node], self._values):
            if x not in self._values:
                self._values[x] = self._value(x)
        value = self._values[node]
        return None if value is None else value.cpu()

    def rely_on(self, node: Node) -> None:
        self.read.update((x, None) for x in ancestors([node]) if x.op is LEAF)

    def _is_plain(self, x: Node) -> bool:
        if x.op is LEAF:
            return x in self._given and not x.inexact and x.device.type != "meta"
        runs = x.op in p.MARKERS or (x.op.kernel is not None and x.op.pure and x.op is not p.SIZE)
        sized = all(isinstance(size, int) and type(size) is int for size in x.shape)
        return runs and sized and x.size <= _LARGEST and x.device.type != "meta"

    def _value(self, x: Node) -> Tensor | None:
        if x.op is LEAF:
            return self._given[x].detach()
        args = [self._values[arg] for arg in x.args]
        if any(arg is None for arg in args):
            return None
        if x.op.kernel is None:
            return args[0]
        try:
            value: Tensor = x.op.kernel(*args, **x.params)
        except (RuntimeError, IndexError):  # the program itself will report a bad index
            return None
        # Compiled code may round otherwise, and a comparison could then come out the other way.
        parts = value if x.parts else [value]
        exact = all(not y.is_complex() and _is_whole(y) for y in parts)
        return value if exact else None


def _is_whole(x: Tensor) -> bool:
    return not x.is_floating_point() or torch.equal(x, x.round())
