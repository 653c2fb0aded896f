"""Norms and decompositions inside the body of a loop or a branch.

A body is planned by itself, before the derivatives around it are known. So one that has a singular
point leaves a marker in the graph, from which it is lowered again once they are.
"""

from collections.abc import Callable
from typing import NamedTuple

from jetfold._graph import Node, Nodes, Primitive, ancestors, rewrite
from jetfold._limits.orders import Orders


class Treatment(NamedTuple):
    later: int = 0
    """How often the body will be differentiated from outside."""
    watches: bool = False
    """In place of the terms that give its limits, it has one more result: whether it needs them."""


class Enclosure(NamedTuple):
    lower: Callable[[Nodes, Treatment], list[Node]]
    """From the tensors that the loop or the branch reads."""
    can_watch: Callable[[int], bool]
    """Whether there is a flag to give, for so many derivatives from outside."""

    def results(self, args: Nodes, later: int, may_watch: bool) -> tuple[list[Node], list[Node]]:
        """The results, and the flag if there is one."""
        watches = may_watch and self.can_watch(later)
        results = self.lower(args, Treatment(later, watches))
        return (results[:-1], results[-1:]) if watches else (results, [])


ENCLOSED = Primitive("enclosed", lambda *args, count, of: [y.type for y in args[:count]], None)
"""`(*results, *args)` stands for `count` results that the enclosure `of` gives, from `args`."""


def enclosed(enclosure: Enclosure, args: Nodes) -> list[Node]:
    results, _ = enclosure.results(args, 0, may_watch=True)
    return ENCLOSED(*results, *args, count=len(results), of=enclosure).unpack()


def lowered_again(
    outputs: Nodes, orders_in: Callable[[Nodes], Orders], may_watch: bool
) -> tuple[list[Node], list[Node]]:
    """The outputs without the markers, and the flags of the bodies."""
    if not any(node.op is ENCLOSED for node in ancestors(outputs)):
        return list(outputs), []
    orders, flags = orders_in(outputs), list[Node]()

    def rule(node: Node, args: list[Node]) -> list[Node] | None:
        if node.op is not ENCLOSED:
            return None
        enclosure: Enclosure = node.params["of"]
        results, own = enclosure.results(args[len(node.parts) :], orders.of(node), may_watch)
        flags.extend(own)
        return results

    return rewrite(outputs, rule), flags
