"""The manual: its code runs, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import jetfold
from jetfold._cli import command_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.S | re.M)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=[page.name for page in found])


@pages_with("python")
def test_a_pages_python_runs_in_order(page, budget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jetfold.config, "cache_size", jetfold.config.cache_size)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}


@pages_with("sh")
def test_a_pages_commands_exist_and_take_their_flags(page):
    """They take minutes. The tests of the command and of the examples run them at small sizes."""
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True) or [None]
        if program == "jetfold":
            assert command_parser().parse_args(words).command == words[0]
        elif program == "make":
            assert set(words) <= set(targets)
        elif program in ("python", "torchrun"):
            (position,) = [i for i, word in enumerate(words) if word.endswith(".py")]
            source = (ROOT / words[position]).read_text("utf-8")
            assert all(f'"{word}"' in source for word in words[position:] if word[:2] == "--")
        else:
            assert program in (None, "pip", "source")


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
