"""`f(join(x)) = join(f(x))` where f keeps samples apart, and a sum over them absorbs the join.

That moves a loss into the loop that computes its terms, where its gradient can follow in the same
pass over each tile.
"""

from typing import Any

from jetfold import _primitives as p
from jetfold._graph import TAG, Node, Nodes, ancestors, rewrite

_OWN_AXES = {p.DIAGONAL: 2, p.DIAGONAL_MATRIX: 1}
"""How many of the last axes an operation works on."""


def sink_into_loops(outputs: Nodes) -> list[Node]:
    if not any(node.op is p.FROM_TILES for node in ancestors(outputs)):
        return list(outputs)
    late: dict[Node, bool] = {}

    def is_late(node: Node) -> bool:
        """Whether a value needs a finished loop. Sinking its user would run that loop twice."""
        for x in ancestors([node], late):
            if x not in late:
                late[x] = any(late[arg] or (arg.tagged and not x.tagged) for arg in x.args)
        return late[node]

    def rule(node: Node, args: list[Any]) -> Node | None:
        if node.parts or node.tagged or not all(isinstance(arg, Node) for arg in args):
            return None
        joins = [arg for arg in args if arg.op is p.FROM_TILES]
        if not joins or any(is_late(x.args[0] if x.op is p.FROM_TILES else x) for x in args):
            return None
        return _sunk(node, args, joins[0])

    return rewrite(outputs, rule)


def _sunk(node: Node, args: list[Node], join: Node) -> Node | None:
    op, axis, size = node.op, join.params["axis"], join.params["size"]

    def inside(axes: list[int | None], **params: Any) -> Node | None:
        """The node within the loop, given each argument's axis of samples."""
        operands = []
        for arg, own in zip(args, axes, strict=True):
            if arg.op is p.FROM_TILES and arg.params["axis"] != own:
                return None
            operands.append(arg if own is None else p.TO_TILES(arg, axis=own, size=size * TAG))
        return op(*operands, **{**node.params, **params})

    if op.elementwise or op in (p.DETACH, p.NO_GRAD):
        axes = [axis - join.ndim + arg.ndim for arg in args]
        result = inside(
            [a if a >= 0 and x.shape[a] == size else None for a, x in zip(axes, args, strict=True)]
        )
    elif op is p.CONTRACT:
        labels = node.params["labels"]
        label = labels[args.index(join)][axis]
        result = inside([own.index(label) if label in own else None for own in labels[:2]])
    elif op in (p.SUM, p.PERMUTE) or axis < join.ndim - _OWN_AXES.get(op, join.ndim):
        result = inside([axis])
    elif op in (p.SLICE, p.EMBED, p.CONCAT, p.TAKE) and node.params["axis"] != axis:
        result = inside([axis, None] if op is p.TAKE else [axis] * len(args))
    elif op is p.BROADCAST:
        result = inside([axis], size=p.resized(node.shape, axis, size * TAG))
    elif op is p.RESHAPE:
        if (kept := p.reshaped_axis(join.shape, axis, node.shape)) is None:
            return None
        result = inside([axis], shape=p.resized(node.shape, kept, size * TAG))
    else:
        return None
    if result is None or not result.tagged:
        return result
    return p.FROM_TILES(result, axis=result.shape.index(size * TAG), size=size)
