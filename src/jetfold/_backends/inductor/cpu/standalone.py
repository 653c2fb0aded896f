"""Inductor's finished CPU programs as plain records, which run without Inductor.

Such a program is one Python function that allocates buffers and calls built kernels. It is recorded
only if every name in it is known here, and if the record then gives Inductor's own results.
"""

import ast
import importlib.util
import inspect
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from jetfold._backends.inductor import disk_cache
from jetfold._backends.inductor.cpu import arena

Function = Callable[..., Any]

_BLAS = ("mm", "addmm", "bmm", "baddbmm")
_POINTER = "_torchinductor_pyobject_tensor_data_ptr"
"""A kernel reads the address of this function from the environment, as it is loaded."""


def _names(externs: Mapping[str, Function]) -> dict[str, Any]:
    guards: Any = torch._C._dynamo.guards
    return {
        "torch": torch,
        "aten": torch.ops.aten,
        "device": torch.device,
        "inf": math.inf,
        "nan": math.nan,
        "empty_strided_cpu": guards._empty_strided_cpu,
        "reinterpret_tensor": guards._reinterpret_tensor,
        "assert_size_stride": guards.assert_size_stride,
        "assert_alignment": guards.assert_alignment,
        "extern_kernels": SimpleNamespace(**{x: getattr(torch, x) for x in _BLAS}, **externs),
    }


def _kernel(file: str) -> Any:
    os.environ[_POINTER.upper()] = str(getattr(torch._C._dynamo.guards, _POINTER))
    path = disk_cache.root() / file
    spec = importlib.util.spec_from_file_location(f"{path.name.partition('.')[0]}.kernel", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec).kernel


def restored(record: Any, externs: Mapping[str, Function], tile: bool) -> Function | None:
    """The function of the inputs, or `None` if there is no record or its kernels are gone.

    The results of a `tile` hold only until this thread runs another.
    """
    if record is None:
        return None
    try:
        kernels = {name: _kernel(file) for name, file in record["kernels"].items()}
        namespace = {**_names(externs), **record["constants"], **kernels}
        source, tables = record["source"], record["tables"]
        if (call := arena.resident(source, namespace) if tile else None) is None:
            exec(compile(source, "<jetfold compiled program>", "exec"), namespace)
            call = namespace["call"]
    except Exception:
        return None
    return lambda *inputs: call(None, [*tables, *inputs])


def _record(module: ModuleType, externs: Mapping[str, Function]) -> dict[str, Any] | None:
    source, known = textwrap.dedent(inspect.getsource(module.call)), _names(externs)
    record: dict[str, Any] = {"source": source, "kernels": {}, "constants": {}}
    for node in ast.walk(ast.parse(source)):
        # PyTorch's other libraries of operators register only when something imports them.
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch.ops":
            if node.attr != "aten":
                return None
        elif isinstance(node, ast.Name) and node.id not in known and node.id in vars(module):
            value = vars(module)[node.id]
            if type(value) is torch.Tensor:
                record["constants"][node.id] = value
            else:
                record["kernels"][node.id] = disk_cache.relative(value.__self__.__file__)
    return record


def recorded(
    module: ModuleType,
    graph: torch.fx.GraphModule,
    compiled: Function,
    inputs: Sequence[Any],
    externs: Mapping[str, Function],
    tile: bool,
) -> tuple[dict[str, Any], Function] | None:
    """The record of `compiled`, made from `graph` as `module`, and the function that it restores.

    `None` if the program needs Inductor.
    """
    try:
        if (record := _record(module, externs)) is None:
            return None
        record["tables"] = [x for _, x in graph.named_buffers(remove_duplicate=False)]
        if (function := restored(record, externs, tile)) is None:
            return None
        for found, wanted in zip(function(*inputs), compiled(*inputs), strict=True):
            alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if not alike or not ((found == wanted) | (found.isnan() & wanted.isnan())).all():
                return None
    except Exception:  # another release of PyTorch may write its programs in another way
        return None
    return record, function
