"""One point's graph as scalar statements.

Each node becomes an array of variables' numbers, in which the mapped axis has the length 1. An
operation that only moves entries runs its own kernel on those numbers, and so costs no statement.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from jetfold import _primitives as p
from jetfold._backends.scalars import matrices
from jetfold._backends.scalars.statements import TYPES, ZERO, Declined, Statements
from jetfold._graph import PART, Node, Nodes, Primitive, Shape, Size, Type, ancestors, at_length

Entries = NDArray[np.int64]

_MOST_ENTRIES, _LONGEST_AXIS = 1024, 40
"""Of any value at one point. A longer axis is worth vectorising along."""
_LARGEST_MATRIX = 6
"""The longest axis of a matrix to factorise, or of a weight. A library is faster beyond it."""

_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log
log10 log1p log2 sin sinh sqrt tan tanh trunc"""
FORMULAS = {
    **{name: f"{name}_({{}})" for name in _UNARY.split()},
    "atan2": "atan2_({}, {})",
    "hypot": "hypot_({}, {})",
    "length": "sqrt_({})",
    "rsqrt": "1 / sqrt_({})",
    "inverse": "choose(truth({0} == 0), {0}, 1 / {0})",
    "sigmoid": "1 / (1 + exp_(-{}))",
    "silu": "{0} / (1 + exp_(-{0}))",
    "sign": "sign_({})",
    "relu": "maximum_({0}, decltype({0}){{}})",
    "gate": "choose(truth({1} <= 0), decltype({0}){{}}, {0})",
    **dict.fromkeys(("maximum", "clamp_min"), "maximum_({}, {})"),
    **dict.fromkeys(("minimum", "clamp_max"), "minimum_({}, {})"),
}
"""By a primitive's name, its expression for real numbers. `prelude.cpp` has the functions."""
_RELATIONS = {p.EQ: "==", p.NE: "!=", p.LT: "<", p.LE: "<=", p.GT: ">", p.GE: ">="}
_LOGIC = {p.AND: "{} & {}", p.OR: "{} | {}", p.NOT: "negated({})"}
_MOVES = {"reshape", "permute", "broadcast", "slice", "concat", "flip", "diagonal"}
_PADDINGS = {"embed", "diagonal_matrix", "triangle"}
_REDUCTIONS = {
    "amax": "maximum_({}, {})",
    "amin": "minimum_({}, {})",
    "any": "{} | {}",
    "all": "{} & {}",
}


def at_one_point(shape: Shape) -> Shape:
    return tuple(at_length(size, 1) for size in shape)


def is_tiny(node: Node) -> bool:
    return all(map(_is_tiny, node.parts or [node.type]))


def _is_tiny(type: Type) -> bool:
    if any(
        isinstance(size, Size) and not all(x.mapped for x in size.symbols) for size in type.shape
    ):
        return False
    shape = at_one_point(type.shape)
    small = math.prod(shape) <= _MOST_ENTRIES and max(shape, default=0) <= _LONGEST_AXIS
    return small and type.dtype in TYPES and type.device == p.CPU


def expand(code: Statements, outputs: Nodes, given: dict[Node, Entries]) -> list[Entries]:
    """The outputs' variables, given those of the leaves."""
    nodes, found = ancestors(outputs), dict(given)
    for node in nodes:
        weights = [x for x in node.args if node.op is p.CONTRACT and x in given and not x.batched]
        if not is_tiny(node) or any(
            max(x.shape, default=1) > _LARGEST_MATRIX and x.ndim > 1 for x in weights
        ):
            raise Declined
    parts: dict[Node, list[Entries]] = {}
    for node in nodes:
        if node.op is PART:
            found[node] = parts[node.args[0]][node.params["index"]]
        elif node.op.name in _MATRIX_RULES:
            parts[node] = _for_each_matrix(code, node, [found[x] for x in node.args])
            found[node] = parts[node][0]
        elif node not in found:
            entries = np.asarray(_entries(code, node, [found[x] for x in node.args]), np.int64)
            found[node] = entries.reshape(at_one_point(node.shape))
    return [found[node] for node in outputs]


def _each(function: Callable[..., int], *args: Entries) -> Entries:
    columns = [x.ravel().tolist() for x in np.broadcast_arrays(*args)]
    shape = np.broadcast_shapes(*(x.shape for x in args))
    return np.array(list(map(function, *columns)), np.int64).reshape(shape)


