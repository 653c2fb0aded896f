"""Transcendental functions. Each slope is written to stay finite and accurate where it is small."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive
from jetfold._limits.squares import KINKS, Factors, Kink, smooth_square, whole
from jetfold._lowerings.pointwise.activations import COS, SIGMOID, with_out
from jetfold._lowerings.pointwise.arithmetic import binary, unary
from jetfold._lowerings.pointwise.complex import absolute
from jetfold._lowerings.promotion import floating, widened
from jetfold._lowerings.refusals import no_derivative
from jetfold._lowerings.registry import Kernel, aten, lowering
from jetfold._targets import target_of

_LN2, _ROOT_PI = math.log(2), math.sqrt(math.pi)


def function(name: str, slope: Callable[[Node, Node], Node], **flags: Any) -> Primitive:
    """The primitive and the lowering of `aten.<name>`, whose derivative is `slope(x, y)`."""
    op = p.smooth(name, _kernel(name), slope, **flags)
    lowering(getattr(aten, name).default)(unary(op))
    return op


def _kernel(name: str) -> Kernel:
    module = torch.special if name.startswith("special_") else torch
    return getattr(module, name.removeprefix("special_"))


def _pair(name: str, *partials: p.Partial, **flags: Any) -> Primitive:
    op = p.pointwise(name, _kernel(name), *partials, **flags)
    lowering(getattr(aten, name), numbers=(0, 1))(binary(op, inexact=True))
    return op


def _horner(x: Tensor, coefficients: tuple[float, ...], out: Tensor | None = None) -> Tensor:
    total = torch.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total if out is None else out.copy_(total)


POLYNOMIAL = p.smooth(
    "polynomial",
    _horner,
    lambda x, y, coefficients: polynomial(x, [k * c for k, c in enumerate(coefficients)][1:]),
    singular=False,
)


def polynomial(x: Node, coefficients: Iterable[float]) -> Node:
    """Σ cₖ xᵏ, from k = 0."""
    terms = tuple(coefficients)
    return POLYNOMIAL(x, coefficients=terms) if len(terms) > 1 else p.full(sum(terms), x.type)


def piecewise(
    x: Node,
    mask: Node,
    inside: Callable[[Node], Node],
    outside: Callable[[Node], Node],
    boundary: float,
) -> Node:
    """One of two formulas. Off its own side each sees `boundary`, where both must be smooth."""
    return p.where(mask, inside(p.where(mask, x, boundary)), outside(p.where(mask, boundary, x)))


# Exponentials and logarithms

EXPM1 = function("expm1", lambda x, y: p.EXP(x), singular=False)
EXP2 = function("exp2", lambda x, y: y * _LN2, singular=False)
LOG1P = p.pointwise("log1p", torch.log1p, lambda t, y, x: t / (x + 1))
LOG2 = p.pointwise("log2", torch.log2, lambda t, y, x: t / (x * _LN2))
LOG10 = p.pointwise("log10", torch.log10, lambda t, y, x: t / (x * math.log(10)))
LOGIT = p.pointwise("logit", torch.logit, lambda t, y, x: t / (x * (1 - x)))
LOGSIGMOID = p.smooth(
    "log_sigmoid", with_out("log_sigmoid"), lambda x, y: SIGMOID(-x), singular=False
)
for _op in (LOG1P, LOG2, LOG10, LOGSIGMOID):
    lowering(getattr(aten, _op.name))(unary(_op))
function("special_entr", lambda x, y: -1 - p.LOG(x))


@lowering(aten.logit)
def _logit(x: Node, eps: float | None) -> Node:
    x = floating(x)
    if eps is not None and eps >= 0:
        x = p.where(x < eps, eps, p.where(x > 1 - eps, 1 - eps, x))
    return LOGIT(x)


def gap(a: Node, b: Node) -> Node:
    """a - b, and 0 between equal infinities: two terms that are both absent weigh the same."""
    return p.where(p.eq(a, b) & p.eq(absolute(a), math.inf), 0, a - b)


LOGADDEXP = _pair(
    "logaddexp",
    lambda t, y, a, b: t * SIGMOID(gap(a, b)),
    lambda t, y, a, b: t * SIGMOID(-gap(a, b)),
)
_pair(
    "logaddexp2",
    lambda t, y, a, b: t * SIGMOID(gap(a, b) * _LN2),
    lambda t, y, a, b: t * SIGMOID(gap(a, b) * -_LN2),
)


def _unless_absent(x: Node, y: Node, pole: float) -> Node:
    """0 · log 0 is 0 whatever y does, so there y moves to where the logarithm is 0."""
    return p.where(p.eq(x, 0) & (y <= pole), pole + 1, y)


XLOGY = _pair(
    "xlogy",
    lambda t, _, x, y: t * p.LOG(_unless_absent(x, y, 0)),
    lambda t, _, x, y: t * (x / _unless_absent(x, y, 0)),
)
XLOG1PY = _pair(
    "special_xlog1py",
    lambda t, _, x, y: t * LOG1P(_unless_absent(x, y, -1)),
    lambda t, _, x, y: t * (x / (_unless_absent(x, y, -1) + 1)),
)

# Circular and hyperbolic functions

HYPOT = _pair("hypot", lambda t, y, a, b: t * (a / y), lambda t, y, a, b: t * (b / y))


def _squared_hypotenuse(node: Node) -> Factors | None:
    a, b = node.args
    return None if p.value_of(a) or p.value_of(b) else whole(smooth_square(a) + smooth_square(b))


KINKS[HYPOT] = Kink(_squared_hypotenuse, scalable=False, flat=False)


def _over_squared_radius(x: Node, a: Node, b: Node) -> Node:
    """x / (a² + b²) without overflow, and 0 at the origin."""
    origin = p.eq(a, 0) & p.eq(b, 0)
    radius = HYPOT(a, p.where(origin, 1, b))
    return p.where(origin, 0, x / radius / radius)


ATAN2 = _pair(
    "atan2",
    lambda t, y, a, b: t * _over_squared_radius(b, a, b),
    lambda t, y, a, b: -(t * _over_squared_radius(a, a, b)),
)


def _asinh_slope(x: Node, y: Node) -> Node:
    return p.RSQRT(x * x + 1) if x.dtype.is_complex else 1 / HYPOT(x, p.like(1, x))


TAN = function("tan", lambda x, y: y * y + 1, singular=False)
SINH: Primitive = function("sinh", lambda x, y: COSH(x), singular=False)
COSH: Primitive = function("cosh", lambda x, y: SINH(x), singular=False)
ATAN = function("atan", lambda x, y: 1 / (x * x + 1), singular=False)
function("asin", lambda x, y: p.RSQRT((1 - x) * (1 + x)))
function("acos", lambda x, y: -p.RSQRT((1 - x) * (1 + x)))
function("asinh", _asinh_slope, singular=False)
function("acosh", lambda x, y: p.RSQRT(x - 1) * p.RSQRT(x + 1))
function("atanh", lambda x, y: 1 / ((1 - x) * (1 + x)))

_SINC_SERIES = [
    (-1) ** k * 2 * k * math.pi ** (2 * k) / math.factorial(2 * k + 1) for k in range(1, 15)
]
"""The slope of sinc is x times this series in x²."""


def _sinc_slope(x: Node, y: Node) -> Node:
    near = lambda x: x * polynomial(x * x, _SINC_SERIES)
    far = lambda x: (COS(x * math.pi) - SINC(x)) / x
    return piecewise(x, absolute(x) < 0.5, near, far, 0.5)


SINC = function("sinc", _sinc_slope, singular=False)

# The error function and the normal distribution

ERFC = function("erfc", lambda x, y: p.EXP(-(x * x)) * (-2 / _ROOT_PI), singular=False)
function("erfinv", lambda x, y: p.EXP(y * y) * (_ROOT_PI / 2))
function("special_ndtri", lambda x, y: p.EXP(y * y * 0.5) * math.sqrt(2 * math.pi))

_ERFCX_SERIES = [0.0] + [
    2 / _ROOT_PI * (-0.5) ** k * math.prod(range(1, 2 * k, 2)) for k in range(1, 22)
]
"""The asymptotic series, in 1 / x², of the slope of erfcx, whose two exact terms cancel."""


def _erfcx_slope(x: Node, y: Node) -> Node:
    near = lambda x: x * ERFCX(x) * 2 - 2 / _ROOT_PI
    far = lambda x: polynomial((1 / x) ** 2, _ERFCX_SERIES)
    return piecewise(x, x < 8, near, far, 8)


ERFCX = function("special_erfcx", _erfcx_slope, singular=False)


def _log_ndtr_slope(x: Node, y: Node) -> Node:
    """φ(x) / Φ(x). Both vanish in the left tail, where erfcx gives their ratio."""
    z = x * -math.sqrt(0.5)
    left, right = lambda z: 1 / ERFCX(z), lambda z: p.EXP(-(z * z)) / ERFC(z)
    return piecewise(z, z > 0, left, right, 0) * math.sqrt(2 / math.pi)


function("special_log_ndtr", _log_ndtr_slope, singular=False)

# The gamma function and its kin

POLYGAMMA: Primitive = p.smooth(
    "polygamma",
    lambda x, order, out=None: torch.polygamma(order, x, out=out),
    lambda x, y, order: POLYGAMMA(x, order=order + 1),
)
DIGAMMA = function("digamma", lambda x, y: POLYGAMMA(x, order=1))
LGAMMA = function("lgamma", lambda x, y: DIGAMMA(x))


@lowering(aten.polygamma)
def _polygamma(order: int, x: Node) -> Node:
    return POLYGAMMA(floating(x), order=order)


@lowering(aten.mvlgamma)
def _mvlgamma(x: Node, order: int) -> Node:
    x = widened(floating(x))
    terms = [LGAMMA(x - k / 2) for k in range(order)]
    return sum(terms[1:], terms[0]) + order * (order - 1) / 4 * math.log(math.pi)


ZETA: Primitive = _pair(
    "special_zeta",
    no_derivative("zeta by its first argument"),
    lambda t, y, s, q: -(t * (s * ZETA(s + 1, q))),
)


@lowering(aten.log_sigmoid_forward)
def _log_sigmoid_forward(x: Node) -> tuple[Node, Node]:
    """The second result is a buffer for the backward kernel, which not every device fills."""
    fills = target_of(x.device).kernels.log_sigmoid_buffer
    return LOGSIGMOID(x), p.DETACH(p.EXP(-p.ABS(x))) if fills else p.zeros(x.type.with_shape((0,)))
