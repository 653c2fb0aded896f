"""PyTorch's functions on sparse tensors, rewritten as dense operations on indices and values.

A rule gets the user's arguments, and may decline with `NotImplemented`. A call that no rule takes
runs on the spot, provided that no derivative has to pass through it.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._products.pattern import ravel
from jetfold._products.sparse_autograd import CsrTensor
from jetfold._tracing import sparse_products
from jetfold._tracing.sparse import (
    Structure,
    TracedSparse,
    coalesced,
    is_sparse,
    is_traceable,
    lift,
    project,
)
from jetfold._tracing.trace import Trace

Rule = Callable[..., Any]

MAYBE_SPARSE = {Tensor, nn.Parameter, CsrTensor, TracedSparse}
"""The types whose layout the function mode has to look at."""
CONSTRUCTORS: dict[Any, Rule] = {}
"""Rules for the calls that make a sparse tensor from dense ones. They take the trace and the call."""

_RULES: dict[Any, Rule] = {}
_METADATA = {
    *("dim", "ndimension", "size", "numel", "__len__", "is_floating_point", "is_complex"),
    *("element_size", "get_device", "__hash__"),
}
_ANSWERED = {"_nnz", "is_coalesced", "dense_dim", "sparse_dim", "__repr__"}
_signature = functools.cache(inspect.signature)


def call(trace: Trace, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record a call that has a sparse argument."""
    rule, name = _RULES.get(func), getattr(func, "__name__", str(func))
    if rule is None and (name in _METADATA or name == "__get__"):
        return func(*args, **kwargs)
    if name in _ANSWERED:  # a traced tensor answers these itself
        with _torch.Suspended():
            return getattr(args[0], name)(**kwargs)
    matrices = [x for x in (*args, *kwargs.values()) if _is_not_strided(x)]
    if rule is not None and all(map(is_traceable, matrices)) and _accepts(rule, args, kwargs):
        result = rule(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return _run_now(trace, func, name, args, kwargs)


def _is_not_strided(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout is not torch.strided


def _accepts(rule: Rule, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _run_now(trace: Trace, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    what = f"this use of {name} with a sparse tensor"
    remedy = "Use jetfold.sparse's products, work on .values(), or call .to_dense()."
    writes = name in ("__setitem__", "__set__") or kwargs.get("out") is not None
    if writes or name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
        raise unsupported(f"the in-place {name} with a sparse tensor", remedy)

    def real(x: Any) -> Any:
        if isinstance(x, TracedSparse):
            indices, values = tuple(map(real, x.structure.indices)), real(x.stored)
            with _torch.Suspended():
                return x.structure._replace(indices=indices).holding(values)
        if _is_not_strided(x):
            if trace.once or (x.requires_grad and trace.differentiable):
                raise unsupported(what, remedy)
            return x
        if not isinstance(x, Tensor):
            return x
        if (x.is_floating_point() or x.is_complex()) and trace.varies(x):
            raise unsupported(f"derivatives of {what}", remedy)
        value = trace.value(x, what)
        with _torch.Suspended():
            return value.clone()

    args, kwargs = _torch.tree_map(real, (args, kwargs))
    with _torch.Suspended():
        return func(*args, **kwargs)


def _rule(*targets: Any) -> Callable[[Rule], Rule]:
    """Register a rule. A name stands for the function and the method that have it."""

    def register(rule: Rule) -> Rule:
        for target in targets:
            if isinstance(target, str):
                found = [getattr(owner, target, None) for owner in (torch, Tensor)]
                _RULES.update({func: rule for func in found if callable(func)})
            else:
                _RULES[target] = rule
        return rule

    return register


# Construction


def _constructor(*targets: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def construct(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
            result = rule(*args, **kwargs) if _accepts(rule, args, kwargs) else NotImplemented
            if result is NotImplemented:
                return _run_now(trace, func, func.__name__, args, kwargs)
            return result

        CONSTRUCTORS.update(dict.fromkeys(targets, construct))
        return rule

    return register


def _parts(
    indices: tuple[Any, ...], values: Any, dtype: Any, device: Any, requires_grad: bool
) -> tuple[tuple[Tensor, ...], Tensor]:
    stored = torch.as_tensor(values, dtype=dtype, device=device)
    if requires_grad and not stored.requires_grad:
        stored = stored.clone().requires_grad_()
    return tuple(torch.as_tensor(index, device=stored.device) for index in indices), stored


@_constructor(torch.sparse_coo_tensor)
def _coo(
    indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,  # they are always checked, where the tensor is used
    is_coalesced: bool | None = None,
) -> Any:
    (index,), stored = _parts((indices,), values, dtype, device, requires_grad)
    if index.ndim != 2 or len(index) < 2 or stored.shape != index.shape[1:]:
        return NotImplemented
    shape = tuple(int(axis.max()) + 1 for axis in index) if size is None else tuple(size)
    if len(shape) != len(index):
        return NotImplemented
    is_sorted = len(stored) < 2 if is_coalesced is None else is_coalesced
    return TracedSparse(Structure((index.long(),), shape, coalesced=is_sorted), stored)


def _compressed(transposed: bool, *indices: Any, values: Any, size: Any, **options: Any) -> Any:
    (offsets, index), stored = _parts(indices, values, **options)
    if not index.ndim or stored.shape != index.shape or offsets.ndim != index.ndim:
        return NotImplemented
    if size is None:
        shape = (offsets.shape[-1] - 1, int(index.max()) + 1 if index.numel() else 0)
    elif tuple(size[:-2]) != index.shape[:-1] or len(size) < 2:
        return NotImplemented
    else:
        shape = (size[-1], size[-2]) if transposed else (size[-2], size[-1])
    return TracedSparse(Structure((offsets, index), shape, transposed), stored)


@_constructor(torch.sparse_csr_tensor)
def _csr(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Any:
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    return _compressed(False, crow_indices, col_indices, values=values, size=size, **options)


@_constructor(torch.sparse_csc_tensor)
def _csc(
    ccol_indices: Any,
    row_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Any:
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    return _compressed(True, ccol_indices, row_indices, values=values, size=size, **options)


@_constructor(Tensor.to_sparse, Tensor.to_sparse_coo)
@_rule(Tensor.to_sparse, Tensor.to_sparse_coo)
def _to_coo(x: Tensor) -> Any:
    if x.ndim < 2:
        return NotImplemented
    if not is_sparse(x):
        index = (x != 0).nonzero().t()
        return TracedSparse(Structure((index,), tuple(x.shape)), x[index.unbind()])
    matrix = lift(x)
    if matrix.is_sparse:
        return matrix
    index = torch.stack([axis.flatten() for axis in matrix.structure.positions()])
    structure = Structure((index,), tuple(x.shape), coalesced=matrix.is_coalesced())
    return TracedSparse(structure, matrix.stored.flatten())


@_constructor(Tensor.to_sparse_csr)
@_rule(Tensor.to_sparse_csr)
def _to_csr(x: Tensor) -> Any:
    if x.layout is torch.sparse_csr:
        return x
    if x.ndim != 2:
        return NotImplemented
    matrix = coalesced(_to_coo(x))
    rows, columns = matrix.structure.positions()
    counts = rows.new_zeros(len(x) + 1).index_add(0, rows + 1, torch.ones_like(rows))
    return TracedSparse(Structure((counts.cumsum(0), columns), tuple(x.shape)), matrix.stored)


for _maker in Tensor.to_sparse_csc, Tensor.to_sparse_bsr, Tensor.to_sparse_bsc:
    _constructor(_maker)(lambda: NotImplemented)
for _factory in torch.sparse_compressed_tensor, torch.sparse_bsr_tensor, torch.sparse_bsc_tensor:
    _constructor(_factory)(lambda: NotImplemented)


# Parts and conversions


def _check_coalesced(matrix: Tensor, part: str) -> None:
    if matrix.is_sparse and not lift(matrix, differentiable=False).is_coalesced():
        raise RuntimeError(
            f"Cannot get {part} on an uncoalesced tensor, please call .coalesce() first"
        )


@_rule("values")
def _values(x: Tensor) -> Tensor:
    _check_coalesced(x, "values")
    return lift(x).stored


@_rule("_values")
def _stored_values(x: Tensor) -> Any:
    return lift(x, differentiable=False).stored.detach() if x.is_sparse else NotImplemented


@_rule("indices")
def _indices(x: Tensor) -> Any:
    _check_coalesced(x, "indices")
    return _stored_indices(x)


@_rule("_indices")
def _stored_indices(x: Tensor) -> Any:
    if not x.is_sparse:
        return NotImplemented
    structure = lift(x, differentiable=False).structure
    return torch.stack(structure.positions()) if structure.transposed else structure.indices[0]


def _compressed_index(layout: torch.layout, which: int) -> Rule:
    return lambda x: (
        lift(x, differentiable=False).structure.indices[which]
        if x.layout is layout
        else NotImplemented
    )


_rule("crow_indices")(_compressed_index(torch.sparse_csr, 0))
_rule("col_indices")(_compressed_index(torch.sparse_csr, 1))
_rule("ccol_indices")(_compressed_index(torch.sparse_csc, 0))
_rule("row_indices")(_compressed_index(torch.sparse_csc, 1))
_rule("coalesce")(lambda x: coalesced(x) if x.is_sparse else NotImplemented)


@_rule("to_dense")
def _to_dense(x: Tensor) -> Tensor:
    matrix = lift(x)
    slots = ravel(matrix.structure.positions(), x.shape).flatten()
    flat = matrix.stored.new_zeros(math.prod(x.shape))
    return flat.index_add(0, slots, matrix.stored.flatten()).view(x.shape)


@_rule("transpose")
def _transpose(x: Tensor, dim0: int, dim1: int) -> Any:
    if {dim0 % x.ndim, dim1 % x.ndim} != {x.ndim - 2, x.ndim - 1}:
        return NotImplemented
    matrix = lift(x)
    structure = matrix.structure
    return TracedSparse(structure._replace(transposed=not structure.transposed), matrix.stored)


_rule(Tensor.mT.__get__)(lambda x: _transpose(x, -2, -1))  # type: ignore[attr-defined]
_rule("t", Tensor.T.__get__)(  # type: ignore[attr-defined]
    lambda x: _transpose(x, 0, 1) if x.ndim == 2 else NotImplemented
)


@_rule("to")
def _to(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_sparse(x):
        return NotImplemented
    matrix = lift(x)
    values = matrix.stored.to(*args, **kwargs)
    indices = tuple(index.to(values.device) for index in matrix.structure.indices)
    return TracedSparse(matrix.structure._replace(indices=indices), values)


# Arithmetic


def _on_values(name: str, prepare: Callable[[Tensor], TracedSparse]) -> None:
    @_rule(name)
    def rule(x: Tensor) -> Tensor:
        matrix = prepare(x)
        return matrix.with_values(getattr(matrix.stored, name)())


_LINEAR = "clone detach neg __neg__ conj float double half bfloat16"
_KEEPS_ZERO = "abs asin asinh atan atanh erf expm1 log1p relu sign sin sinh sqrt square tan tanh"
for _name in _LINEAR.split():
    _on_values(_name, lift)
for _name in _KEEPS_ZERO.split():
    _on_values(_name, coalesced)
_RULES[Tensor.data.__get__] = _RULES[Tensor.detach]  # type: ignore[attr-defined]


def _is_scalar(x: object) -> bool:
    return not isinstance(x, Tensor) or (x.ndim == 0 and not is_sparse(x))


@_rule("mul", "__mul__", "__rmul__")
def _mul(x: Any, other: Any) -> Any:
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


@_rule("div", "__truediv__")
def _div(x: Tensor, other: Any) -> Any:
    if not _is_scalar(other):
        return NotImplemented
    matrix = lift(x)
    return matrix.with_values(matrix.stored / other)


@_rule("pow", "__pow__")
def _pow(x: Tensor, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent <= 0:
        return NotImplemented
    matrix = coalesced(x)
    return matrix.with_values(matrix.stored**exponent)


@_rule("add", "__add__")
def _add(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    if _is_scalar(x) or _is_scalar(other) or x.shape != other.shape:
        return NotImplemented
    if not is_sparse(x) or not is_sparse(other):
        x, other = (_to_dense(term) if is_sparse(term) else term for term in (x, other))
        return torch.add(x, other, alpha=alpha)
    if x.layout is not other.layout or not (x.is_sparse or (x.is_sparse_csr and x.ndim == 2)):
        return NotImplemented
    a, b = _to_coo(x), _to_coo(other)
    index = torch.cat([_stored_indices(a), _stored_indices(b)], 1)
    structure = Structure((index,), tuple(x.shape), coalesced=False)
    total = TracedSparse(structure, torch.cat([a.stored, b.stored * alpha]))
    return total if x.is_sparse else _to_csr(total)


_rule("sub", "__sub__")(lambda x, other, *, alpha=1: _add(x, other, alpha=-alpha))
_rule("sum", torch.sparse.sum)(lambda x: lift(x).stored.sum())


@_rule("sparse_mask")
def _sparse_mask(x: Tensor, mask: Tensor) -> Any:
    if not is_sparse(mask) or x.shape != mask.shape:
        return NotImplemented
    matrix = lift(mask, differentiable=False)
    return matrix.with_values(project(matrix.structure, x))


@_rule(torch.sparse.softmax)
def _softmax(x: Tensor, dim: int) -> Any:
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


# Products


@_rule("matmul", "__matmul__")
def _matmul(input: Tensor, other: Tensor) -> Any:
    if is_sparse(input) == is_sparse(other):
        return NotImplemented
    if is_sparse(other):  # x S = (Sᵀ xᵀ)ᵀ
        product = _matmul(_transpose(other, -2, -1), input.mT if input.ndim > 1 else input)
        return product.mT if input.ndim > 1 else product
    if other.ndim == 1:
        return _matmul(input, other.unsqueeze(1)).squeeze(-1)
    matrix = lift(input)
    return sparse_products.spmm(matrix, matrix.stored, other, "a product with a sparse tensor")


def _of_ranks(*ranks: int) -> Rule:
    return lambda input, mat2: (
        _matmul(input, mat2) if (input.ndim, mat2.ndim) == ranks else NotImplemented
    )


_rule("mm", "spmm")(_of_ranks(2, 2))
_rule("mv")(_of_ranks(2, 1))
_rule("bmm")(_of_ranks(3, 3))
_rule("__rmatmul__")(lambda x, other: _matmul(other, x))


@_rule(torch.sparse.mm)
def _sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Any:
    if reduce not in ("sum", "mean") or is_sparse(dense) or (sparse.ndim, dense.ndim) != (2, 2):
        return NotImplemented
    if reduce == "sum":
        return _matmul(sparse, dense)
    if sparse.layout is not torch.sparse_csr:
        return NotImplemented
    offsets = lift(sparse, differentiable=False).structure.indices[0]
    return _matmul(sparse, dense) / (offsets[1:] - offsets[:-1]).clamp(min=1).unsqueeze(1)


@_rule("addmm", "addmv", torch.sparse.addmm)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if is_sparse(input) or is_sparse(mat1) == is_sparse(mat2) or max(mat1.ndim, mat2.ndim) != 2:
        return NotImplemented
    product = _matmul(mat1, mat2) * alpha
    return product if beta == 0 else product + input.expand_as(product) * beta


@_rule(nn.functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if is_sparse(input) == is_sparse(weight) or weight.ndim != 2 or is_sparse(bias):
        return NotImplemented
    product = _matmul(input, _transpose(weight, 0, 1) if is_sparse(weight) else weight.t())
    return product if bias is None else product + bias


@_rule(torch.sparse.sampled_addmm)
def _sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: None = None
) -> Any:
    if out is not None or not is_sparse(input):
        return NotImplemented
    return sparse_products.sampled_addmm(input, mat1, mat2, beta=beta, alpha=alpha)
