"""The public error classes, and the search for the user's line that they quote."""

import os
import sys
from types import FrameType

import torch

_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    "<jetfold program",
    "<frozen ",
)
_STANDARD = os.path.dirname(os.__file__)


class FallbackWarning(UserWarning):
    """An operation has no jetfold rule, so it runs on PyTorch's reverse formula and a loop."""


class RetraceWarning(UserWarning):
    """`jit` has had to run a function's Python for several calls in a row."""


class UnsupportedError(NotImplementedError):
    """The function does something that jetfold cannot transform."""


class BatchedValueError(UnsupportedError):
    """Python asked for the value of a tensor that holds one value for each mapped sample."""


class AddressError(UnsupportedError):
    """Python asked for the address of a tensor that has no memory."""


def user_line() -> str:
    """The innermost `file:line` on the stack that is not jetfold's, PyTorch's or Python's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and os.path.dirname(file) != _STANDARD:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"


def unsupported(what: str, remedy: str, line: str | None = None) -> UnsupportedError:
    """An error that names the operation, the user's line and a way out."""
    return UnsupportedError(f"jetfold does not support {what} (at {line or user_line()}). {remedy}")
