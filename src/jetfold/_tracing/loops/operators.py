"""PyTorch's `cond`, `while_loop` and `scan`.

Where Python can know which way they go, they are Python's own `if`, `while` and `for`, and a long
loop is rolled as any other is. Otherwise their functions are recorded once, as regions.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import BatchedValueError, UnsupportedError, unsupported
from jetfold._tracing import tape
from jetfold._tracing.aliasing.captured import Fence
from jetfold._tracing.loops.branches import EXCUSED, Captured, Masked, Until
from jetfold._tracing.loops.regions import Region, untiled
from jetfold._tracing.placeholder import placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.trace import Trace

Function = Callable[..., Any]
"""A user's, from tensors to a pytree."""


class _Start(NamedTuple):
    """How long a trace's lists were when a region began."""

    entries: int
    values: int
    checks: int


@contextlib.contextmanager
def _region(trace: Trace, what: str, draws: bool) -> Iterator[_Start]:
    start = _Start(len(trace.entries), len(trace.flags), len(trace.checks))
    outer = trace.outside.fence
    trace.outside.fence = Fence(what, start.values, draws and (outer is None or outer.draws))
    try:
        yield start
    except BaseException:
        del trace.checks[start.checks :]
        raise
    finally:
        trace.outside.fence = outer


def _standing_for(trace: Trace, x: Tensor, flags: int) -> Tensor:
    """A region's own argument, by which it may differentiate."""
    value, meta = trace.value_of(x), trace.ref(x).meta
    if not (meta.dtype.is_floating_point or meta.dtype.is_complex):
        flags &= ~(trace.reverse | trace.forward)
    value = trace.record(tape.ALIAS, (value,), trace.flags[value] | flags)
    return with_subclass(placeholder(Ref(trace, value, meta)), subclass_of(x))


def _cut_out(
    trace: Trace, start: _Start, arguments: Sequence[int], outputs: Sequence[int], mapping: int
) -> tuple[Captured, list[int]]:
    """What has been recorded since `start`, and the values that it reads besides its arguments.

    `mapping` has the bits of the `vmap`s by whose samples it runs or not.
    """
    first, needed, inside = len(trace.flags), set(outputs), []
    for step, operands in reversed(trace.entries[start.entries :]):
        first -= step.count
        results = range(first, first + step.count)
        wanted = isinstance(step, tape.Retroactive) or not needed.isdisjoint(results)
        if wanted and not isinstance(step, tape.Input | tape.Number):
            inside.append((step, operands, results))
            needed.difference_update(results)
            needed.update(operands)
    captured = sorted(needed.difference(arguments))
    numbers = {value: i for i, value in enumerate([*arguments, *captured])}
    entries = []
    for step, operands, results in reversed(inside):
        if not set(step.sources(operands)).isdisjoint(captured):
            assert trace.outside.fence is not None
            what = f"a hook, or a gradient by a tensor from outside, in {trace.outside.fence.what}"
            raise unsupported(what, "Differentiate with jetfold.grad, or outside it.")
        entries.append((untiled(step), tuple(numbers[value] for value in operands)))
        numbers.update((value, len(numbers)) for value in results)
    flags = [trace.flags[value] for value in (*arguments, *captured)]
    varies = tuple(bool(x & ~(trace.mapping | tape.EXTERNAL)) for x in flags)
    region = Region(tuple(entries), tuple(numbers[value] for value in outputs))
    return Captured(region, varies, tuple(x & mapping == mapping for x in flags)), captured


def _results(trace: Trace, first: int, like: Sequence[Tensor]) -> list[Tensor]:
    metas = [tape.dense(trace.ref(x).meta.type) for x in like]
    results = [trace.result(first + i, meta) for i, meta in enumerate(metas)]
    return [with_subclass(y, subclass_of(x)) for y, x in zip(results, like, strict=True)]


def _is_mapped(trace: Trace, test: object) -> bool:
    return isinstance(test, Tensor) and bool(trace.flags[trace.value_of(test)] & trace.mapping)


def _is_known(trace: Trace, test: object) -> bool:
    """Whether Python can read a test, and `jit` can then still replay the call."""
    return not isinstance(test, Tensor) or trace.is_constant(test)


def cond(trace: Trace, test: Any, if_true: Function, if_false: Function, operands: Any) -> object:
    if _is_mapped(trace, test):
        return _both(trace, test, if_true, if_false, operands)
    if not _is_known(trace, test):
        # A branch may draw, write or raise, which it must do only if it is taken.
        with contextlib.suppress(Exception):
            return _both(trace, test, if_true, if_false, operands)
    return (if_true if test else if_false)(*operands)


def _both(
    trace: Trace, test: Tensor, if_true: Function, if_false: Function, operands: object
) -> Any:
    taken = test.reshape(()).bool()
    ones, spec = _branch(trace, taken, if_true, operands)
    others, other_spec = _branch(trace, ~taken, if_false, operands)
    if spec != other_spec:
        raise RuntimeError(f"the branches of torch.cond give {spec} and {other_spec}")

    def chosen(one: object, other: object) -> object:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return torch.where(taken.to(one.device), one, other)
        if isinstance(one, Tensor) or isinstance(other, Tensor) or one != other:
            what = "branches of torch.cond that give different things other than tensors"
            raise unsupported(what, "Return tensors from both.")
        return one

    return _torch.tree_unflatten(list(map(chosen, ones, others)), spec)


