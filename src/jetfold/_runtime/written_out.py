"""Under `jit`, the loops over points or steps that run as scalar C++."""

from collections.abc import Sequence

from torch import Tensor

from jetfold._autodiff.loops.body import Body
from jetfold._backends.scalars.expand import is_tiny
from jetfold._backends.scalars.kernel import Kernel, kernel_for
from jetfold._graph import (
    LEAF,
    Graph,
    Node,
    Nodes,
    ancestors,
    at_length,
    carry_over,
    leaf,
    rewrite,
    substitute,
)
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.loops import Run
from jetfold._schedule import tiling

_FEWEST_OPERATIONS = 24


def _one_step(graph: Graph) -> Kernel | None:
    return kernel_for(Body([], [], graph.inputs, [], graph.outputs))


def _results(kernel: Kernel, args: Sequence[Tensor]) -> list[Tensor]:
    return [stack[0] for stack in kernel(args)]


def whole(graph: Graph) -> Run | None:
    """A graph of tiny tensors that has no mapped axis."""
    kernel = None if any(x.batched for x in graph.inputs) else _one_step(graph)
    if kernel is None or not kernel.build():
        return None
    return lambda args, _: _results(kernel, args)


def over_points(outputs: Nodes) -> tuple[list[Node], list[Kernel]] | None:
    """A graph whose mapped work is all written out, with the kernels that must be built for it.

    Those need no tiles, since they keep nothing but their results. Where each point has only
    scalars, Inductor's own vectors run over the points already.
    """
    mapped = [x for x in ancestors(outputs) if x.batched]
    if sum(not x.op.view for x in mapped) < _FEWEST_OPERATIONS:
        return None
    if not any(at_length(x.size, 1) > 1 for x in mapped) or not all(map(is_tiny, mapped)):
        return None
    kernels: list[Kernel | None] = []

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op is not tiling.LOOP:
            return None
        graph, operands = _with_shared_work(node.params["body"].run.graph, args)
        kernels.append(kernel := _one_step(graph))
        run = lambda *tensors, sizes: kernel and _results(kernel, tensors)
        return tiling.LOOP(*operands, body=tiling.Tiles(run, list(node.parts)))

    cut = rewrite(tiling.cut(outputs, lambda body: body), rule)
    return None if None in kernels else (cut, list(filter(None, kernels)))


def _with_shared_work(body: Graph, args: Nodes) -> tuple[Graph, list[Node]]:
    """A tile's graph and operands, where it computes the tiny values that all points share.

    A seed's zeros and a table's indices are then known while it is written out.
    """
    pairs = list(zip(body.inputs, args, strict=True))
    shared = {x: arg for x, arg in pairs if not x.batched}
    outside: set[Node] = set()
    for node in ancestors(shared.values()):
        moves = node.op.elementwise or node.op.linear or not node.args
        if (
            node.op is LEAF
            or not moves
            or not all(is_tiny(x) and not x.batched for x in (node, *node.args))
        ):
            outside.add(node)
    read = [x for x in ancestors(shared.values(), outside) if x in outside]
    leaves = {x: leaf(x.type) for x in read}
    inside = dict(zip(shared, carry_over(list(shared.values()), dict(leaves)), strict=True))
    mapped = {x: arg for x, arg in pairs if x.batched}
    graph = Graph([*mapped, *leaves.values()], substitute(body.outputs, inside))
    return graph, [*mapped.values(), *read]


def step_kernel(body: Body) -> Kernel | None:
    def written_out() -> Kernel | None:
        return kernel_for(body.with_graph(body.inputs, drop_markers(body.outputs)))

    return body.derived("kernel", written_out)


def over_steps(body: Body, length: int, reverse: bool) -> Run | None:
    kernel = step_kernel(body)
    if kernel is None or not kernel.build():
        return None

    def run(args: Sequence[Tensor], size: int | None) -> list[Tensor]:
        return kernel(args, length, reverse)

    return run
