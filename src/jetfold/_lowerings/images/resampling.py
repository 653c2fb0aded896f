"""Interpolation in every mode, and the family of linear maps between images that it belongs to."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import ALL, Node, Primitive, Shape, Type, axis_rules
from jetfold._lowerings.images.channels import (
    as_image,
    batch_images,
    channels_first,
    channels_last,
    image_labels,
)
from jetfold._lowerings.promotion import doubled
from jetfold._lowerings.registry import aten, lowering
from jetfold._sparsity.rules import adds, copies


class Resampler(NamedTuple):
    forward: Primitive
    transposed: Primitive


def resampler(
    name: str, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> Resampler:
    """A linear map of each channel of (batch, *space, channels) onto a new `space`.

    The kernels `forward(x, settings)` and its transpose `backward(y, shape_of_x, settings)` give
    their results with PyTorch's axes.
    """

    def infer(x: Node, space: Shape, settings: tuple[Hashable, ...]) -> Type:
        return x.type.with_shape((x.shape[0], *space, x.shape[-1]))

    def simplify(x: Node, **params: Any) -> Node | None:
        result = infer(x, **params)
        return p.zeros(result) if 0 in x.shape + result.shape else None

    def primitive(name: str, kernel: Callable[..., Tensor], transposed: int) -> Primitive:
        return Primitive(
            name,
            infer,
            lambda x, space, settings: kernel(x, space, settings).movedim(1, -1),
            linear=ALL,
            transpose=lambda node, ct, _: [
                pair[transposed](
                    ct, space=node.args[0].shape[1:-1], settings=node.params["settings"]
                )
            ],
            batch=batch_images,
            axes=lambda node: axis_rules.labelled([image_labels(node)], image_labels(node)),
            simplify=simplify,
            singular=False,
        )

    def transpose_kernel(y: Tensor, space: Shape, settings: tuple[Hashable, ...]) -> Tensor:
        return backward(y, (y.shape[0], *space, y.shape[-1]), settings)

    pair: Resampler = Resampler(
        primitive(name, lambda x, _, settings: forward(x, settings), 1),
        primitive(f"{name}_transpose", transpose_kernel, 0),
    )
    return pair


# PyTorch's kernels have short cuts that ignore the scale factor, and not the same ones in each
# direction and layout. Where one may apply, the map is read off the forward kernel instead.


def _is_exact(old: int, new: int, scale: float | None) -> bool:
    """Whether an axis is scaled by a power of two, which no kernel can round differently."""
    return math.frexp(new / old)[0] == 0.5 and scale in (None, new / old)


def _nearest_kernel(
    name: str, space: Shape, settings: tuple[Hashable, ...], device: torch.device
) -> Tensor:
    dtype = torch.float32 if math.prod(space) <= 1 << 24 else torch.float64
    places = torch.arange(math.prod(space), dtype=dtype, device=device).view(1, 1, *space)
    result: Tensor = getattr(aten, name).default(places, *settings)
    return result[0, 0].long()


NEAREST = Primitive(
    "nearest_places",
    lambda name, space, settings, device: Type(settings[0], torch.int64, device),
    _nearest_kernel,
)
"""The place in the flattened space that each result copies."""


def _weights_kernel(name: str, axis: Any, corners: bool, device: torch.device) -> Tensor:
    old, new, scale = axis
    basis = torch.eye(old, dtype=torch.float64, device=device).view(old, 1, old, 1)
    basis = basis.repeat(1, 1, 1, 2)  # a second axis that changes size rules the short cuts out
    result: Tensor = getattr(aten, name).default(basis, (new, 3), corners, scale, None)
    return result[:, 0, :, 0].t().contiguous()


WEIGHTS = Primitive(
    "interpolation_weights",
    lambda name, axis, corners, device: Type((axis[1], axis[0]), torch.float64, device),
    _weights_kernel,
)
"""The matrix that resamples one `axis`, which is its old size, its new size and its scale."""


def _interpolation(name: str) -> None:
    forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
    op, transposed = resampler(
        name.strip("_"),
        lambda x, settings: forward(as_image(x), *settings),
        lambda y, shape, settings: backward(
            as_image(y), settings[0], (shape[0], shape[-1], *shape[1:-1]), *settings[1:]
        ),
    )

    if "nearest" in name:
        copies(op)
        adds(transposed)

    @lowering(forward)
    def interpolate(x: Node, space: Shape, *options: float | None) -> Node:
        image, settings = channels_last(x), (space, *options)
        axes = list(zip(x.shape[2:], space, options[-len(space) :], strict=True))
        if "nearest" in name and not all(_is_exact(*axis) for axis in axes):
            index = NEAREST(name=name, space=x.shape[2:], settings=settings, device=x.device)
            flat = p.reshape(image, (x.shape[0], math.prod(x.shape[2:]), x.shape[1]))
            return channels_first(p.take(flat, index, 1))
        same_size = any(old == new and scale not in (None, 1) for old, new, scale in axes)
        if ("aa" in name and (same_size or space[-1] == 1)) or ("cubic" in name and same_size):
            device = doubled(x).device
            rows, columns = (
                p.like(WEIGHTS(name=name, axis=axis, corners=options[0], device=device), x)
                for axis in axes
            )
            return p.matmul(p.matmul(rows, x), p.swap(columns))
        return channels_first(op(image, space=space, settings=settings))


for _name in _torch.interpolations():
    _interpolation(_name)
