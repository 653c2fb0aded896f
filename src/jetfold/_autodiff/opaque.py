"""Python that runs inside a program: the fallback's operations, and users' derivative rules.

The graph cannot see into such a call, so a transform of it is another call: one that applies the
transform at run time, with the engine that the innermost function names.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff import absence
from jetfold._graph import Node, Nodes, Primitive, Shape, Tangents, Type
from jetfold._primitives import all_mapped, sum_

T = TypeVar("T")
Flags = tuple[bool, ...]
Function = Callable[..., Sequence[Tensor]]


class Engine(Protocol):
    """Transforms of a function from tensors to a sequence of tensors."""

    def vjp(self, f: Function, xs: Sequence[Tensor], cts: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def jvp(self, f: Function, xs: Sequence[Tensor], ts: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def vmap(self, f: Function, xs: Sequence[Tensor], mapped: Flags) -> Sequence[Tensor]: ...


class Call(Hashable, Protocol):
    """A hashable function from tensors to a sequence of tensors."""

    @property
    def engine(self) -> Engine: ...

    def __call__(self, *args: Tensor) -> Sequence[Tensor]: ...


def _pick(items: Sequence[T], flags: Sequence[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=False) if flag]


def spread(items: Sequence[T], flags: Sequence[bool]) -> list[T | None]:
    """The items at the places that are flagged, and `None` at the others."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def _given(tangents: Tangents) -> list[Node]:
    return [tangent for tangent in tangents if tangent is not None]


def _present(tangents: Tangents) -> Flags:
    return tuple(tangent is not None for tangent in tangents)


@dataclass(frozen=True)
class _Derivative:
    """`(*args, *vectors)` gives the JVP or VJP between some arguments and some results."""

    inner: Call
    forward: bool
    inputs: Flags
    outputs: Flags

    @property
    def engine(self) -> Engine:
        return self.inner.engine

    def __call__(self, *args: Tensor) -> Sequence[Tensor]:
        primals, vectors = args[: len(self.inputs)], args[len(self.inputs) :]

        def restricted(*xs: Tensor) -> list[Tensor]:
            filled = zip(spread(xs, self.inputs), primals, strict=True)
            return _pick(self.inner(*(old if x is None else x for x, old in filled)), self.outputs)

        transform = self.engine.jvp if self.forward else self.engine.vjp
        return transform(restricted, _pick(primals, self.inputs), vectors)


@dataclass(frozen=True)
class _Mapped:
    inner: Call
    mapped: Flags

    @property
    def engine(self) -> Engine:
        return self.inner.engine

    def __call__(self, *args: Tensor) -> Sequence[Tensor]:
        return self.engine.vmap(self.inner, args, self.mapped)


def _run(
    *args: Tensor,
    call: Call,
    shapes: tuple[Shape, ...],
    kinds: tuple[tuple[torch.dtype, torch.device], ...],
) -> list[Tensor]:
    with _torch.ordinary_dispatch(), torch.no_grad():
        results = [
            torch.empty(shape, dtype=dtype, device=device)
            for shape, (dtype, device) in zip(shapes, kinds, strict=True)
        ]
        if any(result.numel() for result in results):
            # The call may use autograd, which refuses a tensor that was made in inference mode.
            given = [x.clone() if x.is_inference() and x.numel() else x for x in args]
            for result, value in zip(results, call(*map(absence.load, given)), strict=True):
                absence.store(value, result)  # a copy, because a rule may return its argument
    return results


def opaque(call: Call, args: Nodes, types: Sequence[Type]) -> list[Node]:
    """The results of a call whose types are known."""
    shapes, kinds = tuple(t.shape for t in types), tuple(t[1:] for t in types)
    return OPAQUE(*args, call=call, shapes=shapes, kinds=kinds).unpack() if types else []


def _opaque_jvp(node: Node, tangents: Tangents) -> Tangents:
    inputs, outputs = _present(tangents), tuple(part.inexact for part in node.unpack())
    call = _Derivative(node.params["call"], True, inputs, outputs)
    args = [*node.args, *_given(tangents)]
    return spread(opaque(call, args, _pick(node.parts, outputs)), outputs)


def _opaque_pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    outputs = _present(cotangents)
    call = _Derivative(node.params["call"], False, tuple(wanted), outputs)
    types = [arg.type for arg in _pick(node.args, wanted)]
    return spread(opaque(call, [*node.args, *_given(cotangents)], types), wanted)


def _opaque_batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> list[Node]:
    types = [part.with_shape((size, *part.shape)) for part in node.parts]
    return opaque(_Mapped(node.params["call"], tuple(mapped)), args, types)