def _reduced(function: Callable[[int, int], int], x: Entries, axes: Sequence[int]) -> list[int]:
    if not x.size:
        raise Declined
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[i] for i in axes), -1)
    return [functools.reduce(function, column) for column in rows.T.tolist()]


def _entries(code: Statements, node: Node, args: list[Entries]) -> Entries | list[int]:
    op, name, dtype = node.op, node.op.name, node.dtype
    if op.elementwise:
        return _each(_formula(code, node), *args)
    if op is p.CONTRACT:
        return _contracted(code, node, args)
    if op is p.SUM:
        return _reduced(functools.partial(code.add, dtype), args[0], node.params["dim"])
    if name in _REDUCTIONS and node.args[0].dtype is dtype and node.inexact == (name[1] == "m"):
        combine = functools.partial(code.call, dtype, _REDUCTIONS[name])
        return _reduced(combine, args[0], node.params["dim"])
    if op is p.SCALAR:
        return [code.constant(dtype, node.params["value"])]
    if op is p.BASIS and not node.batched:
        return np.eye(node.shape[0], dtype=np.int64) * code.constant(dtype, 1)
    if op.kernel is None or op is p.SIZE:
        raise Declined
    params = {key: _one_point(value) for key, value in node.params.items()}
    if not args and op.fusible and not node.batched:
        return [code.constant(dtype, x) for x in op.kernel(**params).flatten().tolist()]
    tensors = [torch.from_numpy(np.array(x)) for x in args]
    if op in (p.TAKE, p.GATHER) and all(x in code.values for x in args[1].ravel().tolist()):
        tensors[1] = torch.from_numpy(_each(lambda x: int(code.values[x].real), args[1]))
        if not ((tensors[1] >= 0) & (tensors[1] < args[0].shape[node.params["axis"]])).all():
            raise Declined
    elif name in _PADDINGS and p.value_of(node.args[0]) is None:
        # Padding that the user wrote multiplies a NaN as any zero does. A seed's padding does not.
        padded = op.kernel(tensors[0] + 1, **params).numpy()
        return np.where(padded, padded - 1, code.constant(dtype, 0))
    elif name not in _MOVES | _PADDINGS:
        raise Declined
    moved: Entries = op.kernel(*tensors, **params).numpy()
    return moved


def _one_point(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_one_point, value))
    return at_length(value, 1) if isinstance(value, Size) else value


def _formula(code: Statements, node: Node) -> Callable[..., int]:
    op, dtype, given = node.op, node.dtype, node.args[-1].dtype
    exact: dict[Primitive, Callable[..., int]] = {
        p.ADD: code.add,
        p.SUB: code.sub,
        p.MUL: code.mul,
        p.NEG: code.neg,
        p.WHERE: code.where,
    }
    if op in exact:
        return functools.partial(exact[op], dtype)
    if op in _RELATIONS and given is not torch.bool:
        return functools.partial(code.compare, given, _RELATIONS[op])
    if op in _LOGIC and dtype is torch.bool:
        return functools.partial(code.call, dtype, _LOGIC[op])
    if op is p.CONVERT:
        return functools.partial(_converted, code, given, dtype)
    if not node.inexact or node.params or any(x.dtype is not dtype for x in node.args):
        raise Declined
    if op is p.DIV:
        return functools.partial(code.div, dtype)
    if op is p.POW:
        return functools.partial(_power, code, dtype)
    if op.name not in FORMULAS:
        raise Declined
    return functools.partial(code.call, dtype, FORMULAS[op.name])


def _converted(code: Statements, old: torch.dtype, new: torch.dtype, x: int) -> int:
    if x == ZERO:
        return x
    if new is torch.bool:
        return code.compare(old, "!=", x, ZERO)
    if old is torch.bool:
        return code.where(new, x, code.constant(new, 1), code.constant(new, 0))
    return code.new(new, f"cast<{TYPES[new]}>({{}})", x)


