"""Colouring as a plan for dense results: a few passes, whose entries are written among zeros."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.staged import JACOBIAN, STAGED
from jetfold._graph import Node, Nodes, Primitive, Type, ancestors, rewrite
from jetfold._sparsity import analysis, colouring
from jetfold._sparsity.colouring import Colouring
from jetfold._sparsity.passes import Seeds, compressed
from jetfold._sparsity.sets import Integers, Sets

_FEWEST_PASSES = 24
"""A Jacobian that takes fewer passes than this as it is has too little to gain."""
_CHEAP = 1e7
"""Nor has a program that costs less than this."""
_COST_OF_AN_ENTRY = 1000
"""Forming one entry of a pattern takes as long as this many operations of a matrix product."""
_LEAST_BUDGET, _MOST_ENTRIES = 1 << 21, 1 << 25


class Packed(bytes):
    """The contents of an array, as a node's parameter."""

    def __repr__(self) -> str:
        return f"<{len(self)} bytes, {hashlib.sha256(self).hexdigest()}>"


INDICES = Primitive(
    "indices",
    lambda data, device: Type((len(data) // 8,), torch.int64, device),
    lambda data, device: torch.tensor(np.frombuffer(data, np.int64), device=device),
)
"""A constant vector that is too long for `TABLE`."""


class Coloured(NamedTuple):
    outputs: list[Node]
    """Still staged."""
    description: str
    assumed: list[Node]
    checked: bool
    """It departs from the mode as written across a singular operation."""


def colour_jacobians(outputs: Nodes, given: Mapping[Node, Tensor], cost: float) -> Coloured | None:
    """The graph with its sparse Jacobians coloured, if it has any.

    `cost` is that of the best plan without. The analysis takes at most about as long as its run.
    """
    if cost < _CHEAP:
        return None
    nodes = ancestors(outputs)
    staged = [x for x in nodes if x.op in STAGED]
    inner = set(ancestors(y for x in staged for y in x.args[: x.params["count"]]))
    jacobians = [x for x in staged if x.op is JACOBIAN and _may_gain(x)]
    found: dict[Node, Colouring] = {}
    assumed, checked = dict[Node, None](), False
    for node in jacobians:
        ys, xs = _split(node, node.args)
        height, width = _size(ys), _size(xs)
        budget = max(int(cost / _COST_OF_AN_ENTRY), _LEAST_BUDGET) // len(jacobians)
        try:
            limit = min(budget, _MOST_ENTRIES)
            pattern = analysis.find_pattern(ys, xs, given, limit, budget)
        except analysis.TooDense:
            continue
        if 2 * len(pattern.matrix.members) > height * width:
            continue
        chosen, departs = choose(pattern.matrix, ys, xs, node.params["forward"])
        if 3 * chosen.count <= 2 * min(height, width):
            found[node], checked = chosen, checked or departs
            assumed.update(dict.fromkeys(pattern.assumed))

    def rule(node: Node, args: Nodes) -> list[Node] | None:
        # Only the outermost mapped axis can be cut into tiles.
        return _dense(node, args, found[node], node not in inner) if node in found else None

    if not found:
        return None
    description = "; ".join(map(describe, found.values()))
    return Coloured(rewrite(outputs, rule), description, list(assumed), checked)


def is_coloured(outputs: Nodes) -> bool:
    """Whether a planned graph holds a pattern, and so is right only at its sizes."""
    return any(node.op is INDICES for node in ancestors(outputs))


def choose(matrix: Sets, ys: Nodes, xs: Nodes, forward: bool) -> tuple[Colouring, bool]:
    """A colouring for a Jacobian in some mode, and whether its departure from that could show."""
    if not analysis.may_change_mode(ys, xs):
        return (colouring.by_columns if forward else colouring.by_rows)(matrix), False
    shows = analysis.mode_can_show(ys, xs)
    if analysis.is_hessian(ys, xs):
        return colouring.by_symmetry(matrix), shows
    # A forward pass keeps no residuals, so it wins a draw where that cannot show.
    chosen = colouring.fewest(matrix, forward or not shows, 2 if shows else 1)
    return chosen, shows and bool(chosen.reverse if forward else chosen.forward)


def describe(chosen: Colouring) -> str:
    matrix = chosen.matrix
    entries, height, width = len(matrix.members), matrix.length, matrix.bound
    return (
        f"{height:,} × {width:,} with {entries:,} entries, density "
        f"{entries / max(height * width, 1):.3g}, {chosen.count} colours"
    )


def _split(node: Node, args: Nodes) -> tuple[Nodes, Nodes]:
    return args[: node.params["count"]], args[node.params["count"] :]


def _size(nodes: Nodes) -> int:
    return sum(x.size for x in nodes)


def _may_gain(node: Node) -> bool:
    ys, xs = _split(node, node.args)
    if not all(x.dtype.is_floating_point and x.device.type != "meta" for x in node.args):
        return False
    inside = ancestors(ys, since=min(x.serial for x in xs))
    plain = all(type(size) is int for x in inside for size in x.shape)
    pure = all(x.op.pure and not x.params.get("rules") for x in inside)
    return plain and pure and min(_size(ys), _size(xs)) >= _FEWEST_PASSES


def _dense(node: Node, args: Nodes, chosen: Colouring, tiled: bool) -> list[Node]:
    ys, xs = _split(node, args)

    def constant(array: Integers) -> Node:
        return INDICES(data=Packed(array.astype(np.int64).tobytes()), device=xs[0].device)

    columns = Seeds(constant(chosen.columns), chosen.forward)
    results = compressed(ys, xs, columns, Seeds(constant(chosen.rows), chosen.reverse), tiled)
    found = colouring.blocks(chosen, [y.size for y in ys], [x.size for x in xs])
    blocks = []
    for (block, sources), type in zip(found, node.parts, strict=True):
        if not len(sources):
            blocks.append(p.zeros(type))
            continue
        values = p.convert(p.take(results, constant(sources)), type.dtype, type.device)
        places = constant(block.owners * block.bound + block.members)
        blocks.append(
            p.reshape(p.take_add(values, places, 0, block.length * block.bound), type.shape)
        )
    return blocks
