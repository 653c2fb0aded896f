"""References to tensors, and writes through views. The graph itself has no mutation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from jetfold import _primitives as p
from jetfold._errors import unsupported
from jetfold._graph import Node, leaf, substitute
from jetfold._tracing.signature import Signature
from jetfold._tracing.tape import Meta, Step
from jetfold._transforms.reverse import cotangents_of

if TYPE_CHECKING:
    from jetfold._tracing.trace import Trace


class Ref:
    """What a tensor currently holds. A view also knows its parent, and how to derive itself.

    Every write counts in the root's `version`, so a view can tell that it may be stale.
    """

    __slots__ = ("levels", "meta", "origin", "root", "seen", "trace", "value", "version")

    def __init__(self, trace: Trace, value: int, meta: Meta) -> None:
        self.trace, self.value, self.meta = trace, value, meta
        self.levels = trace.mapping
        self.root: Ref | None = None
        self.version = 0

    def view_of(self, parent: Ref, step: Signature, index: int, seen: int, tracked: bool) -> None:
        self.root = parent.root or parent
        self.version, self.seen = self.root.version, seen
        self.origin = (parent, step, index, tracked)


@dataclass(frozen=True)
class WriteBack(Step):
    """`(parent, new)` gives the parent after one of its views has been set to `new`."""

    view: Signature
    index: int
    line: str

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        parent, value = operands
        local = leaf(parent.type)
        node = self.view.lower([local], name)[self.index]
        if node.size == 0:
            return [parent]
        while node is not local:
            value, node = self._update(node, value), node.args[0]
        return substitute([value], {local: parent})

    def _update(self, view: Node, value: Node) -> Node:
        whole = view.args[0]
        if view.op is p.STOP:
            return p.RELABEL(value, whole, forward=False)
        if view.op is p.SLICE and view.params["step"] == 1:
            axis, start = view.params["axis"], view.params["start"]
            end = start + view.shape[axis]
            after = p.narrow(whole, axis, end, whole.shape[axis] - end)
            return p.concat([p.narrow(whole, axis, 0, start), value, after], axis)
        partial = view.op in (p.SLICE, p.DIAGONAL)
        same_bytes = view.size * view.dtype.itemsize == whole.size * whole.dtype.itemsize
        if not view.op.differentiable or not (partial or same_bytes):
            what = f"writing through the view {self.view.application.op}"
            raise unsupported(what, "Clone the view first.", self.line)
        spread = cotangents_of(view, value, [True])[0]
        assert spread is not None
        if not partial:
            return spread
        mask = cotangents_of(view, p.full(True, view.type.with_dtype(torch.bool)), [True])[0]
        assert mask is not None
        return p.where(mask, spread, whole)
