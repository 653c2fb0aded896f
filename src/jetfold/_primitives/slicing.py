"""Primitives that cut and join along one axis, and the diagonal."""

from collections.abc import Iterable, Sequence

import torch

from jetfold._graph import (
    ALL,
    Kept,
    Node,
    Primitive,
    Shape,
    Tangents,
    Type,
    asymptotic,
    axes_with,
    axis_rules,
    typical,
)
from jetfold._primitives.constant import BASIS, TABLE
from jetfold._primitives.shape import (
    BROADCAST,
    PERMUTE,
    RESHAPE,
    batch_leading,
    broadcast,
    full,
    is_squeeze,
    move,
    on_slices,
    reshape,
    squeeze,
    unsqueeze,
    value_of,
    zeros,
)

_LONG_STACK = 16


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _window(axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, start + count * step, step))


def _source(x: Node, axis: int, start: int, count: int, step: int) -> tuple[Node, int, int]:
    """Follow a window back through slices, joins and embeddings: a loop of writes chains many."""
    while x.op in (SLICE, CONCAT, EMBED) and x.params["axis"] == axis:
        if x.op is SLICE:
            stride = x.params["step"]
            x, start, step = x.args[0], x.params["start"] + start * stride, step * stride
            continue
        if x.op is EMBED and x.params["step"] != 1:
            break
        offset = x.params.get("start", 0)
        for part in x.args:
            if offset <= start and start + (count - 1) * step < offset + part.shape[axis]:
                x, start = part, start - offset
                break
            offset += part.shape[axis]
        else:
            break
    return x, start, step


def _spreads(x: Node) -> bool:
    """`take` is known by its name, since it is built on this file."""
    places = x.op is EMBED or (x.op.name == "take" and x.args[1].op is TABLE)
    return places and typical(x.size) >= _LONG_STACK * typical(x.args[0].size)


def _is_cheap_to_slice(x: Node, axis: int, count: int) -> bool:
    """Whether to slice a node's arguments and not its result.

    That holds for any kept axis, but the whole node may have other users, and its work would then
    be done twice. So only views, joins of a few single entries, and nodes that spread a few entries
    over a long axis take part.
    """
    if count == 1 and _spreads(x) and x.params["axis"] != axis:
        return True
    if x.op in (CONCAT, EMBED) and (own := x.params["axis"]) != axis:
        single = all(part.shape[own] == 1 for part in x.args)
        return single and (x.op is EMBED or (count == 1 and len(x.args) <= 16))
    return x.op in (BROADCAST, PERMUTE) or is_squeeze(x)


def _simplify_slice(x: Node, axis: int, start: int, count: int, step: int) -> Node | None:
    """Move a slice towards the node that makes its entries, so that the other entries are dead."""
    shape = resized(x.shape, axis, count)
    if count == x.shape[axis]:
        return x
    if 0 in shape:
        return zeros(x.type.with_shape(shape))
    inner, params = x.args[0] if x.args else x, x.params
    if _is_cheap_to_slice(x, axis, count):
        pairs = zip(x.args, axes_with(x, Kept(axis)), strict=True)
        cut = [arg if own is None else narrow(arg, own, start, count, step) for arg, own in pairs]
        return on_slices(x, cut, shape)
    source, first, stride = _source(x, axis, start, count, step)
    if source is not x:
        return narrow(source, axis, first, count, stride)
    if x.op is EMBED and params["axis"] == axis and count == 1:
        position, miss = divmod(start - params["start"], params["step"])
        if miss or not 0 <= position < inner.shape[axis]:
            return zeros(x.type.with_shape(shape))
        return narrow(inner, axis, position, 1)
    if x.op is DIAGONAL_MATRIX and count == 1 and axis >= x.ndim - 2:
        entry = unsqueeze(narrow(inner, -1, start, 1), -1)
        return embed(entry, 2 * x.ndim - 3 - axis, start, x.shape[-1])
    if x.op is BASIS and count == 1:
        return embed(full(1, x.type.with_shape((1, 1))), 1 - axis, start, x.shape[0])
    return None


