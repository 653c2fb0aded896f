"""Building a whole graph for one method at each point, and what it costs.

Work that derivatives share merges as the graph is built, so it counts once. With a backward pass,
the cost includes the pullback. Vectors alone do not decide: for the Hessians of a network from 3
inputs to 4 outputs, the adjoint method sends 8 and the Taylor pass 10. But the adjoint adds a thin
product for each point and layer, and its pullback two more, so a narrow network trains slower.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.reverse import pull
from jetfold._autodiff.staged import JACOBIAN, jacobian, literal
from jetfold._errors import UnsupportedError
from jetfold._graph import Node, Nodes, ancestors, leaf, typical
from jetfold._planner import wide
from jetfold._planner.derivative import site_of, split
from jetfold._planner.expansion import expand_all
from jetfold._planner.methods import Method
from jetfold._planner.taylor.curvature import crosses_singularity
from jetfold._rewrites.markers import drop_variables
from jetfold._rewrites.particles.choice import use_particles
from jetfold._rewrites.reassociation.search import reassociate
from jetfold._rewrites.sinking import sink_into_loops
from jetfold._targets import target_of
from jetfold._targets.cost import node_cost

_SCATTER_PASSES = 8


class Candidate(NamedTuple):
    name: str
    outputs: list[Node]
    cost: float
    checked: bool
    """It departs from the nesting as written across a singular operation."""
    training: float | None = None
    """The cost with a backward pass, if that was worked out."""

    @property
    def total(self) -> float:
        return self.cost if self.training is None else self.training


def build(
    name: str, outputs: Nodes, methods: Mapping[Node, Sequence[Method]], singular: bool = False
) -> Candidate:
    """A transform without a method is expanded as it was written."""
    outermost = wide.outermost(ancestors(outputs))

    def expand(node: Node, args: Nodes) -> list[Node]:
        nonlocal singular
        builders = [method.build for method in methods.get(node, ()) if method.build is not None]
        blocks: Mapping[int, Node | None]
        if builders:
            site = site_of(node, args)
            singular = singular or crosses_singularity(site.variables, site.outputs)
            blocks = {i: block for make in builders for i, block in make(site).items()}
        elif node.op is JACOBIAN and node in outermost and wide.is_wide_jacobian(node, args):
            blocks = dict(enumerate(jacobian(*split(node, args), node.params["forward"], True)))
        else:
            return literal(node, args)
        return [
            p.convert(p.or_zeros(blocks.get(i), type), type.dtype, type.device)
            for i, type in enumerate(node.parts)
        ]

    expanded = drop_variables(expand_all(outputs, expand))
    results = sink_into_loops(reassociate(use_particles(expanded)))
    return Candidate(name, results, _cost(results), singular)


def with_backward(candidate: Candidate, inputs: Nodes) -> Candidate:
    """The same, with the cost of a training step."""
    outputs = [y for y in candidate.outputs if y.inexact]
    with contextlib.suppress(UnsupportedError):  # that is for a real backward pass to report
        gradients = pull(outputs, [leaf(y.type) for y in outputs], inputs)
        later = [gradient for gradient in gradients if gradient is not None]
        return candidate._replace(training=_cost([*candidate.outputs, *later]))
    return candidate._replace(training=candidate.cost)


def _cost(outputs: Nodes) -> float:
    return sum(node_cost(node) + _surcharge(node) for node in ancestors(outputs))


def _surcharge(node: Node) -> float:
    """For two kernels that run far below their peak, and in whose use methods differ most: a
    batch of thin products, and the scatter that transposes a gather of lanes."""
    target = target_of(node.device)
    if node.op is p.TAKE_ADD and node.args[1].op is p.TABLE:
        return _SCATTER_PASSES * target.costs.per_entry * typical(node.args[0].size)
    if node.op is not p.CONTRACT:
        return 0
    left, right, out = map(set, node.params["labels"])
    sizes = p.label_sizes(node.args[0], node.args[1], *node.params["labels"][:2])
    sides = (left - right, right - left, left - out)
    thinnest = min(math.prod(typical(sizes[label]) for label in side) for side in sides)
    if thinnest == 1 or not left & right & out:  # those wait for memory, which is counted
        return 0
    slowdown = target.full_side / thinnest
    return typical(p.contraction_flops(node)) * max(slowdown - 1, 0)
