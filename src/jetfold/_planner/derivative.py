"""A Jacobian or Hessian that the planner may compute in several ways, and each of those ways."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.reverse import pull
from jetfold._graph import Node, Nodes, Primitive, between
from jetfold._planner.methods.adjoint import hessian_by_adjoints
from jetfold._planner.methods.taylor import Jets, Stacked, Unrolled, seeds_for
from jetfold._planner.uses.combinations import Basis, as_matrix, at_pivots
from jetfold._planner.uses.terms import Terms, block_terms

HESSIAN = Primitive("hessian", lambda *_, count, types: list(types), None)
"""A Jacobian of a Jacobian by the same variables: a block for each output and pair of them."""


class Method(NamedTuple):
    name: Literal["forward", "reverse", "taylor", "adjoint"]
    unrolled: bool
    directions: Basis
    """Over the variables' entries, or for "reverse" over the outputs' entries."""
    second: Basis
    """For "taylor", over pairs of entries (i · n + j, i <= j); for "adjoint", over the outputs'."""


def split(node: Node, args: Nodes) -> tuple[Nodes, Nodes]:
    """The outputs and the variables."""
    return args[: node.params["count"]], args[node.params["count"] :]


def is_free(node: Node) -> bool:
    """Whether nothing between a derivative's variables and outputs could show its mode."""
    outputs, variables = split(node, node.args)
    return (
        all(x.size for x in node.args)
        and not any(x.op.barrier for x in between(variables, outputs) if x.inexact)
        and all(x.inexact and not x.dtype.is_complex for x in node.args)
    )


def entries(node: Node) -> dict[Node, Callable[[], Terms]]:
    """The terms of each block of a derivative."""
    outputs, variables = split(node, node.args)
    axes = [_placed(outputs), *[_placed(variables)] * (2 if node.op is HESSIAN else 1)]
    return {
        part: functools.partial(
            block_terms, [x.shape for x, _ in block], [offset for _, offset in block]
        )
        for part, block in zip(node.unpack(), itertools.product(*axes), strict=True)
    }


def _placed(nodes: Nodes) -> list[tuple[Node, int]]:
    return list(zip(nodes, itertools.accumulate((x.size for x in nodes), initial=0), strict=False))


def expand(node: Node, args: Nodes, method: Method) -> list[Node]:
    outputs, variables = split(node, args)
    build = {"forward": _forward, "reverse": _reverse, "taylor": _taylor, "adjoint": _adjoint}
    order = 2 if node.op is HESSIAN else 1
    blocks = []
    for whole in build[method.name](outputs, variables, method):
        for chosen in itertools.product(_placed(variables), repeat=order):
            block = whole
            for axis, (x, offset) in enumerate(chosen, -order):
                block = p.narrow(block, axis, offset, x.size)
            blocks.append(block)
    pairs = zip(blocks, node.parts, strict=True)
    return [p.convert(p.reshape(block, t.shape), t.dtype, t.device) for block, t in pairs]


def _size(nodes: Nodes) -> int:
    return sum(x.size for x in nodes)


def _jets(outputs: Nodes, variables: Nodes, method: Method, pairs: Any = ()) -> Jets:
    lanes = (Unrolled if method.unrolled else Stacked)(len(method.directions), pairs)
    return Jets(variables, outputs, seeds_for(variables, method.directions), lanes)


def _singly(basis: Basis) -> list[list[int]]:
    return [[pivot] for pivot in basis]


def _forward(outputs: Nodes, variables: Nodes, method: Method) -> list[Node]:
    jets, count = _jets(outputs, variables, method), len(method.directions)
    stacks = [p.move(jets.lanes.stacked(jets.first_of(y), count, y), 0, -1) for y in outputs]
    return [at_pivots(stack, -1, _singly(method.directions), _size(variables)) for stack in stacks]


def _for_each_output(outputs: Nodes, basis: Basis, f: Any, tail: tuple[int, ...]) -> list[Node]:
    """Stack `f(output, cotangent)` over the combinations of each output's entries."""
    results = []
    for y, offset in _placed(outputs):
        own = {
            pivot - offset: {entry - offset: weight for entry, weight in row.items()}
            for pivot, row in basis.items()
            if offset <= pivot < offset + y.size
        }
        seeds = p.reshape(as_matrix(own, y.size, y.type), (len(own), *y.shape))
        if not own:
            results.append(p.zeros(y.type.with_shape(y.shape + tail)))
            continue
        if len(own) == 1:
            stack = p.unsqueeze(f(y, p.select(seeds, 0, 0)), 0)
        else:
            stack = vmapped(lambda cotangent, y=y: f(y, cotangent), [seeds], [True], len(own))
        results.append(p.reshape(at_pivots(stack, 0, _singly(own), y.size), y.shape + tail))
    return results


def _reverse(outputs: Nodes, variables: Nodes, method: Method) -> list[Node]:
    def gradient(y: Node, cotangent: Node) -> Node:
        pairs = zip(pull([y], [cotangent], variables), variables, strict=True)
        flat = [p.reshape(p.or_zeros(g, x.type), (x.size,)) for g, x in pairs]
        widest = max(flat, key=lambda x: x.dtype.itemsize)
        return p.concat([p.like(x, widest) for x in flat])

    return _for_each_output(outputs, method.directions, gradient, (_size(variables),))


def _taylor(outputs: Nodes, variables: Nodes, method: Method) -> list[Node]:
    size, lane = _size(variables), {entry: i for i, entry in enumerate(method.directions)}
    pairs = [
        {(lane[entry // size], lane[entry % size]): weight for entry, weight in row.items()}
        for row in method.second.values()
    ]
    jets, pivots = (
        _jets(outputs, variables, method, pairs),
        [divmod(k, size) for k in method.second],
    )
    results = []
    for y in outputs:
        values = p.move(jets.lanes.stacked(jets.second_of(y), len(pairs), y), 0, -1)
        if size > 4 and all(i == j for i, j in pivots):
            results.append(p.DIAGONAL_MATRIX(at_pivots(values, -1, [[i] for i, _ in pivots], size)))
        elif size <= 4:  # row by row, so that a later index finds its entry
            rows = [
                [[j for j in range(size) if {i, j} == set(pivot)] for pivot in pivots]
                for i in range(size)
            ]
            results.append(p.stack([at_pivots(values, -1, row, size) for row in rows], -2))
        else:
            places = [[i * size + j, j * size + i] for i, j in pivots]
            results.append(
                p.reshape(at_pivots(values, -1, places, size**2), (*y.shape, size, size))
            )
    return results


def _adjoint(outputs: Nodes, variables: Nodes, method: Method) -> list[Node]:
    jets, size, places = (
        _jets(outputs, variables, method),
        _size(variables),
        _singly(method.directions),
    )

    def hessian(y: Node, cotangent: Node) -> Node:
        small = hessian_by_adjoints(jets, y, cotangent)
        return at_pivots(at_pivots(small, 0, places, size), 1, places, size)

    return _for_each_output(outputs, method.second, hessian, (size, size))
