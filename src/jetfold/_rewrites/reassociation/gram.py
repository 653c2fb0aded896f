"""The inner products of the rows of two Jacobians, from their factors.

A layer's block of the Jacobian has the row Σₛ g[n, s] ⊗ a[n, s] for the point n. A plain network
has one lane s, and a PDE's residual has one for each vector that passes through the layer. With S
lanes and a layer of i × o weights, an entry of J Jᵀ takes i o multiplications from the formed rows
and S² (i + o) from the factors. So a narrow layer is formed, and joins the biases as plain columns.
One node takes all the layers, so that the result is written once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.fused import fused
from jetfold._graph import Node, Type, axis_rules, typical
from jetfold._kernels import gram as kernels
from jetfold._rewrites.reassociation.expansion import Factor, Group, Labels, Term
from jetfold._targets import target_of

Block = tuple[Node, ...]
"""Factors or formed rows, with the axes that the kernel takes."""
Pair = tuple[Block, Block]

_FEWEST_TO_HALVE = 64
"""With fewer rows, one tile covers both triangles."""


def _kernel(*args: Tensor, symmetric: bool) -> Tensor:
    tile = target_of(args[0].device).tiles.typical_value // 4  # as entries of float32
    return kernels.gram(args, symmetric, tile)


def _infer(*args: Node, symmetric: bool) -> Type:
    return args[0].type.with_shape(kernels.result_shape(args, symmetric))


def _definition(*args: Node, symmetric: bool) -> Node:
    """Only the kernel guards against lanes that cancel, so derivatives form blocks of several."""

    def product(left: Block, right: Block) -> Node:
        if len(left) == 1:
            return p.contract(left[0], "brk", right[0], "bmk", "brm")
        sides = [[(left[0], "brcso"), (left[1], "brsi")], [(right[0], "bmdto"), (right[1], "bmti")]]
        if left[1].shape[2] * right[1].shape[2] != 1:
            sides = [
                [(p.einsum(x, out), out)] for x, out in zip(sides, ("brcoi", "bmdoi"), strict=True)
            ]
        result = p.einsum([*sides[0], *sides[1]], "brcmd")
        return p.reshape(result, (left[0].shape[0], kernels.rows(left), kernels.rows(right)))

    first, *rest = map(product, *kernels.sides(args, symmetric))
    return sum(rest, first)


def _products(node: Node) -> Iterator[tuple[int, int]]:
    """For each product of the kernel, its number of entries and the length of their sums."""
    for left, right in zip(*kernels.sides(node.args, node.params["symmetric"]), strict=True):
        for x, y in zip(left, right, strict=True):
            yield math.prod(x.shape[:-1]) * math.prod(y.shape[1:-1]), x.shape[-1]


def _triangles(node: Node) -> int:
    return 1 if node.params["symmetric"] and typical(node.shape[1]) >= _FEWEST_TO_HALVE else 2


def _flops(node: Node) -> int:
    return _triangles(node) * sum(entries * length for entries, length in _products(node))


GRAM = fused(
    "gram",
    _kernel,
    _definition,
    infer=_infer,
    flops=_flops,
    axes=axis_rules.first(1),
    singular=False,
)


def gram(pairs: Sequence[Pair]) -> Node:
    """The inner products (batch, left row, right row), summed over pairs of blocks."""
    merged = [pair for pair in pairs if len(pair[0]) == 2]
    if formed := [(x[0], y[0]) for x, y in pairs if len(x) == 1]:
        x, y = (p.concat(side, 2) for side in zip(*formed, strict=True))
        merged.append(((x,), (y,)))
    left, right = ([x for pair in merged for x in pair[side]] for side in (0, 1))
    if left == right:
        return GRAM(*left, symmetric=True)
    return GRAM(*left, *right, symmetric=False)


def hidden_cost(node: Node) -> float:
    """The time of the kernel's entrywise passes, which its arithmetic and operands do not show."""
    if node.op is not GRAM:
        return 0
    entries = _triangles(node) * sum(typical(count) for count, _ in _products(node))
    calls = 0
    for x in node.args:
        if x.ndim > 3:  # making the lanes orthogonal
            entries += 2 * typical(x.size * x.shape[-2])
            calls += 4 * typical(x.shape[-2])
    costs = target_of(node.device).costs
    return costs.per_entry * entries + costs.per_call * calls


class Roles(NamedTuple):
    """The labels of a product of two operands, by the part that they play."""

    batch: Group
    rows: tuple[Group, Group]
    summed: Group


def formed_pair(labels: Labels, sums: Sequence[list[Term]], roles: Roles) -> Pair:
    x, y = (
        labels.total(terms, [roles.batch, rows, roles.summed])
        for terms, rows in zip(sums, roles.rows, strict=True)
    )
    return (x,), (y,)


def factored_pairs(
    labels: Labels, sums: Sequence[list[Term]], roles: Roles
) -> Iterator[tuple[Pair, Group]]:
    """The ways to share the summed labels between g and a, each with those that both factors need.

    The latter come last in the pair's batch, and remain to be summed.
    """
    held = [set(labels.finest(x.axes)) for terms in sums for term in terms for x in term]

    def apart_from(others: Sequence[int]) -> Group:
        beside = {label for own in held if not own.isdisjoint(others) for label in own}
        return tuple(label for label in roles.summed if label not in beside)

    splits = {(o, apart_from(o)) for label in roles.summed if (o := apart_from([label]))}
    for o, i in sorted(splits):
        shared = tuple(label for label in roles.summed if label not in o + i)
        left, right = (
            _factored(labels, terms, roles.batch + shared, rows, o, i)
            for terms, rows in zip(sums, roles.rows, strict=True)
        )
        yield (left, right), shared


def _factored(
    labels: Labels, terms: list[Term], batch: Group, rows: Group, o: Group, i: Group
) -> Block:
    """Each term gives some of the lanes."""

    def held(factors: Sequence[Factor]) -> Group:
        return labels.finest(group for x in factors for group in x.axes)

    halves = []
    for term in terms:
        of_a = tuple(x for x in term if not set(held([x])).isdisjoint(i))
        halves.append((tuple(x for x in term if x not in of_a), of_a))
    in_a = {label for _, of_a in halves for label in held(of_a)}
    c = tuple(itertools.takewhile(lambda label: label not in in_a, reversed(rows)))[::-1]
    r = rows[: len(rows) - len(c)]
    gs, inputs = [], []
    for of_g, of_a in halves:
        lanes = tuple(
            x for x in dict.fromkeys(held(of_g)) if x in held(of_a) and x not in batch + r
        )
        gs.append(labels.product(of_g, [batch, r, c, lanes, o]))
        inputs.append(labels.product(of_a, [batch, r, lanes, i]))
    return p.concat(gs, 3), p.concat(inputs, 2)
