"""The ways to compute a site's blocks, which the planner chooses from.

To add one, write a function from a `Problem` to the `Method`s that suit it, and list it here.
"""

from jetfold._planner.methods import adjoint, forward, reverse
from jetfold._planner.methods.method import Method, Offer, Problem

OFFERS: list[Offer] = [forward.offer, adjoint.offer, reverse.offer]

__all__ = ["OFFERS", "Method", "Problem"]
