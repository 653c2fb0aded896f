"""The order in which nodes run, and the memory that this takes."""

import math
from collections.abc import Callable, Iterable

from jetfold._graph import LEAF, PART, Node, Nodes, Type, ancestors, consumers, owner, typical


def nbytes(type: Type) -> int:
    """A `Size`, if the type has a symbolic one."""
    return math.prod(type.shape) * type.dtype.itemsize


def allocation(node: Node) -> int:
    """The bytes that a node adds. A node with parts counts them as they are taken."""
    if node.parts or node.op is LEAF or (node.op.view and node.op is not PART):
        return 0
    return nbytes(node.type)


def schedule(outputs: Nodes) -> list[Node]:
    """Each node as late as possible, unless running it at once frees more than it takes.

    Late keeps the streams of a forward propagation in step, layer by layer, and makes a slope just
    when the reverse pass needs it. At once lets a weight's gradient retire its operands.
    """
    nodes = ancestors(outputs)
    users = consumers(nodes)
    height: dict[Node, int] = {}
    for node in reversed(nodes):
        height[node] = max((height[user] + 1 for user in users.get(node, ())), default=0)
    owners = {node: owner(node) for node in nodes}
    # Views wait for their first user, and so count as uses of what they show.
    needs = {node: {owners[arg] for arg in node.args} for node in nodes if owners[node] is node}
    readers: dict[Node, list[Node]] = {}
    for node, operands in needs.items():
        for operand in operands:
            readers.setdefault(operand, []).append(node)
    unread = {node: len(waiting) for node, waiting in readers.items()}
    for node in outputs:
        unread[owners[node]] = unread.get(owners[node], 0) + 1
    missing = {node: len(operands) for node, operands in needs.items()}
    done: dict[Node, None] = {}

    def pays(node: Node) -> bool:
        freed = sum(typical(allocation(x)) for x in needs[node] if unread[x] == 1)
        taken = sum(typical(nbytes(part)) for part in node.parts or (node.type,))
        return node.op is PART or freed > taken

    def place_views(view: Node) -> None:
        chain = []
        while view not in done:
            chain.append(view)
            view = view.args[0]
        done.update(dict.fromkeys(reversed(chain)))

    for first in sorted(needs, key=lambda node: (node.op is not LEAF, -height[node])):
        ready = [first]
        while ready:
            node = ready.pop()
            if node in done:
                continue
            for arg in node.args:
                place_views(arg)
            done[node] = None
            candidates = list(readers.get(node, ()))
            for reader in candidates:
                missing[reader] -= 1
            for operand in sorted(needs[node], key=lambda x: x.serial):
                unread[operand] -= 1
                if unread[operand] == 1:
                    candidates += readers[operand]
            ready += [x for x in candidates if x not in done and not missing[x] and pays(x)]
    for node in outputs:
        place_views(node)
    return list(done)


def last_uses(order: Nodes, outputs: Iterable[Node]) -> dict[Node, int]:
    """For each owner of memory, the position after which nothing reads it."""
    last = {}
    for position, node in enumerate(order):
        last[owner(node)] = position
        for arg in node.args:
            last[owner(arg)] = position
    last.update((owner(node), len(order)) for node in outputs)
    return last


def peak(order: Nodes, outputs: Iterable[Node], weigh: Callable[[int], float] = typical) -> int:
    """The most bytes alive at once, inputs aside. `weigh` gives symbolic sizes a value."""
    last = last_uses(order, outputs)
    freed = [0.0] * (len(order) + 1)
    alive = most = 0.0
    for position, node in enumerate(order):
        size = weigh(allocation(node))
        if size:
            freed[last[node]] += size
        alive += size
        most = max(most, alive)
        alive -= freed[position]
    return int(most)
