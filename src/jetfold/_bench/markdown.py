"""Markdown tables, and users' text inside them."""

import re
from collections.abc import Iterable, Sequence

# An underscore inside a word is plain text. One that starts a word is emphasis only if a later one
# ends a word. A spreadsheet takes a cell that starts with =, +, - or @ for a formula.
_MARKUP = re.compile(r"[\\|*`\[<&~$]|^[=+@-](?=.)")
_OPENING_UNDERSCORE = re.compile(r"(?<![^\W_])_")
_CLOSING_UNDERSCORE = re.compile(r"[^_]_++(?!\w)")

_CELL = re.compile(r"((?:\\.?|[^\\|])*+)(?:\||$)")
_EMPHASIS = re.compile(r"^[*`]+|(?<![\\*`])[*`]++$")
_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~])")


def printable(text: str) -> str:
    """`text` on one line, with whatever could steer a terminal spelt as Python spells it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def escaped(text: str) -> str:
    """Markdown that shows as `text`."""
    text = _MARKUP.sub(r"\\\g<0>", printable(text))
    return _OPENING_UNDERSCORE.sub(r"\\_", text) if _CLOSING_UNDERSCORE.search(text) else text


def code(text: str) -> str:
    """`text` as a code span, which has no way to escape a backtick."""
    return escaped(text) if "`" in text else f"`{printable(text)}`"


def table(columns: Sequence[str], rows: Iterable[Iterable[str | float | None]]) -> str:
    """A table laid out as PyTorch's scripts write and read it."""
    body = [[escaped(x) if isinstance(x, str) else str(x) for x in row] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in [columns, ["--"] * len(columns), *body])


def cells(line: str) -> list[str]:
    """A row's cells. A table that was copied from a rendered page has tabs in place of bars."""
    line = line.strip()
    found = _CELL.findall(line.removeprefix("|"))[:-1] if "|" in line else line.split("\t")
    return [_ESCAPE.sub(r"\1", _EMPHASIS.sub("", " ".join(cell.split()))) for cell in found]
