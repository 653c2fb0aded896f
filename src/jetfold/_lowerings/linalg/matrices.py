"""What the rules of linear algebra share: parts of matrices, and the family of their kernels."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from jetfold import _primitives as p
from jetfold._graph import Node, Nodes, Primitive, Shape, Type, axis_rules, typical
from jetfold._lowerings.registry import Kernel


def adjoint(x: Node) -> Node:
    return p.swap(p.conj(x))


def real(x: Node) -> Node:
    return p.convert(x, x.dtype.to_real())


def hermitian_part(x: Node) -> Node:
    return (x + adjoint(x)) * 0.5


def _indices(x: Node) -> tuple[Node, Node]:
    return p.unsqueeze(p.iota(x.shape[-2], x.device), 1), p.iota(x.shape[-1], x.device)


def on_diagonal(x: Node) -> Node:
    """A mask with the shape of one matrix."""
    return p.eq(*_indices(x))


def identity_like(x: Node) -> Node:
    """One matrix, which need not be square, with ones on its diagonal."""
    return p.like(on_diagonal(x), x)


def triangle(x: Node, upper: bool, strict: bool = False) -> Node:
    """One triangle among zeros; if `strict`, without the diagonal."""
    row, column = _indices(x)
    low, high = (row, column) if upper else (column, row)
    return p.where(low < high if strict else low <= high, x, 0)


def unit_lower(x: Node) -> Node:
    return triangle(x, upper=False, strict=True) + identity_like(x)


def split(x: Node, axis: int, count: int) -> tuple[Node, Node]:
    """The first `count` rows or columns, and the others."""
    return p.narrow(x, axis, 0, count), p.narrow(x, axis, count, x.shape[axis] - count)


def column_products(a: Node, b: Node) -> Node:
    """The diagonal of aᴴ b."""
    return p.sum_(p.conj(a) * b, -2)


def summed_outer(a: Node, b: Node, shape: Shape) -> Node:
    """a bᴴ, summed down to `shape` with no matrix for each of the samples that share it."""
    batch = range(len(shape) - 2)
    out: list[Hashable] = [*(axis for axis in batch if shape[axis] != 1), "i", "j"]
    return p.reshape(p.contract(a, [*batch, "i", "k"], p.conj(b), [*batch, "j", "k"], out), shape)


def batch_shape(*matrices: Node) -> Shape:
    return p.broadcast_shapes(*(x.shape[:-2] for x in matrices))


def last_type(*args: Node, **_: object) -> Type:
    """The type of the last argument, with its leading axes broadcast against the first's."""
    return args[-1].type.with_shape(batch_shape(args[0], args[-1]) + args[-1].shape[-2:])


def _batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Node:
    aligned = [x if m else p.unsqueeze(x, 0) for x, m in zip(args, mapped, strict=True)]
    return node.op(*aligned, **node.params)


def cubic(factor: float) -> Callable[[Node], int]:
    """The cost of `factor` n³ operations for each matrix of the first argument."""
    return lambda node: (
        node.args[0].size * math.ceil(factor * min(map(typical, node.args[0].shape[-2:])))
    )


def matrix_primitive(
    name: str, infer: Callable[..., Type | list[Type]], kernel: Kernel, **rules: Any
) -> Primitive:
    """A primitive whose arguments have equally many leading axes, which its kernel broadcasts."""
    return Primitive(
        name, infer, kernel, **{"batch": _batch, "axes": axis_rules.leading(2), **rules}
    )


def by_columns(solver: Callable[..., Tensor], factors: Sequence[Tensor], b: Tensor) -> Tensor:
    """In a kernel: `solver(*factors, b)`, with the right-hand sides that share a matrix as columns.

    The solver gets at most one leading axis. PyTorch's `lu_solve` steps from matrix to matrix by
    the last leading axis's stride, which is arbitrary if that axis has size 1.
    """
    batch = factors[0].shape[:-2]
    if len(batch) < 2 and batch == b.shape[:-2]:
        return solver(*factors, b)
    shared = [axis for axis, size in enumerate(batch) if size == 1]
    kept = [size for size in batch if size != 1]
    # LAPACK reads columns, so in this order a stack of vectors needs no transposing copy.
    places = list(range(len(kept), len(batch)))
    stacked = b.mT.movedim(shared, places)
    inner = stacked.shape[len(kept) :]
    flat = [math.prod(kept)] if kept else []
    columns = stacked.expand(*kept, *inner).reshape(*flat, math.prod(inner[:-1]), inner[-1]).mT
    x = solver(*(f.reshape(*flat, *f.shape[len(batch) :]) for f in factors), columns)
    return x.mT.reshape(*kept, *inner).movedim(places, shared).mT


def solve_flops(factor: int) -> Callable[[Node], int]:
    return lambda node: factor * node.size * node.shape[-2]


def is_vector(a: Node | Tensor, b: Node | Tensor) -> bool:
    """Whether `solve` and `lstsq` read their right-hand side as vectors."""
    return b.ndim == 1 or b.shape == a.shape[:-1]
