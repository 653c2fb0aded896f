"""The instructions by which TorchScript reaches autograd, which no mode sees.

A traced tensor has no autograd graph, so each is replaced by an operator of ours, whose Python
definition goes to the tracer as the same call in the user's Python would.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._tracing.intercept.functions import Interceptor


def _grad(
    outputs: list[Tensor],
    inputs: list[Tensor],
    grad_outputs: list[Tensor | None] | None,
    retain_graph: bool | None,
    create_graph: bool,
    allow_unused: bool,
) -> list[Tensor | None]:
    vectors: Any = grad_outputs
    options = {"create_graph": create_graph, "allow_unused": allow_unused}
    return list(torch.autograd.grad(outputs, inputs, vectors, retain_graph, **options))


_DEFINITIONS: dict[str, tuple[str, Callable[..., object]]] = {
    "prim::requires_grad": ("(Tensor x) -> bool", lambda x: x.requires_grad),
    "aten::is_leaf": ("(Tensor x) -> bool", lambda x: x.is_leaf),
    "aten::requires_grad_": (
        "(Tensor(a!) x, bool flag) -> Tensor(a!)",
        lambda x, flag: x.requires_grad_(flag),
    ),
    "aten::grad": (
        "(Tensor[] outputs, Tensor[] inputs, Tensor?[]? vectors, bool? retain_graph, "
        "bool create_graph, bool allow_unused) -> Tensor?[]",
        _grad,
    ),
    "aten::backward": (
        "(Any outputs, Any vectors, bool? retain_graph, bool create_graph) -> ()",
        torch.autograd.backward,
    ),
}
"""For each instruction, its schema and its meaning."""


@functools.cache
def _library() -> torch.library.Library:
    """The operators last as long as this object does."""
    library = torch.library.Library("jetfold_script", "DEF")
    for kind, (schema, definition) in _DEFINITIONS.items():
        name = library.define(kind.partition("::")[2] + schema)
        library.impl(name, functools.partial(_call, definition), "CompositeImplicitAutograd")
    return library


def _call(definition: Callable[..., object], *args: object) -> object:
    with _torch.function_mode(Interceptor(_torch.state.trace)):
        return definition(*args)


def reroute(graph: torch.Graph) -> None:
    """Change a copy of a script's graph in place."""
    for kind in _DEFINITIONS:
        for node in graph.findAllNodes(kind):  # type: ignore[attr-defined]
            name = f"{_library().ns}::{kind.partition('::')[2]}"
            new = graph.create(name, list(node.inputs()), node.outputsSize())
            new.insertBefore(node)
            for old, result in zip(node.outputs(), new.outputs(), strict=True):
                result.setType(old.type())
                old.replaceAllUsesWith(result)
            node.destroy()
