"""The name under which a compiled graph is found again by another process."""

from typing import Any

import torch

from jetfold._backends.inductor import disk_cache
from jetfold._backends.python import LITERALS
from jetfold._graph import Graph, ancestors
from jetfold._kernels import dense

_PLAIN = (*LITERALS, complex, torch.device)


def _is_plain(value: Any) -> bool:
    """Whether its `repr` says all that there is to it."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else type(value) in _PLAIN


def key_of(graph: Graph, *settings: Any) -> str | None:
    """`None` for a graph that is not all on the CPU, or has a parameter that cannot be written."""
    nodes = ancestors(graph.outputs)
    if not all(x.device.type == "cpu" and _is_plain(tuple(x.params.values())) for x in nodes):
        return None
    place = {node: i for i, node in enumerate(nodes)}
    lines = [(x.op.name, [place[arg] for arg in x.args], x.params, x.type) for x in nodes]
    ends = [[place[node] for node in side] for side in graph]
    own_kernel = dense.avoids_blas(torch.float32, torch.device("cpu"), even_if_fast=True)
    return disk_cache.key(repr((lines, ends, settings, own_kernel, torch.get_num_threads())))