def _power(code: Statements, dtype: torch.dtype, x: int, exponent: int) -> int:
    """The exponents that PyTorch also takes as products and roots, and a few more whole ones."""
    power = code.values.get(exponent)
    if power in (0.5, -0.5):
        result = code.call(dtype, FORMULAS["sqrt"], x)
    elif power in (-2, -1, 1, 2, 3, 4, 5, 6):
        factors = [code.typed(dtype, x)] * int(abs(power))
        result = functools.reduce(functools.partial(code.mul, dtype), factors)
    else:
        return code.call(dtype, "pow_({}, {})", x, exponent)
    return result if power.real > 0 else code.call(dtype, "1 / {}", result)


def _contracted(code: Statements, node: Node, args: list[Entries]) -> list[int]:
    *sides, result = node.params["labels"]
    labels = list(dict.fromkeys([*result, *sides[0], *sides[1]]))

    def aligned(x: Entries, own: Sequence[int]) -> Entries:
        ordered = x.transpose([own.index(label) for label in labels if label in own])
        return np.expand_dims(ordered, [i for i, label in enumerate(labels) if label not in own])

    factors = list(map(aligned, args, sides))
    if math.prod(np.broadcast_shapes(*(x.shape for x in factors))) > 16 * _MOST_ENTRIES:
        raise Declined
    products = _each(functools.partial(code.mul, node.dtype), *factors)
    summed = range(len(result), len(labels))
    return _reduced(functools.partial(code.add, node.dtype), products, summed)


Parts = Sequence[int | list[int] | matrices.Matrix]


def _lu_factor(code: Statements, node: Node, a: matrices.Matrix) -> Parts:
    if not node.params["pivot"]:
        raise Declined
    factors = matrices.factor(code, node.dtype, a)
    return [*factors, matrices.status(code, node.dtype, factors.packed)]


def _det(code: Statements, node: Node, a: matrices.Matrix) -> Parts:
    diagonal = matrices.signed_diagonal(code, node.dtype, matrices.factor(code, node.dtype, a))
    return [functools.reduce(functools.partial(code.mul, node.dtype), diagonal)]


def _slogdet(code: Statements, node: Node, factors: matrices.Factors) -> Parts:
    dtype = node.dtype
    diagonal = matrices.signed_diagonal(code, dtype, factors)
    signs = [code.call(dtype, FORMULAS["sign"], x) for x in diagonal]
    logarithms = [code.call(dtype, "log_(abs_({}))", x) for x in diagonal]
    sign = functools.reduce(functools.partial(code.mul, dtype), signs)
    return [sign, functools.reduce(functools.partial(code.add, dtype), logarithms)]


def _inverse(code: Statements, node: Node, factors: matrices.Factors) -> Parts:
    identity = np.eye(len(factors.pivots), dtype=np.int64)
    ones = np.where(identity, code.constant(node.dtype, 1), code.constant(node.dtype, 0))
    return [matrices.solve(code, node.dtype, factors, ones.tolist(), adjoint=False)]


def _solve(code: Statements, node: Node, factors: matrices.Factors, b: matrices.Matrix) -> Parts:
    return [matrices.solve(code, node.dtype, factors, b, node.params["adjoint"])]


_MATRIX_RULES: dict[str, Callable[..., Parts]] = {
    "lu_factor": _lu_factor,
    "det": _det,
    "slogdet": _slogdet,
    "matrix_inverse": _inverse,
    "solve": _solve,
}
"""Those with several arguments take a matrix, its packed factors and its pivots first."""


def _for_each_matrix(code: Statements, node: Node, args: list[Entries]) -> list[Entries]:
    rows, columns = args[0].shape[-2:]
    if not 0 < rows == columns <= _LARGEST_MATRIX or not all(x.size for x in args):
        raise Declined
    ranks = [2, 2, 1, 2][: len(args)]
    batch = np.broadcast_shapes(*(x.shape[:-rank] for x, rank in zip(args, ranks, strict=True)))
    args = [
        np.broadcast_to(x, batch + x.shape[-rank:]) for x, rank in zip(args, ranks, strict=True)
    ]
    results = []
    for index in np.ndindex(batch):
        a, *rest = (x[index].tolist() for x in args)
        given = [matrices.Factors(*rest[:2]), *rest[2:]] if rest else [a]
        results.append(_MATRIX_RULES[node.op.name](code, node, *given))
    types = node.parts or [node.type]
    return [
        np.array(own, np.int64).reshape(at_one_point(type.shape))
        for own, type in zip(zip(*results, strict=True), types, strict=True)
    ]
