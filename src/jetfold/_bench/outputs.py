"""The files that the commands write, and the rules that keep earlier ones from being lost."""

import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from jetfold._bench.errors import InputError
from jetfold._bench.results import Results


def _target(path: Path) -> Path:
    """The file that a write reaches, after all symbolic links. It need not exist."""
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    """A device or a pipe, which can be written to but not replaced."""
    return path.exists() and not path.is_file()


def holds_data(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _identity(path: Path) -> tuple[int, int] | Path:
    """What all names of one file share, hard links included."""
    if not path.exists():
        return _target(path)
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: is a folder")
    folder = _target(path).parent if path.is_symlink() else path.parent
    needed = [path] if path.exists() else []
    if not _is_stream(path):  # a file is replaced by a draft from the same folder
        if not folder.is_dir():
            raise InputError(f"{path}: there is no folder {folder}")
        needed.append(folder)
    if not all(os.access(place, os.W_OK) for place in needed):
        raise InputError(f"{path}: permission denied")


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Finds out now what would otherwise be found out after minutes of measuring, or too late."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for path in outputs:
        _check_writable(path)
        if _is_stream(path):
            continue
        if (other := taken.get(identity := _identity(path))) is not None:
            raise InputError(f"{path}: would overwrite {other}. Give this output another name")
        taken[identity] = f"the output {path}"
        # `bench --output model.py` has no input, since the flag has taken the workload's name.
        if _target(path).suffix.lower() == ".py":
            raise InputError(f"{path}: names a Python file. Give this output another name")


def write_atomically(path: Path, data: bytes) -> None:
    """A reader, or an interrupt, sees the old file or the new one and never a part."""
    if _is_stream(path):
        path.write_bytes(data)
        return
    path = _target(path)
    draft = path.with_name(f".jetfold-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _free_name_beside(path: Path) -> Path:
    """`run.partial.json` for `run.json`, or `run.partial-2.json` if an earlier run left that."""
    marks = itertools.chain(["partial"], (f"partial-{n}" for n in itertools.count(2)))
    names = (path.with_stem(f"{path.stem}.{mark}") for mark in marks)
    return next(name for name in names if not os.path.lexists(name))


class ResultsFile:
    """One `--output` of a run.

    Partial results are saved after each task, so that even a killed run leaves what it finished.
    They go to `path` if that holds nothing yet, and otherwise to a file beside it.
    """

    def __init__(self, path: Path, render: Callable[[Results], str]) -> None:
        self.path = path
        self.render = render
        self.partial_path: Path | None = None

    def save_partial(self, results: Results) -> None:
        if _is_stream(self.path):  # what was sent cannot be replaced, so it is sent once, to close
            return
        if self.partial_path is None:
            self.partial_path = _free_name_beside(self.path) if holds_data(self.path) else self.path
        write_atomically(self.partial_path, self.render(results).encode())

    def close(self, results: Results) -> bool:
        """Saves the run as it ended, and says whether `path` holds it."""
        has_earlier = holds_data(self.path) and self.partial_path != self.path
        if has_earlier and results.partial:
            self.save_partial(results)
            return False
        replaces = results.has_samples or not has_earlier
        if replaces:
            write_atomically(self.path, self.render(results).encode())
        if has_earlier and self.partial_path is not None:
            self.partial_path.unlink(missing_ok=True)
        return replaces
