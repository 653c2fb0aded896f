"""The error that the commands report as bad input, and the wording of other errors."""


class InputError(Exception):
    """A flag or a file is wrong. The command prints the message and exits with 2."""


def abridged(text: str, limit: int = 120) -> str:
    """`text` on one line, cut to `limit` characters."""
    line = " ".join(text[: 8 * limit].split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def describe(error: BaseException) -> str:
    return abridged(f"{type(error).__name__}: {error}", 400)
