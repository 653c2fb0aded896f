"""Pooling and unpooling. One-dimensional layers reach these by PyTorch's own definitions."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Fates, Node, Nodes, Primitive, Shape, Tangents, Type, axis_rules
from jetfold._lowerings.images.channels import (
    as_image,
    batch_images,
    blank_image,
    channels_first,
    channels_last,
    image_labels,
    per_axis,
)
from jetfold._lowerings.images.patches import Window, spread_over_windows, window_sums
from jetfold._lowerings.images.resampling import Resampler, resampler
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.reductions import mean
from jetfold._lowerings.registry import Computed, Lowered, aten, lowering
from jetfold._sparsity.rules import resembles


def _on_images(
    function: Callable[..., Node], x: Node, rank: int, *args: object, **params: Hashable
) -> Lowered:
    """Apply a primitive to an image, or a batch of them, that has PyTorch's axes."""
    result = function(channels_last(p.align(x, rank + 2)), *args, **params)
    parts = [channels_first(part) for part in (result.unpack() if result.parts else [result])]
    parts = [p.reshape(part, part.shape[-x.ndim :]) for part in parts]
    return parts if result.parts else parts[0]


def _positions(space: Shape, ceil: bool, *settings: Shape) -> Shape:
    """`settings` are the window's size, stride, padding and dilation."""
    counts = []
    for size, taps, stride, padding, gap in zip(space, *settings, strict=True):
        count = (size + 2 * padding - gap * (taps - 1) - 1 + (stride - 1) * ceil) // stride + 1
        starts_outside = ceil and (count - 1) * stride >= size + padding
        counts.append(count - starts_outside)
    return tuple(counts)


def _flat(x: Node) -> Node:
    return p.reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))


def _max_pool_jvp(node: Node, tangents: Tangents) -> Tangents:
    if tangents[0] is None:
        return [None, None]
    return [p.reshape(p.gather(_flat(tangents[0]), _flat(node[1]), 1), node.shape), None]


def _max_pool_type(x: Node, *_: Node, space: Shape, **__: object) -> list[Type]:
    values = x.type.with_shape((x.shape[0], *space, x.shape[-1]))
    return [values, values.with_dtype(torch.int64)]


def _max_pool_kernel(
    x: Tensor, *samples: Tensor, name: str, space: Shape, settings: tuple[Hashable, ...]
) -> Computed:
    parts = getattr(aten, name).default(as_image(x), *settings, *samples)
    return [part.movedim(1, -1) for part in parts]


def _max_pool_axes(node: Node) -> Fates:
    image, samples = image_labels(node), [("batch", "channels", None)] * len(node.args[1:])
    return axis_rules.labelled([image, *samples], image)


MAX_POOL = Primitive(
    "max_pool",
    _max_pool_type,
    _max_pool_kernel,
    jvp=_max_pool_jvp,
    batch=batch_images,
    axes=_max_pool_axes,
    singular=False,
    kinked=True,
)
"""The largest entry of each window, and its place in the flattened space."""


def _windows(node: Node, args: Nodes, transposed: bool = False) -> Node | None:
    """For patterns: pooling reads each window, unless the windows are adaptive or random."""
    if node.op is MAX_POOL and not node.params["name"].startswith("max_pool"):
        return None
    taps, stride, padding, gaps, *_ = node.params["settings"]
    window = Window(stride, padding, gaps if node.op is MAX_POOL else (1,) * len(taps))
    move = spread_over_windows if transposed else window_sums
    return move(args[0], node.params["space"], taps, window)


resembles(MAX_POOL, _windows)


