"""Bessel functions and orthogonal polynomials.

PyTorch gives most of these a derivative of zero, without a word. Here they have their real ones.
"""

import math
from collections.abc import Callable

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive
from jetfold._lowerings.pointwise.arithmetic import unary
from jetfold._lowerings.pointwise.special import SINC, function, piecewise, polynomial
from jetfold._lowerings.promotion import floating, promote, widened
from jetfold._lowerings.refusals import no_derivative
from jetfold._lowerings.registry import aten, lowering


def _series(x: Node, sign: int) -> Node:
    """I₁(x) / x, or with a negative sign J₁(x) / x, for |x| ≤ 1."""
    terms = (
        sign**k / (2 ** (2 * k + 1) * math.factorial(k) * math.factorial(k + 1)) for k in range(12)
    )
    return polynomial(x * x, terms)


def _over_x(op: Primitive, x: Node, near: Callable[[Node], Node]) -> Node:
    """op(x) / x, whose singularity at 0 is removable."""
    return piecewise(x, p.ABS(x) < 1, near, lambda x: op(x) / x, 1)


def _i1e_slope(x: Node, y: Node) -> Node:
    ratio = _over_x(I1E, x, lambda x: _series(x, 1) * p.EXP(-p.ABS(x)))
    return I0E(x) - p.SIGN(x) * y - ratio


I0: Primitive = function("i0", lambda x, y: I1(x), singular=False)
I1: Primitive = function(
    "special_i1", lambda x, y: I0(x) - _over_x(I1, x, lambda x: _series(x, 1)), singular=False
)
I0E: Primitive = function("special_i0e", lambda x, y: I1E(x) - p.SIGN(x) * y, singular=False)
I1E: Primitive = function("special_i1e", _i1e_slope, singular=False)
lowering(aten.special_modified_bessel_i0)(unary(I0))
lowering(aten.special_modified_bessel_i1)(unary(I1))

J0: Primitive = function("special_bessel_j0", lambda x, y: -J1(x), singular=False)
J1: Primitive = function(
    "special_bessel_j1",
    lambda x, y: J0(x) - _over_x(J1, x, lambda x: _series(x, -1)),
    singular=False,
)
Y0: Primitive = function("special_bessel_y0", lambda x, y: -Y1(x))
Y1: Primitive = function("special_bessel_y1", lambda x, y: Y0(x) - y / x)
K0: Primitive = function("special_modified_bessel_k0", lambda x, y: -K1(x))
K1: Primitive = function("special_modified_bessel_k1", lambda x, y: -K0(x) - y / x)
K0E: Primitive = function("special_scaled_modified_bessel_k0", lambda x, y: y - K1E(x))
K1E: Primitive = function("special_scaled_modified_bessel_k1", lambda x, y: y - K0E(x) - y / x)
lowering(aten.special_spherical_bessel_j0)(lambda x: SINC(floating(x) / math.pi))
AIRY = p.pointwise("airy_ai", torch.special.airy_ai, no_derivative("airy_ai"))
lowering(aten.special_airy_ai)(unary(AIRY))

Step = Callable[[int, Node, Node, Node], Node]
"""`(k, x, Pₖ, Pₖ₋₁)` gives Pₖ₊₁."""


def _orthogonal(name: str, first: Callable[[Node], Node], step: Step, shift: bool = False) -> None:
    """A constant degree runs the three-term recurrence. A tensor of degrees has no derivative."""
    refusal = no_derivative(f"{name} with a tensor of degrees")
    kernel = p.pointwise(name, getattr(torch.special, name), refusal)

    @lowering(getattr(aten, f"special_{name}"))
    def lower(x: p.Operand, degree: Node | float) -> Node:
        if isinstance(degree, Node) or not isinstance(x, Node):
            return kernel(*promote(x, degree, inexact=True))
        x = widened(floating(x))
        x = x * 2 - 1 if shift else x
        previous, current = p.full(1, x.type), first(x)
        for k in range(1, int(degree)):
            previous, current = current, step(k, x, current, previous)
        return current if degree >= 1 else p.full(int(degree) == 0, x.type)


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: x * 2,
    "v": lambda x: x * 2 - 1,
    "w": lambda x: x * 2 + 1,
}.items():
    for _prefix in ("", "shifted_"):
        _name = f"{_prefix}chebyshev_polynomial_{_kind}"
        _orthogonal(_name, _first, lambda k, x, a, b: x * 2 * a - b, shift=bool(_prefix))
_orthogonal("hermite_polynomial_h", lambda x: x * 2, lambda k, x, a, b: x * 2 * a - b * (2 * k))
_orthogonal("hermite_polynomial_he", lambda x: x, lambda k, x, a, b: x * a - b * k)
_orthogonal(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda k, x, a, b: ((2 * k + 1 - x) * a - b * k) / (k + 1),
)
_orthogonal(
    "legendre_polynomial_p", lambda x: x, lambda k, x, a, b: (x * a * (2 * k + 1) - b * k) / (k + 1)
)
