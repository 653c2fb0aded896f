"""The nodes that follow a singular one, and the last of them that can make a function smooth."""

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence

from jetfold import _primitives as p
from jetfold._graph import Node, rewrite

Users = Mapping[Node, Sequence[Node]]


def grown(
    root: Node, users: Users, admits: Callable[[Node], bool], longest: int
) -> dict[Node, None]:
    """The root and the users that `admits` accepts, and theirs, in order and up to a count."""
    region = {root: None}
    seen = set(users.get(root, ()))
    waiting = sorted((node.serial, node) for node in seen)
    while waiting and len(region) < longest:
        _, node = heapq.heappop(waiting)
        if admits(node):
            region[node] = None
            for user in set(users.get(node, ())) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.serial, user))
    return region


def only_scales(node: Node, region: Collection[Node]) -> bool:
    """Whether a node is an entrywise affine function of the region's one node among its arguments.

    It is then smooth just where that argument is.
    """
    inside = [i for i, arg in enumerate(node.args) if arg in region]
    if len(inside) != 1:
        return False
    if node.op is p.DIV:
        return inside == [0]
    return node.op in (p.ADD, p.SUB, p.NEG, p.MUL, p.WHERE, p.CONVERT, p.BROADCAST)


def trim(region: dict[Node, None], users: Users, is_idle: Callable[[Node], bool]) -> None:
    """Take out each idle node that the rest of the region does not read."""
    for node in list(region)[:0:-1]:
        if region.keys().isdisjoint(users.get(node, ())) and is_idle(node):
            del region[node]


def frontier(region: Collection[Node], users: Users, outputs: Collection[Node]) -> list[Node]:
    """The region's differentiable nodes that the rest of the program reads."""
    return [
        node
        for node in region
        if node.inexact
        and (node in outputs or any(user not in region for user in users.get(node, ())))
    ]


def is_plain(node: Node) -> bool:
    """Whether a node is an ordinary function, which may be differentiated on its own."""
    op = node.op
    return (
        op.batch is not None
        and op.pure
        and not (op.barrier or op is p.VARIABLE)
        and all(x.device == node.device for x in node.args)
    )


def elsewhere(y: Node, arguments: Mapping[Node, Node | list[Node]]) -> Node:
    """A function of other arguments, for which the values that tracing computed do not hold."""
    forget = lambda node, args: args[0] if node.op is p.PRECOMPUTED else None
    return rewrite([y], forget, dict(arguments))[0]
