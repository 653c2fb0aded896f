"""The activations of `torch.nn`. Slopes are built from primitives that stay finite."""

import functools
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Primitive
from jetfold._lowerings.pointwise.arithmetic import unary
from jetfold._lowerings.registry import Computed, aten, lowering


def with_out(name: str, keyword: str = "out") -> Callable[..., Tensor]:
    """The kernel of an ATen operation whose Python binding takes no `out=`."""
    packet = getattr(aten, name)
    plain, writing = packet.default, getattr(packet, keyword)

    def kernel(*args: Tensor, out: torch.Tensor | None = None, **params: Hashable) -> Tensor:
        return plain(*args, **params) if out is None else writing(*args, **params, **{keyword: out})

    kernel.__name__ = name
    return kernel


SIN: Primitive = p.smooth("sin", torch.sin, lambda x, y: COS(x), singular=False)
COS: Primitive = p.smooth("cos", torch.cos, lambda x, y: -SIN(x), singular=False)
TANH = p.smooth("tanh", torch.tanh, lambda x, y: 1 - y * y, singular=False)
SIGMOID = p.smooth("sigmoid", torch.sigmoid, lambda x, y: y - y * y, singular=False)
ERF = p.smooth(
    "erf", torch.erf, lambda x, y: p.EXP(-(x * x)) * (2 / math.sqrt(math.pi)), singular=False
)
for _op in (SIN, COS, TANH, SIGMOID, ERF):
    lowering(getattr(aten, _op.name))(unary(_op))

RELU = p.pointwise(
    "relu",
    lambda x, out=None: torch.clamp_min(x, 0, out=out),
    lambda t, y, x: p.GATE(t, y),
    kinked=True,
    singular=False,
)
lowering(aten.relu)(RELU)


def _silu_slope(x: Node, y: Node) -> Node:
    s = SIGMOID(x)
    return s + y * (1 - s)


SILU = p.smooth("silu", with_out("silu"), _silu_slope, singular=False)
lowering(aten.silu)(SILU)


