"""Which repeated stretches of a tape are loops, judged by where each step takes its operands.

Equal operations are not enough. In every step, an operand must be either

- *internal*: the result of the same place, the same number of steps back; or
- *external*: something that was there before the loop began.

A stretch is cut wherever that fails, so a near repeat gives shorter loops, and never a wrong one.
In `for i in range(n): x = x + h * u[i]; out[i] = x`, the places have three roles. `u[i]` is another
operation in each step, but needs nothing from the loop, so it moves *before* it. The write to
`out[i]` differs too, and nothing in the loop needs it, so it moves *after*. The rest is the *body*.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

import torch

from jetfold._autodiff.staged import JACOBIAN, MAPPED, PULL, PUSH
from jetfold._tracing.aliasing.views import WriteBack
from jetfold._tracing.intercept.fallback import Fallback
from jetfold._tracing.loops.branches import EXCUSED, Masked, Until
from jetfold._tracing.loops.periods import FEWEST_STEPS
from jetfold._tracing.loops.steps import NUMBER_STACK, STACK, Loop, Row
from jetfold._tracing.signature import Signature
from jetfold._tracing.tape import (
    SAMPLE,
    Entry,
    Input,
    Mark,
    Number,
    Retroactive,
    Staged,
    Step,
    Tape,
    UntrackedWrite,
)

_INDEXING = (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor)
_PLAIN = (Signature, Mark, UntrackedWrite, WriteBack, Fallback, Loop, Row)
_FARTHEST = 8
"""The most steps back that a value may be carried from."""
_FEWEST_TO_STACK = 64
_LARGE_STACK = 1 << 22
"""Entries. Where few steps' values are kept, a larger stack of all of them is not made."""


def _can_repeat(step: Step) -> bool:
    """A user's rule cannot, since each call has Python state of its own.

    An inner loop's numbers are better stacked before the outer loop than in it.
    """
    if isinstance(step, Staged):
        return step.op in (MAPPED, PUSH, PULL, JACOBIAN)
    if isinstance(step, Masked | Until):
        region = (step.branch if isinstance(step, Masked) else step.step).region
        return all(_can_repeat(inner) for inner, _ in region.entries)
    return isinstance(step, _PLAIN) or step in (SAMPLE, STACK, EXCUSED)


def _is_indexing(step: Step) -> TypeGuard[Signature]:
    return type(step) is Signature and step.application.op in _INDEXING


def _kind(step: Step) -> object:
    """Steps that differ only in an index are of one kind."""
    if _is_indexing(step):
        return step.application.op, step.application.operands[0], step.metas[0]
    if type(step) is WriteBack:
        return WriteBack, _kind(step.view)
    return step if _can_repeat(step) and type(step) is not Row else type(step)


class Listing:
    """The operations that a tape's outputs need, each at a *position*. Inputs have none."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        counts = (step.count for step, _ in tape.entries)
        self.starts = list(itertools.accumulate(counts, initial=0))
        """By entry, its first value."""
        self.owner = [i for i, (step, _) in enumerate(tape.entries) for _ in range(step.count)]
        """By value, its entry."""
        self.live = [isinstance(step, Input | Retroactive) for step, _ in tape.entries]
        for value in tape.outputs:
            self.live[self.owner[value]] = True
        for i in reversed(range(len(tape.entries))):
            for value in tape.entries[i][1] if self.live[i] else ():
                self.live[self.owner[value]] = True
        self.indices = [
            i
            for i, (step, _) in enumerate(tape.entries)
            if self.live[i] and not isinstance(step, Input | Number)
        ]
        """By position, the entry's index."""
        self.operations: list[Entry] = [tape.entries[i] for i in self.indices]
        self.position = [-1] * len(self.owner)
        """By value, where it is computed."""
        self.last_use = [-1] * len(self.owner)
        for at, (_, operands) in enumerate(self.operations):
            for value in self.results(at):
                self.position[value] = at
            for value in operands:
                self.last_use[value] = at
        for value in tape.outputs:
            self.last_use[value] = len(self.operations)
        self.spans = [
            (self.position[value], at)
            for at, (step, operands) in enumerate(self.operations)
            for value in step.sources(operands)
        ]
        """From each source of a transform or a hook to that step. No loop may begin within one."""

    def results(self, at: int) -> range:
        index = self.indices[at]
        return range(self.starts[index], self.starts[index + 1])

    def part(self, value: int) -> int:
        """Which of its entry's results a value is."""
        return value - self.starts[self.owner[value]]

    def step_of(self, value: int) -> Step:
        return self.tape.entries[self.owner[value]][0]

    def tokens(self) -> list[int]:
        codes: dict[object, int] = {}
        kinds = {key: _kind(step) for key, step in {id(x): x for x, _ in self.operations}.items()}
        known = {key: codes.setdefault(kind, len(codes)) for key, kind in kinds.items()}
        return [
            known[id(step)] << 16 | len(operands) & 0xFFFF for step, operands in self.operations
        ]


