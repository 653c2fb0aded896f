"""One program for a tape whose sizes keep changing.

The tape is built again with symbols for the sizes that have changed. That may show relations
between them, and then it is built once more with fewer. It may also take a symbol as an `int`, as a
lowering that loops over a size does. Such a size stays a number, with a program for each value.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence

from jetfold import _primitives as p
from jetfold._autodiff.staged import JACOBIAN, PULL
from jetfold._errors import user_line
from jetfold._graph import Graph, Node, SizePattern, Symbol, ancestors, resize, rewrite, symbols_in
from jetfold._planner.search import plan
from jetfold._runtime.executable import Compiler
from jetfold._runtime.program import Program, assumable, compile_graph
from jetfold._tracing.tape import Job, Sizes, build

Constants = tuple[float | None, ...]
"""A tape's Python numbers, with `None` for each that its program takes as an input."""

_WRITTEN_MARGIN = 1.3
"""A Jacobian as written serves all sizes if it costs at most this many times the best plan."""
_WRITTEN_REACH = 8
"""That verdict is taken to hold up to this many times the sizes that costs assume."""

_log = logging.getLogger("jetfold.plan")


@contextlib.contextmanager
def planning(cause: str) -> Iterator[None]:
    """Log that a program is planned."""
    start = time.perf_counter()
    yield
    if _log.isEnabledFor(logging.INFO):
        seconds = time.perf_counter() - start
        _log.info("%s: planned a program in %.3f s (%s)", user_line(), seconds, cause)


class General:
    """A program for all the sizes that fit a pattern."""

    def __init__(self, pattern: SizePattern, staged: Graph, program: Program) -> None:
        self.pattern, self.program = pattern, program

        @functools.lru_cache(4)
        def at(sizes: Sizes, cause: str) -> Program:
            with planning(cause):
                return compile_graph(resize(staged, sizes), (), program.compiler)

        self.at = at
        """`at(sizes, cause)` is the program for just those values of the symbols."""


def generalise(
    job: Job,
    constants: Constants,
    calls: Sequence[Sizes],
    taken: set[int],
    compiler: Compiler | None,
) -> General | None:
    """A program for the sizes that differ among `calls`, of which the job's are the last.

    `taken` holds the places of the sizes that must stay numbers, and gains those that turn out to.
    """
    while True:
        alike = [call for call in calls if all(call[i] == calls[-1][i] for i in taken)]
        pattern, staged = _built(SizePattern.covering(alike), job, constants)
        if staged is not None and not pattern.taken:
            program = _planned(pattern, staged, job, constants, compiler)
            if program is not None and not pattern.taken:
                return General(pattern, staged, program)
        if taken.issuperset(pattern.taken):
            return None
        taken.update(pattern.taken)


def _given(nodes: Sequence[Node]) -> list[Symbol]:
    return [symbol for x in nodes for symbol in symbols_in(x.shape) if not symbol.mapped]


def _take(symbols: Sequence[Symbol]) -> None:
    for symbol in symbols:
        int(symbol.size)


def _built(
    pattern: SizePattern, job: Job, constants: Constants
) -> tuple[SizePattern, Graph | None]:
    """The staged graph, with no equalities left among the guards of its symbols."""
    while pattern.symbols:
        staged = None
        try:
            staged = build(job.tape.resized(pattern.sizes), constants, size=job.size)
        except Exception as error:  # with numbers it builds, or else raises the true error
            _log.debug("could not build a graph with symbolic sizes: %r", error)
        if (solved := pattern.solved()) is None:
            # An integer that shapes nothing, such as an index, may be what lets the planner save.
            return pattern, staged if staged and _given(ancestors(staged.outputs)) else None
        if pattern.taken and not pattern.has_relations:
            break
        pattern = solved
    return pattern, None


def _planned(
    pattern: SizePattern, staged: Graph, job: Job, constants: Constants, compiler: Compiler | None
) -> Program | None:
    """The planner lists a Jacobian's entries, and so would take their number.

    The nesting as written needs no such list. For a gradient nothing is better, and for another
    Jacobian we ask the planner, at this call's sizes, how much a plan for each size would save.
    """
    changing = [x for x in ancestors(staged.outputs) if x.op is JACOBIAN and _given(x.args)]
    if not all(map(_is_gradient, changing)):
        exact = build(job.tape, constants, size=job.size)
        costs = {x.name: x.cost for x in plan(exact, assumable(exact, job.tensors)).candidates}
        if costs.get("as written", float("inf")) > _WRITTEN_MARGIN * min(costs.values()):
            _take(_given([arg for x in changing for arg in x.args]))
            return None
        pattern.limit(_WRITTEN_REACH)

    def as_written(node: Node, args: list[Node]) -> Node | None:
        if node not in changing:
            return None
        count = node.params["count"]
        if _is_gradient(node):
            return PULL(*args, p.full(1, args[0].type), count=1)
        return JACOBIAN(*map(p.AS_WRITTEN, args[:count]), *args[count:], **node.params)

    try:
        graph = Graph(staged.inputs, rewrite(staged.outputs, as_written))
        program = compile_graph(graph, job.tensors, compiler)
    except Exception as error:  # as in `_built`
        _log.debug("could not plan with symbolic sizes: %r", error)
        _take(() if pattern.taken else pattern.symbols)
        return None
    _take(_given([staged.inputs[i] for i in program.assumed]))
    return program


def _is_gradient(jacobian: Node) -> bool:
    params, y = jacobian.params, jacobian.args[0]
    return not params["forward"] and params["count"] == 1 and not y.shape and y.inexact
