"""Rolling the Python loops of a tape, so that one step is planned and compiled, and not all.

    x = x0                           stack = u                      # what the steps read
    for i in range(200):             x, rows = loop(x0, stack, h)   # one step, 200 times
        x = x + h * f(x, u[i])       total = rows.sum()
        costs.append(x @ x)
    total = torch.stack(costs).sum()

`periods` finds the stretches that repeat, and `wiring` those that are loops. This file writes the
shorter tape. Rolling that again finds the loops around them.
"""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jetfold._config import config
from jetfold._tracing.loops.periods import repeats
from jetfold._tracing.loops.regions import Region, untiled
from jetfold._tracing.loops.steps import NUMBER_STACK, STACK, Loop, Row
from jetfold._tracing.loops.wiring import Link, Listing, Role, Stretch, loops_in
from jetfold._tracing.tape import NUMBERS, Entry, Job, Number, Step, Tape

LONG = 600
"""Operations that rolling must save. A shorter loop is quick to plan, and unrolled it gets a plan
that sees across its steps."""
_MANY_STEPS = 48
"""With this many, a quarter of that is enough, since one operation may be a whole layer."""
_SHORT = 8
"""The same, for a loop whose length has been seen to change."""

Numbers = tuple[float, ...]


class _Rolled(NamedTuple):
    """A shorter tape, and how its inputs follow from those of the longer one."""

    tape: Tape
    known: list[int]
    numbers: list[Callable[[Numbers], float]]
    alike: tuple[list[int], list[int]]
    """The tape holds only while the numbers at these places are equal, pair by pair."""
    origins: list[int]
    """For each entry, the longer tape's entry that it stands for."""

    def numbers_for(self, numbers: Numbers) -> Numbers | None:
        if any(numbers[a] != numbers[b] for a, b in zip(*self.alike, strict=True)):
            return None
        return tuple(number(numbers) for number in self.numbers)


