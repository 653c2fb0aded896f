"""Cutting a graph into loops over tiles of its mapped axes.

A value leaves a loop by being joined, or by being summed over the mapped axis. Those that can leave
together share a loop; so a loss and its gradient do, unless the gradient needs the loss's value.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import (
    LEAF,
    Graph,
    Node,
    Nodes,
    Primitive,
    Size,
    Type,
    ancestors,
    carry_over,
    consumers,
    graph_pass,
    is_batched,
    is_guarded,
    leaf,
    typical,
)


class Body(NamedTuple):
    """One tile's graph. `axes` and `exits` hold the mapped axis, or `None` if shared or summed."""

    graph: Graph
    extent: Size
    """The symbol that the loop cuts."""
    axes: tuple[int | None, ...]
    exits: tuple[int | None, ...]


def _mapped_axis(node: Node) -> int:
    return next(axis for axis, size in enumerate(node.shape) if is_batched(size))


def _is_entry(node: Node) -> bool:
    return node.op is p.TO_TILES or (node.op is LEAF and node.batched)


def _length(entry: Node) -> Size:
    length = entry.shape[_mapped_axis(entry)]
    assert isinstance(length, Size)
    return length


def lengths(nodes: Nodes) -> list[Size]:
    """The symbols that loops could cut."""
    return list(dict.fromkeys(_length(node) for node in nodes if _is_entry(node)))


def can_tile(nodes: Nodes) -> bool:
    """A guard holds for a whole axis, and so may fail for a tile of it."""
    symbols = lengths(nodes)
    inside = [node for node in nodes if node.batched or any(arg.batched for arg in node.args)]
    return bool(symbols) and not any(map(is_guarded, symbols)) and all(x.op.pure for x in inside)


@graph_pass()
def cut(outputs: Nodes, make_loop: Callable[[Body], Any]) -> list[Node]:
    """The outputs, with each loop as one node that runs `make_loop(body)`."""
    nodes = ancestors(outputs)
    users, returned = consumers(nodes), set(outputs)
    stage: dict[Node, int] = {}
    extent: dict[Node, Size] = {}  # of the nodes inside a loop, and of those that leave one
    exits: dict[Node, None] = {}
    for node in nodes:
        inside = [arg for arg in node.args if arg.batched and arg in extent]
        stage[node] = max((stage[arg] for arg in node.args), default=0)
        if _is_entry(node):
            extent[node] = _length(node)
        elif inside:
            extent[node] = extent[inside[0]]
            if not node.batched:
                stage[node] += 1
            if not node.batched or node in returned:
                exits[node] = None
        elif _extends_sum(node, exits, users, returned, stage, extent):
            extent[node] = extent[node.args[0]]
            for arg in node.args:
                exits.pop(arg, None)
            exits[node] = None

    loops: dict[tuple[int, Size], list[Node]] = {}
    for node in exits:
        loops.setdefault((stage[node] + node.batched, extent[node]), []).append(node)
    done: dict[Node, Any] = {}
    for (_, size), leaving in sorted(
        loops.items(), key=lambda loop: (loop[0][0], typical(loop[0][1]))
    ):
        body, operands = _body(leaving, size, extent, exits)
        tiles = Tiles(make_loop(body), [node.type for node in leaving])
        loop = LOOP(*carry_over(operands, done), body=tiles)
        done.update(zip(leaving, loop.unpack(), strict=True))
    return carry_over(outputs, done)


def _extends_sum(
    node: Node,
    exits: Container[Node],
    users: Mapping[Node, Nodes],
    returned: Container[Node],
    stage: Mapping[Node, int],
    extent: Mapping[Node, Size],
) -> bool:
    """Partial sums are added within the tile, so that the loop keeps one total and not several."""
    return (
        node.op in (p.ADD, p.SUB, p.NEG, p.PERMUTE, p.RESHAPE)
        and all(x in exits and x.op is not p.FROM_TILES and not x.batched for x in node.args)
        and all(len(users[x]) == 1 and x not in returned for x in node.args)
        and len({(stage[x], extent[x], x.size) for x in node.args}) == 1
    )


def _body(
    leaving: Nodes, size: Size, extent: Container[Node], exits: Container[Node]
) -> tuple[Body, list[Node]]:
    results = [node.args[0] if node.op is p.FROM_TILES else node for node in leaving]
    own, seen, stack = set(results), set(results), list(results)
    outside = []
    while stack:
        node = stack.pop()
        inner = node.batched or node in own or (node in extent and node not in exits)
        if _is_entry(node) or not (inner or node.op is p.SCALAR):
            outside.append(node)
            continue
        fresh = [arg for arg in node.args if arg not in seen]
        seen.update(fresh)
        stack += fresh
    outside = sorted(set(outside), key=lambda node: node.serial)
    local: dict[Node, Any] = {node: leaf(node.type) for node in outside}
    graph = Graph(list(local.values()), carry_over(results, local))
    axes = tuple(_mapped_axis(node) if node.batched else None for node in outside)
    leaves = tuple(_mapped_axis(node) if node.batched else None for node in results)
    return Body(graph, size, axes, leaves), [
        x.args[0] if x.op is p.TO_TILES else x for x in outside
    ]


class Tiles:
    """A loop node's one parameter."""

    def __init__(self, run: Any, types: list[Type]) -> None:
        self.run, self.types = run, types


LOOP = Primitive(
    "loop",
    lambda *_, body: body.types,
    lambda *args, body, sizes: body.run(*args, sizes=sizes),
    fusible=False,
    pure=False,
)


def run_loop(
    body: Body, args: Sequence[Tensor], tiles: Sequence[range], kernel: Any
) -> list[Tensor]:
    """`kernel(length, *tile_args)` gives one tile's results."""
    count = tiles[-1].stop
    totals: list[Any] = [None] * len(body.exits)
    for points in tiles:
        start, length = points.start, len(points)
        tile = [
            x if axis is None else x.narrow(axis, start, length)
            for x, axis in zip(args, body.axes, strict=True)
        ]
        for i, (result, axis) in enumerate(zip(kernel(length, *tile), body.exits, strict=True)):
            if axis is not None:
                if not start:
                    totals[i] = result.new_empty(p.resized(result.shape, axis, count))
                totals[i].narrow(axis, start, length).copy_(result)
            elif start:
                totals[i].add_(result)
            else:  # half precision would lose the later tiles
                wide = (
                    torch.promote_types(result.dtype, torch.float32)
                    if result.is_floating_point()
                    else result.dtype
                )
                totals[i] = result.to(wide, memory_format=torch.contiguous_format, copy=True)
    return [total.to(node.dtype) for total, node in zip(totals, body.graph.outputs, strict=True)]
