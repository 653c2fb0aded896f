"""The sparse products under PyTorch's autograd, and the passage between sparse tensors and values.

Each Function's backward is made of the others, so derivatives of every order stay sparse.
"""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._kernels.sparse import operators, products
from jetfold._kernels.sparse.pattern import (
    Indices,
    Pattern,
    Shape,
    leading_rank,
    pattern_of,
    ravel,
    remember,
)


def indices_of(matrix: Tensor) -> Indices:
    """The index tensors of a CSR or COO tensor, as stored."""
    if matrix.layout == torch.sparse_csr:
        return matrix.crow_indices(), matrix.col_indices()
    return (_torch.stored_indices(matrix),)


def sddmm(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    if _torch.is_batched_grad(left) or _torch.is_batched_grad(right):
        return operators.sddmm(pattern.indices, _trailing(pattern), left, right)
    values: Tensor = _Sddmm.apply(pattern, left, right)  # type: ignore[no-untyped-call]
    return values


def spmm(pattern: Pattern, values: Tensor, dense: Tensor, transposed: bool = False) -> Tensor:
    if _torch.is_batched_grad(values) or _torch.is_batched_grad(dense):
        return operators.spmm(pattern.indices, _trailing(pattern), values, dense, transposed)
    product: Tensor = _Spmm.apply(pattern, values, dense, transposed)  # type: ignore[no-untyped-call]
    return product


def _trailing(pattern: Pattern) -> Shape:
    return pattern.shape[leading_rank(pattern.indices) :]


def assemble(pattern: Pattern, values: Tensor, coalesced: bool = True) -> Tensor:
    """A new sparse tensor with these values on the pattern."""
    matrix: Tensor = _Assemble.apply(pattern, values, coalesced)  # type: ignore[no-untyped-call]
    if pattern.is_csr and matrix.requires_grad:
        matrix.__class__ = CsrTensor
    return matrix


def entries(pattern: Pattern, matrix: Tensor) -> Tensor:
    """The values of a CSR or coalesced COO tensor that has this pattern."""
    values: Tensor = _Entries.apply(pattern, matrix)  # type: ignore[no-untyped-call]
    return values


def project(pattern: Pattern, matrix: Tensor) -> Tensor:
    """The elements of a dense `matrix`, or a sparse one of any pattern, on `pattern`."""
    if matrix.layout != torch.strided and matrix.dense_dim():
        matrix = matrix.to_dense()
    if matrix.layout == torch.strided:
        return matrix[pattern.coordinates()].view(pattern.values_shape)
    if matrix.is_sparse:
        matrix = matrix.coalesce()
    indices = indices_of(matrix)
    if pattern.matches(indices, pattern.shape):
        return entries(pattern, matrix).clone()  # PyTorch cannot conjugate a view of CSR values
    source = pattern_of(indices, pattern.shape)
    stored, order = ravel(source.coordinates(), source.shape).sort()
    wanted = ravel(pattern.coordinates(), pattern.shape)
    # A sentinel after the last entry holds the zero for positions that `matrix` lacks.
    values = entries(source, matrix).flatten()[order]
    values = torch.cat([values, values.new_zeros(1)])
    slots = torch.searchsorted(stored, wanted)
    is_found = torch.cat([stored, stored.new_full((1,), -1)])[slots] == wanted
    return values[slots.where(is_found, source.nnz)].view(pattern.values_shape)


class CsrTensor(Tensor):
    """A CSR tensor whose `values()` can be differentiated more than once.

    PyTorch's own rule for `values()` drops the graph under `create_graph`, and so makes second
    derivatives silently wrong. Every other operation is PyTorch's, and a CSR result that has a
    graph takes this class too.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with _torch.Unobserved():
            result = func(*args, **(kwargs or {}))
            if type(result) is Tensor and result.layout is torch.sparse_csr and result.grad_fn:
                result.__class__ = cls
        return result

    def values(self) -> Tensor:
        if _torch.is_tracing() or not (self.requires_grad and torch.is_grad_enabled()):
            return super().values()
        return entries(pattern_of(indices_of(self), self.shape), self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _save(ctx: Any, pattern: Pattern, first: Tensor, second: Tensor, at: int) -> None:
    """A product keeps each factor only if the other, its neighbour at `at`, needs a gradient."""
    needs_first, needs_second = ctx.needs_input_grad[at : at + 2]
    ctx.pattern = pattern
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None)


def _sddmm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    return (
        None if right is None else spmm(ctx.pattern, grad, right.conj()),
        None if left is None else spmm(ctx.pattern, grad, left.conj(), transposed=True),
    )


def _spmm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    values, dense = ctx.saved_tensors
    grad_values = grad_dense = None
    if dense is not None:
        factors = (dense.conj(), grad) if ctx.transposed else (grad, dense.conj())
        grad_values = sddmm(ctx.pattern, *factors)
    if values is not None:
        grad_dense = spmm(ctx.pattern, values.conj(), grad, not ctx.transposed)
    return grad_values, grad_dense


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        _save(ctx, pattern, left, right, at=1)
        return products.sddmm(pattern, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_sddmm_gradients(ctx, grad)


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, values: Tensor, dense: Tensor, transposed: bool
    ) -> Tensor:
        _save(ctx, pattern, values, dense, at=1)
        ctx.transposed = transposed
        return products.spmm(pattern, values, dense, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_spmm_gradients(ctx, grad), None


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, operators.pattern_from(*inputs[:3]), inputs[3], inputs[4], at=3)
    ctx.transposed = any(inputs[5:])


# The operators need the same rules: `is_grads_batched` and exported programs call them directly.
torch.library.register_autograd(
    "jetfold::sddmm",
    lambda ctx, grad: (None, None, None, *_sddmm_gradients(ctx, grad)),
    setup_context=_setup_operator,
)
torch.library.register_autograd(
    "jetfold::spmm",
    lambda ctx, grad: (None, None, None, *_spmm_gradients(ctx, grad), None),
    setup_context=_setup_operator,
)


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, coalesced: bool) -> Tensor:
        ctx.pattern = pattern
        # In-place operations on a sparse tensor may write to its indices, so it owns them.
        indices = tuple(index.clone() for index in pattern.indices)
        remember(indices, pattern)
        values = values.detach().clone(memory_format=torch.contiguous_format)
        if pattern.is_csr:
            return products.csr_tensor(indices[0], indices[1], values, pattern.shape)
        return torch.sparse_coo_tensor(
            indices[0], values, pattern.shape, check_invariants=False, is_coalesced=coalesced
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, project(ctx.pattern, grad), None


class _Entries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, matrix: Tensor) -> Tensor:
        ctx.pattern = pattern
        return Tensor.values(matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, assemble(ctx.pattern, grad)
