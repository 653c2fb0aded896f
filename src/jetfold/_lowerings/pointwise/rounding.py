"""Functions with jumps: rounding, remainders, and the sign and exponent of a float."""

import torch

from jetfold import _primitives as p
from jetfold._graph import Node, Primitive, axis_rules
from jetfold._lowerings.pointwise.arithmetic import binary
from jetfold._lowerings.pointwise.special import EXP2
from jetfold._lowerings.promotion import floating, promote, widened
from jetfold._lowerings.registry import Kernel, aten, lowering


def _piecewise(name: str, kernel: Kernel, *partials: p.Partial | None) -> Primitive:
    """Without partials it is piecewise constant: its slope is 0, but results backpropagate."""
    return p.pointwise(name, kernel, *(partials or [None]), kinked=True, singular=False)


FLOOR, CEIL = _piecewise("floor", torch.floor), _piecewise("ceil", torch.ceil)
TRUNC, ROUND = _piecewise("trunc", torch.trunc), _piecewise("round", torch.round)
FRAC = _piecewise("frac", torch.frac, lambda t, y, x: t)
for _op in (FLOOR, CEIL, TRUNC, ROUND, FRAC):
    lowering(getattr(aten, _op.name).default)(_op)
lowering(aten.round.decimals)(ROUND)

QUOTIENT = _piecewise("quotient", torch.div)
REMAINDER = _piecewise(
    "remainder",
    torch.remainder,
    lambda t, y, a, b: t,
    lambda t, y, a, b: -(t * QUOTIENT(a, b, rounding_mode="floor")),
)
FMOD = _piecewise(
    "fmod",
    torch.fmod,
    lambda t, y, a, b: t,
    lambda t, y, a, b: -(t * QUOTIENT(a, b, rounding_mode="trunc")),
)
HEAVISIDE = _piecewise("heaviside", torch.heaviside)
NEXTAFTER = _piecewise("nextafter", torch.nextafter, lambda t, y, a, b: p.where(p.ne(a, b), t, 0))
COPYSIGN = _piecewise("copysign", torch.copysign, lambda t, y, a, b: t * (p.SIGN(a) * p.SIGN(y)))
for _op in (REMAINDER, FMOD, HEAVISIDE, NEXTAFTER):
    lowering(getattr(aten, _op.name), numbers=(0, 1))(binary(_op))
lowering(aten.copysign)(binary(COPYSIGN, inexact=True))


@lowering(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide, numbers=(0, 1))
def _divide(x: p.Operand, y: p.Operand, *, rounding_mode: str | None = "floor") -> Node:
    if rounding_mode is None:
        return p.DIV(*promote(x, y, inexact=True))
    return QUOTIENT(*promote(x, y), rounding_mode=rounding_mode)


def _scaled_by_power(x: Node, exponent: Node) -> Node:
    """x · 2 ** exponent, in two steps, because the power alone may overflow."""
    half = FLOOR(exponent * 0.5)
    return x * EXP2(half) * EXP2(exponent - half)


@lowering(aten.ldexp)
def _ldexp(x: Node, exponent: Node) -> Node:
    if exponent.inexact:
        x, exponent = map(widened, promote(x, exponent))
        return x * p.like(2, x) ** exponent
    x = widened(floating(x))
    return _scaled_by_power(x, p.convert(exponent, x.dtype.to_real(), x.device))


EXPONENT = Primitive(
    "exponent",
    lambda x: x.type.with_dtype(torch.int32),
    lambda x: torch.frexp(x).exponent,
    batch=p.batch_leading(),
    axes=axis_rules.broadcasting,
)


@lowering(aten.frexp)
def _frexp(x: Node) -> tuple[Node, Node]:
    return _ldexp(x, -EXPONENT(x)), EXPONENT(x)


NAN_TO_NUM = p.pointwise(
    "nan_to_num",
    torch.nan_to_num,
    lambda t, y, x, **_: p.where(p.eq(x - x, 0), t, 0),
    kinked=True,
)


@lowering(aten.nan_to_num)
def _nan_to_num(x: Node, nan: float | None, posinf: float | None, neginf: float | None) -> Node:
    return NAN_TO_NUM(x, nan=nan, posinf=posinf, neginf=neginf) if x.inexact else x
