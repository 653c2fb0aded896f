"""Derivatives with so many directions that these should run in tiles.

The Hessian of an energy of 300 atoms has 900 columns, and is 3 MB. If each column sends 1.4 MB
through the function, all of them at once take 1.3 GB. A loop over tiles of columns takes a few MB.
One loop cannot hold another, so this is for a derivative that no `vmap` or Jacobian encloses.
"""

from jetfold._autodiff.staged import ELEMENT, JACOBIAN, MAPPED
from jetfold._graph import Node, Nodes, ancestors, between, is_batched, typical
from jetfold._planner.derivative import DERIVATIVE, split
from jetfold._primitives import VARIABLE
from jetfold._targets.limits import budget_on, device_of

_FEWEST = 64
_MOST_BYTES = 32 << 20
"""Of all the directions' values together. Less is not worth the copies into and out of a loop."""


def _bytes(nodes: Nodes) -> int:
    return sum(typical(x.size) * x.dtype.itemsize for x in nodes)


def is_wide(directions: float, path: Nodes, results: Nodes = ()) -> bool:
    """`results` are one direction's. If they outweigh its work, tiles would save no memory."""
    if directions < _FEWEST:
        return False
    work = _bytes([x for x in path if not x.op.view])
    most = min(_MOST_BYTES, budget_on(device_of(path)) // 4)
    return directions * work > most and work >= _bytes(results)


def directions_of(jacobian: Node) -> int:
    outputs, variables = split(jacobian)
    return sum(typical(x.size) for x in (variables if jacobian.params["forward"] else outputs))


def is_wide_jacobian(node: Node, args: Nodes) -> bool:
    if directions_of(node) < _FEWEST:
        return False
    outputs, variables = split(node, args)
    results = outputs if node.params["forward"] else variables
    return is_wide(directions_of(node), between(variables, outputs), results)


def can_tile(variables: Nodes, outputs: Nodes) -> bool:
    nodes = ancestors(outputs, since=min(x.serial for x in variables))
    return not any(is_batched(node.size) for node in nodes)


def outermost(nodes: Nodes) -> set[Node]:
    """The derivatives that no `vmap` encloses, nor another derivative with several directions."""
    derivatives = [x for x in nodes if x.op in (JACOBIAN, DERIVATIVE)]
    enclosed: set[Node] = set()
    for node in nodes:
        if node.op in (MAPPED, DERIVATIVE) or (node.op is JACOBIAN and directions_of(node) > 1):
            outputs, rest = split(node)
            enclosed.update(between([x for x in rest if x.op in (ELEMENT, VARIABLE)], outputs))
    return set(derivatives) - enclosed
