"""Planned contractions of real tensors, and their derivatives, which are contractions too."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._kernels import dense
from jetfold._kernels.routes import Fold, Labels, Operand, Route, plan

Product = Callable[[Tensor, Tensor], Tensor]

# A copy runs at memory speed if it keeps together at least this many neighbouring elements.
_STREAM = 8


class Step(NamedTuple):
    """A `Fold` without the views that would do nothing."""

    permutation: tuple[int, ...] | None
    shape: tuple[int, ...] | None
    copies: bool
    transposed: bool  # the fold makes the matrices' transposes, whose copy is faster
    expand: tuple[int, ...] | None

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.permutation is not None:
            tensor = tensor.permute(self.permutation)
        if self.shape is not None:
            tensor = tensor.reshape(self.shape)
        if self.copies:
            tensor = tensor.contiguous()
        if self.transposed:
            tensor = tensor.mT
        return tensor if self.expand is None else tensor.expand(self.expand)


class Recipe(NamedTuple):
    """A route, reduced to the fewest calls into PyTorch."""

    route: Route
    first: Step
    second: Step
    unfolded: tuple[int, ...] | None
    permutation: tuple[int, ...] | None

    def run(self, left: Tensor, right: Tensor, kernel: Product) -> Tensor:
        """The contraction, where `kernel` multiplies two matrices or two batches of them."""
        route, first, second, unfolded, permutation = self
        if route.swap:
            left, right = right, left
        output = kernel(first(left), second(right))
        if unfolded is not None:
            output = output.view(unfolded)
        return output if permutation is None else output.permute(permutation)


@lru_cache(maxsize=2048)
def recipe(left: Operand, right: Operand, result: Labels, order: Labels) -> Recipe:
    """How to contract into the labels `result`, laid out in memory as `order` if that is free."""
    route = plan(left, right, order, follow_result=True)
    first, second = (right, left) if route.swap else (left, right)
    unfolded = route.unfolded
    permutation = tuple(route.permutation[order.index(label)] for label in result)
    moves = _moves(permutation, unfolded)
    if not moves:
        unfolded = tuple(unfolded[axis] for axis in permutation)
    return Recipe(
        route,
        _step(first, route.first),
        _step(second, route.second),
        None if unfolded == route.product else unfolded,
        permutation if moves else None,
    )


def _moves(permutation: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    long = [axis for axis in permutation if shape[axis] != 1]
    return long != sorted(long)


def _step(operand: Operand, fold: Fold) -> Step:
    permutation, shape, copies, expand = fold
    transposed = False
    if copies and shape[-2] > 1 and shape[-1] > 1:
        columns = _trailing(permutation, operand.shape, shape[-1])
        rows = _trailing(permutation[: -len(columns)], operand.shape, shape[-2])
        transposed = _copy_rank(operand, rows[-1]) < _copy_rank(operand, columns[-1])
        if transposed:
            permutation = permutation[: -len(rows + columns)] + columns + rows
            shape = (*shape[:-2], shape[-1], shape[-2])
    moves = _moves(permutation, operand.shape)
    current = tuple(operand.shape[axis] for axis in permutation) if moves else operand.shape
    return Step(
        permutation if moves else None,
        None if current == shape else shape,
        copies,
        transposed,
        expand,
    )


def _trailing(axes: tuple[int, ...], shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The last few of `axes`, which fold into one of length `size`."""
    start = len(axes)
    while prod(shape[axis] for axis in axes[start:]) < size:
        start -= 1
    return axes[start:]


def _copy_rank(operand: Operand, axis: int) -> tuple[int, int]:
    """Orders the candidates for a copy's innermost axis: long first, then dense."""
    return -min(operand.shape[axis], _STREAM), operand.strides[axis]


