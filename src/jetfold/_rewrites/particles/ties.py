"""A stack of tangents in which each entry moves with one particle only.

For P particles of k coordinates, a stack has P k lanes, and lane (i, a) is coordinate a of particle
i. A feature of particle j has zeros in all but k of them:

    stack[(i, a), j, f] = data[a, j, f] if i == owner[j], and otherwise 0

That is a `Term`. The offsets x[i] - x[j] of all pairs are a sum of two, which are owned along the
first axis and along the second. Work on a term's data costs P times less than on the stack.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node, Shape


class Term(NamedTuple):
    """Both nodes have the stack's axes, and broadcast along all but that of the lanes."""

    data: Node
    owner: Node
    """Of int64, with size 1 along the lanes."""

    @property
    def varying(self) -> list[int]:
        """The axes along which the owner changes."""
        return [axis for axis, size in enumerate(self.owner.shape) if size != 1]


class Tied(NamedTuple):
    """A sum of terms with different owners."""

    terms: tuple[Term, ...]
    lanes: int
    """The axis."""
    particles: int
    width: int
    """The coordinates of one particle."""

    def holding(self, terms: Iterable[Term], lanes: int | None = None) -> "Tied":
        sums: dict[Node, Node] = {}
        for data, owner in terms:
            sums[owner] = sums[owner] + data if owner in sums else data
        merged = tuple(Term(data, owner) for owner, data in sums.items())
        return self._replace(terms=merged, lanes=self.lanes if lanes is None else lanes)

    def aligned(self, rank: int) -> "Tied":
        terms = [Term(p.align(data, rank), p.align(owner, rank)) for data, owner in self.terms]
        return self.holding(terms, self.lanes + rank - self.terms[0].data.ndim)

    def is_like(self, other: "Tied") -> bool:
        return self[1:] == other[1:]

    def small(self, shape: Shape) -> Shape:
        """The shape of a term's data, for that of the stack."""
        return p.resized(shape, self.lanes, self.width)

    def _split(self, x: Node) -> Node:
        """A stack, with an axis for the particles before one for their coordinates."""
        sizes = (1, 1) if x.shape[self.lanes] == 1 else (self.particles, self.width)
        return p.reshape(x, (*x.shape[: self.lanes], *sizes, *x.shape[self.lanes + 1 :]))

    def _merged(self, x: Node) -> Node:
        before, after = x.shape[: self.lanes], x.shape[self.lanes + 2 :]
        return p.reshape(x, (*before, self.particles * self.width, *after))

    def dense(self, shape: Shape, plus: Node | None = None) -> Node:
        """The stack itself, or its sum with an ordinary one."""
        total = None if plus is None else self._split(p.align(plus, len(shape)))
        for data, owner in self.terms:
            every = p.iota(self.particles, owner.device)
            every = p.reshape(every, p.resized((1,) * (owner.ndim + 1), self.lanes, self.particles))
            mask = p.like(p.eq(every, p.unsqueeze(owner, self.lanes)), data)
            term = mask * p.unsqueeze(data, self.lanes)
            total = term if total is None else total + term
        assert total is not None
        return p.broadcast(self._merged(total), shape)

    def at_owners(self, stack: Node, owner: Node) -> Node:
        """An ordinary stack's lanes of each entry's owner."""
        split, index = self._split(stack), p.unsqueeze(owner, self.lanes)
        shape = p.broadcast_shapes(split.shape, index.shape)
        return p.squeeze(p.gather(p.broadcast(split, shape), index, self.lanes), self.lanes)

    def spread(self, x: Node, axis: int) -> Node:
        """The ordinary stack of data whose entries along `axis` belong to each particle in turn."""
        return self._merged(
            p.swap(p.unsqueeze(x, self.lanes), self.lanes, axis + (axis >= self.lanes))
        )

    def summed(self, shape: Shape, axes: Sequence[int]) -> "Tied | Node":
        """The sum over some axes, which keep a size of 1. A sum over owners fills their lanes."""
        kept, dense = [], []
        for term in self.terms:
            data = p.broadcast(term.data, self.small(shape))
            crossed = [axis for axis in term.varying if axis in axes]
            if self.lanes in axes or not crossed:
                total = p.sum_(data, axes, keep=True)
                if self.lanes in axes:
                    dense.append(total)
                else:
                    kept.append(Term(total, term.owner))
                continue
            data, axis = p.sum_(data, set(axes) - set(crossed), keep=True), crossed[0]
            stack = self.spread(_by_owner(data, term, axis, self.particles), axis)
            dense.append(p.sum_(stack, crossed[1:], keep=True))
        rest = p.add_all(dense)
        if rest is None:
            return self.holding(kept)
        return self.holding(kept).dense(rest.shape, rest) if kept else rest


def _by_owner(data: Node, term: Term, axis: int, particles: int) -> Node:
    """The sums of the entries along an axis that each particle owns."""
    if term.varying != [axis]:
        return p.scatter_add(data, term.owner, axis, particles)
    owners = p.reshape(term.owner, (term.owner.size,))
    if owners.op is p.IOTA:
        return data
    if owners.op is p.SLICE and owners.args[0].op is p.IOTA:
        return p.embed(data, axis, owners.params["start"], particles, owners.params["step"])
    return p.take_add(data, owners, axis, particles)