class _Writer:
    """Copies a tape, with a `Loop` for each stretch. Entries that nothing needs are left out."""

    def __init__(self, listing: Listing, numbers: Numbers, stretches: Sequence[Stretch]) -> None:
        self.listing, self.given = listing, numbers
        self.entries: list[Entry] = []
        self.origins: list[int] = []
        self.numbers: list[Callable[[Numbers], float]] = []
        self.alike: tuple[list[int], list[int]] = [], []
        self.values: dict[int, int] = {}
        """The new value of each old one."""
        self.rows: dict[int, tuple[int, int]] = {}
        """For the old values that lie in a stack, that stack and the row."""
        self.count = self.origin = 0
        olds = [i for i, (step, _) in enumerate(listing.tape.entries) if isinstance(step, Number)]
        self.places = {listing.starts[index]: place for place, index in enumerate(olds)}
        """For each old value that is a number, its place among the numbers."""

        waiting = {
            listing.indices[at]
            for stretch in stretches
            for place, role in enumerate(stretch.roles)
            for at in (stretch.positions(place) if role is not Role.BEFORE else ())
        }
        ends = {listing.indices[stretch.stop - 1]: stretch for stretch in stretches}
        for index, (step, _) in enumerate(listing.tape.entries):
            if listing.live[index] and index not in waiting and not isinstance(step, Number):
                self._copy(index)
            if index in ends:
                self._loop(ends[index])

    def finished(self) -> _Rolled:
        old = self.listing.tape
        known = [i for i, value in enumerate(old.known) if value in self.values]
        renumbered = tuple(self.values[old.known[i]] for i in known)
        outputs = tuple(map(self._use, old.outputs))
        tape = Tape(tuple(self.entries), outputs, renumbered)
        return _Rolled(tape, known, self.numbers, self.alike, self.origins)

    def _record(self, step: Step, operands: Sequence[int] = ()) -> int:
        self.entries.append((step, tuple(operands)))
        self.origins.append(self.origin)
        self.count += step.count
        return self.count - step.count

    def _number(self, step: Step, number: Callable[[Numbers], float]) -> int:
        self.numbers.append(number)
        return self._record(step)

    def _use(self, value: int) -> int:
        if value in self.values:
            return self.values[value]
        if value in self.places:
            new = self._number(self.listing.step_of(value), operator.itemgetter(self.places[value]))
        else:
            stack, row = self.rows[value]
            new = self._record(Row(row), [stack])
        self.values[value] = new
        return new

    def _copy(self, index: int) -> None:
        self.origin, (step, operands) = index, self.listing.tape.entries[index]
        first, old = self._record(step, list(map(self._use, operands))), self.listing.starts[index]
        self.values.update((old + part, first + part) for part in range(step.count))

    def _loop(self, stretch: Stretch) -> None:
        listing = self.listing
        self.origin = listing.indices[stretch.start]
        body = [place for place, role in enumerate(stretch.roles) if role is Role.BODY]
        later = sorted(
            at
            for place, role in enumerate(stretch.roles)
            for at in (stretch.positions(place) if role is Role.AFTER else ())
        )
        wires = {place: self._wires(stretch, place) for place in body}
        first = self._initial(stretch, wires)
        columns = dict.fromkeys(x for own in wires.values() for x in own if not isinstance(x, Link))
        slices = [column for column in columns if len(column) > 1]
        shared = [column for column in columns if len(column) == 1]

        inner: dict[Link | tuple[int, ...], int] = {}
        for wire in (*first, *slices, *shared):
            inner[_key(wire)] = len(inner)
        entries, read_later = [], {x for at in later for x in listing.operations[at][1]}
        kept: dict[Link, dict[int, int]] = {}
        for place in body:
            step = listing.operations[stretch.start + place][0]
            entries.append((untiled(step), tuple(inner[_key(wire)] for wire in wires[place])))
            for part in range(step.count):
                inner[_key(Link(place, part, 0))] = len(inner)
                each = enumerate(listing.results(at)[part] for at in stretch.positions(place))
                outliving = {
                    i: x for i, x in each if listing.last_use[x] >= stretch.stop or x in read_later
                }
                if outliving:
                    kept[Link(place, part, 0)] = outliving

        last = stretch.length - 1
        finals = [link._replace(lag=link.lag - 1) for link in first]
        stacked = [link for link, values in kept.items() if list(values) != [last]]
        finals += [link for link in kept if link not in stacked and link not in finals]
        region = Region(tuple(entries), tuple(inner[_key(link)] for link in (*finals, *stacked)))
        operands = [*map(self._use, first.values()), *map(self._stack, slices)]
        operands += [self._use(value) for (value,) in shared]
        length = stretch.length if slices or stacked else None
        if length is None:
            operands.append(self._number(NUMBERS[int], lambda _: last + 1))
        numeric = tuple(column[0] in self.places for column in slices)
        step = Loop(region, len(first), numeric, len(finals), len(region.outputs), length)
        result = self._record(step, operands)
        for link, values in kept.items():
            if link in finals and last in values:
                self.values[values[last]] = result + finals.index(link)
            if link in stacked:
                stack = result + len(finals) + stacked.index(link)
                self.rows.update((value, (stack, row)) for row, value in values.items())
        for at in later:
            self._copy(listing.indices[at])

    def _wires(self, stretch: Stretch, place: int) -> list[Link | tuple[int, ...]]:
        """A place's operands: links within the body, and otherwise the value of each step.

        Where all steps read the same, that value stands alone.
        """
        wires: list[Link | tuple[int, ...]] = []
        for slot, link in enumerate(stretch.links[place]):
            if link is not None and stretch.roles[link.place] is Role.BODY:
                wires.append(link)
                continue
            column = tuple(self.listing.operations[at][1][slot] for at in stretch.positions(place))
            same = len(set(column)) == 1
            if not same and column[0] in self.places:
                places = [self.places[value] for value in column]
                if same := len({self.given[i] for i in places}) == 1:
                    self.alike[0].extend(places[1:])
                    self.alike[1].extend(places[:-1])
            wires.append(column[:1] if same else column)
        return wires

    def _initial(
        self, stretch: Stretch, wires: dict[int, list[Link | tuple[int, ...]]]
    ) -> dict[Link, int]:
        """The carries with their first values. A lag of two takes two, which pass a value on."""
        return {
            wire._replace(lag=wire.lag - index): self.listing.operations[at][1][slot]
            for place, own in wires.items()
            for slot, wire in enumerate(own)
            if isinstance(wire, Link)
            for index, at in enumerate(stretch.positions(place)[: wire.lag])
        }

    def _stack(self, column: tuple[int, ...]) -> int:
        step = NUMBER_STACK if column[0] in self.places else STACK
        return self._record(step, list(map(self._use, column)))


