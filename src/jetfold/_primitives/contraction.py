"""The one contraction primitive. Every matrix product, however it was spelt, becomes this.

A node labels the axes of its two operands and of its result. It is kept in a normal form, with no
axes of size 1, no permuted or broadcast operand, and the result's axes in the order batch, left,
right. So equal products meet, and batching only adds a label.
"""

import math
from collections.abc import Hashable, Sequence

from jetfold._graph import (
    Node,
    Nodes,
    Primitive,
    Shape,
    Tangents,
    Type,
    asymptotic,
    axis_rules,
)
from jetfold._primitives.arithmetic import NEG
from jetfold._primitives.constant import BASIS
from jetfold._primitives.elementwise import conj
from jetfold._primitives.indexing import TAKE
from jetfold._primitives.shape import (
    BROADCAST,
    PERMUTE,
    align,
    broadcast,
    inverse,
    is_squeeze,
    permute,
    reshape,
    sum_,
    value_of,
    without_unit_axes,
    zeros,
)
from jetfold._primitives.slicing import EMBED, SLICE, narrow

Labels = Sequence[Hashable]
_Labelled = tuple[Node, list[Hashable]]


def label_sizes(a: Node, b: Node, left: Labels, right: Labels) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for label, size in (*zip(left, a.shape, strict=True), *zip(right, b.shape, strict=True)):
        if sizes.get(label, 1) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            raise ValueError(f"cannot contract {a} with {b}: the sizes differ")
    return sizes


def _bare(x: Node, labels: Labels) -> _Labelled:
    """An operand without its unit axes, permutations and broadcasts."""
    while True:
        labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
        x = reshape(x, without_unit_axes(x.shape))
        if x.op is PERMUTE:
            x, labels = x.args[0], [labels[axis] for axis in inverse(x.params["dims"])]
        elif x.op is BROADCAST:
            x = align(x.args[0], x.ndim)
        else:
            return x, labels


def arrange(x: Node, labels: Labels, wanted: Labels) -> Node:
    """Put labelled axes in the wanted order, with size 1 for the labels that `x` lacks."""
    x = permute(x, [labels.index(label) for label in wanted if label in labels])
    sizes = iter(x.shape)
    return reshape(x, [next(sizes) if label in labels else 1 for label in wanted])


def _sum_lone(x: Node, labels: list[Hashable], used: Labels) -> _Labelled:
    lone = [axis for axis, label in enumerate(labels) if label not in used]
    return sum_(x, lone), [label for label in labels if label in used]


def _through_seed(a: Node, left: Labels, b: Node, right: Labels, out: Labels) -> Node | None:
    """A product with a Jacobian's seed `a` only selects entries of `b`."""
    if a.op is BASIS:
        for summed, free in (left, left[::-1]):
            if summed not in out and free in out and free not in right:
                return arrange(b, [free if label == summed else label for label in right], out)
    if a.op in (SLICE, TAKE) and a.args[0].op is BASIS and a.params["axis"] == 0 and not a.batched:
        free, summed = left  # some rows of the seed select those entries of `b`
        if summed not in out and free in out and free not in right:
            chosen = a.op(b, *a.args[1:], **{**a.params, "axis": right.index(summed)})
            return arrange(chosen, [free if label == summed else label for label in right], out)
    if is_squeeze(a):
        a = a.args[0]
    if len(left) == 1 and left[0] not in out and a.op is EMBED and value_of(a.args[0]) == 1:
        axis = right.index(left[0])
        if a.args[0].size == 1:
            return arrange(*_bare(narrow(b, axis, a.params["start"], 1), right), out)
    return None


def contract(a: Node, left: Labels, b: Node, right: Labels, out: Labels) -> Node:
    """`einsum` of two nodes of one dtype. Labels do not repeat within a node; size 1 broadcasts."""
    sizes, out = label_sizes(a, b, left, right), list(out)
    shape = tuple(sizes[label] for label in out)
    if 0 in sizes.values():
        return zeros(a.type.with_shape(shape))
    if a.op is NEG or b.op is NEG:
        if a.op is NEG:
            return -contract(a.args[0], left, b, right, out)
        return -contract(a, left, b.args[0], right, out)
    (a, left), (b, right) = _bare(a, left), _bare(b, right)
    for label, size in sizes.items():  # a summed axis along which both operands were broadcast
        if size != 1 and label not in (*left, *right, *out):
            a = a * size
    a, left = _sum_lone(a, left, [*right, *out])
    b, right = _sum_lone(b, right, [*left, *out])

    if all(label in out for label in left):
        return broadcast(arrange(a, left, out) * arrange(b, right, out), shape)
    for operands in ((a, left, b, right), (b, right, a, left)):
        if (selected := _through_seed(*operands, out)) is not None:
            return broadcast(selected, shape)

    def rank(x: Node, labels: Labels, other: Labels) -> tuple[int, ...]:
        first_free = min((out.index(label) for label in labels if label not in other), default=-1)
        return first_free, *map(asymptotic, x.shape)

    if rank(b, right, left) < rank(a, left, right):
        a, left, b, right = b, right, a, left
    order = [label for label in left if label in right and label in out]
    order += [label for label in left if label not in right]
    order += [label for label in right if label not in left]
    number = {label: i for i, label in enumerate(dict.fromkeys([*left, *right]))}
    labels = tuple(tuple(number[label] for label in group) for group in (left, right, order))
    return broadcast(arrange(Node.merged(CONTRACT, (a, b), {"labels": labels}), order, out), shape)


def _infer(a: Node, b: Node, labels: tuple[Shape, Shape, Shape]) -> Type:
    if a.dtype != b.dtype:
        raise TypeError(f"cannot contract {a} with {b}: the dtypes differ")
    sizes = label_sizes(a, b, labels[0], labels[1])
    return a.type.with_shape(tuple(sizes[label] for label in labels[2]))


def _transpose(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    (a, b), (left, right, out) = node.args, node.params["labels"]
    return [
        contract(cotangent, out, conj(b), right, left) if wanted[0] else None,
        contract(conj(a), left, cotangent, out, right) if wanted[1] else None,
    ]


def _batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    left, right, out = (
        (-1, *labels) if has_axis else labels
        for labels, has_axis in zip(node.params["labels"], (*mapped, True), strict=True)
    )
    return contract(args[0], left, args[1], right, out)


def contraction_flops(node: Node) -> int:
    left, right, _ = node.params["labels"]
    return 2 * math.prod(label_sizes(node.args[0], node.args[1], left, right).values())


CONTRACT = Primitive(
    "contract",
    _infer,
    None,  # the scheduler turns it into `mm` or `bmm`, once it knows the strides
    linear=((0,), (1,)),
    transpose=_transpose,
    batch=_batch,
    axes=lambda node: axis_rules.labelled(node.params["labels"][:2], node.params["labels"][2]),
    simplify=lambda a, b, labels: contract(a, labels[0], b, labels[1], labels[2]),
    flops=contraction_flops,
    singular=False,
)


def matmul(a: Node, b: Node) -> Node:
    """As `torch.matmul`."""
    left: list[Hashable] = [*range(2 - a.ndim, 0), "m", "k"] if a.ndim > 1 else ["k"]
    right: list[Hashable] = [*range(2 - b.ndim, 0), "k", "n"] if b.ndim > 1 else ["k"]
    out: list[Hashable] = [*range(2 - max(a.ndim, b.ndim), 0)]
    out += [label for label in "mn" if label in left + right]
    return contract(a, left, b, right, out)
