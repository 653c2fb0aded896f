"""Inductor's finished CPU programs in a form that runs without importing Inductor.

Such a program is one Python function that allocates buffers and calls built kernels. Its text is
lifted out of the module that Inductor generates, with the kernels and constants that it names.
"""

import ast
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TypedDict

import torch
from torch import Tensor

from jetfold._backends.inductor import opaque, private
from jetfold._backends.inductor.cpu import arena, gemm

_BLAS = ("mm", "addmm", "bmm", "baddbmm")


class Program(TypedDict):
    source: str
    kernels: dict[str, str]
    """Each kernel's file within the program's entry, by its name in the source."""
    constants: dict[str, Tensor]


def _names() -> dict[str, object]:
    externs = {name: getattr(torch, name) for name in _BLAS} | {gemm.NAME: gemm.mm}
    return private.program_globals() | {"extern_kernels": SimpleNamespace(**externs)}


def extract(module: ModuleType) -> Program:
    """Raises if the generated module's function names anything that needs Inductor."""
    source, known = textwrap.dedent(inspect.getsource(module.call)), _names()
    program = Program(source=source, kernels={}, constants={})
    tree = ast.parse(source)
    for namespace, name in re.findall(r"torch\.ops\.(\w+)\.?([\w.]*)", ast.unparse(tree)):
        is_registered_on_load = namespace == "jetfold" and name in opaque.NAMES
        if namespace != "aten" and not is_registered_on_load:
            raise ValueError(f"torch.ops.{namespace} exists only once something imports it")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id not in known and node.id in vars(module):
            value = vars(module)[node.id]
            if type(value) is Tensor:
                program["constants"][node.id] = value
            else:
                # An equal kernel may have been loaded from another entry, under the same name.
                program["kernels"][node.id] = "/".join(Path(value.__self__.__file__).parts[-2:])
    return program


def _kernel(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"{path.name.partition('.')[0]}.kernel", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec).kernel


def load(program: Program, folder: Path, tile: bool) -> private.Function:
    """The results of a `tile` hold only until this thread runs another."""
    private.prepare_for_kernels()
    kernels = {name: _kernel(folder / file) for name, file in program["kernels"].items()}
    namespace = {**_names(), **program["constants"], **kernels}
    call = arena.resident(program["source"], namespace) if tile else None
    if call is None:
        defined: dict[str, Callable[..., list[Tensor]]] = {}
        exec(compile(program["source"], "<jetfold compiled program>", "exec"), namespace, defined)
        call = defined["call"]
    return lambda *inputs: call(None, list(inputs))
