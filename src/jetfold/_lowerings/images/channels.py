"""The axis order of images inside this family's primitives: batch, space, channels.

Convolution, pooling and batch norm are fastest with channels adjacent in memory. The scheduler
expects a kernel's result to be contiguous, so the primitives say this with their axes. The moves
between two layers are views, and a network stays in that layout from end to end.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Results, Shape


def channels_last(x: Node) -> Node:
    return p.move(x, 1, -1)


def channels_first(x: Node) -> Node:
    return p.move(x, -1, 1)


def as_image(x: Tensor) -> Tensor:
    """For kernels: PyTorch's axes, over memory that is dense with the channels last."""
    # Kernels read the layout from the strides, those of unit axes too. A view renews them.
    return x.contiguous().view(-1).view(x.shape).movedim(-1, 1)


def blank_image(like: Tensor, shape: Sequence[int]) -> Tensor:
    """What a backward kernel takes only for its shape and layout."""
    return torch.empty(tuple(shape), dtype=like.dtype, device=like.device).movedim(-1, 1)


def per_axis(values: int | Sequence[int], rank: int) -> Shape:
    """One value may stand for all the spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * rank if len(values) == 1 else values


def image_labels(x: Node) -> list[Hashable]:
    """For an axis rule that keeps the batch and the channels, and mixes the space."""
    return ["batch", *[None] * (x.ndim - 2), "channels"]


def batch_images(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Results:
    """The batching rule of a kernel that treats the entries of every first axis independently."""
    merged = [
        p.reshape(x, (size * x.shape[1], *x.shape[2:])) for x in p.all_mapped(args, mapped, size)
    ]
    result = node.op(*merged, **node.params)
    if not node.parts:
        return p.reshape(result, (size, *node.shape))
    return [p.reshape(result[i], (size, *part.shape)) for i, part in enumerate(node.parts)]
