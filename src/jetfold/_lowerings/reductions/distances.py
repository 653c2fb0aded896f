"""Distances between all pairs of points. A zero distance has zero derivatives, as in PyTorch."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.fused import fused, vjp_of
from jetfold._graph import Fates, Node, Primitive, Shape, Tangents, axis_rules
from jetfold._limits.squares import KINKS, Kink, whole
from jetfold._lowerings.movement.factories import FACTORY
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.extrema import amax, amin
from jetfold._lowerings.reductions.reductions import LENGTH
from jetfold._lowerings.registry import Computed, aten, given_shapes, lowering
from jetfold._targets import target_of

_FEW_COORDINATES = 8
"""Up to this many, the differences of all pairs take little more memory than the distances."""
_ALWAYS_PRODUCTS, _NEVER_PRODUCTS = 1, 2
"""Values of `compute_mode`."""
_MANY_POINTS = 25
"""By default, PyTorch expands the square above this many points."""


def _largest_jvp(node: Node, tangents: Tangents) -> Node:
    """Every coordinate that ties gets the whole slope, as in PyTorch's distance kernels."""
    (x,), (t,), axis = node.args, tangents, node.params["axis"]
    assert t is not None
    return p.sum_(t * p.where(p.eq(p.ABS(x), p.unsqueeze(node, axis)), p.SIGN(x), 0), axis)


LARGEST_MAGNITUDE = Primitive(
    "largest_magnitude",
    lambda x, axis: x.type.with_shape(p.without(x.shape, [axis])),
    lambda x, axis: x.abs().amax(axis),
    jvp=_largest_jvp,
    batch=p.batch_leading("axis"),
    axes=axis_rules.reducing("axis"),
    kinked=True,
    singular=False,
)


def _root(total: Node, power: float) -> Node:
    zero = total <= 0
    safe = p.where(zero, 1, total)
    return p.where(zero, 0, safe ** (1 / power))


def _length(x: Node, power: float) -> Node:
    """The norm along the first axis, which leaves the kernels a long last one."""
    if power == 0 or not x.size:
        return p.sum_(p.ABS(p.SIGN(x)), 0)
    if power == 1:
        return p.sum_(p.ABS(x), 0)
    if power == math.inf:
        return LARGEST_MAGNITUDE(x, axis=0)
    if power == 2:
        return LENGTH(p.sum_(x**2, 0))
    # Below 1, the slope is infinite at any zero coordinate, and PyTorch takes it as zero.
    flat = p.eq(x if power < 1 else p.sum_(p.ABS(x), 0), 0)
    return _root(p.sum_(p.where(flat, 0, p.ABS(p.where(flat, 1, x)) ** power), 0), power)


def _by_differences(x: Node, y: Node, power: float) -> Node:
    x, y = (p.move(p.align(v, max(x.ndim, y.ndim)), -1, 0) for v in (x, y))
    return _length(p.unsqueeze(x, -1) - p.unsqueeze(y, -2), power)


def _squares_kernel(x: Tensor, y: Tensor, exact: bool) -> Tensor:
    """|x|² + |y|² - 2 x·y as one product. Double precision absorbs the cancellation."""
    if exact:
        distances: Tensor = aten._cdist_forward.default(x, y, 2, _NEVER_PRODUCTS)
        return distances.square()
    a, b = (v.double() for v in (x, y))
    # The squares shrink by a bound on the rounding error, so equal points are at distance zero.
    shrink = 1 - (a.shape[-1] + 16) * 2.0**-53
    aa, bb = (v.square().sum(-1, keepdim=True) * shrink for v in (a, b))
    left = torch.cat([a * -2, aa, torch.ones_like(aa)], -1)
    right = torch.cat([b, torch.ones_like(bb), bb], -1)
    return (left @ right.mT).to(x.dtype).clamp_min_(0)


def _centred(x: Node, y: Node) -> tuple[Node, Node]:
    """From the point of their bounding box that is nearest the origin, so no coordinate grows."""
    points = p.DETACH(p.concat([x, y], -2))
    low, high = amin(points, -2, keep=True), amax(points, -2, keep=True)
    centre = p.where(low > 0, low, p.where(high < 0, high, 0))
    return x - centre, y - centre


def _squares_jvp(node: Node, tangents: Tangents) -> Node:
    """2 (x - y)·(dx - dy), multiplied out into one product."""
    left, right = [], []
    for i, (own, other) in enumerate(itertools.permutations(_centred(*node.args))):
        if (t := tangents[i]) is not None:
            moving = [t * -2, p.sum_(own * t, -1, keep=True) * 2]
            fixed = [other, p.full(1, other.type.with_shape((*other.shape[:-1], 1)))]
            left += fixed if i else moving
            right += moving if i else fixed
    return p.matmul(p.concat(left, -1), p.swap(p.concat(right, -1)))


