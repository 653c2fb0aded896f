"""The incomplete gamma function P(α, x), and the derivatives of gamma draws."""

import math

import torch

from jetfold import _primitives as p
from jetfold._autodiff.fused import fused
from jetfold._graph import Node, Primitive, axis_rules
from jetfold._lowerings.pointwise.arithmetic import binary
from jetfold._lowerings.pointwise.special import DIGAMMA, EXPM1, LGAMMA, XLOGY
from jetfold._lowerings.promotion import doubled
from jetfold._lowerings.reductions.extrema import clamp
from jetfold._lowerings.registry import aten, lowering

_SPACING = 1 / 10


def half_line(like: Node, reach: float) -> tuple[Node, Node]:
    """The abscissae and weights for an integral over 0 < u < reach, whose integrand decays.

    This is the trapezoidal rule after the substitution u = exp(τ - exp(-τ)).
    """
    grid = [k * _SPACING for k in range(-35, math.ceil(math.log(reach) / _SPACING))]
    points = [math.exp(t - math.exp(-t)) for t in grid]
    weights = [_SPACING * u * (1 + math.exp(-t)) for t, u in zip(grid, points, strict=True)]
    return p.table(points, like.dtype, like.device), p.table(weights, like.dtype, like.device)


def quantile_slope(concentration: Node, sample: Node) -> Node:
    """dx/dα at a constant P(α, x): -∂P/∂α over the density.

    Integrating ∂/∂α of the density from x to either end, with t = x eˢ, gives
    g(α) = x ∫ (log x - ψ(α) + s) exp(α s - x (eˢ - 1)) ds from 0 to ±∞. The end is chosen so that
    the integrand decays, and s is scaled by the width of that decay. A small α has a long tail, so
    the rule is applied at α + 1, and g(α) = x (g(α + 1) - log x + ψ(α + 1)) / α. All in float64.
    """
    a, x = (p.unsqueeze(doubled(v), -1) for v in (concentration, sample))
    raised = a + 1
    score = p.LOG(x) - DIGAMMA(raised)
    width = p.DETACH(1 / (p.ABS(raised - x) + p.SQRT(x)))
    width = p.where(x < raised, -width, width)
    points, weights = half_line(x, 90)
    s = clamp(width * points, high=30)
    integrand = (score + s) * p.EXP(raised * s - x * EXPM1(s))
    total = p.sum_(integrand * weights, -1, keep=True)
    return p.like(p.squeeze((total * (x * width) - score) * (x / a), -1), sample)


def _density(a: Node, x: Node) -> Node:
    return p.EXP(XLOGY(a - 1, x) - x - LGAMMA(a))


def _by_concentration(a: Node, x: Node) -> Node:
    """∂P/∂α. At both ends of the range of x, P is constant."""
    end = p.eq(x, 0) | p.eq(x, math.inf)
    x = p.where(end, 1, x)
    return p.where(end, 0, -(quantile_slope(a, x) * _density(a, x)))


def _register_incomplete(name: str, sign: int) -> None:
    op = p.pointwise(
        name,
        getattr(torch, name),
        lambda t, y, a, x: t * _by_concentration(a, x) * sign,
        lambda t, y, a, x: t * _density(a, x) * sign,
    )
    lowering(getattr(aten, name))(binary(op, inexact=True))


_register_incomplete("igamma", 1)
_register_incomplete("igammac", -1)

GAMMA_SLOPE = fused(
    "gamma_slope",
    lambda concentration, sample: aten._standard_gamma_grad(concentration, sample),
    quantile_slope,
    batch=p.batch_leading(),
    axes=axis_rules.broadcasting,
)
"""Its value is PyTorch's rational approximation, so that gradients agree with PyTorch's."""
lowering(aten._standard_gamma_grad)(GAMMA_SLOPE)

GAMMA_SAMPLE: Primitive = Primitive(
    "gamma_sample",
    lambda sample, concentration: sample.type,
    lambda sample, concentration: sample.clone(),
    jvp=lambda node, t: None if t[1] is None else t[1] * GAMMA_SLOPE(node.args[1], node),
    batch=p.batch_leading(),
    axes=axis_rules.broadcasting,
)
"""A gamma draw depends on its concentration, by implicit reparameterisation."""


def reparameterised(sample: Node, concentration: Node) -> Node:
    return GAMMA_SAMPLE(sample, concentration)