class Role(enum.Enum):
    BODY = enum.auto()
    BEFORE = enum.auto()
    AFTER = enum.auto()


class Link(NamedTuple):
    """An internal operand: a result of the operation at a place, `lag` steps back."""

    place: int
    part: int
    lag: int


Links = list[list[Link | None]]
"""By place within a step, for each operand. `None` is an external one."""


class Stretch(NamedTuple):
    """A loop: `length` steps of `period` places each."""

    start: int
    period: int
    length: int
    links: Links
    roles: list[Role]

    @property
    def stop(self) -> int:
        return self.start + self.period * self.length

    @property
    def saved(self) -> int:
        return self.roles.count(Role.BODY) * (self.length - 1)

    def positions(self, place: int) -> range:
        return range(self.start + place, self.stop, self.period)


def loops_in(listing: Listing, positions: range, period: int) -> Iterator[Stretch]:
    """The loops among positions whose kinds of operation repeat with this period."""
    offset = _best_offset(listing, positions, period)
    length = (len(positions) - offset) // period
    if length < FEWEST_STEPS:
        return
    start = positions.start + offset
    links = _links(listing, start, period, length)
    for steps in _consistent(listing, Stretch(start, period, length, links, [])):
        stretch = Stretch(start + steps.start * period, period, len(steps), links, [])
        if len(steps) >= FEWEST_STEPS and (roles := _roles(listing, stretch)):
            stretch = stretch._replace(roles=roles)
            if _can_stack(listing, stretch):
                yield stretch


