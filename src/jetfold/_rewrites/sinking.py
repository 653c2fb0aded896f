"""Moving work into a tiled loop: `f(from_tiles(x)) = from_tiles(f(x))` where f keeps the axis.

Where f sums over the axis, the loop adds up the tiles' terms. So a loss moves into the loop that
computes its terms, where its gradient can follow in the same pass over each tile.
"""

from jetfold import _primitives as p
from jetfold._graph import (
    PART,
    Kept,
    Node,
    Nodes,
    Results,
    Summed,
    ancestors,
    axes_with,
    graph_pass,
    rewrite,
)


@graph_pass()
def sink_into_loops(outputs: Nodes) -> list[Node]:
    if not any(node.op is p.FROM_TILES for node in ancestors(outputs)):
        return list(outputs)
    late: dict[Node, bool] = {}

    def is_late(node: Node) -> bool:
        """Whether a value needs a finished loop. Sinking its user would run that loop twice."""
        for x in ancestors([node], late):
            if x not in late:
                late[x] = any(late[arg] or (arg.batched and not x.batched) for arg in x.args)
        return late[node]

    def rule(node: Node, args: list[Node]) -> Results | None:
        if node.batched or not (node.op.pure and node.op.fusible) or node.op is PART:
            return None
        exits = [arg for arg in args if arg.op is p.FROM_TILES]
        if not exits or any(is_late(x.args[0] if x.op is p.FROM_TILES else x) for x in args):
            return None
        return _sunk(node, args, exits[0])

    return rewrite(outputs, rule)


def _sunk(node: Node, args: list[Node], exit: Node) -> Results | None:
    size, length = exit.params["size"], exit.args[0].shape[exit.params["axis"]]
    fate = node.op.axes(node)[args.index(exit)][exit.params["axis"]]
    if node.op is p.DIAGONAL and not isinstance(fate, Kept):
        return _diagonal(exit)
    if not isinstance(fate, Kept | Summed):
        return None
    operands, whole = [], [node.size] if isinstance(fate, Summed) else []
    for arg, own in zip(args, axes_with(node, fate), strict=True):
        if arg.op is p.FROM_TILES and arg.params["axis"] != own:
            return None
        operands.append(arg if own is None else p.TO_TILES(arg, axis=own, size=length))
        whole += [arg.size] if own is None and arg.inexact else []
    # Each tile writes all of a summed result, and all of a shared argument's gradient. A product's
    # arithmetic outweighs that. A scatter's does not, so they must be no larger than one sample.
    if node.op.flops is None and max(whole, default=0) * size > max(node.size, exit.size):
        return None
    if isinstance(fate, Summed):
        return node.op(*operands, **node.params)
    result = p.on_slices(node, operands, p.resized(node.shape, fate.axis, length))
    if result.parts:
        return [p.FROM_TILES(part, axis=fate.axis, size=size) for part in result.unpack()]
    return p.FROM_TILES(result, axis=fate.axis, size=size)


def _diagonal(exit: Node) -> Node:
    """Each row of a tile gives its own entry of the diagonal, so the square is never joined."""
    size, axis = exit.params["size"], exit.params["axis"]
    rows = p.move(exit.args[0], axis, -2)
    own = p.TO_TILES(p.iota(size, rows.device), axis=0, size=rows.shape[-2])
    entries = p.squeeze(p.gather(rows, p.align(p.unsqueeze(own, 1), rows.ndim), -1), -1)
    return p.FROM_TILES(entries, axis=entries.ndim - 1, size=size)
