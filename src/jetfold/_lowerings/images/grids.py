"""Sampling an image on a grid, and the grid of an affine map."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.fused import fused, vjp_of
from jetfold._graph import Fates, Node, Nodes, Results, Shape, Tangents, Type, axis_rules
from jetfold._lowerings.images.channels import batch_images
from jetfold._lowerings.pointwise.rounding import FLOOR, ROUND
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.registry import Computed, aten, lowering

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _bounded(at: Node, size: int, padding: int, corners: bool) -> Node:
    """A coordinate in pixels, brought inside the image. On the border its slope is zero."""
    if padding == _ZEROS:
        return at
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    if padding == _REFLECTION and span:
        distance = p.where(at < low, low - at, at - low)
        folds = FLOOR(distance / span)
        rest = distance - folds * span
        at = p.where(p.eq(folds, FLOOR(folds / 2) * 2), rest, span - rest) + low
    return p.where(at <= 0, 0, p.where(at >= size - 1, size - 1, at))


def _cubic_weights(t: Node) -> list[Node]:
    """Keys's cubic convolution, with a = -3/4, at the distances 1 + t, t, 1 - t and 2 - t."""
    s = 1 - t
    near = [(u * 1.25 - 2.25) * u * u + 1 for u in (t, s)]
    return [t * s * s * -0.75, *near, s * t * t * -0.75]


def _taps(unit: Node, size: int, mode: int, padding: int, corners: bool) -> list[tuple[Node, Node]]:
    """Along one axis: each pixel that a coordinate in [-1, 1] reads, with its weight."""
    at = (unit + 1) * ((size - 1) / 2) if corners else (unit + 1) * (size / 2) - 0.5
    if mode != _CUBIC:
        at = _bounded(at, size, padding, corners)
    if mode == _NEAREST:
        return [(ROUND(at), p.like(1, at))]
    start = FLOOR(at)
    if mode == _LINEAR:
        return [(start, start + 1 - at), (start + 1, at - start)]
    weights = enumerate(_cubic_weights(at - start), -1)
    return [(_bounded(start + k, size, padding, corners), weight) for k, weight in weights]


def _sample(x: Node, grid: Node, settings: tuple[int, int, bool]) -> Node:
    (count, channels), space = x.shape[:2], x.shape[2:]
    points = p.reshape(grid, (count, 1, math.prod(grid.shape[1:-1]), len(space)))
    axes, step = [], 1
    for i, size in enumerate(reversed(space)):  # a grid lists the last axis first
        taps = []
        for pixel, weight in _taps(p.select(points, 3, i), size, *settings):
            inside = (pixel >= 0) & (pixel < size)
            taps.append((p.convert(p.where(inside, pixel, 0), torch.int64) * step, weight, inside))
        axes.append(taps)
        step *= size
    pixels, terms = p.reshape(x, (count, channels, step)), []
    for corner in itertools.product(*axes):
        index, weight, inside = (
            functools.reduce(join, values)
            for join, values in zip(
                (operator.add, operator.mul, operator.and_), zip(*corner, strict=True), strict=True
            )
        )
        terms.append(p.where(inside, p.gather(pixels, index, 2), 0) * weight)
    return p.reshape(functools.reduce(operator.add, terms), _sampled_type(x, grid).shape)


def _sampled_type(x: Node, grid: Node, **_: object) -> Type:
    return x.type.with_shape(x.shape[:2] + grid.shape[1:-1])


def _backward_kernel(
    ct: Tensor, x: Tensor, grid: Tensor, settings: tuple[int, int, bool], image: bool
) -> Computed:
    kernel = getattr(aten, f"grid_sampler_{x.dim() - 2}d_backward").default
    results = kernel(ct, x, grid, *settings, [image, True])
    return results if image else results[1:]


def _backward_definition(
    ct: Node, x: Node, grid: Node, settings: tuple[int, int, bool], image: bool
) -> list[Node]:
    return vjp_of(functools.partial(_sample, settings=settings), (x, grid), [ct], [image, True])


GRID_SAMPLE_BACKWARD = fused(
    "grid_sample_backward",
    _backward_kernel,
    _backward_definition,
    infer=lambda ct, x, grid, settings, image: [x.type] * image + [grid.type],
    batch=batch_images,
    axes=axis_rules.first(1),
)
"""The cotangent of the image, if `image`, and that of the grid."""


def _pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    parts = GRID_SAMPLE_BACKWARD(cotangent, *node.args, **node.params, image=bool(wanted[0]))
    return [None, *parts.unpack()][-2:]


def _batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Results:
    if mapped[0]:
        return batch_images(node, args, mapped, size)
    # Many grids on one image are one taller grid.
    x, grid = args[0], node.args[1]
    tall = p.reshape(p.move(args[1], 0, 1), p.resized(grid.shape, 1, size * grid.shape[1]))
    result = node.op(x, tall, **node.params)
    return p.move(p.reshape(result, (*node.shape[:2], size, *node.shape[2:])), 2, 0)


def _axes(node: Node) -> Fates:
    points = range(node.ndim - 2)
    image, grid = ["batch", "channels", *[None] * len(points)], ["batch", *points, None]
    return axis_rules.labelled([image, grid], ["batch", "channels", *points])


GRID_SAMPLE = fused(
    "grid_sample",
    lambda x, grid, settings: torch.grid_sampler(x, grid, *settings),
    _sample,
    infer=_sampled_type,
    pullback=_pullback,
    batch=_batch,
    axes=_axes,
)


@lowering(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(x: Node, grid: Node, mode: int, padding: int, corners: bool) -> Node:
    if 0 in (result := _sampled_type(x, grid)).shape:
        return p.zeros(result)
    return GRID_SAMPLE(widened(x), widened(grid), settings=(mode, padding, corners))


@lowering(aten.affine_grid_generator)
def _affine_grid(theta: Node, size: Shape, corners: bool) -> Node:
    wide, space = widened(theta), size[2:]
    columns = p.unbind(p.reshape(wide, (size[0], *[1] * len(space), *wide.shape[1:])), -1)
    grid = columns[-1]
    for i, count in enumerate(reversed(space)):
        steps = p.like(p.iota(count, theta.device), wide) * 2 - (count - 1)
        centres = steps / (max(count - 1, 1) if corners else count)
        grid = grid + columns[i] * p.reshape(centres, (count, *[1] * (i + 1)))
    return grid
