"""Traversals and the rewrite driver. None recurses on the graph's depth."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from jetfold._graph.node import Node, source
from jetfold._graph.primitive import PART

_by_serial = attrgetter("serial")


def ancestors(outputs: Iterable[Node], stop: Container[Node] = (), since: int = 0) -> list[Node]:
    """The outputs and all that they need, arguments first.

    The walk includes nodes in `stop` but not their arguments, and skips serials below `since`.
    """
    seen = {node for node in outputs if node.serial >= since}
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node not in stop:
            for arg in node.args:
                if arg not in seen and arg.serial >= since:
                    seen.add(arg)
                    stack.append(arg)
    return sorted(seen, key=_by_serial)


def between(inputs: Collection[Node], outputs: Iterable[Node]) -> list[Node]:
    """The nodes on a path from the inputs (left out) to the outputs, arguments first."""
    if not inputs:
        return []
    reached = set(inputs)
    path = []
    for node in ancestors(outputs, reached, min(node.serial for node in inputs)):
        if node not in reached and not reached.isdisjoint(node.args):
            reached.add(node)
            path.append(node)
    return path


def consumers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node that is an argument, its users, once for each use."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        for arg in node.args:
            users.setdefault(arg, []).append(node)
    return users


def rebuild(node: Node, args: Sequence[Any]) -> Any:
    """The same operation on other arguments. A list of nodes may stand for a node with parts."""
    if node.op is PART:
        return args[0][node.params["index"]]
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    return node.op(*args, **node.params)


def rewrite(
    outputs: Sequence[Node],
    rule: Callable[[Node, list[Any]], Any],
    done: dict[Node, Any] | None = None,
) -> list[Node]:
    """Rebuild a graph from its leaves up.

    `rule(node, new_args)` gives the node's replacement, or declines with `None`. `done` holds
    replacements that are settled beforehand, and receives all the others.
    """
    done = {} if done is None else done
    for node in ancestors(outputs, done):
        if node not in done:
            source.line = node.line
            args = [done[arg] for arg in node.args]
            new = rule(node, args)
            done[node] = rebuild(node, args) if new is None else new
    return [done[node] for node in outputs]


def carry_over(outputs: Sequence[Node], done: dict[Node, Any]) -> list[Node]:
    """`substitute` for a pass that replaces as it goes: `done` also keeps what is rebuilt."""
    return rewrite(outputs, lambda *_: None, done)


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The outputs, computed from the replacements."""
    done: dict[Node, Any] = dict(replacements)
    for node in between(replacements, outputs):
        source.line = node.line
        done[node] = rebuild(node, [done.get(arg, arg) for arg in node.args])
    return [done.get(node, node) for node in outputs]


def owner(node: Node) -> Node:
    """The node whose memory a view shows."""
    while node.op.view and node.op is not PART:
        node = node.args[0]
    return node
