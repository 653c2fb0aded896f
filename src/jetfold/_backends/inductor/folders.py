"""Where compiled code may be kept.

Whoever can write to a cache folder, or can rename a folder above it, chooses the code that the next
process runs. Inductor's default folder has a name that anyone can predict and take first. So every
place is checked before it is used, and one that fails gives way to the next.
"""

import atexit
import contextlib
import functools
import getpass
import logging
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

_NAMED, _TRITON = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_MOST_LINKS = 40
_log = logging.getLogger("jetfold")
_users_own: dict[str, str | None] = {}
"""The environment's values, while `redirected` has replaced them."""


def _check(path: Path, links: int = 0) -> None:
    """Make an absolute path, and raise if a folder or link on the way is under another's control.

    Nobody can rename another's entry in a sticky folder, such as the system's temporary one.
    """
    for part in (*reversed(path.parents), path):
        if not os.path.lexists(part):
            part.mkdir(0o700, exist_ok=True)
        if os.name != "posix":  # elsewhere the mode bits do not say who may write
            continue
        status = part.lstat()
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{part} belongs to another user")
        if stat.S_ISLNK(status.st_mode):
            if links == _MOST_LINKS:
                raise OSError(f"the links at {part} form a circle")
            _check(part.parent / part.readlink(), links + 1)
        elif status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX:
            raise PermissionError(f"other users may write to {part}")


def private(path: Path) -> Path:
    """The folder without its links, made if need be. Raises unless only this user may write it."""
    _check(path)
    if os.name == "posix" and path.stat().st_mode & 0o022:
        raise PermissionError(f"other users may write to {path}")
    if not path.is_dir() or not os.access(path, os.W_OK | os.X_OK):
        raise PermissionError(f"{path} is no folder that this user can write to")
    return path.resolve()


def _default() -> str:
    """Inductor's own choice, which importing it to ask would take seconds."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    name = "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)
    return os.path.abspath(os.path.join(tempfile.gettempdir(), name))


@functools.cache
def _notice(level: int, message: str) -> None:
    _log.log(level, message)


@functools.cache
def _temporary() -> Path:
    """A folder that lasts as long as this process. Its forked workers share it."""
    try:
        _check(parent := Path(tempfile.gettempdir()))
    except OSError:
        _check(parent := Path("/var/tmp"))
    folder, maker = tempfile.mkdtemp(prefix="jetfold-", dir=parent), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == maker:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def root(movable: bool = True) -> Path:
    """The folder of the cache's entries. Raises `OSError` if no place at all is safe.

    It lies within Inductor's folder, so that emptying or moving that takes it along. Like Inductor,
    we keep the precompiled headers in the default place, which is not `movable`, because each new
    folder would otherwise spend ten seconds on them.
    """
    if movable and torch.compiler.config.force_disable_caches:
        return private(_temporary())
    default, named = _default(), _users_own.get(_NAMED, os.environ.get(_NAMED))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    places = [os.path.abspath(named)] if movable and named else []
    places += [default, home] if os.path.isabs(home) else [default]
    faults: list[str] = []
    for place in dict.fromkeys(places):
        try:
            folder = private(private(Path(place)) / "jetfold")
        except OSError as error:
            faults.append(f"{place} ({error})")
            continue
        # Passing over the default costs nothing, but a folder that the user named was meant.
        level = logging.INFO if places[0] == default else logging.WARNING
        break
    else:
        folder, level = private(_temporary()), logging.WARNING
    if faults:
        _notice(
            level,
            f"jetfold keeps compiled code in {folder}, since it cannot use {' or '.join(faults)}. "
            f"To choose the place, set {_NAMED} to a folder that only you may write to.",
        )
    return folder


def _set(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def redirected(folder: Path) -> Iterator[None]:
    """Meanwhile Inductor and Triton keep their files in `folder`. It does not nest."""
    _users_own.update({name: os.environ.get(name) for name in (_NAMED, _TRITON)})
    try:
        _set({_NAMED: str(folder), _TRITON: str(folder / "triton")})
        yield
    finally:
        _set(_users_own)
        _users_own.clear()
