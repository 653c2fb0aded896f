"""An adapter rests on parts of its library that are not public, so it checks them first."""

import importlib.metadata
from collections.abc import Callable
from types import CodeType

from jetfold._errors import UnsupportedError, unsupported


def names_used_by(function: Callable[..., object]) -> set[str]:
    """The attributes and globals that a function names, with those of the functions inside it."""
    code = getattr(function, "__code__", None)
    names, pending = set[str](), [code] if isinstance(code, CodeType) else []
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [x for x in code.co_consts if isinstance(x, CodeType)]
    return names


def unknown_release(library: str, tested: str, difference: str) -> UnsupportedError:
    installed = importlib.metadata.version(library)
    return unsupported(
        f"accelerate for this trainer of {library} {installed}, since {difference}",
        f"It is tested with {library} {tested}. Use that release's own training step, or put "
        "jetfold.jit on the function that goes from the points to the loss.",
    )
