"""PyTorch's backward kernels, which custom Functions and `torch.nn.grad` call by name.

Each is the pullback of its forward operation's lowering, so it has every derivative itself.
"""

import math
from typing import Any

from jetfold import _primitives as p
from jetfold._autodiff.fused import vjp_of
from jetfold._graph import Node, Number, Shape
from jetfold._lowerings.registry import LOWERINGS, Lowered, Overload, aten, lowering


def _pulled(forward: Overload, cotangent: Node, x: Node, *args: object, **kwargs: object) -> Node:
    function = LOWERINGS[forward].function
    return vjp_of(lambda x: function(x, *args, **kwargs), [x], [cotangent], [True])[0]


def _register(name: str) -> None:
    """For a kernel that takes a cotangent, and then the arguments of the forward operation."""

    @lowering(getattr(aten, f"{name}_backward"))
    def lower(cotangent: Node, x: Node, *args: object, **kwargs: object) -> Lowered:
        forward = getattr(aten, name).default
        if cotangent.dtype != x.dtype or (name in _ELEMENTWISE and cotangent.shape != x.shape):
            return NotImplemented
        return _pulled(forward, cotangent, x, *args, **kwargs)


_ELEMENTWISE = ("gelu", "hardsigmoid", "hardswish", "hardtanh", "mish", "silu", "softplus")
for _name in (*_ELEMENTWISE, "avg_pool2d", "avg_pool3d", "glu"):
    _register(_name)

lowering(aten.tanh_backward)(lambda ct, y: ct * p.conj(1 - y * y))
lowering(aten.sigmoid_backward)(lambda ct, y: ct * p.conj(y * (1 - y)))


@lowering(aten.threshold_backward)
def _threshold_backward(cotangent: Node, x: Node, threshold: Number) -> Node:
    return p.where(x <= p.like(threshold, x), 0, cotangent)


@lowering(aten.native_dropout_backward)
def _dropout_backward(cotangent: Node, mask: Node, scale: float) -> Lowered:
    return cotangent * p.like(mask, cotangent) * scale if cotangent.inexact else NotImplemented


def _register_max_pool(rank: int) -> None:
    @lowering(getattr(aten, f"max_pool{rank}d_with_indices_backward"))
    def lower(cotangent: Node, x: Node, *settings: Any) -> Node:
        """The last setting holds the place of each maximum in its own plane."""
        shape = (*x.shape[:-rank], math.prod(cotangent.shape[-rank:]))
        flat, places = p.reshape(cotangent, shape), p.reshape(settings[-1], shape)
        return p.reshape(p.scatter_add(flat, places, -1, math.prod(x.shape[-rank:])), x.shape)


_register_max_pool(2)
_register_max_pool(3)


@lowering(aten.convolution_backward)
def _convolution_backward(
    cotangent: Node, x: Node, weight: Node, bias_shape: Shape | None, *settings: Any
) -> list[Node | None]:
    *window, wanted = settings
    convolve = LOWERINGS[aten.convolution.default].function
    bias = p.zeros(weight.type.with_shape(cotangent.shape[1:2]))
    found = iter(vjp_of(lambda *xs: convolve(*xs, *window), (x, weight, bias), [cotangent], wanted))
    return [next(found) if want else None for want in wanted]
