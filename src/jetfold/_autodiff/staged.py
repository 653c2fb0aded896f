"""Transforms as nodes, which stay in the graph until the planner has seen how they nest.

Each takes `count` outputs, then its sources, then any vectors. A source is a `VARIABLE`, or for
`MAPPED` an `ELEMENT`. `literal` expands a node just as it was written.
"""

import functools
import math
from collections.abc import Callable, Sequence

from jetfold._autodiff.batching import batch
from jetfold._autodiff.forward import push
from jetfold._autodiff.reverse import pull
from jetfold._graph import (
    PART,
    Node,
    Nodes,
    Primitive,
    Tangents,
    Type,
    ancestors,
    between,
    is_batched,
    leaf,
    loop_length,
    rebuild,
    substitute,
    without_loops,
)
from jetfold._primitives import (
    BASIS,
    CONTRACT,
    FROM_TILES,
    TO_TILES,
    arrange,
    convert,
    eq,
    full,
    iota,
    move,
    or_zeros,
    reshape,
    unsqueeze,
)

ELEMENT = Primitive("element", lambda x, name: x.type.with_shape(x.shape[1:]), None)
"""One sample along the first axis."""

MAPPED = Primitive(
    "mapped",
    lambda *args, count, size, tiled: [y.type.with_shape((size, *y.shape)) for y in args[:count]],
    None,
)
PUSH = Primitive("push", lambda *args, count: [y.type for y in args[:count]], None)
PULL = Primitive("pull", lambda *args, count: [x.type for x in args[count:-count]], None)


def _jacobian_types(*args: Node, count: int, forward: bool, tiled: bool) -> list[Type]:
    return [
        (y if forward else x).type.with_shape(y.shape + x.shape)
        for y in args[:count]
        for x in args[count:]
    ]


JACOBIAN = Primitive("jacobian", _jacobian_types, None)
"""One block for each output and variable, the variables varying fastest."""

STAGED = frozenset({MAPPED, PUSH, PULL, JACOBIAN})


def literal(node: Node, args: Nodes) -> list[Node]:
    """The results of a staged node, given arguments that hold no staged nodes."""
    count = node.params["count"]
    outputs, rest = args[:count], args[count:]
    results: Sequence[Node | None]
    if node.op is MAPPED:
        return _mapped(outputs, rest, node.params["size"], node.params["tiled"])
    if node.op is PUSH:
        half = len(rest) // 2
        results = push(outputs, dict(zip(rest[:half], rest[half:], strict=True)))
    elif node.op is PULL:
        results = pull(outputs, rest[-count:], rest[:-count])
    else:
        results = jacobian(outputs, rest, node.params["forward"], node.params["tiled"])
    return [or_zeros(result, type) for result, type in zip(results, node.parts, strict=True)]


def _mapped(outputs: Nodes, elements: Nodes, size: int, tiled: bool) -> list[Node]:
    if is_batched(size):  # a length given at run time is the program's only symbol
        outputs = _out_of_loops(outputs, ancestors(outputs, set(elements)), elements)
    if not tiled or size < 2:
        return batch(outputs, {x: x.args[0] for x in elements}, size)
    outputs = _out_of_loops(outputs, between(elements, outputs), elements)
    length = loop_length(size)
    stacks = {x: TO_TILES(x.args[0], axis=0, size=length) for x in elements}
    return [FROM_TILES(y, axis=0, size=size) for y in batch(outputs, stacks, length)]


def _out_of_loops(outputs: Nodes, path: Nodes, elements: Nodes) -> Nodes:
    """One loop cannot hold another, and a `vjp`'s pullback can bring one under a later `vmap`."""
    nodes, pending = set(path).difference(elements), [x for x in path if x not in elements]
    while pending:
        found = {arg for arg in pending.pop().args if arg.batched and arg not in nodes}
        nodes |= found
        pending += found
    if not any(node.batched for node in nodes):
        return outputs

    done: dict[Node, Node] = {}
    for node in sorted(nodes, key=lambda node: node.serial):
        args = [done.get(arg, arg) for arg in node.args]
        if node.op in (TO_TILES, FROM_TILES):
            done[node] = args[0]
        elif node.batched and node.op is not PART:
            done[node] = node.op(
                *args, **{name: without_loops(v) for name, v in node.params.items()}
            )
        else:
            done[node] = rebuild(node, args)
    return [done.get(node, node) for node in outputs]


def jacobian(
    outputs: Nodes, variables: Nodes, forward: bool, tiled: bool = False
) -> list[Node | None]:
    """The Jacobian's blocks, by one pass for each variable (forward) or each output (reverse)."""
    if tiled:  # one loop cannot hold another
        nodes = ancestors(outputs, since=min(x.serial for x in variables))
        tiled = not any(is_batched(node.size) for node in nodes)
    if not forward:
        rows = [_sweep(y, functools.partial(_pulled, y, variables), tiled) for y in outputs]
        return [
            None if block is None else reshape(block, y.shape + x.shape)
            for y, row in zip(outputs, rows, strict=True)
            for x, block in zip(variables, row, strict=True)
        ]
    columns = [_sweep(x, functools.partial(_pushed, outputs, x), tiled) for x in variables]
    return [
        None if (stack := column[i]) is None else reshape(move(stack, 0, -1), y.shape + x.shape)
        for i, y in enumerate(outputs)
        for x, column in zip(variables, columns, strict=True)
    ]


def _pulled(output: Node, variables: Nodes, cotangent: Node) -> Tangents:
    return pull([output], [cotangent], variables)


def _pushed(outputs: Nodes, variable: Node, tangent: Node) -> Tangents:
    return push(outputs, {variable: tangent})


def _sweep(node: Node, linear_map: Callable[[Node], Tangents], tiled: bool) -> Tangents:
    """A linear map's results on each one-hot vector shaped like `node`, stacked."""
    size = math.prod(node.shape)
    if size == 1:
        results = linear_map(full(1, node.type))
        return [None if result is None else unsqueeze(result, 0) for result in results]
    seed = leaf(node.type)
    results = linear_map(seed)
    if not tiled or size == 0:
        basis = BASIS(size=size, dtype=node.dtype, device=node.device)
        return batch(results, {seed: reshape(basis, (size, *node.shape))}, size)
    rows = unit_rows(size, node.type)
    stacks = batch(results, {seed: reshape(rows, (rows.shape[0], *node.shape))}, rows.shape[0])
    whole = iter(through_unit_rows([y for y in stacks if y is not None], node))
    return [None if y is None else FROM_TILES(next(whole), axis=0, size=size) for y in stacks]


def unit_rows(size: int, like: Type) -> Node:
    """The identity matrix, with its rows in a loop. It is never formed whole."""
    entries = iota(size, like.device)
    tile = TO_TILES(entries, axis=0, size=loop_length(size))
    return convert(eq(unsqueeze(tile, 1), entries), like.dtype)


def through_unit_rows(outputs: Nodes, like: Node) -> list[Node]:
    """A product with the `unit_rows` of a node, as a tile of the other operand."""
    rows, replacements = unit_rows(like.size, like.type), {}
    for node in between([rows], outputs):
        if node.op is CONTRACT and node.args.count(rows) == 1:
            side, labels = node.args.index(rows), node.params["labels"]
            (row, column), other = labels[side], node.args[1 - side]
            if not other.batched and row in labels[2] and column not in labels[2]:
                renamed = [row if label == column else label for label in labels[1 - side]]
                axis, whole = labels[2].index(row), arrange(other, renamed, labels[2])
                replacements[node] = TO_TILES(whole, axis=axis, size=rows.shape[0])
    return substitute(outputs, replacements)