def _best_offset(listing: Listing, positions: range, period: int) -> int:
    """Where a step begins: outside every transform, losing no step, with few values crossing."""
    base = positions.start + (len(positions) // period // 2) * period
    spare, changes = len(positions) % period, [0] * (period + 1)

    def cross(made: int, used: int, weight: int) -> None:
        low, high = max(made + 1 - base, 0), min(used + 1 - base, period)
        if low < high:
            changes[low] += weight
            changes[high] -= weight

    for at in range(base - period, base + period):
        for value in listing.results(at):
            if listing.last_use[value] <= at + 2 * period:
                cross(at, listing.last_use[value], 1)
    forbidden = len(listing.owner)
    for source, at in listing.spans:
        if source >= positions.start and at < positions.stop:
            cross(source, at, forbidden)
    costs = list(itertools.accumulate(changes))
    return min(range(period), key=lambda i: (costs[i] >= forbidden, i > spare, costs[i]))


def _links(listing: Listing, start: int, period: int, length: int) -> Links:
    """The wiring that the two steps in the middle agree on."""
    base = start + length // 2 * period

    def link(one: int, following: int) -> Link | None:
        at, part = listing.position[one], listing.part(one)
        if at < start or (listing.position[following], listing.part(following)) != (
            at + period,
            part,
        ):
            return None
        back, place = divmod(at - base, period)
        return Link(place, part, -back) if -back <= _FARTHEST else None

    operands = [listing.operations[base + i][1] for i in range(2 * period)]
    return [list(map(link, operands[i], operands[period + i])) for i in range(period)]


def _consistent(listing: Listing, whole: Stretch) -> Iterator[range]:
    """The longest runs of steps that keep to the wiring."""
    pinned = {
        (end - whole.start) // whole.period
        for span in listing.spans
        if len({(end - whole.start) // whole.period for end in span}) > 1
        for end in span
        if whole.start <= end < whole.stop
    }
    kept = _rarely_kept(listing, whole)
    first = 0
    initial: dict[Link, int] = {}
    for index in range(whole.length):
        may_follow = index not in pinned and index - 1 not in kept
        if may_follow and _fits(listing, whole, index, first, initial):
            continue
        yield range(first, index)
        initial = {}
        begins = index not in pinned and _fits(listing, whole, index, index, initial)
        first, initial = (index, initial) if begins else (index + 1, {})
    yield range(first, whole.length)


def _fits(
    listing: Listing, whole: Stretch, index: int, first: int, initial: dict[Link, int]
) -> bool:
    """Whether a step can belong to a loop that begins at `first`, from these `initial` values."""
    start, base = (whole.start + i * whole.period for i in (first, index))
    for place, links in enumerate(whole.links):
        for value, link in zip(listing.operations[base + place][1], links, strict=True):
            at = listing.position[value]
            if link is None:
                fits = at < start
            elif (early := link.lag - (index - first)) > 0:
                fits = at < start and initial.setdefault(link._replace(lag=early), value) == value
            else:
                expected = base - link.lag * whole.period + link.place
                fits = at == expected and listing.part(value) == link.part
            if not fits:
                return False
    return True


def _rarely_kept(listing: Listing, whole: Stretch) -> set[int]:
    """The steps with a large value that outlives the stretch, where that of most steps does not."""
    found: set[int] = set()
    for place in range(whole.period):
        step = listing.operations[whole.start + place][0]
        for part, meta in enumerate(step.metas if isinstance(step, Signature) else ()):
            if math.prod(meta.shape) * whole.length > _LARGE_STACK:
                values = [listing.results(at)[part] for at in whole.positions(place)]
                kept = [
                    i for i, value in enumerate(values) if listing.last_use[value] >= whole.stop
                ]
                found.update(kept if 2 * len(kept) < whole.length else ())
    return found


def _roles(listing: Listing, stretch: Stretch) -> list[Role] | None:
    links, operations = stretch.links, listing.operations
    steps = [operations[stretch.start + place][0] for place in range(stretch.period)]
    free: list[bool] = []  # of the other steps
    irregular = []
    for place, step in enumerate(steps):
        free.append(all(x is None or (not x.lag and free[x.place]) for x in links[place]))
        others = (operations[at][0] for at in stretch.positions(place))
        if not _can_repeat(step) or any(x is not step and x != step for x in others):
            irregular.append(place)

    roles = [Role.BODY] * stretch.period
    pending = [place for place in irregular if free[place]]
    while pending:
        if roles[place := pending.pop()] is Role.BODY:
            roles[place] = Role.BEFORE
            pending += [link.place for link in links[place] if link]
    users: dict[int, list[int]] = {}
    for place, own in enumerate(links):
        for link in filter(None, own):
            users.setdefault(link.place, []).append(place)
    pending = [place for place in irregular if not free[place]]
    while pending:
        if roles[place := pending.pop()] is Role.BODY:
            roles[place] = Role.AFTER
            pending += users.get(place, ())

    for span in listing.spans:
        ends = [roles[(x - stretch.start) % stretch.period] for x in span]
        if stretch.start <= span[1] < stretch.stop and ends != [Role.BODY] * 2:
            return None
    return roles if Role.BODY in roles else None


def _is_part_or_number(step: Step) -> bool:
    return isinstance(step, Number | Row) or step is NUMBER_STACK or _is_indexing(step)


def _can_stack(listing: Listing, stretch: Stretch) -> bool:
    """Whether what differs from step to step is numbers, the parts of a tensor, or many draws.

    Separate tensors must be copied into a stack. If they are weights or variables, the steps are a
    network's layers or a sum over its parameters, and a plan for the whole of that is faster.
    """
    for place, links in enumerate(stretch.links):
        step = listing.operations[stretch.start + place][0]
        for slot, link in enumerate(links if stretch.roles[place] is Role.BODY else ()):
            if link is None:
                values = {listing.operations[at][1][slot] for at in stretch.positions(place)}
                tensors = [x for x in values if not _is_part_or_number(listing.step_of(x))]
                if len({listing.owner[x] for x in tensors}) > 1 and (
                    step.heavy
                    or stretch.length < _FEWEST_TO_STACK
                    or not all(isinstance(listing.step_of(x), Input) for x in tensors)
                ):
                    return False
                if isinstance(step, Mark | UntrackedWrite) and not _are_alike(listing, tensors):
                    return False
    return True


def _are_alike(listing: Listing, values: Sequence[int]) -> bool:
    """Whether values are known to have one type. A marker takes any, so its repeats prove none."""

    def type_of(value: int) -> object:
        step = listing.step_of(value)
        if isinstance(step, Signature):
            return step.metas[listing.part(value)].type
        return step.meta.type if isinstance(step, Input) else value

    return len(set(map(type_of, values))) <= 1
