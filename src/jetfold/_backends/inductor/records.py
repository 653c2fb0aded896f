"""A compiled program in its entry of the disk cache, from which a later process takes it.

On every device the program is saved as PyTorch's `CompiledArtifact`. Loading that imports Inductor,
which takes seconds. So a CPU program also gets a standalone form where it can, and that is tried
first. The record says which of the two exist.
"""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TypedDict

import torch
from torch import Tensor

from jetfold._backends.inductor import opaque, private, symbolic
from jetfold._backends.inductor.cpu import gemm, standalone
from jetfold._backends.inductor.private import Function

_RECORD, _ARTIFACT = "record.pt", "artifact.bin"
_log = logging.getLogger("jetfold.compile")


class Record(TypedDict):
    source: str
    """The hash of the jetfold that wrote it."""
    tables: list[Tensor]
    """The graph's constant tensors, which the saved code takes before its inputs."""
    artifact: bool
    uses_gemm: bool
    opaque_kernels: list[str]
    standalone: standalone.Program | None
    condition: str | None
    """What symbolic sizes must satisfy."""


def _after(tables: Sequence[Tensor], function: Function) -> Function:
    return (lambda *inputs: function(*tables, *inputs)) if tables else function


def load(folder: Path, source: str, tile: bool) -> Function | None:
    """The program in an open entry, if this very `source` has left one there."""
    if not (folder / _RECORD).exists():
        return None
    try:
        record: Record = torch.load(folder / _RECORD, weights_only=True)
        if record["source"] != source:
            return None
        for name in record["opaque_kernels"]:
            opaque.register(name)
        if record["standalone"] is not None:
            function, form = standalone.load(record["standalone"], folder, tile), "standalone"
        elif record["artifact"]:
            if record["uses_gemm"]:
                gemm.register()
            function, form = private.load_artifact(folder / _ARTIFACT), "artifact"
        else:
            return None
    except Exception as error:  # the files are whole, but a library that they need may be gone
        _log.debug("could not load the program in %s: %r", folder, error)
        return None
    _log.debug("loaded the %s form of the program in %s", form, folder)
    return symbolic.guarded(_after(record["tables"], function), record["condition"])


def save(
    folder: Path,
    source: str,
    graph: torch.fx.GraphModule,
    compiled: Function,
    generated: Sequence[ModuleType],
    inputs: Sequence[Tensor | int],
    tile: bool,
    condition: str | None,
) -> Function:
    """Keep what Inductor has `compiled` and `generated` for a graph, and give the form to run."""
    tables = [x for _, x in graph.named_buffers(remove_duplicate=False)]
    function, program = compiled, None
    if len(generated) == 1 and all(x.is_cpu for x in inputs if isinstance(x, Tensor)):
        try:
            extracted = standalone.extract(generated[0])
            direct = _after(tables, standalone.load(extracted, folder, tile))
            _check_same(direct(*inputs), compiled(*inputs))
            function, program = direct, extracted
        except Exception as error:  # another release of PyTorch may spell its programs otherwise
            _log.debug("the program in %s has no standalone form: %r", folder, error)
    with contextlib.suppress(OSError, RuntimeError):  # `torch.save` gives either for a full disk
        artifact = private.save_artifact(compiled, folder / _ARTIFACT)
        record = Record(
            source=source,
            tables=tables,
            artifact=artifact,
            uses_gemm=gemm.is_called_by(graph),
            opaque_kernels=opaque.called_by(graph),
            standalone=program,
            condition=condition,
        )
        torch.save(record, folder / _RECORD)
    return symbolic.guarded(function, condition)


def _check_same(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for found, wanted in zip(results, expected, strict=True):
        alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if not alike or not ((found == wanted) | (found.isnan() & wanted.isnan())).all():
            raise ValueError("its results are not Inductor's")
