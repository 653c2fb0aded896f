"""Reads results back: our JSON, our tables and PyTorch's, however they were saved."""

import json
import re
from pathlib import Path

from jetfold._bench.errors import InputError
from jetfold._bench.reading.documents import from_json
from jetfold._bench.reading.run import Run
from jetfold._bench.reading.tables import from_table

LARGEST_FILE = 16 << 20  # bytes of JSON; a profiled cell takes some kilobytes
_INVISIBLE = re.compile(r"[\0\ufeff\u200b]|\x1b\[[0-9;]*[mK]")  # marks, and a terminal's colours
_FENCE = re.compile(r"^```\w*", re.MULTILINE)


def read(path: Path) -> Run:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise InputError(f"{path}: is over {LARGEST_FILE >> 20} MiB, too large to be results")
    # Bytes that do not decode are harmless in prose around a table. `Run` refuses them in a name.
    text = _INVISIBLE.sub("", data.decode(json.detect_encoding(data), "replace"))
    if not text.strip():
        raise InputError(f"{path}: is empty")
    unfenced = _FENCE.sub("", text)
    run = from_json(unfenced, path) if unfenced.lstrip()[:1] == "{" else from_table(text, path)
    if not run.timings:
        raise InputError(f"{path}: holds no results")
    return run
