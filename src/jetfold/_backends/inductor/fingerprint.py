"""The descriptions by which another process finds compiled code again."""

import functools
import hashlib
import importlib.metadata
import time
from pathlib import Path

import torch

from jetfold._backends.python import LITERALS
from jetfold._graph import Graph, ancestors

_PLAIN = (*LITERALS, complex, torch.device)
_PACKAGE, _IMPORTED = Path(__file__).parents[2], time.time()


def _is_plain(value: object) -> bool:
    """Whether its `repr` says all that there is to it."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else type(value) in _PLAIN


def is_exact(graph: Graph) -> bool:
    """Whether `of_graph` tells this graph from every other."""
    return all(_is_plain(tuple(x.params.values())) for x in ancestors(graph.outputs))


def of_graph(graph: Graph) -> str:
    """A hash that leaves out the inputs that are not read, and parameters that are not plain."""
    nodes = ancestors(graph.outputs)
    place = {node: i for i, node in enumerate(nodes)}
    lines = [
        (
            node.op.name,
            [place[arg] for arg in node.args],
            {name: value for name, value in node.params.items() if _is_plain(value)},
            node.type,
        )
        for node in nodes
    ]
    ends = [[place[node] for node in side if node in place] for side in graph]
    return hashlib.sha256(repr((lines, ends)).encode()).hexdigest()


@functools.cache
def of_source() -> str | None:
    """A hash of jetfold, or `None` if its files have changed since this process imported them."""
    files = sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.cpp")])
    if not files or any(file.stat().st_ctime > _IMPORTED for file in files):
        return None
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def of_device(device: torch.device) -> str:
    """What an accelerator's code is built for. Every entry's description holds the processor."""
    if device.type == "cpu":
        return "cpu"
    module = torch.get_device_module(device)
    name = module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    return repr((name, [x.version for x in importlib.metadata.distributions(name="triton")]))
