"""Finding the nodes that are much larger than the factors that they are made from.

With g and a of 1,000 × 128 entries, g[n, o] a[n, i] has 64 times as many entries as its factors. It
stays that inflated when it is reshaped, scaled, sliced or joined with others like it.
"""

import math

from jetfold import _primitives as p
from jetfold._graph import Kept, Node, ancestors, axes_with, divides, is_batched, typical

_WRAPPERS = {p.FROM_TILES, p.SLICE, p.CONVERT, p.DETACH, p.NO_GRAD}
"""Applied to a product or a sum, each of these can be applied to the arguments instead."""
_CARRIERS = {p.RESHAPE, p.PERMUTE, p.BROADCAST, p.CONCAT, p.SUM, p.NEG, p.ADD, p.SUB}
_PRODUCTS = {p.MUL, p.CONTRACT}
_DEEPEST = 48
"""Nodes between an inflated one and its factors. Expanding it recurses this deep."""


def is_square(node: Node) -> bool:
    return node.op is p.POW and p.value_of(node.args[1]) == 2


class Inflation:
    """The set of the inflated nodes."""

    def __init__(self) -> None:
        self._shares: dict[Node, float] = {}
        """The factors' entries, as a share of the node's."""
        self._depths: dict[Node, int] = {}
        self._unwrapped: dict[Node, Node] = {}

    def __contains__(self, node: Node) -> bool:
        if node not in self._shares:
            for x in ancestors([node], self._shares):
                if x not in self._shares:
                    self._measure(x)
        return node in self._depths

    def unwrapped(self, node: Node) -> Node:
        """An equal node, in which the wrappers at the top have moved down to the factors."""
        if node.op not in _WRAPPERS or node not in self:
            return node
        if node not in self._unwrapped:
            lowered = self._lowered(node)  # where reshapes cancel, another wrapper comes to the top
            self._unwrapped[node] = node if lowered is node else self.unwrapped(lowered)
        return self._unwrapped[node]

    def _measure(self, node: Node) -> None:
        depth = 1 + max((self._depths.get(x, 0) for x in node.args), default=0)
        self._shares[node] = self._share(node) if depth <= _DEEPEST else 1
        if self._shares[node] <= 0.5:
            self._depths[node] = depth

    def _share(self, node: Node) -> float:
        if node.op not in _PRODUCTS and not any(x in self for x in node.args):
            # A difference of near values is exact, and multiplying it out would lose that.
            return 1
        if not node.dtype.is_floating_point or not (size := typical(node.size)):
            return 1
        if node.op in _WRAPPERS:
            return self._shares[node.args[0]] if _commutes(node) else 1
        if is_square(node):
            return min(2 * self._shares[node.args[0]], 1)
        divided = node.op is p.DIV and node.args[0] in self
        if node.op in _PRODUCTS or node.op in _CARRIERS or divided:
            return min(sum(self._shares[x] * typical(x.size) for x in node.args) / size, 1)
        return 1

    def _lowered(self, wrapper: Node) -> Node:
        def wrapped(x: Node, **changed: int) -> Node:
            return self.unwrapped(wrapper.op(x, **(wrapper.params | changed)))

        inner = self.unwrapped(wrapper.args[0])
        if inner.op is p.RESHAPE:  # so that two reshapes meet
            inner = p.reshape(self.unwrapped(inner.args[0]), inner.shape)
        if inner is not wrapper.args[0]:
            return wrapped(inner)
        if inner.op in _WRAPPERS:  # it could not move down
            return wrapper
        if "axis" not in wrapper.params:
            return inner.op(*map(wrapped, inner.args), **inner.params)
        axis = wrapper.params["axis"]
        pairs = list(zip(inner.args, axes_with(inner, Kept(axis)), strict=True))
        if any(own is not None for _, own in pairs):
            args = [x if own is None else wrapped(x, axis=own) for x, own in pairs]
            return p.on_slices(inner, args, wrapper.shape)
        if wrapper.op is p.SLICE and wrapper.params["step"] == 1:
            window = axis, wrapper.params["start"], wrapper.params["count"]
            if inner.op is p.CONCAT:
                return p.concat(map(self.unwrapped, _of_parts(inner, *window)), axis)
            if inner.op is p.RESHAPE and (sliced := _before_reshape(inner, *window)) is not None:
                return p.reshape(self.unwrapped(sliced), wrapper.shape)
        return wrapper


def _commutes(wrapper: Node) -> bool:
    """Of the conversions, only one that widens rounds nothing."""
    before = wrapper.args[0]
    widens = before.dtype.itemsize < wrapper.dtype.itemsize and before.device == wrapper.device
    return wrapper.op is not p.CONVERT or widens


def _of_parts(joined: Node, axis: int, start: int, count: int) -> list[Node]:
    """The parts' slices that make up a slice along the axis of a join."""
    pieces = []
    for part in joined.args:
        first, last = max(start, 0), min(start + count, part.shape[axis])
        pieces += [p.narrow(part, axis, first, last - first)] if first < last else []
        start -= part.shape[axis]
    return pieces


def _before_reshape(node: Node, axis: int, start: int, count: int) -> Node | None:
    """The same entries of a reshape's argument, if they are a slice of that too."""
    x, whole = node.args[0], node.shape[axis]
    for own, size in enumerate(x.shape):
        aligned = size != 1 and math.prod(x.shape[:own]) == math.prod(node.shape[:axis])
        exact = not is_batched(size) and all(divides(whole, n * size) for n in (start, count))
        if aligned and exact:
            return p.narrow(x, own, start * size // whole, count * size // whole)
    return None
