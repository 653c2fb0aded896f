"""`torch.matmul`'s meaning on the contraction planner's routes."""

from functools import lru_cache, partial
from math import prod

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._kernels import onednn
from jetfold._kernels.routes import Operand, Route
from jetfold._products.contraction import (
    Product,
    Recipe,
    contract,
    planned_kernel,
    recipe,
    stock_kernel,
)

Sizes = tuple[int, ...]

_ROWS, _INNER, _COLUMNS = -1, -2, -3
_PLAIN = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
# Planning each gradient costs about 50 µs of Python. Smaller products use autograd's own rules.
_MIN_MULTIPLIES = 1 << 24
_MIN_ELEMENTS = 1 << 17


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix product of `torch.matmul`, without its needless copies.

    Vectors, broadcasting, dtypes, autocast, `out=` and gradients of any order are as in
    `torch.matmul`. Only the result's strides may differ, as `torch.einsum`'s do: call `reshape`
    rather than `view` on it.

    Batch axes fold into one `mm` whenever the strides allow it, and a broadcast operand is never
    repeated in memory, nor is its gradient.
    """
    route = None
    if type(input) in _PLAIN and type(other) in _PLAIN and not torch.compiler.is_compiling():
        try:
            route = _choose(input.shape, input.stride(), other.shape, other.stride())
        except RuntimeError:  # compressed sparse and nested tensors have no strides
            route = None
    if out is not None:
        return _write(route, input, other, out)
    if route is None or not _can_plan(input, other):
        return torch.matmul(input, other)
    if _torch.autocast_is_on():
        input, other = autocast(input), autocast(other)
    if input.dtype != other.dtype:
        # `torch.matmul` would first copy the broadcast operand.
        raise RuntimeError(f"matmul: the dtypes {input.dtype} and {other.dtype} differ")
    return route(input, other)


def _can_plan(a: Tensor, b: Tensor) -> bool:
    """Whether these are dense tensors that no transform, jetfold's or PyTorch's, is following."""
    return (
        a.layout is b.layout is torch.strided
        and _torch.is_ordinary(a)
        and _torch.is_ordinary(b)
        and not _torch.is_tracing()
    )


def autocast(tensor: Tensor) -> Tensor:
    """An operand of a matrix product, as autocast would pass it on."""
    device = tensor.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensor
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def _write(route: Product | None, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    if not (all(type(x) in _PLAIN for x in (a, b, out)) and _can_plan(a, b)):
        return torch.matmul(a, b, out=out)
    # `torch.matmul` mishandles `out` for some products with a vector, and for some strides.
    is_safe = route is None and min(a.ndim, b.ndim) > 1 and out.is_contiguous()
    if is_safe or a.ndim == b.ndim == 2:
        return torch.matmul(a, b, out=out)
    is_recorded = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if is_recorded or not (a.dtype == b.dtype == out.dtype and a.device == out.device):
        return torch.matmul(a, b, out=out)  # for its error
    with _torch.no_autocast():
        result = (route or torch.matmul)(a, b)
    if out.shape == result.shape and not out.requires_grad:
        return out.copy_(result)
    return torch.mul(result, 1, out=out)  # PyTorch's rules, and warning, for resizing `out`


@lru_cache(maxsize=2048)
def _choose(shape_a: Sizes, strides_a: Sizes, shape_b: Sizes, strides_b: Sizes) -> Product | None:
    """The product for these layouts, or None if `torch.matmul` is as good, or has an error."""
    labelled = _label(shape_a, shape_b)
    if labelled is None:
        return None
    left, right, result = labelled
    a, b = Operand(left, shape_a, strides_a), Operand(right, shape_b, strides_b)
    steps = recipe(a, b, result, result)
    order = result
    if not _is_torchs_route(a, b, steps) and _should_turn(steps):
        order = _turned(a, b, result, steps.route)
        steps = recipe(a, b, result, order)
    route = steps.route

    planned = partial(contract, left=left, right=right, result=result, order=order)
    if _is_expanded(a) or _is_expanded(b):
        return planned

    (*_, m, n), k = route.product, route.first.shape[-1]
    is_heavy = prod(route.product) * k >= _MIN_MULTIPLIES
    is_large = is_heavy or prod(shape_a) + prod(shape_b) + prod(route.product) >= _MIN_ELEMENTS
    if route.kernel == "mm":
        beats_blas = is_heavy and onednn.suits(m, k, n, torch.float32, _CPU)
    else:
        beats_blas = is_large and k == 1
    if _is_torchs_route(a, b, steps) and not beats_blas:
        return None

    def broadcast(a: Tensor, b: Tensor) -> Tensor:
        matrix = a if (route.first.expand is None) == route.swap else b
        if is_large or (matrix.requires_grad and torch.is_grad_enabled()):
            return planned(a, b)
        return steps.run(a, b, stock_kernel)

    if route.first.expand or route.second.expand:
        return broadcast
    if not is_large:
        return partial(steps.run, kernel=stock_kernel)
    if route.first.copies or route.second.copies:
        # With the copy in autograd's sight, the backward pass reuses it.
        return partial(steps.run, kernel=planned_kernel)
    return planned


def _label(shape_a: Sizes, shape_b: Sizes) -> tuple[Sizes, Sizes, Sizes] | None:
    """The labels of both operands and the result, or None if the shapes do not match."""
    if not shape_a or not shape_b or shape_a[-1] != shape_b[-min(2, len(shape_b))]:
        return None
    batch_a, batch_b = shape_a[:-2], shape_b[:-2]
    rank = max(len(batch_a), len(batch_b))
    left, right = list(range(rank - len(batch_a), rank)), list(range(rank - len(batch_b), rank))
    for axis in range(-min(len(batch_a), len(batch_b)), 0):
        if batch_a[axis] != batch_b[axis]:
            if 1 not in (batch_a[axis], batch_b[axis]):
                return None
            # The broadcast axis gets a label of its own.
            (left if batch_a[axis] == 1 else right)[axis] += rank
    rows = (_ROWS,) if len(shape_a) > 1 else ()
    columns = (_COLUMNS,) if len(shape_b) > 1 else ()
    return (*left, *rows, _INNER), (*right, _INNER, *columns), (*range(rank), *rows, *columns)


def _should_turn(steps: Recipe) -> bool:
    """Whether to give up the result's own memory order, because BLAS prefers long output rows.

    Rows that do not fill a vector register are three times slower. Otherwise the loss is about a
    tenth, and worth avoiding only where the result is out of order in any case.
    """
    route = steps.route
    m, n = route.product[-2:]
    is_scattered = route.kernel == "bmm" and route.swap and steps.permutation is not None
    return n > 1 and m >= 64 and (n < 16 or (is_scattered and m >= 8 * n))


def _turned(a: Operand, b: Operand, result: Sizes, route: Route) -> Sizes:
    """The result's labels, with those of the kernel's first operand innermost."""
    second = a if route.swap else b
    return tuple(sorted(result, key=lambda label: label not in second.labels))


def _is_expanded(operand: Operand) -> bool:
    axes = zip(operand.shape, operand.strides, strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)


def _is_torchs_route(a: Operand, b: Operand, steps: Recipe) -> bool:
    """Whether `torch.matmul` runs the same kernel on the same views, with less overhead."""
    route = steps.route
    if len(a.shape) <= 2 and len(b.shape) <= 2:
        return True
    if route.first.copies or route.second.copies:
        return False
    if a.shape[:-2] == b.shape[:-2]:
        return route.kernel == "bmm" and _is_chain(a, -2) and _is_chain(b, -2)
    return len(b.shape) <= 2 and _is_chain(a, -1)


def _is_chain(operand: Operand, stop: int) -> bool:
    """`torch.matmul`'s test that the axes before `stop` fold. It counts axes of size 1 too."""
    shape, strides = operand.shape[:stop], operand.strides[:stop]
    return all(strides[i - 1] == strides[i] * shape[i] for i in range(1, len(shape)))
