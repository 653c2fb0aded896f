"""ReLU's relatives, and the other activations of `torch.nn`."""

from typing import Any

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Number, Primitive
from jetfold._lowerings.activations import RELU, SIGMOID, SOFTPLUS, TANH, with_out
from jetfold._lowerings.registry import lowering
from jetfold._lowerings.special import LOGSIGMOID

aten = torch.ops.aten


def _gated(name: str, *names: str, forward_only: str = "", **fixed: Any) -> Primitive:
    """A piecewise linear activation. Its tangent, in either mode, is PyTorch's backward kernel.

    `names` are its parameters, and `fixed` holds those that only the backward kernel takes.
    """
    gate: Primitive = p.pointwise(
        f"{name}_gate",
        with_out(f"{name}_backward", "grad_input"),
        lambda dt, y, t, x, **params: gate(dt, x, **params),
        None,
        kinked=True,
        singular=False,
    )

    def tangent(t: Node, y: Node, x: Node, **params: Any) -> Node:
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


@lowering(aten._prelu_kernel)
def _prelu(x: Node, slope: Node) -> Node:
    return p.where(x > 0, x, x * slope)


HARDSIGMOID = p.pointwise(
    "hardsigmoid",
    with_out("hardsigmoid"),
    lambda t, y, x: p.where(p.ABS(x) < 3, t / 6, 0),
    kinked=True,
    singular=False,
)
HARDSWISH = p.smooth(
    "hardswish",
    with_out("hardswish"),
    lambda x, y: p.where(x <= -3, 0, p.where(x < 3, x / 3 + 0.5, 1)),
    singular=False,
)


def _mish_slope(x: Node, y: Node) -> Node:
    squashed = TANH(SOFTPLUS(x, beta=1, threshold=20))
    return squashed + x * SIGMOID(x) * (1 - squashed * squashed)


MISH = p.smooth("mish", with_out("mish"), _mish_slope, singular=False)
for _op in (HARDSIGMOID, HARDSWISH, MISH):
    lowering(getattr(aten, _op.name))(_op)


def _elu_slope(x: Node, y: Node, alpha: Number, scale: Number, input_scale: Number) -> Node:
    # The branch that is not taken must not overflow. At 0 the curvature is 0, as in PyTorch.
    curved = p.EXP(RELU(-x) * -input_scale) * (alpha * scale * input_scale)
    return p.where(x > 0, scale, curved)


ELU = p.smooth("elu", with_out("elu"), _elu_slope, singular=False)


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


@lowering(aten.log_sigmoid_forward)
def _log_sigmoid_forward(x: Node) -> tuple[Node, Node]:
    scratch = p.STOP(p.EXP(-p.ABS(x))) if x.device == p.CPU else p.zeros(x.type.with_shape((0,)))
    return LOGSIGMOID(x), scratch
