"""The work between a graph's loops, in pieces that can be compiled.

A graph with a loop is run by generated Python, since Inductor cannot take the loop. So under `jit`
each larger piece around it becomes a call of a program of its own.

The schedule takes a batched call's result without the mapped axis for a sum over that axis. So a
piece has one mapped axis or none, and whatever reads such a sum lies in a later piece.
"""

from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._graph import (
    LEAF,
    PART,
    Graph,
    Node,
    Nodes,
    Symbol,
    ancestors,
    carry_over,
    graph_pass,
    leaf,
    symbols_in,
)
from jetfold._runtime.loops import CALL, Callee, Host

_SMALLEST = 24
"""Operations. Compiling fewer would take seconds, and save microseconds."""


class _Piece(NamedTuple):
    stage: int
    """It reads only its own nodes, and those of lower stages."""
    axis: Symbol | None


def _symbols(nodes: Nodes) -> list[Symbol]:
    return symbols_in(tuple(type.shape for node in nodes for type in node.parts or [node.type]))


def _partition(nodes: Nodes) -> tuple[dict[_Piece, list[Node]], set[Node]]:
    """The pieces, and the constants and broadcasts of which each piece makes its own."""
    pieces: dict[_Piece, list[Node]] = {}
    home: dict[Node, _Piece] = {}
    stages: dict[Node, int] = {}
    floating: set[Node] = set()
    for node in nodes:
        placed = [x for x in node.args if x not in floating]
        axis = next(iter(_symbols(placed)), None)
        op = (node.args[0] if node.op is PART else node).op
        stages[node] = max((stages[x] + 1 for x in node.args), default=0)
        is_given = any(not symbol.mapped for symbol in _symbols([node, *node.args]))
        if op in (LEAF, p.TO_TILES, p.FROM_TILES, p.SIZE) or is_given or not op.fusible:
            continue
        if not placed or (node.batched and axis is None):
            floating.add(node)
            continue
        near = {x for x in placed if x in home and home[x].axis is axis and x.batched == bool(axis)}
        stages[node] = max(stages[x] + (x not in near) for x in node.args)
        home[node] = home[node.args[0]] if node.op is PART else _Piece(stages[node], axis)
        pieces.setdefault(home[node], []).append(node)
    return pieces, floating


@graph_pass()
def call_pieces(outputs: Nodes, host: Host) -> list[Node]:
    nodes = ancestors(outputs)
    pieces, floating = _partition(nodes)
    done: dict[Node, Node] = {}
    for _, piece in sorted(pieces.items(), key=lambda item: item[0].stage):
        if sum(not x.op.view for x in piece) < _SMALLEST:
            continue
        others = set(nodes).difference(piece)
        read = {arg for x in others for arg in x.args}.union(outputs)
        results, others = [x for x in piece if x in read], others - floating
        operands = [x for x in ancestors(results, others) if x in others]
        leaves = {x: leaf(x.type) for x in operands}
        graph = Graph(list(leaves.values()), carry_over(results, dict(leaves)))
        callee = Callee(host.step(graph, owned=True), operands, [x.type for x in results])
        call = CALL(*carry_over(operands, done), callee=callee)
        done.update(zip(results, call.unpack(), strict=True))
    return carry_over(outputs, done)
