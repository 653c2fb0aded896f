"""A guard: generated Python that walks from a call's arguments to all that a recording read.

For a function that reads `self.net.weight` and `self.power`, it says in effect:

    o1 = o0.__dict__
    if not ((x := o1[c0]) is c1 or same(x, c1)): return 1     # "power", 2
    o2 = o1[c2]                                               # "net"
    if not (type(o2) is c3): return 3
    ...
    return (o7,)                                              # the weight, for the program

It holds paths and not objects. So it keeps no model or batch alive, and it accepts another of the
same make. That is sound because the function could not tell the two apart, unless by which of its
objects are the same, and the guard checks that too.
"""

import operator
from collections.abc import Callable, Collection, Sequence

from jetfold._caches.replay import places
from jetfold._caches.replay.purity import same


def _same_items(now: Collection[object], then: Collection[object]) -> bool:
    return len(now) == len(then) and (
        all(map(operator.is_, now, then)) or all(map(same, now, then))
    )


_READERS = (
    places.attributes_of,
    places.contents,
    places.filled_slots,
    places.members,
    places.pairs,
)
_HELPERS = {"same": same, "same_items": _same_items, **{f.__name__: f for f in _READERS}}


class Guard:
    def __init__(self, source: str, constants: dict[str, object], subjects: list[str]) -> None:
        namespace = {**constants, **_HELPERS}
        exec(compile(source, "<jetfold guard>", "exec"), namespace)
        self._check: Callable[..., tuple[object, ...] | int] = namespace.pop("check")  # type: ignore[assignment]
        self._subjects = subjects

    def __call__(self, *roots: object) -> tuple[object, ...] | str:
        """The objects that were asked for, or else the name of the first that has changed."""
        try:
            found = self._check(*roots)
        except Exception as error:  # a path has ceased to exist
            assert error.__traceback__ is not None and error.__traceback__.tb_next is not None
            found = error.__traceback__.tb_next.tb_lineno - 2
        return self._subjects[found] if isinstance(found, int) else found


class GuardWriter:
    """Each line has a subject: what to tell the user has changed, if the line fails."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._subjects: list[str] = []
        self._constants: dict[str, object] = {}
        self._names: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def holds(self, value: object, expression: str) -> bool:
        """Whether an expression is the constant for a value."""
        return self._names.get(id(value)) == expression

    def bind(self, expression: str, subject: str) -> str:
        """Give an expression's value a variable."""
        self._add(f"o{len(self)} = {expression}", subject)
        return f"o{len(self) - 1}"

    def require(self, condition: str, subject: str) -> None:
        self._add(f"if not ({condition}): return {len(self)}", subject)

    def _add(self, line: str, subject: str) -> None:
        self._lines.append(f"    {line}")
        self._subjects.append(subject)

    def finish(self, roots: Sequence[str], wanted: Sequence[str]) -> Guard:
        result = "".join(f"{name}, " for name in wanted)
        lines = [f"def check({', '.join(roots)}):", *self._lines, f"    return ({result})"]
        return Guard("\n".join(lines), self._constants, self._subjects)
