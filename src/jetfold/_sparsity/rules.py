"""How a pattern passes through each primitive.

The axis rule gives one for any primitive: an entry depends on all entries of each argument that
share its kept axes. That is exact for elementwise operations, sums and batched linear algebra, and
dense along any other axis. A primitive that knows better registers one of the rules here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import torch

from jetfold import _primitives as p
from jetfold._autodiff.forward import tangents_of
from jetfold._graph import PART, Kept, Node, Nodes, Primitive, ancestors, leaf
from jetfold._primitives.sparse import POSITIONS, SDDMM, SPMM
from jetfold._sparsity.known import Known
from jetfold._sparsity.pattern import Pattern, Unions, compact, on_one_list
from jetfold._sparsity.sets import Integers

Patterns: TypeAlias = Sequence[Pattern | None]
"""One for each argument. `None` means that it depends on no variable."""


class Context(Protocol):
    unions: Unions
    known: Known

    def through(self, output: Node, seeds: dict[Node, Pattern]) -> Pattern | None:
        """The pattern of a small graph's output, given those of its leaves."""


Rule: TypeAlias = Callable[[Node, Patterns, Context], Pattern | None]
RULES: dict[Primitive, Rule] = {}


def pattern_of(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    """That of a node with parts holds for each part, along the axes that they all begin with."""
    op = node.op
    if not node.inexact or not (node.size or node.parts):
        return None
    if op is PART:
        (whole,) = patterns
        return None if whole is None else _for_part(whole, node)
    if not op.differentiable:
        return None
    if (op.kinked or op in p.MARKERS) and not op.barrier:
        patterns = [x if x is None or _flows(node, i) else None for i, x in enumerate(patterns)]
    if all(x is None for x in patterns):
        return None
    return RULES.get(op, by_axes)(node, patterns, context)


def _flows(node: Node, position: int) -> bool:
    """Whether an argument has a derivative at all. The mask of a gate does not."""
    tangents = [leaf(x.type) if i == position else None for i, x in enumerate(node.args)]
    return any(tangent is not None for tangent in tangents_of(node, tangents))


def _for_part(whole: Pattern, part: Node) -> Pattern:
    shape = (*whole.places.shape, *[1] * part.ndim)[: part.ndim]
    return Pattern(whole.places.reshape(shape), whole.sets)


def _union(terms: Patterns, context: Context) -> Pattern | None:
    present = [x for x in terms if x is not None]
    return functools.reduce(context.unions.of, present) if present else None


def by_axes(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    terms = []
    for pattern, fates in zip(patterns, node.op.axes(node), strict=True):
        if pattern is not None:
            kept = {fate.axis: axis for axis, fate in enumerate(fates) if isinstance(fate, Kept)}
            mixed = [axis for axis in range(len(fates)) if axis not in kept.values()]
            places, sets = context.unions.over(pattern, mixed)
            shape = [places.shape[kept[axis]] if axis in kept else 1 for axis in range(node.ndim)]
            order = [kept[axis] for axis in sorted(kept)] + mixed
            terms.append(Pattern(places.transpose(order).reshape(shape), sets))
    return _union(terms, context)


# Masks


def _only_where(pattern: Pattern | None, mask: Node, value: bool, known: Known) -> Pattern | None:
    """Empties the entries at which a known mask, or a known factor's being non-zero, is not so."""
    values = None if pattern is None or mask.size == 1 else known.peek(mask)
    if pattern is None or values is None or (live := values.bool() == value).all():
        return pattern
    known.rely_on(mask)
    rank = max(mask.ndim, pattern.places.ndim)
    return compact(pattern.aligned(rank).places * live.numpy(), pattern.sets)


def _aligned(node: Node, terms: Patterns, context: Context) -> Pattern | None:
    return _union([None if x is None else x.aligned(node.ndim) for x in terms], context)


def _where(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    sides = zip(patterns[1:], (True, False), strict=True)
    return _aligned(
        node, [_only_where(x, node.args[0], on, context.known) for x, on in sides], context
    )


def _product(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    sides = zip(patterns, reversed(node.args), strict=True)
    return _aligned(
        node, [_only_where(x, other, True, context.known) for x, other in sides], context
    )


def _contraction(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    """A known matrix, such as an identity or one-hot rows, joins only what it does not cancel."""
    side = 0 if patterns[1] is None else 1
    pattern, matrix = patterns[side], node.args[1 - side]
    values = context.known.peek(matrix) if patterns[1 - side] is None else None
    if pattern is None or values is None or values.all():
        return by_axes(node, patterns, context)
    labels = node.params["labels"]
    own, other, out = labels[side], labels[1 - side], labels[2]
    # Every non-zero entry of the matrix meets every slice of the operand along its other axes.
    positions = dict(zip(other, np.nonzero(values.bool().numpy()), strict=True))
    sizes = dict(zip(own, pattern.places.shape, strict=True))
    free = [label for label in own if label not in other]
    rest = np.indices([sizes[label] for label in free], sparse=True)
    if len(positions[other[0]]) * np.prod([sizes[x] for x in free]) > context.unions.limit:
        return by_axes(node, patterns, context)
    context.known.rely_on(matrix)
    positions.update((label, x[..., None]) for label, x in zip(free, rest, strict=True))
    shape = tuple(sizes[x] if x in free else n for x, n in zip(out, node.shape, strict=True))
    places = pattern.places[tuple(positions[label] % sizes[label] for label in own)]
    targets = np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)[
        tuple(positions[x] for x in out)
    ]
    places, targets = (x.reshape(-1) for x in np.broadcast_arrays(places, targets))
    return context.unions.gathered(pattern.sets, places, targets, shape)


RULES.update({p.WHERE: _where, p.MUL: _product, p.CONTRACT: _contraction})

# Operations that move entries. They run on numbers in place of values.


def _indices(args: Nodes, known: Known) -> dict[Node, torch.Tensor] | None:
    indices = {x: known.peek(x) for x in args if not x.inexact}
    found = {x: value for x, value in indices.items() if value is not None}
    return found if len(found) == len(indices) else None


def _moved(node: Node, numbers: Sequence[Integers], known: Known) -> Integers | None:
    """A node's kernel on an array for each inexact argument, or `None` without its indices."""
    if (indices := _indices(node.args, known)) is None:
        return None
    arrays = iter(numbers)
    tensors = [
        indices[x]
        if x in indices
        else torch.tensor(next(arrays), dtype=torch.float64, device="cpu").expand(x.shape)
        for x in node.args
    ]
    assert node.op.kernel is not None
    try:
        result = node.op.kernel(*tensors, **node.params)
    except (RuntimeError, IndexError):  # the program itself will report a bad index
        return None
    for index in indices:
        known.rely_on(index)
    moved: Integers = result.long().numpy()
    return moved


def _copying(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    present = [x for x in patterns if x is not None]
    shared, sets = on_one_list(present)
    places, nothing = iter(shared), np.zeros((), np.int64)
    pairs = zip(node.args, patterns, strict=True)
    numbers = [nothing if x is None else next(places) for arg, x in pairs if arg.inexact]
    moved = _moved(node, numbers, context.known)
    return by_axes(node, patterns, context) if moved is None else compact(moved, sets)


def _adding(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
    assert node.op.transpose is not None and patterns[0] is not None
    numbers = leaf(node.type)
    back = node.op.transpose(node, numbers, [True, *[False] * (len(node.args) - 1)])[0]
    assert back is not None
    targets: Integers | None = np.arange(1, node.size + 1).reshape(node.shape)
    for step in ancestors([back], since=numbers.serial + 1):
        if step.inexact and targets is not None:
            targets = _moved(step, [targets], context.known)
    if targets is None:
        return by_axes(node, patterns, context)
    targets, places = targets.reshape(-1), patterns[0].flat(node.args[0].shape)
    lands = targets > 0
    return context.unions.gathered(patterns[0].sets, places[lands], targets[lands] - 1, node.shape)


def copies(*ops: Primitive) -> None:
    """Registers primitives whose every entry is zero, or a copy of one entry of an argument."""
    RULES.update(dict.fromkeys(ops, _copying))


def adds(*ops: Primitive) -> None:
    """Registers primitives that add each entry into one of the result's: transposes of those."""
    RULES.update(dict.fromkeys(ops, _adding))


def resembles(op: Primitive, stand_in: Callable[[Node, Nodes], Node | None]) -> None:
    """Registers `stand_in(node, args)`: a graph in simpler primitives with the node's pattern.

    Its values do not matter. With `None` it leaves the node to the axis rule.
    """

    def rule(node: Node, patterns: Patterns, context: Context) -> Pattern | None:
        # On fresh leaves, since a constructor may see through an argument.
        args = [leaf(x.type) if x.inexact else x for x in node.args]
        if (graph := stand_in(node, args)) is None:
            return by_axes(node, patterns, context)
        seeds = {x: own for x, own in zip(args, patterns, strict=True) if own is not None}
        return context.through(graph, seeds)

    RULES[op] = rule


def _sparse_product(node: Node, args: Nodes) -> Node | None:
    first, second, *indices = args
    shape = node.params["shape"]
    if len(shape) != 2:
        return None
    positions = p.unbind(POSITIONS(*indices, shape=shape), -2)
    rows, columns = (p.align(p.unsqueeze(x, -1), second.ndim) for x in positions)
    if node.op is SDDMM:
        return p.sum_(p.gather(first, rows, -2) + p.gather(second, columns, -2), -1)
    if node.params["transposed"]:
        rows, columns = columns, rows
    terms = p.unsqueeze(first, -1) + p.gather(second, columns, -2)
    return p.scatter_add(terms, rows, -2 % terms.ndim, node.shape[-2])


copies(p.RESHAPE, p.SLICE, p.EMBED, p.CONCAT, p.FLIP, p.DIAGONAL, p.DIAGONAL_MATRIX)
copies(p.GATHER, p.TAKE)
adds(p.SCATTER_ADD, p.TAKE_ADD)
resembles(SPMM, _sparse_product)
resembles(SDDMM, _sparse_product)
