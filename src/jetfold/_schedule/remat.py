"""Recomputation under the memory budget, for graphs that cannot be tiled.

The schedule is replayed against the budget. When it would overflow, a live value is dropped, and
its next user gets a second node that computes it again, from whatever is alive by then.
"""

import bisect
import heapq
import itertools

from jetfold._graph import LEAF, PART, Node, Nodes, owner, typical
from jetfold._schedule.order import allocation, peak
from jetfold._targets.cost import node_cost

_MAX_GROWTH = 6
"""Give up on the budget rather than make the program this many times longer."""
_LONGEST_CHAIN = 100


def within_budget(
    order: list[Node], outputs: list[Node], budget: int
) -> tuple[list[Node], list[Node]]:
    """An order whose peak meets the budget as nearly as it can, and its outputs."""
    needed = peak(order, outputs)
    limit = max(
        budget, sum(typical(allocation(owner(node))) for node in set(outputs)), needed // 32, 1
    )
    if needed <= limit:
        return order, outputs
    facts = _Facts(order, outputs)
    while limit < needed:
        replay = _Replay(facts, limit)
        if replay.run():
            results = [replay.alive[node] for node in outputs]
            return (
                (replay.order, results)
                if peak(replay.order, results) < needed
                else (order, outputs)
            )
        limit *= 2
    return order, outputs


class _Facts:
    """What every replay of one order needs to know about its nodes."""

    def __init__(self, order: Nodes, outputs: Nodes) -> None:
        self.order = order
        self.owner = {node: owner(node) for node in order}
        self.size = {node: typical(allocation(node)) for node in order}
        self.cost = {node: node_cost(node) for node in order}
        self.reads = {
            node: [*dict.fromkeys(map(self.owner.__getitem__, node.args))] for node in order
        }
        self.uses: dict[Node, list[int]] = {node: [] for node in order}
        for position, node in enumerate(order):
            for root in self.reads[node]:
                self.uses[root].append(position)
        self.pinned = {self.owner[node] for node in outputs}
        self.pinned.update(
            x
            for x in order
            if x.op is LEAF or not (x.op.pure and (x.op is not PART or x.args[0].op.pure))
        )
        self.last = {root: uses[-1] if uses else -1 for root, uses in self.uses.items()}
        self.last.update(dict.fromkeys(self.pinned, len(order)))


class _Replay:
    """Values wait in a heap by their regret. That grows as their next use nears, so an old score is
    taken for a lower bound, and only the top of the heap is ever scored again."""

    def __init__(self, facts: _Facts, limit: int) -> None:
        self.facts, self.limit = facts, limit
        self.alive: dict[Node, Node] = {}
        self.views: dict[Node, list[Node]] = {}
        self.order: list[Node] = []
        self.used = 0
        self.heap: list[tuple[float, int, Node]] = []
        self.tickets: dict[Node, int] = {}
        """For each value that may be dropped, which of its entries in the heap counts."""
        self.counter = itertools.count()

    def run(self) -> bool:
        facts = self.facts
        for position, target in enumerate(facts.order):
            stack, touched = [target], dict[Node, None]()
            while stack:
                node = stack[-1]
                if node in self.alive:
                    stack.pop()
                elif missing := [arg for arg in node.args if arg not in self.alive]:
                    stack.append(missing[0])
                else:
                    self._make_room(facts.size[node], position, stack)
                    self._compute(node)
                    for root in (facts.owner[node], *facts.reads[node]):
                        touched[root] = None
                        self._offer(root, position + 1)
                    if len(self.order) > len(facts.order) + (_MAX_GROWTH - 1) * position:
                        return False
            for root in touched:
                if root in self.alive and facts.last[root] <= position:
                    self._drop(root)
        return True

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
        self.views.setdefault(self.facts.owner[node], []).append(node)
        self.used += self.facts.size[node]

    def _drop(self, root: Node) -> None:
        for view in self.views.pop(root):
            del self.alive[view]
        self.tickets.pop(root, None)
        self.used -= self.facts.size[root]

    def _offer(self, root: Node, position: int) -> None:
        """Let a value be dropped. Its own cost is the least that it could be missed for."""
        if self.facts.size[root] and root not in self.facts.pinned:
            use = self._next_use(root, position)
            room = 0 if use is None else self.facts.size[root] * (use - position + 2)
            self._push(root, self.facts.cost[root] / room if room else 0.0)

    def _push(self, root: Node, score: float) -> None:
        ticket = self.tickets[root] = next(self.counter)
        heapq.heappush(self.heap, (score, ticket, root))

    def _next_use(self, root: Node, position: int) -> int | None:
        uses = self.facts.uses[root]
        index = bisect.bisect_left(uses, position)
        return uses[index] if index < len(uses) else None

    def _make_room(self, size: int, position: int, stack: Nodes) -> None:
        if self.used + size <= self.limit:
            return
        locked = {root for waiting in stack for root in self.facts.reads[waiting]}
        scored = set()
        while self.heap and self.used + size > self.limit:
            _, ticket, root = heapq.heappop(self.heap)
            if self.tickets.get(root) != ticket or root in locked:  # its use will offer it again
                continue
            if root in scored:
                self._drop(root)
            else:
                scored.add(root)
                self._push(root, self._regret(root, position))

    def _regret(self, root: Node, position: int) -> float:
        """What dropping a value would cost, over what it would gain.

        The cost is the work of computing it again. The gain is its bytes, times the number of steps
        until its next use, since that is how long they stay free.
        """
        facts, alive, use = self.facts, self.alive, self._next_use(root, position)
        if use is None:
            return 0.0
        work, seen, stack = 0.0, {root}, [root]
        while stack and len(seen) < _LONGEST_CHAIN:
            node = stack.pop()
            work += facts.cost[node]
            for arg in facts.reads[node]:
                if arg not in seen and not (arg in alive and facts.last[arg] >= use):
                    seen.add(arg)
                    stack.append(arg)
        # Values that have been dropped already lose their starting point too.
        stack = [root]
        while stack and len(seen) < 2 * _LONGEST_CHAIN:
            for index in facts.uses[stack.pop()]:
                if index >= position:
                    break
                user = facts.order[index]
                if user not in seen and user not in alive:
                    seen.add(user)
                    stack.append(user)
                    work += facts.cost[user]
        return work / (facts.size[root] * (use - position + 1))