OPAQUE = Primitive(
    "opaque",
    lambda *_, call, shapes, kinds: [Type(s, *k) for s, k in zip(shapes, kinds, strict=True)],
    _run,
    jvp=_opaque_jvp,
    pullback=_opaque_pullback,
    batch=_opaque_batch,
    barrier=True,
    fusible=False,
    pure=False,
)


class Rules(Protocol):
    """A user's derivative rules. Both calls take `(handle, *results, *saved, *vectors)`."""

    def backward(self, present: Flags, wanted: Flags) -> Call: ...

    def jvp(self, present: Flags, wanted: Flags) -> Call | None:
        """`None` if the tangent passes unchanged, as it passes a hook."""


class Operands(NamedTuple, Generic[T]):
    """The arguments of a custom node by their roles, or something that each of them has."""

    handle: T
    """Carries the call's Python state at run time."""
    inputs: Sequence[T]
    results: Sequence[T]
    saved: Sequence[T]

    def flat(self) -> list[T]:
        return [self.handle, *self.inputs, *self.results, *self.saved]


def _split(items: Sequence[T], inputs: int, outputs: int, **_: object) -> Operands[T]:
    rest = items[1 + inputs :]
    return Operands(items[0], items[1 : 1 + inputs], rest[:outputs], rest[outputs:])


def operands(node: Node, items: Sequence[T]) -> Operands[T]:
    """`items` holds one entry for each argument of a custom node."""
    return _split(items, **node.params)


def _maps(node: Node) -> list[Operands[bool]]:
    """What each `vmap` that the node has passed through has mapped, innermost first."""
    return [operands(node, mapped) for mapped in node.params["maps"]]


def _apply_rule(
    node: Node,
    call: Call,
    vectors: Nodes,
    vector_maps: Sequence[Sequence[bool]],
    types: Sequence[Type],
) -> list[Node]:
    """Call a rule, under each of the node's maps."""
    args = operands(node, node.args)
    for mapped, vector_flags in zip(_maps(node), vector_maps, strict=True):
        call = _Mapped(call, (False, *mapped.results, *mapped.saved, *vector_flags))
    return opaque(call, [args.handle, *node.unpack(), *args.saved, *vectors], types)


def _custom_jvp(node: Node, tangents: Tangents) -> Tangents | None:
    tangents = operands(node, tangents).inputs
    present, wanted = _present(tangents), tuple(part.inexact for part in node.unpack())
    call = node.params["rules"].jvp(present, wanted)
    if call is None or not any(present):
        return list(tangents) if call is None else None
    maps = [_pick(mapped.inputs, present) for mapped in _maps(node)]
    types = _pick(node.parts, wanted)
    return spread(_apply_rule(node, call, _given(tangents), maps, types), wanted)


def _custom_pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    maps, inputs = _maps(node), operands(node, node.args).inputs
    present, wanted = _present(cotangents), tuple(operands(node, wanted).inputs)
    # The rule gives every sample a cotangent. An input that a map shares gets the sum of them.
    types, shared = [], []
    for i in _pick(range(len(inputs)), wanted):
        outermost_first = [mapped.inputs[i] for mapped in reversed(maps)]
        sample = inputs[i].shape[sum(outermost_first) :]
        types.append(inputs[i].type.with_shape(node.shape[: len(maps)] + sample))
        shared.append([axis for axis, flag in enumerate(outermost_first) if not flag])
    call = node.params["rules"].backward(present, wanted)
    vector_maps = [[True] * sum(present)] * len(maps)
    results = _apply_rule(node, call, _given(cotangents), vector_maps, types)
    return [None, *spread(list(map(sum_, results, shared)), wanted)]


def _custom_batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    nodes, flags = operands(node, args), operands(node, mapped)
    nodes = nodes._replace(results=all_mapped(nodes.results, flags.results, size))
    flags = flags._replace(results=[True] * len(node.parts))
    maps = (*node.params["maps"], tuple(flags.flat()))
    return CUSTOM(*nodes.flat(), **{**node.params, "maps": maps})


CUSTOM: Primitive = Primitive(
    "custom",
    lambda *args, **params: [result.type for result in _split(args, **params).results],
    None,
    jvp=_custom_jvp,
    pullback=_custom_pullback,
    batch=_custom_batch,
    barrier=True,
)
"""Gives the results among its `Operands`, with the user's `rules` as their derivatives.

A hook has an `owner`: the variable whose reverse pass it belongs to.
"""
