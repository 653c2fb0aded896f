"""The family of elementwise primitives: a name, a kernel and the partial derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jetfold import _torch
from jetfold._graph import Node, Nodes, Number, Primitive, Tangents, Type, axis_rules
from jetfold._primitives.constant import CPU, SCALAR, scalar
from jetfold._primitives.shape import (
    BROADCAST,
    align_mapped,
    broadcast,
    broadcast_shapes,
    unbroadcast,
)

Partial = Callable[..., Node | None]
"""`(tangent, result, *args, **params)` gives one argument's term of the result's tangent."""

Operand = Node | Number


def batch_pointwise(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    rank = node.ndim + 1
    aligned = [align_mapped(x, rank) if m else x for x, m in zip(args, mapped, strict=True)]
    return node.op(*aligned, **node.params)


def pointwise(
    name: str,
    kernel: Callable[..., Any],
    *partials: Partial | None,
    dtype: Callable[..., torch.dtype] | None = None,
    identities: Callable[..., Node | None] | None = None,
    **flags: Any,
) -> Primitive:
    """An elementwise primitive. Its arguments broadcast, and its kernel must accept `out=`.

    With complex arguments it must be holomorphic. `dtype(*args, **params)` is the result's dtype,
    by default the first argument's. `identities` holds further simplifications.
    """

    def infer(*args: Node, **params: Any) -> Type:
        shape = broadcast_shapes(*(arg.shape for arg in args))
        return Type(shape, dtype(*args, **params) if dtype else args[0].dtype, args[0].device)

    def simplify(*args: Node, **params: Any) -> Node | None:
        if any(arg.op is BROADCAST for arg in args):  # compute first, broadcast afterwards
            small = [arg.args[0] if arg.op is BROADCAST else arg for arg in args]
            return broadcast(op(*small, **params), broadcast_shapes(*(a.shape for a in args)))
        if all(arg.op is SCALAR for arg in args):
            return _fold(op, args, params)
        return identities(*args, **params) if identities else None

    def jvp(node: Node, tangents: Tangents) -> Node | None:
        total = None
        for partial, tangent in zip(partials, tangents, strict=False):
            if partial is not None and tangent is not None:
                term = partial(tangent, node, *node.args, **node.params)
                if term is not None:
                    total = term if total is None else total + term
        return None if total is None else broadcast(total, node.shape)

    def pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
        # A diagonal Jacobian is its own transpose, up to conjugation.
        results: list[Node | None] = [None] * len(node.args)
        for i, partial in enumerate(partials):
            if partial is not None and wanted[i]:
                term = partial(conj(cotangent), node, *node.args, **node.params)
                if term is not None:
                    results[i] = unbroadcast(broadcast(conj(term), node.shape), node.args[i].shape)
        return results

    op = Primitive(
        name,
        infer,
        kernel,
        jvp=jvp if partials else None,
        pullback=pullback if partials else None,
        batch=batch_pointwise,
        axes=axis_rules.broadcasting,
        simplify=simplify,
        elementwise=True,
        **flags,
    )
    return op


def _fold(op: Primitive, args: Nodes, params: dict[str, Any]) -> Node | None:
    assert op.kernel is not None and SCALAR.kernel is not None
    if any(arg.dtype.itemsize < 4 and arg.inexact for arg in args):
        return None  # a constant keeps its full precision until a half-precision kernel takes it
    with _torch.Suspended():  # the user's modes must not take this for a part of the program
        operands = [SCALAR.kernel(**{**arg.params, "device": CPU}) for arg in args]
        try:
            result = op.kernel(*operands, **params)
        except RuntimeError:  # such as an integer division by zero, which belongs to run time
            return None
        return scalar(result.item(), result.dtype, params.get("device", args[0].device))


def smooth(
    name: str, kernel: Callable[..., Any], slope: Callable[..., Node], **flags: Any
) -> Primitive:
    """A unary primitive `y = kernel(x)` whose derivative is `slope(x, y)`."""
    return pointwise(name, kernel, lambda t, y, x, **params: t * slope(x, y, **params), **flags)


CONJ: Primitive = pointwise(
    "conj",
    torch.conj_physical,
    lambda t, y, x: CONJ(t),
    identities=lambda x: x.args[0] if x.op is CONJ else None,
    singular=False,
)


def conj(x: Node) -> Node:
    return CONJ(x) if x.dtype.is_complex else x


def _convert_kernel(
    x: torch.Tensor, dtype: torch.dtype, device: torch.device, out: torch.Tensor | None = None
) -> torch.Tensor:
    if x.is_complex() and not dtype.is_complex and dtype is not torch.bool:
        x = x.real
    if out is not None:
        return out.copy_(x)
    if x.is_cpu == (device.type == "cpu"):
        return x.to(device, dtype, copy=True)
    # The host changes the dtype, since a device may lack one of the two.
    if not x.is_cpu:
        return x.cpu().to(dtype)
    if x.ndim or _torch.is_observed():
        return x.to(dtype).to(device)
    # A copy would wait for the device. `fill_` passes the number as an argument of its kernel.
    return torch.empty((), dtype=dtype, device=device).fill_(x.to(dtype))


def _simplify_convert(x: Node, dtype: torch.dtype, device: torch.device) -> Node | None:
    if x.dtype == dtype and x.device == device:
        return x
    if x.op is BROADCAST:
        return broadcast(convert(x.args[0], dtype, device), x.shape)
    if x.op is SCALAR and SCALAR.kernel is not None:
        with _torch.Suspended():
            exact = SCALAR.kernel(**{**x.params, "device": CPU})
            return scalar(_convert_kernel(exact, dtype, CPU).item(), dtype, device)
    return None


CONVERT = Primitive(
    "convert",
    lambda x, dtype, device: Type(x.shape, dtype, device),
    _convert_kernel,
    linear=((0,),),
    transpose=lambda node, ct, _: [convert(ct, node.args[0].dtype, node.args[0].device)],
    batch=batch_pointwise,
    axes=axis_rules.broadcasting,
    simplify=_simplify_convert,
    elementwise=True,
    singular=False,
)


def convert(x: Node, dtype: torch.dtype | None, device: torch.device | None = None) -> Node:
    """Change dtype or device. A complex number keeps its real part."""
    return CONVERT(x, dtype=dtype or x.dtype, device=device or x.device)


def like(value: Operand, other: Node) -> Node:
    """A number or a node, in the dtype and on the device of `other`."""
    if isinstance(value, Node):
        return convert(value, other.dtype, other.device)
    return scalar(value, other.dtype, other.device)


def unify(a: Operand, b: Operand) -> tuple[Node, Node]:
    """Two operands in one dtype. A number takes the node's, so convert integers beforehand."""
    if not isinstance(a, Node):
        assert isinstance(b, Node)
        b, a = unify(b, a)
        return a, b
    if not isinstance(b, Node):
        if isinstance(b, complex):
            a = convert(a, torch.promote_types(a.dtype, torch.complex64))
        elif isinstance(b, float) and not a.inexact:
            raise TypeError(f"convert {a} before combining it with the float {b}")
        return a, scalar(b, a.dtype, a.device)
    if a.dtype != b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        return convert(a, dtype), convert(b, dtype)
    return a, b
