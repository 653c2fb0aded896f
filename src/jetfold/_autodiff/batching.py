"""Batching. The mapped axis is always the first: the graph has no strides, so that is free."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast, overload

from jetfold._graph import PART, Node, Nodes, Tangents, between, leaf, source
from jetfold._primitives import broadcast

Result = TypeVar("Result", bound=Node | Tangents | None)


@overload
def batch(outputs: Nodes, mapped: Mapping[Node, Node], size: int) -> list[Node]: ...
@overload
def batch(outputs: Tangents, mapped: Mapping[Node, Node], size: int) -> Tangents: ...
def batch(outputs: Tangents, mapped: Mapping[Node, Node], size: int) -> Tangents:
    """The outputs for every sample, given a stack of samples for some nodes. `None` is kept."""
    stacks: dict[Node, Node] = dict(mapped)
    for node in between(mapped, [node for node in outputs if node is not None]):
        source.line = node.line
        if node.op is PART:
            stacks[node] = stacks[node.args[0]][node.params["index"]]
            continue
        assert node.op.batch is not None, f"{node.op} has no batching rule"
        args = [stacks.get(arg, arg) for arg in node.args]
        stacks[node] = node.op.batch(node, args, [arg in stacks for arg in node.args], size)
    return [
        None if node is None else stacks[node] if node in stacks else _repeat(node, size)
        for node in outputs
    ]


def _repeat(node: Node, size: int) -> Node:
    return broadcast(node, (size, *node.shape))


def sample_of(stacked: Node) -> Node:
    """A leaf that stands for one sample of a stack."""
    return leaf(stacked.type.with_shape(stacked.shape[1:]))


def vmapped(
    function: Callable[..., Result], args: Tangents, mapped: Sequence[bool], size: int
) -> Result:
    """`vmap` of a function on nodes, which gives a node, a list of nodes, or `None`."""
    samples, stacks = [], {}
    for arg, has_axis in zip(args, mapped, strict=True):
        if has_axis and arg is not None:
            stacks[sample := sample_of(arg)] = arg
            arg = sample
        samples.append(arg)
    result: Node | Tangents | None = function(*samples)
    if isinstance(result, Sequence):
        return cast("Result", batch(result, stacks, size))
    return cast("Result", batch([result], stacks, size)[0])
