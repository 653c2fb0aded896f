"""Rules for arithmetic on the stored entries of sparse tensors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from jetfold._kernels.sparse.pattern import ravel
from jetfold._tracing.sparse.calls import rule
from jetfold._tracing.sparse.conversions import stored_indices, to_coo, to_csr, to_dense
from jetfold._tracing.sparse.tensor import (
    Structure,
    TracedSparse,
    coalesced,
    is_sparse,
    lift,
    project,
)


def _on_values(name: str, prepare: Callable[[Tensor], TracedSparse]) -> None:
    @rule(name)
    def apply(x: Tensor) -> Tensor:
        matrix = prepare(x)
        return matrix.with_values(getattr(matrix.stored, name)())


_LINEAR = "clone detach neg __neg__ conj float double half bfloat16"
_KEEPS_ZERO = "abs asin asinh atan atanh erf expm1 log1p relu sign sin sinh sqrt square tan tanh"
for _name in _LINEAR.split():
    _on_values(_name, lift)
for _name in _KEEPS_ZERO.split():
    _on_values(_name, coalesced)
rule(Tensor.data.__get__)(lambda x: lift(x).with_values(lift(x).stored.detach()))  # type: ignore[attr-defined]


def _is_scalar(x: object) -> bool:
    return not isinstance(x, Tensor) or (x.ndim == 0 and not is_sparse(x))


@rule("mul", "__mul__", "__rmul__")
def _mul(x: Tensor, other: Tensor) -> Tensor:
    if not is_sparse(x):
        x, other = other, x
    if _is_scalar(other):
        matrix = lift(x)
        return matrix.with_values(matrix.stored * other)
    sizes = zip(other.shape[::-1], x.shape[::-1], strict=False)
    if is_sparse(other) or other.ndim > x.ndim or any(n not in (1, size) for n, size in sizes):
        return NotImplemented
    matrix = lift(x)
    return matrix.with_values(matrix.stored * project(matrix.structure, other.expand(x.shape)))


@rule("div", "__truediv__")
def _div(x: Tensor, other: Tensor) -> Tensor:
    if not _is_scalar(other):
        return NotImplemented
    matrix = lift(x)
    return matrix.with_values(matrix.stored / other)


@rule("pow", "__pow__")
def _pow(x: Tensor, exponent: object) -> Tensor:
    if not isinstance(exponent, int | float) or exponent <= 0:
        return NotImplemented
    matrix = coalesced(x)
    return matrix.with_values(matrix.stored**exponent)


@rule("add", "__add__")
def _add(x: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    if _is_scalar(x) or _is_scalar(other) or x.shape != other.shape:
        return NotImplemented
    if not is_sparse(x) or not is_sparse(other):
        x, other = (to_dense(term) if is_sparse(term) else term for term in (x, other))
        return torch.add(x, other, alpha=alpha)
    if x.layout is not other.layout or not (x.is_sparse or (x.is_sparse_csr and x.ndim == 2)):
        return NotImplemented
    a, b = to_coo(x), to_coo(other)
    index = torch.cat([stored_indices(a), stored_indices(b)], 1)
    structure = Structure((index,), tuple(x.shape), coalesced=False)
    total = TracedSparse(structure, torch.cat([a.stored, b.stored * alpha]))
    return total if x.is_sparse else to_csr(total)


rule("sub", "__sub__")(lambda x, other, *, alpha=1: _add(x, other, alpha=-alpha))
rule("sum", torch.sparse.sum)(lambda x: lift(x).stored.sum())


@rule("sparse_mask")
def _sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    if not is_sparse(mask) or x.shape != mask.shape:
        return NotImplemented
    matrix = lift(mask, differentiable=False)
    return matrix.with_values(project(matrix.structure, x))


@rule(torch.sparse.softmax)
def _softmax(x: Tensor, dim: int) -> Tensor:
    """Over the stored entries: the others count as -inf."""
    matrix, dim = coalesced(x), range(x.ndim)[dim]
    others = [axis for axis in range(x.ndim) if axis != dim]
    positions, shape = matrix.structure.positions(), tuple(x.shape[axis] for axis in others)
    groups = ravel(tuple(positions[axis] for axis in others), shape).flatten()
    values = matrix.stored.flatten()
    zeros = values.new_zeros(math.prod(shape))
    peaks = zeros.scatter_reduce(0, groups, values.detach(), "amax", include_self=False)
    weights = (values - peaks[groups]).exp()
    weights = weights / zeros.index_add(0, groups, weights)[groups]
    return matrix.with_values(weights.view(matrix.stored.shape))
