"""What all normalisation layers share: x̂ = (x - mean) · r, with r = 1 / √(variance + ε).

Over n entries, x̂ has the symmetric Jacobian P t = r (t - Σt / n - x̂ Σ(t x̂) / n), which PyTorch's
backward kernels compute, so they serve forward mode too. The second derivative is symmetric in all
three of its slots:

    dP[u] t = -(r / n) (Σ(u x̂) P t + Σ(t x̂) P u + x̂ Σ(u P t))

Both primitives may take a scale, and the first a shift, that are constant over those n entries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Primitive, Results, Tangents, Type
from jetfold._graph.axis_rules import AxisRule
from jetfold._lowerings.registry import Kernel


@dataclass(frozen=True)
class Kind:
    """Which entries are standardised together. Each function also takes the node's parameters."""

    name: str
    statistics: Callable[..., Type]
    """`(x)` gives the type of a statistic, which broadcasts to `x`."""
    count: Callable[..., int]
    """`(x)` gives n."""
    total: Callable[..., Node]
    """`(x)` gives Σx, as a statistic."""
    forward: Kernel
    """The kernel `(x, *scale_and_shift)` gives the result, the mean and r."""
    backward: Kernel
    """The kernel `(t, x, mean, r)` gives P t. With a scale, it gives scale · P t, Σ(t x̂) and Σt."""
    batch: Callable[[Node, Nodes, Sequence[bool], int], Results]
    axes: AxisRule


class _Projection(NamedTuple):
    """A vector t, with scale · P t, Σ(t x̂) and Σt."""

    vector: Node
    result: Node
    along: Node
    total: Node


def _times(a: Node | None, b: Node) -> Node | None:
    return None if a is None else a * b


class _Point:
    """The rules at one x. Multiples of x̂ are folded into the statistics, so x̂ is never stored."""

    def __init__(self, kind: Kind, backward: Primitive, args: Nodes, params: dict[str, Any]):
        self.x, self.mean, self.r = args[:3]
        self.scale = args[3] if len(args) > 3 else None
        self.n = kind.count(self.x, **params)
        self.total: Callable[[Node], Node] = lambda t: kind.total(t, **params)
        self.kernel: Callable[[Node], Node] = lambda t: backward(t, *args, **params)

    def project(self, t: Node) -> _Projection:
        fused = self.kernel(t)
        if fused.parts:
            return _Projection(t, *fused.unpack())
        return _Projection(t, fused, self.total(t * (self.x - self.mean)) * self.r, self.total(t))

    def combine(self, slope: Node | None, offset: Node | None, *terms: Node | None) -> Node | None:
        """x̂ · slope + offset + terms."""
        if slope is not None:
            slope = slope * self.r
            shift = slope * self.mean
            offset = self.x * slope + (-shift if offset is None else offset - shift)
        result = p.add_all([offset, *terms])
        return None if result is None else p.broadcast(result, self.x.shape)

    def inner(self, t: _Projection, u: _Projection) -> Node:
        """Σ(u P t)."""
        if self.scale is None:
            return self.total(u.vector * t.result)
        means = (t.total * u.total + t.along * u.along) / self.n
        return (self.total(t.vector * u.vector) - means) * self.r

    def curvature(self, t: _Projection, u: _Projection | None, weight: Node | None) -> Node | None:
        """scale · dP[u] t + weight · P t."""
        slope = other = None
        if u is not None:
            factor = self.r / -self.n
            other = u.result * (t.along * factor)
            factor = factor if self.scale is None else factor * self.scale
            weight, slope = p.add_all([weight, u.along * factor]), self.inner(t, u) * factor
        if weight is None:
            return None
        if self.scale is None:
            return self.combine(slope, None, t.result * weight, other)
        # The kernel gave only scale · P t, and the scale may be zero, so P t is written out.
        weight = weight * self.r
        share = weight / -self.n
        slope = p.add_all([slope, t.along * share])
        return self.combine(slope, t.total * share, t.vector * weight, other)


def standardiser(kind: Kind) -> Primitive:
    """The primitive `(x, *scale_and_shift)` whose parts are the result, the mean and r."""

    def point_of(node: Node) -> _Point:
        if node.op is backward:
            return _Point(kind, backward, node.args[1:], node.params)
        return _Point(
            kind, backward, (node.args[0], node[1], node[2], *node.args[1:2]), node.params
        )

    def jvp(node: Node, tangents: Tangents) -> Tangents:
        at, (dx, scale, shift) = point_of(node), (*tangents, None, None)[:3]
        if dx is None:
            return [at.combine(scale, shift), None, None]
        t = at.project(dx)
        dr = t.along * (at.r * at.r / -at.n)
        return [at.combine(scale, shift, t.result), t.total / at.n, dr]

    def pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        at, y = point_of(node), cotangents[0]
        # A statistic may be stored several times, and each copy has a cotangent.
        mean, r = (None if c is None else at.total(p.align(c, node.ndim)) for c in cotangents[1:])
        results = (None, None, None) if y is None else at.project(y)[1:]
        slope, offset = _times(r, at.r * at.r / -at.n), None if mean is None else mean / at.n
        return [at.combine(slope, offset, results[0]), *results[1:]][: len(node.args)]

    # The next two rules give x its total derivative, and so none to its mean and r.

    def backward_jvp(node: Node, tangents: Tangents) -> Node | Tangents | None:
        at, (dt, dx, _, _, scale) = point_of(node), (*tangents, None)[:5]
        t, u = at.project(node.args[0]), None if dx is None else at.project(dx)
        linear = (None, None, None) if dt is None else at.project(dt)[1:]
        result = p.add_all([at.curvature(t, u, scale), linear[0]])
        if not node.parts:
            return result
        return [result, p.add_all([linear[1], None if u is None else at.inner(t, u)]), linear[2]]

    def backward_pullback(node: Node, cotangents: Any, wanted: Sequence[bool]) -> Tangents:
        at, (result, along, total) = (
            point_of(node),
            cotangents if node.parts else (cotangents, None, None),
        )
        t, u = at.project(node.args[0]), None if result is None else at.project(result)
        return [
            at.combine(along, total, None if u is None else u.result),
            at.curvature(t, u, along),
            None,
            None,
            None if u is None else at.inner(t, u),
        ][: len(node.args)]

    def backward_type(t: Node, x: Node, mean: Node, *rest: Node, **_: object) -> Type | list[Type]:
        return [x.type, mean.type, mean.type] if len(rest) > 1 else x.type

    backward: Primitive = Primitive(
        f"{kind.name}_backward",
        backward_type,
        kind.backward,
        jvp=backward_jvp,
        pullback=backward_pullback,
        batch=kind.batch,
        axes=kind.axes,
    )
    return Primitive(
        kind.name,
        lambda x, *_, **params: [x.type, *[kind.statistics(x, **params)] * 2],
        kind.forward,
        jvp=jvp,
        pullback=pullback,
        batch=kind.batch,
        axes=kind.axes,
    )
