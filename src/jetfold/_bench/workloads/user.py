"""A workload from a user's file, which defines `workload(device)`."""

import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from jetfold._bench.errors import InputError, describe
from jetfold._bench.models.model import Model
from jetfold._bench.workload import Workload
from jetfold._bench.workloads.suite import scalar_workload

FAMILY = "files"

_CONVENTION = "`workload(device)` must return a function and a tuple of its tensor arguments"


def _import_builder(path: Path) -> Callable[[torch.device], object]:
    if not path.is_file():
        raise InputError(f"{path}: no such file. To pick a built-in model, use --model-filter")
    module = ModuleType(f"jetfold_workload_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look modules up by name
    folder = str(path.resolve().parent)
    if folder not in sys.path:  # like a script, the file can import its neighbours
        sys.path.append(folder)
    try:
        # An import could take stale bytecode for a file that was edited between two runs.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {describe(error)}") from None
    builder: Callable[[torch.device], object] | None = getattr(module, "workload", None)
    if builder is None or not callable(builder):
        raise InputError(f"{path}: found no function named `workload`. {_CONVENTION}")
    return builder


def _checked(built: object) -> Model:
    if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
        raise TypeError(_CONVENTION)
    function, inputs = built
    inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    if not inputs or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError(_CONVENTION)

    def scalar(*arguments: Tensor) -> Tensor:
        value = function(*arguments)
        if not isinstance(value, Tensor) or value.ndim != 0:
            raise TypeError("a workload's function must return a tensor with no dimensions")
        return value

    return scalar, tuple(x.detach() for x in inputs)


def load(path: Path) -> Workload:
    """The file's workload, which takes the file's name."""
    # Other characters would split the name in a filter or in a table.
    name = re.sub(r"[^\w.-]", "_", path.stem)
    builder = _import_builder(path)
    return scalar_workload(
        name, FAMILY, lambda settings: _checked(builder(torch.device(settings.device)))
    )
