"""Telling Inductor what to store in a graph that gathers and scatters, as message passing does.

Inductor computes a cheap value again in each loop that reads it, and for each vector of each row.
That is right for an edge's features, which then never reach memory. It is wrong for an edge's
scalar, such as its cutoff function, and for an atom's features, which all of its edges read. And an
index that has been checked once need not be checked again for each vector.
"""

import functools

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._backends.inductor import private
from jetfold._graph import Node, Nodes, Primitive, ancestors, axis_rules, owner, rewrite, typical

aten = torch.ops.aten
_ROW = 16
"""A value that is read for at least this many entries of a result is worth storing."""


@functools.cache
def _register() -> torch.library.Library:
    library = torch.library.Library("jetfold", "FRAGMENT")
    library.define("stored(Tensor x) -> Tensor")
    library.impl("stored", torch.clone, "CompositeExplicitAutograd")
    private.inductor_stores(torch.ops.jetfold.stored.default)
    return library


def _stored(x: Tensor) -> Tensor:
    _register()
    result: Tensor = torch.ops.jetfold.stored.default(x)
    return result


def _take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    result: Tensor = aten._unsafe_index(x, [*[None] * axis, index])
    return result


def _take_add(x: Tensor, index: Tensor, axis: int, size: int) -> Tensor:
    zeros = x.new_zeros(p.resized(x.shape, axis, size))
    result: Tensor = aten._unsafe_index_put(zeros, [*[None] * axis, index], x, True)
    return result


_STORED = Primitive("stored", lambda x: x.type, _stored, axes=axis_rules.broadcasting)
_UNCHECKED = {
    p.TAKE: Primitive("unchecked_take", p.TAKE.infer, _take, axes=p.TAKE.axes),
    p.TAKE_ADD: Primitive("unchecked_take_add", p.TAKE_ADD.infer, _take_add, axes=p.TAKE_ADD.axes),
}


def for_inductor(outputs: Nodes, checked: Nodes) -> list[Node]:
    """`checked` are the inputs that hold indices which are known to be in range."""
    nodes = ancestors(outputs)
    if not any(x.op in _UNCHECKED for x in nodes):
        return list(outputs)
    reread = {owner(x.args[0]) for x in nodes if x.op is p.TAKE}
    for x in (x for x in nodes if x.op.elementwise and x.shape and typical(x.shape[-1]) >= _ROW):
        reread.update(owner(arg) for arg in x.args if arg.shape[-1:] == (1,))

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op in _UNCHECKED and owner(node.args[1]) in checked and node.dtype.itemsize > 2:
            return _UNCHECKED[node.op](*args, **node.params)
        if node in reread and node.op.elementwise:
            return _STORED(node.op(*args, **node.params))
        return None

    return rewrite(outputs, rule)
