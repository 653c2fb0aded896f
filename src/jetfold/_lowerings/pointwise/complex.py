"""Complex numbers: their parts, and the functions of them that are not holomorphic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import ALL, Node, Primitive, Tangents, Type, axis_rules
from jetfold._limits.squares import KINKS, Kink, whole
from jetfold._lowerings.pointwise.activations import COS, SIN
from jetfold._lowerings.promotion import floating
from jetfold._lowerings.registry import Kernel, aten, lowering


def _real_dtype(x: Node) -> torch.dtype:
    return x.dtype.to_real()


def _imag_kernel(x: Tensor, out: Tensor | None = None) -> Tensor:
    return x.imag.clone() if out is None else out.copy_(x.imag)


IMAG = p.pointwise(
    "imag",
    _imag_kernel,
    dtype=_real_dtype,
    identities=lambda x: p.broadcast(x.args[1], x.shape) if x.op is COMPLEX else None,
    linear=ALL,
    transpose=lambda node, ct, _: [make_complex(p.like(0, ct), ct)],
    singular=False,
)


def _transpose_complex(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    parts = zip((real(cotangent), imag(cotangent)), node.args, strict=True)
    return [p.unbroadcast(part, arg.shape) for part, arg in parts]


def _complex_identities(a: Node, b: Node) -> Node | None:
    rejoined = a.op is p.CONVERT and b.op is IMAG and a.args == b.args
    return a.args[0] if rejoined else None


COMPLEX: Primitive = p.pointwise(
    "complex",
    torch.complex,
    dtype=lambda a, b: a.dtype.to_complex(),
    identities=_complex_identities,
    linear=ALL,
    transpose=_transpose_complex,
    singular=False,
)


def real(x: Node) -> Node:
    """The real part. A real node is its own."""
    if x.op is COMPLEX:
        return p.broadcast(x.args[0], x.shape)
    return p.convert(x, x.dtype.to_real())


def imag(x: Node) -> Node:
    """The imaginary part. That of a real node is zero."""
    return IMAG(x) if x.dtype.is_complex else p.zeros(x.type)


def make_complex(real_part: Node, imaginary_part: Node) -> Node:
    return COMPLEX(*p.unify(real_part, imaginary_part))


def _not_holomorphic(name: str, kernel: Kernel, tangent: p.Partial, **options: Any) -> Primitive:
    """The Jacobian is not a complex number, so reverse mode transposes the JVP."""
    op = p.pointwise(name, kernel, tangent, **options)
    op.pullback = None
    return op


def _over(t: Node, x: Node) -> Node:
    """t / x, and 0 at the origin, as are its own derivatives."""
    origin = p.eq(x, 0)
    return p.where(origin, 0, t / p.where(origin, 1, x))


MODULUS = _not_holomorphic(
    "modulus", torch.abs, lambda t, y, x: real(t * p.conj(PHASE(x))), dtype=_real_dtype
)
PHASE: Primitive = _not_holomorphic(
    "phase", torch.sgn, lambda t, y, x: y * (imag(_over(t, x)) * 1j)
)
ANGLE = _not_holomorphic("angle", torch.angle, lambda t, y, x: imag(_over(t, x)), dtype=_real_dtype)
_REAL_ANGLE = p.pointwise("real_angle", torch.angle)


@lowering(aten.abs)
def absolute(x: Node) -> Node:
    return MODULUS(x) if x.dtype.is_complex else p.ABS(x)


def squared_modulus(x: Node) -> Node:
    """|x|², which unlike |x| is smooth at 0."""
    return real(x) * real(x) + imag(x) * imag(x) if x.dtype.is_complex else x * x


KINKS[MODULUS] = Kink(lambda node: whole(squared_modulus(node.args[0])), scalable=False)


@lowering(aten.sgn, aten.sign)
def sign(x: Node) -> Node:
    return PHASE(x) if x.dtype.is_complex else p.SIGN(x)


@lowering(aten.angle)
def _angle(x: Node) -> Node:
    return ANGLE(x) if x.dtype.is_complex else _REAL_ANGLE(floating(x))


@lowering(aten.polar)
def _polar(radius: Node, angle: Node) -> Node:
    return make_complex(radius * COS(angle), radius * SIN(angle))


AS_REAL: Primitive = Primitive(
    "as_real",
    lambda x: Type((*x.shape, 2), x.dtype.to_real(), x.device),
    lambda x: torch.view_as_real(x.resolve_conj()),
    linear=ALL,
    transpose=lambda node, ct, _: [AS_COMPLEX(ct)],
    batch=p.batch_leading(),
    axes=axis_rules.leading(0),
    simplify=lambda x: x.args[0] if x.op is AS_COMPLEX else None,
    view=True,
    singular=False,
)
AS_COMPLEX: Primitive = Primitive(
    "as_complex",
    lambda x: Type(x.shape[:-1], x.dtype.to_complex(), x.device),
    lambda x: torch.complex(*x.unbind(-1)),
    linear=ALL,
    transpose=lambda node, ct, _: [AS_REAL(ct)],
    batch=p.batch_leading(),
    axes=axis_rules.leading(1),
    simplify=lambda x: x.args[0] if x.op is AS_REAL else None,
    singular=False,
)
"""Each is one primitive, and the other's inverse, so that the tracer can write through them."""

lowering(aten.view_as_real, aten.view_as_real_copy)(AS_REAL)
lowering(aten.view_as_complex, aten.view_as_complex_copy)(AS_COMPLEX)
lowering(aten.complex)(make_complex)
