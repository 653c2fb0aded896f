"""The activations of coordinate networks. Slopes are built from primitives that stay finite."""

import math
from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Primitive
from jetfold._lowerings.pointwise.arithmetic import unary
from jetfold._lowerings.registry import aten, lowering


def with_out(name: str, keyword: str = "out") -> Any:
    """The kernel of an ATen operation whose Python binding takes no `out=`."""
    packet = getattr(aten, name)
    plain, writing = packet.default, getattr(packet, keyword)

    def kernel(*args: Any, out: torch.Tensor | None = None, **params: Any) -> Any:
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


@lowering(aten.softplus)
def _softplus(x: Node, beta: Number, threshold: Number) -> Node:
    return SOFTPLUS(x, beta=beta, threshold=threshold)