def stock_kernel(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's own kernel, which autograd can follow."""
    return torch.mm(a, b) if a.ndim == 2 else torch.bmm(a, b)


def planned_kernel(a: Tensor, b: Tensor) -> Tensor:
    """The fastest kernel, with planned gradients."""
    start = 3 - a.ndim
    left, right, result = (0, 1, 2)[start:], (0, 2, 3)[start:], (0, 1, 3)[start:]
    return contract(a, b, left, right, result, result)


def _fastest_kernel(a: Tensor, b: Tensor) -> Tensor:
    return dense.mm(a, b) if a.ndim == 2 else dense.bmm(a, b)


def _repeats(tensor: Tensor) -> bool:
    """Whether `tensor` is expanded along some axis."""
    strides = tensor.stride()
    return 0 in strides and any(
        s == 0 and n > 1 for n, s in zip(tensor.shape, strides, strict=True)
    )


def contract(
    a: Tensor, b: Tensor, left: Labels, right: Labels, result: Labels, order: Labels
) -> Tensor:
    """`einsum(a, left, b, right, result)`, where each gradient is planned afresh.

    `order` is the memory order that the result should have, if that is free.
    """
    if not (_torch.is_ordinary(a) and _torch.is_ordinary(b)):
        # A backward pass under `is_grads_batched` or forward-mode AD: PyTorch must see each step.
        return _planned(a, b, left, right, result, order).run(a, b, stock_kernel)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        output: Tensor = _Contract.apply(a, b, left, right, result, order)  # type: ignore[no-untyped-call]
        return output
    return _evaluate(a, b, left, right, result, order)


def _planned(
    a: Tensor, b: Tensor, left: Labels, right: Labels, result: Labels, order: Labels
) -> Recipe:
    return recipe(
        Operand(left, a.shape, a.stride()), Operand(right, b.shape, b.stride()), result, order
    )


def _evaluate(
    a: Tensor, b: Tensor, left: Labels, right: Labels, result: Labels, order: Labels
) -> Tensor:
    if (_repeats(a) or _repeats(b)) and a.numel() and b.numel():
        return _evaluate_repeated(a, b, left, right, result, order)
    # Dispatch modes, such as the FLOP counter, do not know oneDNN's operation.
    kernel = stock_kernel if _torch.is_observed() else _fastest_kernel
    return _planned(a, b, left, right, result, order).run(a, b, kernel)


def _evaluate_repeated(
    a: Tensor, b: Tensor, left: Labels, right: Labels, result: Labels, order: Labels
) -> Tensor:
    """Contracts the distinct elements of expanded operands, and then repeats the result."""
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    dtype = a.dtype
    (a, left), (b, right) = _distinct(a, left), _distinct(b, right)
    # Where an operand does not vary with a contracted k: Σₖ a·bₖ = a·Σₖ bₖ, and Σₖ a·b = |k|·a·b.
    lone = [
        label
        for label, size in sizes.items()
        if size > 1 and label not in result and not (label in left and label in right)
    ]
    count = prod(sizes[label] for label in lone if label not in left + right)
    if lone and dtype in (torch.float16, torch.bfloat16):
        a, b = a.float(), b.float()  # or the sum would be rounded early, and might overflow
    (a, left), (b, right) = _sum(a, left, lone), _sum(b, right, lone)
    output = _evaluate(a, b, left, right, result, order)
    output = (output if count == 1 else output * count).to(dtype)
    shape = tuple(sizes.get(label, 1) for label in result)
    if output.shape == shape:
        return output
    axes = [result.index(label) for label in order]
    return torch.empty_permuted(shape, axes, dtype=dtype, device=a.device).copy_(output)


def _distinct(tensor: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """`tensor` without the axes along which it is expanded."""
    kept = [axis for axis, stride in enumerate(tensor.stride()) if stride]
    shape, strides = [tensor.shape[i] for i in kept], [tensor.stride(i) for i in kept]
    return tensor.as_strided(shape, strides), tuple(labels[axis] for axis in kept)


def _sum(tensor: Tensor, labels: Labels, summed: list[int]) -> tuple[Tensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label in summed]
    kept = tuple(label for label in labels if label not in summed)
    return tensor.sum(axes, dtype=tensor.dtype) if axes else tensor, kept


def _memory_order(tensor: Tensor, labels: Labels) -> Labels:
    strides = tensor.stride()
    if 0 in strides or tensor.is_contiguous():
        return labels
    return tuple(sorted(labels, key=lambda label: -strides[labels.index(label)]))


class _Contract(torch.autograd.Function):
    """Autograd's own rule for an expanded operand would build every copy's gradient, then sum."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, left: Labels, right: Labels, result: Labels, order: Labels
    ) -> Tensor:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.labels = left, right, result
        # A gradient laid out like its tensor is accumulated without a copy.
        ctx.orders = _memory_order(a, left), _memory_order(b, right)
        # Autograd forbids writing to a view that a Function returns; `detach` hides that it is one.
        return _evaluate(a, b, left, right, result, order).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        left, right, result = ctx.labels
        order_a, order_b = ctx.orders
        grad_a = None if b is None else contract(grad, b.conj(), result, right, left, order_a)
        grad_b = None if a is None else contract(a.conj(), grad, left, result, right, order_b)
        return grad_a, grad_b, None, None, None, None
