"""Views whose entries may overlap in memory: `unfold` and `as_strided`."""

import torch

from jetfold import _primitives as p
from jetfold._graph import ALL, Node, Primitive, Shape, axis_rules
from jetfold._lowerings.registry import aten, lowering
from jetfold._sparsity.rules import adds, copies


def _windows(shape: Shape, axis: int, size: int, step: int) -> Shape:
    return (*p.resized(shape, axis, (shape[axis] - size) // step + 1), size)


UNFOLD: Primitive = Primitive(
    "unfold",
    lambda x, axis, size, step: x.type.with_shape(_windows(x.shape, axis, size, step)),
    lambda x, axis, size, step: x.unfold(axis, size, step),
    linear=ALL,
    transpose=lambda node, ct, _: [
        FOLD(ct, length=node.args[0].shape[node.params["axis"]], **node.params)
    ],
    batch=p.batch_leading("axis"),
    axes=axis_rules.along("axis"),
    view=True,
    singular=False,
)
FOLD: Primitive = Primitive(
    "fold",
    lambda x, axis, length, **_: x.type.with_shape(p.resized(x.shape[:-1], axis, length)),
    lambda x, axis, size, step, length: aten.unfold_backward.default(
        x, p.resized(x.shape[:-1], axis, length), axis, size, step
    ),
    linear=ALL,
    transpose=lambda node, ct, _: [
        UNFOLD(ct, **{k: node.params[k] for k in ("axis", "size", "step")})
    ],
    batch=p.batch_leading("axis"),
    axes=axis_rules.along("axis"),
    singular=False,
)
"""Windows added up where they overlap: the transpose of `UNFOLD`."""
copies(UNFOLD)
adds(FOLD)


@lowering(aten.unfold.default)
def unfold(x: Node, axis: int, size: int, step: int) -> Node:
    """An axis becomes the windows that start `step` apart, and a new last axis their entries."""
    if not x.ndim:
        return p.narrow(p.reshape(x, (1,)), 0, 0, size)
    return UNFOLD(x, axis=axis % x.ndim, size=size, step=step)


@lowering(aten.unfold_backward)
def _unfold_backward(x: Node, shape: Shape, axis: int, size: int, step: int) -> Node:
    if not shape:
        return p.sum_(x)
    axis %= len(shape)
    return FOLD(x, axis=axis, size=size, step=step, length=shape[axis])


@lowering(aten.as_strided.default)
def _as_strided(storage: Node, shape: Shape, strides: Shape, offset: None) -> Node:
    """Of a contiguous vector, to which the tracer reduces every other case."""
    if 0 in shape:
        return p.zeros(storage.type.with_shape(shape))
    places = p.scalar(0, torch.int64, storage.device)
    for size, step in zip(shape, strides, strict=True):
        places = p.unsqueeze(places, -1) + p.iota(size, storage.device) * step
    return p.take(storage, places)