def _branch(
    trace: Trace, taken: Tensor, function: Function, operands: object
) -> tuple[list[object], object]:
    test = trace.value_of(taken)
    mapping = trace.flags[test] & trace.mapping
    leaves, structure = _torch.tree_flatten(operands)
    given = [_standing_for(trace, x, 0) for x in leaves]
    arguments = list(map(trace.value_of, given))
    with _region(trace, "a branch of torch.cond", draws=bool(mapping)) as start:
        leaves, spec = _torch.tree_flatten(function(*_torch.tree_unflatten(given, structure)))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        checks = trace.checks[start.checks :]
        outputs = [*map(trace.value_of, tensors), *(value for value, _ in checks)]
        branch, captured = _cut_out(trace, start, arguments, outputs, mapping)
    if not outputs:
        return leaves, spec
    is_light = not any(step.heavy for step, _ in branch.region.entries)
    step = Masked(branch, len(outputs), bool(mapping) or is_light or trace.exported)
    first = trace.record(step, (test, *arguments, *captured), 0)
    trace.flags[first:] = [trace.flags[value] | trace.flags[test] for value in outputs]
    for i, (_, error) in enumerate(checks):
        held = first + len(tensors) + i
        excused = trace.record(EXCUSED, (held, test), trace.flags[held])
        trace.checks[start.checks + i] = (excused, error)
    results = iter(_results(trace, first, tensors))
    return [next(results) if isinstance(x, Tensor) else x for x in leaves], spec


def while_loop(
    trace: Trace, test: Function, body: Function, state: Sequence[object], shared: Sequence[object]
) -> tuple[object, ...]:
    step: Function = lambda *xs: _next_state(body(*xs, *shared), xs)
    going: Function = lambda *xs: _verdict(test(*xs, *shared))
    state, may_defer = [x.clone() if isinstance(x, Tensor) else x for x in state], True
    while True:
        verdict = going(*state)
        if _is_mapped(trace, verdict):
            return _until(trace, verdict, going, step, state)
        if may_defer and not _is_known(trace, verdict):
            with contextlib.suppress(UnsupportedError):  # it draws, writes or reads values
                return _until(trace, verdict, going, step, state)
            may_defer = False
        if not verdict:
            return tuple(state)
        state = step(*state)


def _verdict(verdict: object) -> object:
    is_scalar = isinstance(verdict, Tensor) and not verdict.ndim and verdict.dtype is torch.bool
    if not (is_scalar or isinstance(verdict, bool)):
        raise RuntimeError(f"cond_fn must return a boolean scalar tensor, but gave {verdict!r}")
    return verdict


def _next_state(result: object, state: Sequence[object]) -> list[object]:
    leaves = _torch.tree_flatten(result)[0]
    kinds = [
        [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in xs]
        for xs in (leaves, state)
    ]
    if len(leaves) != len(state) or any(a and b and a != b for a, b in zip(*kinds, strict=True)):
        raise RuntimeError(
            "a loop's body must give its carried tensors with the shapes and dtypes that they had: "
            f"it took {kinds[1]}, and gave {kinds[0]}"
        )
    return leaves


def _until(
    trace: Trace, running: Tensor, going: Function, step: Function, state: Sequence[object]
) -> tuple[Tensor, ...]:
    """The body is recorded for any one step, as a mapped function is for any one sample."""
    if trace.exported:
        raise unsupported("a while_loop that stops by tensors under make_fx", "Use jetfold.jit.")
    tensors = [torch.as_tensor(x) for x in state]
    operands = list(map(trace.value_of, (running, *tensors)))
    mapping = trace.flags[operands[0]] & trace.mapping
    level = trace.open("map", size=1)
    try:
        given = [
            _standing_for(trace, x, trace.mapping | trace.reverse | trace.forward) for x in tensors
        ]
        arguments = list(map(trace.value_of, given))
        with _region(trace, "the body of a while_loop that stops by tensors", draws=False) as start:
            following = [torch.as_tensor(x) for x in step(*given)]
            verdict = torch.as_tensor(going(*following))
            checks = trace.checks[start.checks :]
            outputs = [*map(trace.value_of, following), *(value for value, _ in checks)]
            region, captured = _cut_out(
                trace, start, arguments, [*outputs, trace.value_of(verdict)], mapping
            )
    except BatchedValueError as error:
        what = "reading a tensor's value in the body of a while_loop that stops by tensors"
        raise unsupported(what, "Use torch.where or torch.cond.") from error
    finally:
        trace.close(level)
    flags = trace.flags_of([*operands, *captured])
    first = trace.record(Until(region, len(tensors), len(outputs)), (*operands, *captured), flags)
    inexact = [x.is_floating_point() or x.is_complex() for x in tensors]
    for value, varies in enumerate([*inexact, *[False] * len(checks)], first):
        trace.flags[value] = flags if varies else flags & (trace.mapping | tape.EXTERNAL)
    trace.checks[start.checks :] = [(i, e) for i, (_, e) in enumerate(checks, first + len(tensors))]
    return tuple(_results(trace, first, tensors))


def scan(
    trace: Trace, step: Function, state: Sequence[Any], stacks: Sequence[Tensor], shared: Any
) -> tuple[object, ...]:
    """`step(*carries, *slices, *shared)` gives the next carry and the step's results, as trees."""
    rows = []
    for slices in zip(*(x.unbind() for x in stacks), strict=True):
        carry, results = step(*state, *slices, *shared)
        state, (leaves, spec) = _next_state(carry, state), _torch.tree_flatten(results)
        rows.append(leaves)
    columns = [None if x[0] is None else torch.stack(x) for x in zip(*rows, strict=True)]
    return carry, _torch.tree_unflatten(columns, spec)
