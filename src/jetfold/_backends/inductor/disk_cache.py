"""Records of built code, kept inside Inductor's disk cache but read without importing Inductor.

A record is found only by the same jetfold, PyTorch, processor, compiler and settings. One that is
missing or damaged costs a compilation, and nothing else.
"""

import contextlib
import functools
import getpass
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import torch

_PACKAGE, _IMPORTED = Path(__file__).parents[2], time.time()

consulted = True
"""Whether `read` finds anything in this process."""


def root() -> Path:
    """Inductor's own folder, so that emptying or moving that takes the records along."""
    if (chosen := os.environ.get("TORCHINDUCTOR_CACHE_DIR")) is not None:
        return Path(chosen).absolute()
    user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def _path(key: str) -> Path:
    return root() / "jetfold" / key


@functools.cache
def _installation() -> str | None:
    """`None` unless the files are what this process runs, which an upgrade under it would undo."""
    processor = _processor()
    files = sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.cpp")])
    if not files or any(file.stat().st_ctime > _IMPORTED for file in files):
        return None
    sources = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
    return repr((sources, sys.version, torch.__version__, torch.version.git_version, processor))


def _processor() -> list[str]:
    """Inductor builds for every instruction that the processor has."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
    if not lines:
        raise OSError("the processor is unknown")
    return lines


def _changed(config: Any) -> dict[str, Any]:
    touched = config._get_dict(skip_default=True)  # also those that were changed and changed back
    return {name: x for name, x in touched.items() if x != config._config[name].default}


def _settings() -> list[Any]:
    inductor: Any = sys.modules.get("torch._inductor.config")
    names = sorted(x for x in os.environ if x.startswith(("TORCHINDUCTOR_", "TORCH_COMPILE_")))
    return [
        [(name, os.environ[name]) for name in names if name != "TORCHINDUCTOR_CACHE_DIR"],
        json.dumps(_changed(inductor) if inductor else {}, sort_keys=True),
        shutil.which(os.environ.get("CXX", "g++")),
        torch.backends.cpu.get_cpu_capability(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    ]


def key(description: str) -> str | None:
    """The name of a record, or `None` where none may be kept."""
    try:
        installation, settings = _installation(), _settings()
    except Exception:  # such as a custom pass, which no text describes
        return None
    if installation is None or torch.compiler.config.force_disable_caches:
        return None
    return hashlib.sha256(repr((installation, settings, description)).encode()).hexdigest()


def read(key: str | None) -> Any:
    """The record, or `None`."""
    with contextlib.suppress(Exception):  # a damaged file fails in many ways
        return torch.load(_path(key), weights_only=True) if key and consulted else None
    return None


def write(key: str | None, record: Any) -> None:
    """Whole or not at all, since other ranks may be reading or writing it."""
    with contextlib.suppress(OSError, KeyError, RuntimeError):  # no room, no right or no user name
        if key:
            draft = _path(f"{key}.{uuid.uuid4().hex}")
            draft.parent.mkdir(parents=True, exist_ok=True)
            torch.save(record, draft)
            draft.replace(_path(key))


def relative(file: str) -> str:
    """A built file's name in a record. `root() / name` finds it again."""
    return os.path.relpath(file, root())
