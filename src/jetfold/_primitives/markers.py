"""Primitives that compute nothing, but tell a later pass something."""

from collections.abc import Sequence
from typing import Any

import torch

from jetfold._graph import ALL, Node, Nodes, Primitive, Tangents, axis_rules
from jetfold._primitives.arithmetic import where
from jetfold._primitives.constant import SCALAR
from jetfold._primitives.shape import all_mapped, batch_leading
from jetfold._primitives.slicing import resized


def _identity(name: str, **rules: Any) -> Primitive:
    return Primitive(
        name,
        lambda x, *_, **__: x.type,
        None,
        batch=batch_leading(),
        axes=axis_rules.broadcasting,
        view=True,
        singular=False,
        **rules,
    )


VARIABLE = _identity(
    "variable", jvp=lambda node, tangents: tangents[0], pullback=lambda node, ct, _: [ct]
)
"""What a transform differentiates with respect to. Its `name` keeps perturbations apart."""

WEAK = _identity("weak")
"""A Python number that became an input. It promotes as a number does."""


def _constant_or_same(op: Primitive, x: Node) -> Node | None:
    return x if x.op in (op, DETACH, SCALAR) or not x.inexact else None


DETACH: Primitive = _identity("detach", simplify=lambda x: _constant_or_same(DETACH, x))
"""`detach`: no derivative passes."""

NO_GRAD: Primitive = _identity(
    "no_grad",
    jvp=lambda node, tangents: NO_GRAD(tangents[0]),
    pullback=lambda node, ct, _: [None],
    simplify=lambda x: _constant_or_same(NO_GRAD, x),
    barrier=True,
)
"""`no_grad`: only forward derivatives pass."""


def _untracked_jvp(node: Node, tangents: Tangents) -> Node | None:
    tangent = tangents[0 if node.params["forward"] else 1]
    return None if tangent is None else NO_GRAD(tangent) if node.params["forward"] else tangent


def _untracked_batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    return UNTRACKED_WRITE(*all_mapped(args, mapped, size), **node.params)


UNTRACKED_WRITE: Primitive = Primitive(
    "untracked_write",
    lambda new, old, forward: new.type,
    None,
    jvp=_untracked_jvp,
    pullback=lambda node, ct, _: [None, ct],
    batch=_untracked_batch,
    axes=axis_rules.broadcasting,
    view=True,
    barrier=True,
)
"""A write that autograd does not see: the value of `new` with the derivatives of `old`.

With `forward` (a write under `no_grad`, not through `detach`), forward mode does see it.
"""

PRECOMPUTED = _identity(
    "precomputed", jvp=lambda node, tangents: tangents[0], pullback=lambda node, ct, _: [ct, None]
)
"""`(computed, given)`: a value that Python asked for while tracing, so not computed twice."""


def _scaled_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    rule = node.args[1]
    return [where(rule, cotangent, 0) if rule.dtype is torch.bool else cotangent / rule, None]


SCALE_COTANGENT: Primitive = _identity(
    "scale_cotangent",
    jvp=lambda node, t: None if t[0] is None else SCALE_COTANGENT(t[0], node.args[1]),
    pullback=_scaled_pullback,
    barrier=True,
)
"""`(x, rule)`: a boolean rule masks the cotangent, and any other divides it. Tangents pass."""

AS_WRITTEN = _identity(
    "as_written", jvp=lambda node, t: t[0], pullback=lambda node, ct, _: [ct], barrier=True
)
"""Every derivative passes, but the planner leaves it in the mode that the user wrote."""

MARKERS = frozenset(
    {VARIABLE, WEAK, DETACH, NO_GRAD, UNTRACKED_WRITE, PRECOMPUTED, SCALE_COTANGENT, AS_WRITTEN}
)


def _decomposed_jvp(node: Node, tangents: Tangents) -> Tangents | None:
    masks, rule = node.args[1 + len(node.parts) :], node.params["rule"]
    return None if tangents[0] is None else rule(node.unpack(), tangents[0], *masks)


DECOMPOSED = Primitive(
    "decomposed",
    lambda a, *rest, count, rule: [x.type for x in rest[:count]],
    lambda a, *rest, count, rule: [x.clone() for x in rest[:count]],
    jvp=_decomposed_jvp,
    batch=batch_leading(),
    axes=axis_rules.leading(2),
)
"""`(a, *results, *masks)` gives the `count` results of a decomposition of `a`, which are known.

Their tangents are `rule(results, da, *masks)`.
"""


def _resizer(name: str, undo: str) -> Primitive:
    def transpose(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
        axis = node.params["axis"]
        return [_RESIZERS[undo](cotangent, axis=axis, size=node.args[0].shape[axis])]

    return Primitive(
        name,
        lambda x, axis, size: x.type.with_shape(resized(x.shape, axis, size)),
        None,
        linear=ALL,
        transpose=transpose,
        batch=batch_leading("axis"),
        axes=axis_rules.along("axis"),
        simplify=lambda x, axis, size: (
            x.args[0] if x.op.name == undo and x.params["axis"] == axis else None
        ),
        view=True,
        singular=False,
    )


TO_TILES, FROM_TILES = _resizer("to_tiles", "from_tiles"), _resizer("from_tiles", "to_tiles")
"""An axis's length becomes a symbol where it enters a loop, and an `int` where it leaves."""
_RESIZERS = {"to_tiles": TO_TILES, "from_tiles": FROM_TILES}
