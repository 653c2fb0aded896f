"""`[a W, b W] = [a; b] W`: the vectors that pass through one weight together, as one product.

It holds always. It pays under a compiler, which writes each vector straight into the stack, and
where no other product reads the vectors, since that would have to copy them out again.
"""

import math
from collections import Counter
from typing import Any

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, ancestors, carry_over, is_tagged
from jetfold._runtime.memory import owner


def _rows_and_weight(node: Node) -> tuple[Node, Node, bool] | None:
    """For (points, ..., k) times a shared matrix: the two, and whether k is its first axis."""
    if node.op is not p.CONTRACT:
        return None
    (rows, weight), (left, right, out) = node.args, node.params["labels"]
    plain = len(right) == 2 and left[-1] in right and out[:-1] == left[:-1] and out[-1] in right
    if not plain or weight.tagged or rows.ndim < 2 or not is_tagged(rows.shape[0]):
        return None
    return rows, weight, right[0] == left[-1]


def stack_products(outputs: Nodes) -> list[Node]:
    nodes = ancestors(outputs)
    readers = Counter(owner(arg) for x in nodes if x.op is p.CONTRACT for arg in x.args)
    depth: dict[Node, int] = {}
    groups: dict[Any, list[Node]] = {}
    for node in nodes:
        depth[node] = max((depth[x] for x in node.args), default=0) + (node.op is p.CONTRACT)
        if (found := _rows_and_weight(node)) is not None and readers[owner(found[0])] == 1:
            # Products of equal depth cannot depend on each other.
            groups.setdefault((depth[node], node.shape[0], *found[1:]), []).append(node)

    done: dict[Node, Any] = {}
    for (_, points, weight, first), group in sorted(groups.items(), key=lambda item: item[0][0]):
        if len(group) < 2:
            continue
        weight, *operands = carry_over([weight, *(x.args[0] for x in group)], done)
        lanes = [math.prod(x.shape[1:-1]) for x in operands]
        pieces = [
            p.reshape(x, (points, n, x.shape[-1])) for x, n in zip(operands, lanes, strict=True)
        ]
        stack = p.contract(p.concat(pieces, 1), "plk", weight, "kn" if first else "nk", "pln")
        for i, node in enumerate(group):
            done[node] = p.reshape(p.narrow(stack, 1, sum(lanes[:i]), lanes[i]), node.shape)
    return carry_over(outputs, done)
