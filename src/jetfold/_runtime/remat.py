"""Recomputation under the memory budget, for graphs that cannot be tiled.

The schedule is replayed against the budget. When it would overflow, a live value is dropped, and
its next user gets a second node that computes it again, from whatever is alive by then.
"""

import bisect

from jetfold._graph import LEAF, PART, Node, Nodes, measure
from jetfold._runtime.memory import allocation, owner, peak
from jetfold._transforms.cost import node_cost

_MAX_GROWTH = 6
"""Give up on the budget rather than make the program this many times longer."""
_LONGEST_CHAIN = 100


def within_budget(
    order: list[Node], outputs: list[Node], budget: int
) -> tuple[list[Node], list[Node]]:
    """An order whose peak meets the budget as nearly as it can, and its outputs."""
    needed = peak(order, outputs)
    limit = max(
        budget, sum(measure(allocation(owner(node))) for node in set(outputs)), needed // 32, 1
    )
    while limit < needed:
        replay = _Replay(order, outputs, limit)
        if replay.run():
            results = [replay.alive[node] for node in outputs]
            return (
                (replay.order, results)
                if peak(replay.order, results) < needed
                else (order, outputs)
            )
        limit *= 2
    return order, outputs


class _Replay:
    def __init__(self, order: Nodes, outputs: Nodes, limit: int) -> None:
        self.original, self.outputs, self.limit = order, outputs, limit
        self.uses: dict[Node, list[int]] = {}
        for position, node in enumerate(order):
            for arg in node.args:
                self.uses.setdefault(owner(arg), []).append(position)
        self.pinned = {owner(node) for node in outputs}
        self.pinned.update(
            x
            for x in order
            if x.op is LEAF or not (x.op.pure and (x.op is not PART or x.args[0].op.pure))
        )
        self.alive: dict[Node, Node] = {}
        self.views: dict[Node, list[Node]] = {}
        self.held: dict[Node, int] = {}
        self.order: list[Node] = []
        self.used = 0

    def run(self) -> bool:
        for position, target in enumerate(self.original):
            stack, touched = [target], []
            while stack:
                node = stack[-1]
                if node in self.alive:
                    stack.pop()
                elif missing := [arg for arg in node.args if arg not in self.alive]:
                    stack.append(missing[0])
                else:
                    self._make_room(node, position, stack)
                    self._compute(node)
                    touched += [node, *node.args]
                if len(self.order) > _MAX_GROWTH * len(self.original):
                    return False
            for root in {owner(node) for node in touched}:
                if root in self.alive and self._next_use(root, position + 1) is None:
                    self._drop(root)
        return True

    def _next_use(self, root: Node, position: int) -> int | None:
        if root in self.pinned:
            return position
        uses = self.uses.get(root, [])
        index = bisect.bisect_left(uses, position)
        return uses[index] if index < len(uses) else None

    def _compute(self, node: Node) -> None:
        args = tuple(self.alive[arg] for arg in node.args)
        copy = (
            node
            if node.op is LEAF
            else Node(node.op, args, node.params, list(node.parts) or node.type)
        )
        copy.line = node.line
        self.alive[node] = copy
        self.order.append(copy)
        self.views.setdefault(owner(node), []).append(node)
        if size := measure(allocation(node)):
            self.held[node] = size
            self.used += size

    def _drop(self, root: Node) -> None:
        for view in self.views.pop(root):
            del self.alive[view]
        self.used -= self.held.pop(root, 0)

    def _make_room(self, node: Node, position: int, stack: Nodes) -> None:
        size = measure(allocation(node))
        if self.used + size <= self.limit:
            return
        locked = {owner(arg) for waiting in stack for arg in waiting.args} | self.pinned
        scores = {root: self._regret(root, position) for root in self.held if root not in locked}
        while scores and self.used + size > self.limit:
            victim = min(scores, key=scores.__getitem__)
            del scores[victim]
            self._drop(victim)

    def _regret(self, root: Node, position: int) -> float:
        """The work of computing a value again, for each byte freed and each step that it is."""
        use = self._next_use(root, position)
        if use is None:
            return 0.0
        work, seen, stack = 0.0, {root}, [root]
        while stack and len(seen) < _LONGEST_CHAIN:
            node = stack.pop()
            work += node_cost(node)
            for arg in map(owner, node.args):
                if arg not in seen and not (
                    arg in self.alive and (self._next_use(arg, use) is not None)
                ):
                    seen.add(arg)
                    stack.append(arg)
        # Values that have been dropped already lose their starting point too.
        stack = [root]
        while stack and len(seen) < 2 * _LONGEST_CHAIN:
            for index in self.uses.get(stack.pop(), ()):
                user = self.original[index]
                if index < position and user not in seen and user not in self.alive:
                    seen.add(user)
                    stack.append(user)
                    work += node_cost(user)
        return work / (self.held[root] * (use - position + 1))