def _gelu_slope(x: Node, y: Node, approximate: str) -> Node:
    square = x * x
    if approximate == "none":
        density = p.EXP(square * -0.5) * (1 / math.sqrt(2 * math.pi))
        return ERF(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715  # gelu = x · sigmoid(scale (x + cubic x³))
    s = SIGMOID(x * (square * (scale * cubic) + scale))
    return s + x * (s - s * s) * (square * (3 * scale * cubic) + scale)


GELU = p.smooth("gelu", with_out("gelu"), _gelu_slope, singular=False)


@lowering(aten.gelu)
def _gelu(x: Node, *, approximate: str) -> Node:
    return GELU(x, approximate=approximate)


def _softplus_slope(x: Node, y: Node, beta: Number, threshold: Number) -> Node:
    scaled = x * beta
    return p.where(scaled > threshold, 1, SIGMOID(scaled))


SOFTPLUS = p.smooth("softplus", with_out("softplus"), _softplus_slope, singular=False)


@lowering(aten.softplus, numbers=(1,))
def _softplus(x: Node, beta: p.Operand, threshold: Number) -> Node:
    if isinstance(beta, Node):
        return SOFTPLUS(x * p.like(beta, x), beta=1, threshold=threshold) / p.like(beta, x)
    return SOFTPLUS(x, beta=beta, threshold=threshold)


@functools.cache
def _gate(name: str) -> Primitive:
    """`(t, x)`: PyTorch's backward kernel of a piecewise linear activation."""
    gate: Primitive = p.pointwise(
        f"{name}_gate",
        with_out(f"{name}_backward", "grad_input"),
        lambda dt, y, t, x, **params: gate(dt, x, **params),
        None,
        kinked=True,
        singular=False,
    )
    return gate


def _gated(name: str, *names: str, forward_only: str = "", **fixed: Hashable) -> Primitive:
    """A piecewise linear activation. Its tangent, in either mode, is PyTorch's backward kernel.

    `names` are its parameters, and `fixed` holds those that only the backward kernel takes.
    """
    gate = _gate(name)

    def tangent(t: Node, y: Node, x: Node, **params: Hashable) -> Node:
        params.pop(forward_only, None)
        return gate(t, x, **params, **fixed)

    op = p.pointwise(name, with_out(name), tangent, kinked=True, singular=False)
    lowering(getattr(aten, name))(lambda x, *values: op(x, **dict(zip(names, values, strict=True))))
    return op


LEAKY_RELU = _gated("leaky_relu", "negative_slope", self_is_result=False)
_gated("hardtanh", "min_val", "max_val")
_gated("threshold", "threshold", "value", forward_only="value")
_gated("hardshrink", "lambd")
_gated("softshrink", "lambd")


def _prelu_kernel(x: Tensor, slope: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(x.relu(), x.clamp(max=0), slope, out=out)


PRELU = p.pointwise(
    "prelu",
    _prelu_kernel,
    lambda t, y, x, slope: p.GATE(t, x) + (t - p.GATE(t, x)) * slope,
    lambda t, y, x, slope: t * (x - RELU(x)),
    singular=False,
)
lowering(aten._prelu_kernel)(PRELU)


@lowering(aten.leaky_relu, numbers=(1,))
def _leaky_relu(x: Node, slope: p.Operand) -> Node:
    if isinstance(slope, Node):
        return PRELU(x, p.like(slope, x))
    return LEAKY_RELU(x, negative_slope=slope)


def _hardswish_slope_kernel(x: Tensor, out: Tensor | None = None) -> Computed:
    slope = aten.hardswish_backward.default(x.new_ones(()).expand(x.shape), x)
    return slope if out is None else out.copy_(slope)


_WITHIN = _gate("hardtanh")

HARDSIGMOID = p.pointwise(
    "hardsigmoid",
    with_out("hardsigmoid"),
    lambda t, y, x: _WITHIN(t, x, min_val=-3, max_val=3) / 6,
    kinked=True,
    singular=False,
)
HARDSWISH_SLOPE = p.pointwise(
    "hardswish_slope",
    _hardswish_slope_kernel,
    lambda t, y, x: _WITHIN(t, x, min_val=-3, max_val=3) / 3,
    kinked=True,
    singular=False,
)
HARDSWISH = p.smooth(
    "hardswish", with_out("hardswish"), lambda x, y: HARDSWISH_SLOPE(x), singular=False
)


def _mish_slope(x: Node, y: Node) -> Node:
    squashed = TANH(SOFTPLUS(x, beta=1, threshold=20))
    return squashed + x * SIGMOID(x) * (1 - squashed * squashed)


MISH = p.smooth("mish", with_out("mish"), _mish_slope, singular=False)
for _op in (HARDSIGMOID, HARDSWISH, MISH):
    lowering(getattr(aten, _op.name))(_op)


_elu_backward = with_out("elu_backward", "grad_input")


def _elu_slope_kernel(x: Tensor, out: Tensor | None = None, **params: Number) -> Computed:
    ones = x.new_ones(()).expand(x.shape)
    return _elu_backward(ones, **params, is_result=False, self_or_result=x, out=out)


ELU_SLOPE = p.smooth(
    "elu_slope",
    _elu_slope_kernel,
    lambda x, y, input_scale, **_: p.GATE(y * input_scale, -x),
    singular=False,
)
"""At 0 it is that of the curved side, and its own slope that of the straight one, as in PyTorch."""
ELU = p.smooth(
    "elu", with_out("elu"), lambda x, y, **params: ELU_SLOPE(x, **params), singular=False
)


@lowering(aten.elu)
def _elu(x: Node, alpha: Number, scale: Number, input_scale: Number) -> Node:
    return ELU(x, alpha=alpha, scale=scale, input_scale=input_scale)


@lowering(aten.celu)
def _celu(x: Node, alpha: Number) -> Node:
    return _elu(x, alpha, 1, 1 / alpha)


@lowering(aten.glu)
def _glu(x: Node, dim: int) -> Node:
    half = x.shape[dim] // 2
    return p.narrow(x, dim, 0, half) * SIGMOID(p.narrow(x, dim, half, half))
