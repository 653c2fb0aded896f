"""Primitives that compute nothing, but tell a later pass something."""

from collections.abc import Sequence
from typing import Any

import torch

from jetfold._graph import ALL, Node, Nodes, Primitive, Tangents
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
    return x if x.op in (op, STOP, SCALAR) or not x.inexact else None


STOP: Primitive = _identity("stop", simplify=lambda x: _constant_or_same(STOP, x))
"""`detach`: no derivative passes."""

FREEZE: Primitive = _identity(
    "freeze",
    jvp=lambda node, tangents: FREEZE(tangents[0]),
    pullback=lambda node, ct, _: [None],
    simplify=lambda x: _constant_or_same(FREEZE, x),
    barrier=True,
)
"""`no_grad`: only forward derivatives pass."""


def _relabel_jvp(node: Node, tangents: Tangents) -> Node | None:
    tangent = tangents[0 if node.params["forward"] else 1]
    return None if tangent is None else FREEZE(tangent) if node.params["forward"] else tangent


def _relabel_batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    return RELABEL(*all_mapped(args, mapped, size), **node.params)


RELABEL: Primitive = Primitive(
    "relabel",
    lambda new, old, forward: new.type,
    None,
    jvp=_relabel_jvp,
    pullback=lambda node, ct, _: [None, ct],
    batch=_relabel_batch,
    view=True,
    barrier=True,
)
"""A write that autograd does not see: the value of `new` with the derivatives of `old`.

With `forward` (a write under `no_grad`, not through `detach`), forward mode does see it.
"""

KNOWN = _identity(
    "known", jvp=lambda node, tangents: tangents[0], pullback=lambda node, ct, _: [ct, None]
)
"""`(computed, given)`: a value that Python asked for while tracing, so not computed twice."""


def _damped_pullback(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    rule = node.args[1]
    return [where(rule, cotangent, 0) if rule.dtype is torch.bool else cotangent / rule, None]


DAMPED: Primitive = _identity(
    "damped",
    jvp=lambda node, t: None if t[0] is None else DAMPED(t[0], node.args[1]),
    pullback=_damped_pullback,
    barrier=True,
)
"""`(x, rule)`: a boolean rule masks the cotangent, and any other divides it. Tangents pass."""

MARKERS = frozenset({VARIABLE, WEAK, STOP, FREEZE, RELABEL, KNOWN, DAMPED})


def _retag(name: str, undo: str) -> Primitive:
    def transpose(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
        axis = node.params["axis"]
        return [_RETAGS[undo](cotangent, axis=axis, size=node.args[0].shape[axis])]

    return Primitive(
        name,
        lambda x, axis, size: x.type.with_shape(resized(x.shape, axis, size)),
        None,
        linear=ALL,
        transpose=transpose,
        batch=batch_leading("axis"),
        simplify=lambda x, axis, size: (
            x.args[0] if x.op.name == undo and x.params["axis"] == axis else None
        ),
        view=True,
        singular=False,
    )


SPLIT, JOIN = _retag("split", "join"), _retag("join", "split")
"""An axis gains its tag where it enters a tiled loop, and loses it where it leaves."""
_RETAGS = {"split": SPLIT, "join": JOIN}
