"""Derivatives that have no formula. They raise when a program runs them, and not before.

A backward pass is built for every input that requires a gradient, though it may never be asked for.
"""

from collections.abc import Callable

from torch import Tensor

from jetfold import _primitives as p
from jetfold._errors import unsupported
from jetfold._graph import ALL, Node, Primitive, source


def _raise(tangent: Tensor, what: str, line: str | None) -> Tensor:
    raise unsupported(f"the derivative of {what}", "Detach that argument.", line)


REFUSED: Primitive = Primitive(
    "refused",
    lambda tangent, **_: tangent.type,
    _raise,
    linear=ALL,
    transpose=lambda node, ct, _: [REFUSED(ct, **node.params)],
    batch=p.batch_leading(),
    fusible=False,
)


def no_derivative(what: str) -> Callable[..., Node]:
    """A partial derivative for `pointwise`."""

    def partial(tangent: Node, *_: object, **__: object) -> Node:
        return REFUSED(tangent, what=what, line=source.line)

    return partial