SLICE = Primitive(
    "slice",
    lambda x, axis, start, count, step: x.type.with_shape(resized(x.shape, axis, count)),
    lambda x, axis, start, count, step: x[_window(axis, start, count, step)],
    linear=ALL,
    transpose=lambda node, ct, _: [
        embed(
            ct,
            node.params["axis"],
            node.params["start"],
            node.args[0].shape[node.params["axis"]],
            node.params["step"],
        )
    ],
    batch=batch_leading("axis"),
    axes=axis_rules.along("axis"),
    simplify=_simplify_slice,
    view=True,
    singular=False,
)


def narrow(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """`count` entries along an axis, `step` apart."""
    return SLICE(x, axis=axis % x.ndim, start=start, count=count, step=step if count > 1 else 1)


def select(x: Node, axis: int, index: int) -> Node:
    if not -x.shape[axis] <= index < x.shape[axis]:
        raise IndexError(f"index {index} is out of range for axis {axis} of {x}")
    return squeeze(narrow(x, axis, index % x.shape[axis], 1), axis)


def unbind(x: Node, axis: int = 0) -> list[Node]:
    return [select(x, axis, index) for index in range(x.shape[axis])]


def _embed_kernel(x: torch.Tensor, axis: int, start: int, size: int, step: int) -> torch.Tensor:
    result = x.new_zeros(resized(tuple(x.shape), axis, size))
    result[_window(axis, start, x.shape[axis], step)] = x
    return result


def _simplify_embed(x: Node, axis: int, start: int, size: int, step: int) -> Node | None:
    if size == x.shape[axis]:
        return x
    if x.size == 0 or value_of(x) == 0:
        return zeros(x.type.with_shape(resized(x.shape, axis, size)))
    return None


EMBED = Primitive(
    "embed",
    lambda x, axis, start, size, step: x.type.with_shape(resized(x.shape, axis, size)),
    _embed_kernel,
    linear=ALL,
    transpose=lambda node, ct, _: [
        narrow(
            ct,
            node.params["axis"],
            node.params["start"],
            node.args[0].shape[node.params["axis"]],
            node.params["step"],
        )
    ],
    batch=batch_leading("axis"),
    axes=axis_rules.along("axis"),
    simplify=_simplify_embed,
    singular=False,
)


def embed(x: Node, axis: int, start: int, size: int, step: int = 1) -> Node:
    """Place `x` among zeros, along an axis of `size` entries: the transpose of `narrow`."""
    step = step if x.shape[axis] > 1 else 1
    return EMBED(x, axis=axis % x.ndim, start=start, size=size, step=step)


def _concat_type(*parts: Node, axis: int) -> Type:
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    if any(
        resized(p.shape, axis, shape[axis]) != shape or p.dtype != parts[0].dtype for p in parts
    ):
        raise ValueError(f"cannot concatenate {parts} along axis {axis}")
    return parts[0].type.with_shape(shape)


def _simplify_concat(*parts: Node, axis: int) -> Node | None:
    filled = [part for part in parts if part.shape[axis]] or [parts[0]]
    if len(filled) == 1:
        return filled[0]
    if len(filled) < len(parts):
        return concat(filled, axis)
    if value_of(parts[0]) is not None and all(part is parts[0] for part in parts):
        return broadcast(parts[0].args[0], _concat_type(*parts, axis=axis).shape)
    runs = _runs_of_rows(parts, axis)
    return (
        concat([_joined_rows(run, axis) for run in runs], axis) if len(runs) < len(parts) else None
    )


def _rows_in(part: Node, axis: int) -> tuple[Node, int, int] | None:
    """The long stack, the first row and the count, if a part is some rows or one reshaped row."""
    rows = part.args[0] if part.op is RESHAPE and part.args[0].shape[:1] == (1,) else part
    if rows.op is not SLICE or (rows.params["axis"], rows.params["step"]) != (0, 1):
        return None
    if asymptotic(rows.args[0].shape[0]) < _LONG_STACK or (rows is part and axis):
        return None
    return rows.args[0], rows.params["start"], rows.params["count"]


def _runs_of_rows(parts: Sequence[Node], axis: int) -> list[list[Node]]:
    """A Python loop takes a stack apart and joins the rows again. Neighbours need neither."""
    runs: list[list[Node]] = []
    following = None
    for part in parts:
        rows = _rows_in(part, axis)
        kind = part.shape if part.op is RESHAPE else None
        if rows is None or following != (rows[0], rows[1], kind):
            runs.append([])
        runs[-1].append(part)
        following = rows and (rows[0], rows[1] + rows[2], kind)
    return runs


def _joined_rows(run: Sequence[Node], axis: int) -> Node:
    first, last = _rows_in(run[0], axis), _rows_in(run[-1], axis)
    if len(run) == 1 or first is None or last is None:
        return run[0]
    rows, shape = narrow(first[0], 0, first[1], last[1] + last[2] - first[1]), run[0].shape
    if run[0].op is not RESHAPE:
        return rows
    rows = move(reshape(rows, (len(run), *shape)), 0, axis)
    return reshape(rows, resized(shape, axis, len(run) * shape[axis]))


def _transpose_concat(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    axis, start = node.params["axis"], 0
    pieces: list[Node | None] = []
    for part, want in zip(node.args, wanted, strict=True):
        pieces.append(narrow(cotangent, axis, start, part.shape[axis]) if want else None)
        start += part.shape[axis]
    return pieces


CONCAT = Primitive(
    "concat",
    _concat_type,
    lambda *parts, axis: torch.cat(parts, axis),
    linear=ALL,
    transpose=_transpose_concat,
    batch=batch_leading("axis"),
    axes=axis_rules.along("axis"),
    simplify=_simplify_concat,
    singular=False,
)


def concat(parts: Iterable[Node], axis: int = 0) -> Node:
    parts = tuple(parts)
    return CONCAT(*parts, axis=axis % parts[0].ndim)


def stack(parts: Iterable[Node], axis: int = 0) -> Node:
    return concat([unsqueeze(part, axis) for part in parts], axis)


FLIP = Primitive(
    "flip",
    lambda x, dims: x.type,
    torch.flip,
    linear=ALL,
    transpose=lambda node, ct, _: [flip(ct, node.params["dims"])],
    batch=batch_leading("dims"),
    axes=axis_rules.along("dims"),
    simplify=lambda x, dims: x if all(x.shape[axis] == 1 for axis in dims) else None,
    singular=False,
)


def flip(x: Node, axes: Iterable[int]) -> Node:
    return FLIP(x, dims=tuple(sorted(axis % x.ndim for axis in axes))) if x.ndim else x


def _simplify_diagonal(x: Node) -> Node | None:
    if x.shape[-1] == 1:
        return squeeze(x, -1)
    if x.op is SLICE and (inner := x.args[0]).op is SLICE and inner.args[0].op is DIAGONAL_MATRIX:
        # The same window of the rows and of the columns, as in `matrix[1:, 1:]`.
        axes = {x.params["axis"], inner.params["axis"]}
        if axes == {x.ndim - 2, x.ndim - 1} and {**inner.params, "axis": 0} == {
            **x.params,
            "axis": 0,
        }:
            return SLICE(inner.args[0].args[0], **{**x.params, "axis": x.ndim - 2})
    return x.args[0] if x.op is DIAGONAL_MATRIX else None


DIAGONAL: Primitive = Primitive(
    "diagonal",
    lambda x: x.type.with_shape(x.shape[:-1]),
    lambda x: x.diagonal(0, -2, -1),
    linear=ALL,
    transpose=lambda node, ct, _: [DIAGONAL_MATRIX(ct)],
    batch=batch_leading(),
    axes=axis_rules.leading(2),
    simplify=_simplify_diagonal,
    view=True,
    singular=False,
)
"""The diagonal of square matrices in the last two axes."""

DIAGONAL_MATRIX: Primitive = Primitive(
    "diagonal_matrix",
    lambda x: x.type.with_shape((*x.shape, x.shape[-1])),
    torch.diag_embed,
    linear=ALL,
    transpose=lambda node, ct, _: [DIAGONAL(ct)],
    batch=batch_leading(),
    axes=axis_rules.leading(1),
    singular=False,
)