def _key(wire: Link | tuple[int, ...]) -> tuple[int, ...]:
    """A link is a tuple too, and must not be taken for a column of three values."""
    return (-1, *wire) if isinstance(wire, Link) else wire


def _best_loops(listing: Listing, least: int) -> list[Stretch]:
    best: list[Stretch] = []
    saved = least - 1
    for found in repeats(listing.tokens()):
        if found.saved > saved:
            loops = [x for own in found.stretches for x in loops_in(listing, own, found.period)]
            loops = [x for x in loops if x.saved >= least // 2 and x.length > _longest_lag(x)]
            if (total := sum(x.saved for x in loops)) > saved:
                best, saved = loops, total
    return best


def _longest_lag(stretch: Stretch) -> int:
    return max((link.lag for own in stretch.links for link in own if link), default=0)


def _is_long(loops: Sequence[Stretch]) -> bool:
    return sum(x.saved for x in loops) >= LONG or any(x.length >= _MANY_STEPS for x in loops)


def _roll(tape: Tape, numbers: Numbers, short: bool) -> list[_Rolled]:
    """Each tape is rolled from the one before. The last only leaves out what is not needed."""
    rounds: list[_Rolled] = []
    while True:
        listing = Listing(tape)
        stretches = _best_loops(listing, _SHORT if short else LONG // 4)
        if not (short or rounds or _is_long(stretches)):
            return []
        if stretches or rounds:
            rounds.append(_Writer(listing, numbers, stretches).finished())
            tape, numbers = rounds[-1].tape, rounds[-1].numbers_for(numbers) or ()
        if not stretches:
            return rounds


_lock = threading.Lock()
_rounds: dict[Tape, list[list[_Rolled]]] = {}
"""How each recent tape is rolled, in a list of one, which spares hashing the tape twice."""


@functools.lru_cache(256)
def _lengths_seen(rolled: Tape) -> set[int]:
    return set()


def _rounds_for(job: Job, stops_on_values: bool) -> list[_Rolled]:
    rounds = _roll(job.tape, job.numbers, False) if len(job.tape.entries) > LONG // 4 else []
    if rounds or not stops_on_values or not (rounds := _roll(job.tape, job.numbers, True)):
        return rounds
    lengths = _lengths_seen(rounds[-1].tape)
    lengths.add(len(job.tape.entries))
    return rounds if len(lengths) > 1 else []


def rolled(job: Job, stops_on_values: bool, lines: list[str] | None = None) -> Job:
    """The same job with its long loops rolled. `lines` has one for each entry, and is kept so.

    If Python has read values, a loop may stop on them. A short one is then rolled too, from the
    second length that it has, so that one program serves all the others.
    """
    if len(job.tape.entries) <= (_SHORT if stops_on_values else LONG // 4):
        return job
    with _lock:
        held = _rounds.setdefault(job.tape, [])
        while len(_rounds) > config.cache_size:
            del _rounds[next(iter(_rounds))]
    while not held or (numbers := _numbers_after(held[0], job.numbers)) is None:
        held[:] = [_rounds_for(job, stops_on_values)]
    if not (rounds := held[0]):
        return job
    count = len(job.tensors) - len(job.tape.known)
    known = job.tensors[count:]
    for own in rounds:
        known = [known[i] for i in own.known]
        if lines is not None:
            lines[:] = [lines[i] for i in own.origins]
    tape, tensors = rounds[-1].tape, job.tensors[:count] + known
    return job._replace(tape=tape, tensors=tensors, numbers=numbers, read=tape.known, unrolled=job)


def _numbers_after(rounds: Sequence[_Rolled], numbers: Numbers) -> Numbers | None:
    for own in rounds:
        if (following := own.numbers_for(numbers)) is None:
            return None
        numbers = following
    return numbers