def _register(rank: int) -> None:
    def operation(name: str) -> Any:
        return getattr(aten, name.format(f"{rank}d"))

    def window(size: Shape, stride: Shape, *others: Shape) -> list[Shape]:
        return [per_axis(values, rank) for values in (size, stride or size, *others)]

    @lowering(operation("max_pool{}_with_indices"))
    def max_pool(x: Node, *settings: Any) -> Lowered:
        sizes, ceil = window(*settings[:4]), settings[4]
        name, space = f"max_pool{rank}d_with_indices", _positions(x.shape[-rank:], ceil, *sizes)
        return _on_images(MAX_POOL, x, rank, name=name, space=space, settings=(*sizes, ceil))

    lowering(operation("max_pool{}"))(lambda *args: max_pool(*args)[0])

    @lowering(operation("adaptive_max_pool{}"))
    def adaptive_max_pool(x: Node, size: Shape) -> Lowered:
        name, space = f"adaptive_max_pool{rank}d", per_axis(size, rank)
        return _on_images(MAX_POOL, x, rank, name=name, space=space, settings=(space,))

    @lowering(operation("fractional_max_pool{}"))
    def fractional_max_pool(x: Node, taps: Shape, size: Shape, samples: Node) -> Lowered:
        name, space = f"fractional_max_pool{rank}d", per_axis(size, rank)
        samples = p.narrow(samples, 0, 0, p.align(x, rank + 2).shape[0])
        return _on_images(
            MAX_POOL, x, rank, samples, name=name, space=space, settings=(taps, space)
        )

    def averaging(name: str, shared: bool) -> Resampler:
        """`shared` says whether the backward kernel takes the settings too."""
        forward, backward = operation(name).default, operation(name + "_backward").default
        return resampler(
            name.format(f"{rank}d").strip("_"),
            lambda x, settings: forward(as_image(x), *settings),
            lambda y, shape, settings: backward(
                as_image(y), blank_image(y, shape), *(settings if shared else ())
            ),
        )

    average, adaptive = averaging("avg_pool{}", True), averaging("_adaptive_avg_pool{}", False)
    resembles(average.forward, _windows)
    resembles(average.transposed, functools.partial(_windows, transposed=True))

    @lowering(operation("avg_pool{}"))
    def avg_pool(x: Node, size: Shape, stride: Shape, padding: Shape, *options: bool) -> Lowered:
        sizes = window(size, stride, padding)
        space = _positions(x.shape[-rank:], options[0], *sizes, (1,) * rank)
        return _on_images(average.forward, x, rank, space=space, settings=(*sizes, *options))

    @lowering(operation("adaptive_avg_pool{}"), operation("_adaptive_avg_pool{}"))
    def adaptive_avg_pool(x: Node, size: Shape) -> Lowered:
        space = per_axis(size, rank)
        if math.prod(space) == 1:
            return _on_images(mean, x, rank, tuple(range(1, rank + 1)), keep=True)
        return _on_images(adaptive.forward, widened(x), rank, space=space, settings=(space,))


_register(2)
_register(3)


@lowering(aten.max_pool1d)
def _max_pool1d(
    x: Node, size: Shape, stride: Shape, padding: Shape, gap: Shape, ceil: bool
) -> Lowered:
    """PyTorch's definition picks a kernel that gives no indices when it sees no gradient."""
    sizes = [(1, *size), (1, *(stride or size)), (0, *padding), (1, *gap)]
    plane = p.unsqueeze(x, -2)
    name, space = "max_pool2d_with_indices", _positions(plane.shape[-2:], ceil, *sizes)
    pooled = _on_images(MAX_POOL, plane, 2, name=name, space=space, settings=(*sizes, ceil))
    return p.squeeze(pooled[0], -2)


LAST_WRITER = Primitive(
    "last_writer",
    lambda index, size: index.type.with_shape((*index.shape[:-1], size)),
    lambda index, size: index.new_zeros((*index.shape[:-1], size)).scatter_reduce_(
        -1,
        index,
        torch.arange(1, index.shape[-1] + 1, device=index.device).expand_as(index),
        "amax",
    ),
    batch=p.batch_leading(),
    axes=axis_rules.leading(1),
)
"""For each of `size` places, one more than the last position whose index names it, or else 0."""


@lowering(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(x: Node, index: Node, space: Shape, *_: Shape) -> Node:
    """Where windows overlap an index can repeat, and then only the last value is kept."""
    outer = x.shape[: -len(space)]
    flat = (*outer, math.prod(x.shape[len(outer) :]))
    source = LAST_WRITER(p.reshape(index, flat), size=math.prod(space))
    values = p.embed(p.reshape(x, flat), -1, 1, flat[-1] + 1)
    return p.reshape(p.gather(values, source, -1), outer + space)
