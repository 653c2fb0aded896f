"""The entries of the disk cache, each a folder whose files are checked before anything reads them.

An entry holds one program, one C++ library or one precompiled header. Its *seal* lists the hash of
every file in it. Inductor trusts any file that exists, and loading a truncated library ends the
process. So opening an entry deletes whatever the seal does not vouch for, and damage, or a build
that was killed halfway, looks like a miss.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from jetfold._backends.inductor import folders

_SEAL = "seal.json"
_LOCKS = "locks"
"""The folder of an entry's lock and of Inductor's, which is not sealed."""
_LIFETIME = 30 * 24 * 3600
"""Seconds for which an unused entry is kept."""

consulted = True
"""Whether this process takes programs from their records. Otherwise Inductor always runs."""


class Entry(NamedTuple):
    folder: Path
    damaged: bool
    """Whether it was emptied, because a file had been lost or changed."""


def _files(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and time, by its name within the entry."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if name.parts[0] not in (_SEAL, _LOCKS) and (path.is_symlink() or not path.is_dir()):
            status = path.lstat()
            found[name.as_posix()] = status.st_size, status.st_mtime_ns
    return found


def _digest(path: Path) -> str | None:
    """`None` for what cannot be vouched for, such as a link that leads out of the entry."""
    if path.is_symlink() or not path.is_file():
        return None
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _verify(folder: Path) -> bool:
    """Delete the files that the seal does not vouch for. Says whether the entry was damaged."""
    files = _files(folder)
    try:
        sealed = dict(json.loads((folder / _SEAL).read_bytes()))
        damaged = not all(x in files and _digest(folder / x) == sealed[x] for x in sealed)
    except FileNotFoundError:
        sealed, damaged = {}, False
    except (OSError, ValueError, TypeError):
        sealed, damaged = {}, True
    for name in [*files, _SEAL] if damaged else files.keys() - sealed.keys():
        (folder / name).unlink(missing_ok=True)
    return damaged


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


@functools.cache
def _prune(root: Path) -> None:
    """Once in each process. The user may have named a folder that holds other things too."""
    for path in root.iterdir():
        with contextlib.suppress(OSError):  # another process may be pruning as well
            if re.fullmatch("[0-9a-f]{64}", path.name):
                used = path / _SEAL if (path / _SEAL).exists() else path
                if time.time() - used.lstat().st_mtime > _LIFETIME:
                    _remove(path)


@contextlib.contextmanager
def opened(description: str, movable: bool = True) -> Iterator[Entry]:
    """The entry for a description, verified. What is added to it is sealed, unless the body raises.

    Other threads and ranks wait meanwhile, and then find what this one has built.
    """
    root = folders.root(movable)
    folder = root / hashlib.sha256(description.encode(errors="backslashreplace")).hexdigest()
    with contextlib.suppress(OSError):  # the seal's time is that of the last use
        os.utime(folder / _SEAL)
    _prune(root)
    try:
        folders.private(folder)
    except OSError:  # then nothing in it can be trusted, not even the seal
        _remove(folder)
        folders.private(folder)
    (folder / _LOCKS).mkdir(exist_ok=True)
    with FileLock(folder / _LOCKS / "entry"):
        entry = Entry(folder, _verify(folder))
        before = _files(folder)
        yield entry
        with contextlib.suppress(OSError):  # a full disk costs the next process a compilation
            if (after := _files(folder)) != before:
                digests = {name: x for name in after if (x := _digest(folder / name))}
                (folder / _SEAL).write_text(json.dumps(digests))
