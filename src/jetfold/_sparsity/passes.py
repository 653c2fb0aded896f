"""The passes of a colouring, as staged transforms."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._autodiff.staged import ELEMENT, MAPPED, PULL, PUSH
from jetfold._graph import Node, Nodes, Primitive


class Seeds(NamedTuple):
    colours: Node
    """Of each entry of the variables, for forward passes; or of the outputs, for reverse ones."""
    passes: int


def compressed(outputs: Nodes, variables: Nodes, columns: Seeds, rows: Seeds, tiled: bool) -> Node:
    """The results of all passes, as one vector in which `Colouring.sources` finds the entries."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in (*outputs, *variables)))
    like = p.scalar(0, dtype, variables[0].device)

    def run(seeds: Seeds, seeded: Nodes, transform: Primitive) -> Node:
        name = (transform.name, variables[0].params["name"])
        colour = ELEMENT(p.iota(seeds.passes, like.device), name=name)
        vectors = _split(p.eq(seeds.colours, p.like(colour, seeds.colours)), seeded)
        results = transform(*outputs, *variables, *vectors, count=len(outputs)).unpack()
        flat = p.concat([p.like(p.reshape(y, (y.size,)), like) for y in results])
        stack = MAPPED(flat, colour, count=1, size=seeds.passes, tiled=tiled)[0]
        return p.reshape(stack, (stack.size,))

    sides = [(columns, variables, PUSH), (rows, outputs, PULL)]
    results = [run(*side) for side in sides if side[0].passes]
    return p.concat(results) if results else p.zeros(like.type.with_shape((0,)))


def _split(flat: Node, shapes: Sequence[Node]) -> list[Node]:
    pieces, start = [], 0
    for x in shapes:
        pieces.append(p.like(p.reshape(p.narrow(flat, 0, start, x.size), x.shape), x))
        start += x.size
    return pieces
