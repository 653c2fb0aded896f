"""The limits that the planner met, for `explain` to name.

Planning must stay quick, so each analysis gives up at some size, and the program then gets a plan
that may be slower. For example, the uses of a Hessian by 100,000 inputs are not followed:

    with limits.collecting() as met:
        ...  # deep in the analysis: limits.note("a derivative has too many entries to follow")
    list(met)  # each text once
"""

import contextlib
import contextvars
from collections.abc import Iterator

_met: contextvars.ContextVar[dict[str, None]] = contextvars.ContextVar("limits")


def note(limit: str) -> None:
    _met.get({})[limit] = None


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, None]]:
    met: dict[str, None] = {}
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)
