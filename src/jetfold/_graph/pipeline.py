"""The passes from a traced graph to one that can be run, and the driver that runs each of them.

They do not all run at once. The planner runs its own for every candidate, a backward pass joins
at `drop_markers`, and the last ones wait for a call's sizes and strides. So a pass is a function
that `graph_pass` hands to the driver, wherever it is called.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Concatenate, NamedTuple, ParamSpec

from jetfold._graph.node import Node
from jetfold._graph.primitive import Nodes, Primitive
from jetfold._graph.show import show
from jetfold._graph.verify import InvalidGraph, verify

PASSES = {
    "map_rows": "turn derivatives of a whole batch into those of one point, under a `vmap`",
    "expand_all": "carry out each transform, by the method that the planner gave it",
    "drop_variables": "merge what only the variables kept apart",
    "use_particles": "carry only a particle's own tangents, and multiply repeated rows once",
    "reassociate": "regroup products, so that per-sample gradients stay factored",
    "sink_into_loops": "move the work after a mapped axis into its loop",
    "drop_markers": "forget `detach` and its kin, once no derivative is left to take",
    "call_loops": "have each loop over steps compute only the results that are read",
    "cut": "turn each mapped axis that is too long for one tile into a loop",
    "call_pieces": "set apart the work between loops, so that it can be compiled",
    "stack_products": "multiply the vectors that meet one weight together",
    "delay_joins": "work on the parts of a join of gathered values, so that it is never written",
    "fuse_pairs": "join the pairs of nodes that one kernel computes",
}
"""Each pass's name and job, in their order. What one removes, no later one may hold."""

verifying = False
"""The tests turn this on. It takes time, and finds only faults of the compiler."""

Options = ParamSpec("Options")
Pass = Callable[Concatenate[Nodes, Options], list[Node]]


class Step(NamedTuple):
    """One run of a pass."""

    name: str
    before: tuple[Node, ...]
    after: tuple[Node, ...]


_removes: dict[str, Collection[Primitive]] = {}
_log: contextvars.ContextVar[list[Step] | None] = contextvars.ContextVar("steps", default=None)


def graph_pass(removes: Collection[Primitive] = ()) -> Callable[[Pass[Options]], Pass[Options]]:
    """Marks a function from a graph's outputs to equal ones, which `PASSES` lists by its name."""

    def register(function: Pass[Options]) -> Pass[Options]:
        name = function.__name__
        if name not in PASSES:
            raise LookupError(f"{name} needs a place among the passes")
        _removes[name] = removes

        @functools.wraps(function)
        def run(outputs: Nodes, /, *args: Options.args, **kwargs: Options.kwargs) -> list[Node]:
            results = function(outputs, *args, **kwargs)
            if verifying:
                _verify(Step(name, tuple(outputs), tuple(results)))
            if (log := _log.get()) is not None:
                log.append(Step(name, tuple(outputs), tuple(results)))
            return results

        return run

    return register


def _verify(step: Step) -> None:
    names = list(PASSES)
    removed = {op for name in names[: names.index(step.name) + 1] for op in _removes.get(name, ())}
    try:
        verify(step.before, step.after, removed)
    except InvalidGraph as error:
        raise InvalidGraph(f"after {step.name}, {error}") from None


@contextlib.contextmanager
def recording() -> Iterator[list[Step]]:
    """Collects the passes that this thread runs."""
    log: list[Step] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


def stages(traced: Nodes, log: Sequence[Step], *results: Nodes) -> list[tuple[str, str]]:
    """The name and the printed graph of each step that led to some results, after the trace's.

    The planner's other candidates are left out.
    """
    wanted, steps = set(map(tuple, results)), []
    for step in reversed(log):
        if step.after in wanted and step not in steps:
            wanted.add(step.before)
            steps.append(step)
    printed = [
        (name, "(no change)" if after == before else show(after))
        for name, before, after in reversed(steps)
    ]
    return [("trace", show(traced)), *printed]
