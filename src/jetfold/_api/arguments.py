"""The checks and adapters that the transforms share. Errors have `torch.func`'s types."""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from jetfold._graph import Type
from jetfold._tracing import sparse
from jetfold._tracing.session import flatten

Argnums = int | tuple[int, ...]
Function = Callable[..., Any]


def wraps(f: Function) -> Callable[[Function], Function]:
    """`functools.wraps`, without the attributes of a module or another callable object."""
    return functools.wraps(f, updated=("__dict__",) if isinstance(f, types.FunctionType) else ())


def select(args: Sequence[Any], argnums: Argnums) -> tuple[Any, Callable[[Any], list[Any]]]:
    """The chosen arguments, and a function that puts others in their places."""
    if not isinstance(argnums, int | tuple):
        raise RuntimeError(f"argnums must be int or Tuple[int, ...], got: {type(argnums)}")
    indices = []
    for index in (argnums,) if isinstance(argnums, int) else argnums:
        if not isinstance(index, int):
            raise RuntimeError(f"argnum must be int, got: {type(index)}")
        if not -len(args) <= index < len(args):
            raise RuntimeError(f"Got argnum={index}, but only {len(args)} positional inputs")
        indices.append(index % len(args))
    if not indices or len(set(indices)) < len(indices):
        raise RuntimeError(f"argnums must be non-empty and its elements unique, got {argnums}")

    def replace(chosen: Any) -> list[Any]:
        filled = list(args)
        for index, arg in zip(
            indices, [chosen] if isinstance(argnums, int) else chosen, strict=True
        ):
            filled[index] = arg
        return filled

    return (
        args[indices[0]] if isinstance(argnums, int) else tuple(args[i] for i in indices)
    ), replace


def split_aux(api: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError(
            f"{api}: output of function f should be a tuple: (output, aux) if has_aux is True"
        )
    return result


def is_inexact(tensor: Tensor | Type) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex


def inputs_of(api: str, tree: Any, forward: bool = False) -> tuple[list[Tensor], Any]:
    """The tensors that a derivative is taken with respect to."""
    leaves, spec = flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            error = RuntimeError if forward else ValueError
            raise error(f"{api}: can only differentiate with respect to tensors, got {type(leaf)}")
        if not is_inexact(leaf):
            raise (ValueError if forward else RuntimeError)(
                f"{api}: only Tensors of floating point or complex dtype can require gradients, "
                f"got {leaf.dtype}. Convert it, or leave it out of argnums."
            )
    return sparse.trees.variables(leaves, spec)


def outputs_of(api: str, tree: Any, inexact: bool) -> tuple[list[Tensor], Any]:
    leaves, spec = flatten(tree)
    if not leaves:
        raise RuntimeError(f"{api}: Expected f to have non-empty output (got output = {tree})")
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise RuntimeError(
                f"{api}: expected f to return only tensors, got unsupported type {type(leaf)}"
            )
        if inexact and not is_inexact(leaf):
            raise RuntimeError(
                f"{api}: All outputs of f must be floating-point or complex Tensors, got "
                f"{leaf.dtype}. Return other results with has_aux=True."
            )
    return sparse.trees.results(api, leaves, spec)


def vectors_for(what: str, tree: Any, spec: Any, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Tangents or cotangents, which must mirror the tensors that they belong to."""
    leaves, actual = flatten(tree)
    if what == "cotangents" and any(isinstance(leaf, int | float) for leaf in leaves):
        raise TypeError("The cotangents must be Tensors, not numbers.")
    if type(spec) is sparse.trees.SparseSpec and actual == spec.spec:
        leaves, spec = sparse.trees.vectors(leaves, spec), spec.spec
    if actual != spec:
        raise RuntimeError(
            f"Expected the {what} to have the same pytree structure as the tensors that they "
            f"belong to, got {actual or 'a tensor'} and {spec or 'a tensor'}"
        )
    for leaf, shape in zip(leaves, shapes, strict=True):
        if not isinstance(leaf, Tensor):
            raise RuntimeError(f"Expected the {what} to only contain Tensors, got {type(leaf)}")
        if leaf.shape != shape:
            raise RuntimeError(
                f"Mismatch in shape: one of the {what} has the shape {list(leaf.shape)}, but "
                f"belongs to a tensor of shape {list(shape)}"
            )
    return leaves


def check_chunk_size(api: str, chunk_size: int | None) -> None:
    if chunk_size is not None and operator.index(chunk_size) <= 0:
        raise ValueError(f"{api}: chunk_size should be None or greater than 0, got {chunk_size}")
