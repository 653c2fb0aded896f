"""What a method is given, and what it offers.

For a Hessian by 10 inputs of 3 outputs, the adjoint method offers

    Method("adjoint", vectors=1 + 10 + 3, build=...)

The planner compares the estimates, and calls `build` only for methods that may win. It then costs
the graphs themselves, so an estimate need only be right within a small factor.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jetfold._graph import Node
from jetfold._planner.derivative import Site
from jetfold._planner.uses.demand import Demand


class Problem(NamedTuple):
    node: Node
    """The JACOBIAN or DERIVATIVE."""
    demand: Demand
    outermost: bool
    """No `vmap` or Jacobian encloses it, so its own directions may run in tiles."""
    alone: bool
    """The program has no other derivative, with which its lanes could merge."""


class Method(NamedTuple):
    name: str
    vectors: float
    """About how many vectors pass through each node of the function, the value included."""
    build: Callable[[Site], Mapping[int, Node]] | None
    """Gives the demand's blocks by their indices, or stand-ins for them. It receives the site
    with every inner transform expanded. `None` leaves a Jacobian as it was written."""
    overhead: float = 0
    """Any other work, as a number of vectors. It may be an overestimate."""
    tiled: bool = False
    """Only some of the vectors exist at once."""


Offer = Callable[[Problem], Iterable[Method]]


class Declined(Exception):
    """Raised by `build`, if the expanded function does not suit the method after all."""