def _squares_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    x, y = _centred(*node.args)
    return [
        (own * p.sum_(weights, -1, keep=True) - p.matmul(weights, other)) * 2 if want else None
        for want, own, other, weights in zip(
            wanted, (x, y), (y, x), (cotangent, p.swap(cotangent)), strict=True
        )
    ]


def _pair_axes(node: Node) -> Fates:
    batch = range(node.ndim - 2)
    return axis_rules.labelled([[*batch, "x", None], [*batch, "y", None]], [*batch, "x", "y"])


SQUARED_DISTANCES = Primitive(
    "squared_distances",
    lambda x, y, exact: x.type.with_shape((*x.shape[:-1], y.shape[-2])),
    _squares_kernel,
    jvp=_squares_jvp,
    pullback=_squares_pullback,
    batch=p.batch_leading(),
    axes=_pair_axes,
    flops=lambda node: 3 * node.size * node.args[0].shape[-1],
    singular=False,
)
"""Euclidean, between points with equal leading axes. Its derivatives are matrix products."""


def _pulled_definition(cotangent: Node, x: Node, y: Node, distances: Node, power: float) -> Node:
    return vjp_of(lambda x, y: _by_differences(x, y, power), (x, y), [cotangent], (True, False))[0]


def _pulled_kernel(*tensors: Tensor, power: float) -> Computed:
    cotangent, x, y, distances = (tensor.contiguous() for tensor in tensors)
    return aten._cdist_backward.default(cotangent, x, y, power, distances)


def _pulled_axes(node: Node) -> Fates:
    batch = range(node.ndim - 2)
    pairs, x, y = [*batch, "x", "y"], [*batch, "x", None], [*batch, "y", None]
    return axis_rules.labelled([pairs, x, y, pairs], x)


DISTANCES_PULLED = fused(
    "cdist_backward",
    _pulled_kernel,
    _pulled_definition,
    batch=p.batch_leading(),
    axes=_pulled_axes,
    flops=lambda node: 4 * node.args[0].size * node.shape[-1],
)


def _distances_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    x, y = node.args
    return [
        DISTANCES_PULLED(cotangent, x, y, node, **node.params) if wanted[0] else None,
        DISTANCES_PULLED(p.swap(cotangent), y, x, p.swap(node), **node.params)
        if wanted[1]
        else None,
    ]


DISTANCES = fused(
    "cdist",
    lambda x, y, power: aten._cdist_forward.default(x, y, power, _NEVER_PRODUCTS),
    _by_differences,
    pullback=_distances_pullback,
    batch=p.batch_leading(),
    axes=_pair_axes,
    flops=lambda node: 3 * node.size * node.args[0].shape[-1],
)
"""On kernels that never hold the differences of all pairs."""
KINKS[DISTANCES] = Kink(
    lambda node: (
        whole(SQUARED_DISTANCES(*node.args, exact=True)) if node.params["power"] == 2 else None
    )
)


@lowering(aten.cdist, aten._cdist_forward)
def _cdist(x: Node, y: Node, power: float, mode: int | None) -> Node:
    x, y = widened(x), widened(y)
    many = mode != _NEVER_PRODUCTS and max(x.shape[-2], y.shape[-2]) > _MANY_POINTS
    has_doubles = target_of(x.device).kernels.float64
    by_products = power == 2 and has_doubles and (many or mode == _ALWAYS_PRODUCTS)
    if not x.size * y.size or power == 0 or (x.shape[-1] <= _FEW_COORDINATES and not by_products):
        return _by_differences(x, y, power)
    batch = p.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (p.broadcast(v, batch + v.shape[-2:]) for v in (x, y))
    if by_products:
        return LENGTH(SQUARED_DISTANCES(x, y, exact=False))
    return DISTANCES(x, y, power=power)


@lowering(aten._euclidean_dist)
def _euclidean_dist(x: Node, y: Node) -> Node:
    return _cdist(x, y, 2, _ALWAYS_PRODUCTS)


@lowering(aten.pdist, aten._pdist_forward)
def _pdist(x: Node, power: float) -> Node:
    return _pdist_of([(x.shape[0] * (x.shape[0] - 1) // 2,)], x, power)


@given_shapes(aten.pdist, aten._pdist_forward)
def _pdist_of(shapes: Sequence[Shape], x: Node, power: float) -> Node:
    count, op, shape = x.shape[0], aten.triu_indices.default, (2, *shapes[0])
    pairs = FACTORY(op=op, args=(count, count, 1), shape=shape, dtype=torch.int64, device=x.device)
    first, second = p.unbind(pairs)
    if x.shape[1] <= _FEW_COORDINATES:
        return _length(p.take(p.swap(x), first, 1) - p.take(p.swap(x), second, 1), power)
    return p.take(p.reshape(_cdist(x, x, power, _NEVER_PRODUCTS), (-1,)), first * count + second)
