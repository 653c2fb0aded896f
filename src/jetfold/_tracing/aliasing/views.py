"""Writes through views. The graph itself has no mutation."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._autodiff.reverse import cotangents_of, pull
from jetfold._errors import unsupported
from jetfold._graph import Node, leaf, substitute
from jetfold._lowerings.movement.windows import UNFOLD
from jetfold._lowerings.pointwise.conversions import BITCAST
from jetfold._tracing.signature import Signature
from jetfold._tracing.tape import Meta, Sizes, Step

_MOST_PARTS = 32


def overlaps(meta: Meta) -> bool:
    """Whether two entries may be the same memory."""
    span = 1
    for step, size in sorted(zip(meta.strides, meta.shape, strict=True)):
        if size > 1 and step < span:
            return True
        span += (size - 1) * step
    return False


@dataclass(frozen=True)
class WriteBack(Step):
    """`(parent, new, *place)` gives the parent after one of its views has been set to `new`."""

    view: Signature
    index: int
    line: str
    """The user's line, only if some of the view's results overlap."""

    @property
    def family(self) -> Hashable:
        refused = self.line and overlaps(self.view.metas[self.index])
        return self.view.family, self.index, self.line, refused

    @property
    def sizes(self) -> Sizes:
        return self.view.sizes

    def resized(self, sizes: Iterator[int]) -> Step:
        return replace(self, view=self.view.resized(sizes))

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        parent, value, *place = operands
        local = leaf(parent.type)
        node = self.view.lower([local, *place], name)[self.index]
        if node.size == 0:
            return [parent]
        if overlaps(self.view.metas[self.index]):
            raise self._refusal()
        if node.dtype != parent.dtype and node.op is not BITCAST:
            # Complex numbers and pairs of reals: the map is orthogonal, so its transpose undoes it.
            new = leaf(node.type)
            (whole,) = pull([node], [new], [local])
            assert whole is not None
            return substitute([whole], {new: value})
        while node is not local:
            (whole,) = substitute(node.args[:1], {local: parent})
            value, node = self._update(node, whole, value), node.args[0]
        return substitute([value], {local: parent})

    def _refusal(self) -> Exception:
        what = f"writing through the view {self.view.application.op}, whose entries overlap,"
        return unsupported(what, "Clone the view first, or index the tensor itself.", self.line)

    def _update(self, view: Node, whole: Node, value: Node) -> Node:
        """`whole` is what the view's first argument stands for."""
        if view.op is BITCAST:
            value = BITCAST(value, dtype=whole.dtype)
        if view.op in (p.DETACH, BITCAST):
            return p.UNTRACKED_WRITE(value, whole, forward=False)
        if view.op is p.SLICE and view.params["step"] == 1:
            return _spliced(whole, value, view.params["axis"], view.params["start"])
        partial = view.op in (p.SLICE, p.DIAGONAL, p.TAKE, UNFOLD)
        if not view.op.differentiable or not (partial or view.size == whole.size):
            raise self._refusal()
        wanted = [arg is view.args[0] for arg in view.args]
        spread = cotangents_of(view, value, wanted)[0]
        assert spread is not None
        if not partial:
            return spread
        mask = cotangents_of(view, p.full(True, view.type.with_dtype(torch.bool)), wanted)[0]
        assert mask is not None
        return p.where(mask, spread, whole)


def _spliced(whole: Node, value: Node, axis: int, start: int) -> Node:
    """A loop that fills a buffer row by row joins the rows in groups, and not once for each."""
    end, offset = start + value.shape[axis], 0
    joined = whole.op is p.CONCAT and whole.params["axis"] == axis
    before, after = [], []
    for part in whole.args if joined else [whole]:
        size = part.shape[axis]
        if offset < start:
            before.append(p.narrow(part, axis, 0, min(size, start - offset)))
        if offset + size > end:
            skipped = max(end - offset, 0)
            after.append(p.narrow(part, axis, skipped, size - skipped))
        offset += size
    before, after = ([p.concat(x, axis)] if len(x) > _MOST_PARTS else x for x in (before, after))
    return p.concat([*before, value, *after], axis)
