"""`explain`: the optimised program as a report."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from jetfold._api.arguments import Function
from jetfold._api.inspection import inspect_call
from jetfold._api.sparse_derivatives import descriptions
from jetfold._backends.inductor.compile import compile_with_inductor, why_uncompiled
from jetfold._backends.python import Code
from jetfold._caches.programs import held_program
from jetfold._graph import ancestors, at_length, pipeline, typical
from jetfold._planner.search import Plan, plan
from jetfold._runtime import written_out
from jetfold._runtime.autograd import Bridge
from jetfold._runtime.executable import Call, Executable, Loop, strides_of
from jetfold._runtime.limits import first_graph
from jetfold._runtime.loops import closed, steps_in
from jetfold._runtime.program import Program, assumable, planned, trains
from jetfold._schedule import order
from jetfold._schedule.tile_sizes import tiles
from jetfold._schedule.tiling import LOOP
from jetfold._targets.cost import flops
from jetfold._tracing.tape import Job


@dataclass(frozen=True)
class Explanation:
    """What one call would do. `str` gives the text that `explain` printed."""

    flops: int
    """Arithmetic of the call, without any backward pass."""
    peak_bytes: int
    """The most memory that temporaries and results take at once."""
    saved_bytes: int
    """What is kept for a backward pass, beyond the inputs."""
    copies: int
    """Places where a tensor is copied only to change its layout."""
    fallbacks: tuple[str, ...]
    """The operations that run on the fallback."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def explain(f: Function, *args: Any, stages: bool = False) -> Explanation:
    """Print the program of `f(*args)`, the plans considered and the copies, without running it.

    With `stages`, it first prints the graph as traced, and after each pass.
    """
    _, job, staged, _, fallbacks = inspect_call(f, args)
    staged = first_graph(staged, job.tensors)
    with pipeline.recording() as log:
        found = plan(staged, assumable(staged, job.tensors), backward=trains(job.tensors))
        program, call = planned(staged, found, job.tensors), Call(None, job.chunk)
        listing, codes, peak = _listing(program, job, call)
    if stages:
        ends = [program.forward.graph.outputs, *(code.outputs for code in codes)]
        graphs = pipeline.stages(staged.outputs, log, *ends)
        listing = [*(f"# After {name}:\n{text}\n" for name, text in graphs), *listing]
    copies = [copy for code in codes for copy in code.copies]
    work, saved = flops(program.forward.nodes), _saved_bytes(program, job, call)
    lines = [*listing, *_plans(found), f"arithmetic: {work:,} flops"]
    lines += [f"sparse derivative: {text}" for text in descriptions(job.tape)]
    lines += [f"peak memory: {peak:,} bytes", f"saved for backward: {saved:,} bytes"]
    lines += [f"copies: {len(copies)}"]
    lines += [f"  {copy.node.line or 'in a derivative'}: {copy.reason}" for copy in copies]
    lines += [f"fallbacks: {', '.join(fallbacks) or 'none'}"]
    lines += dict.fromkeys(_compilation(program.forward, call))
    lines += _under_jit(job, call)
    text = "\n".join(lines)
    print(text)
    return Explanation(work, peak, saved, len(copies), fallbacks, text)


def _plans(found: Plan) -> list[str]:
    best = found.candidates[0]
    lines = [
        f"plan: {best.name}" + ", run again as written if a result is not finite" * best.checked
    ]
    for candidate in found.candidates:
        work = flops(ancestors(candidate.outputs))
        relative = candidate.cost / best.cost if best.cost else 1
        lines.append(f"  {candidate.name:34}{work:>20,} flops{relative:8.2f} × the cost")
        if candidate.training is not None and best.training:
            lines[-1] += f", and {candidate.training / best.training:.2f} × with a backward pass"
    lines += [f"  not built: {reason}" for reason in found.skipped]
    lines += [f"a whole-batch derivative runs as written, because {x}" for x in found.obstacles]
    return lines + [f"the planner met a limit: {limit}" for limit in found.limits]


def _listing(program: Program, job: Job, call: Call) -> tuple[list[str], list[Code], int]:
    graph = program.forward.outer(call)
    owned = len(graph.outputs)
    codes = [Code(graph, strides_of(job.tensors), owned=owned, budget=program.forward.budget)]
    lines, tile_peak = [codes[0].source], 0
    for node in (node for node in codes[0].order if node.op is LOOP):
        loop: Loop = node.params["body"].run
        code = Code(loop.body.graph, [codes[0].strides[arg] for arg in node.args], loop.body.extent)
        lengths = [len(points) for points in tiles(typical(loop.body.extent), loop.longest)]
        lines += [
            f"# Each of a loop's {len(lengths)} tiles, with n up to {lengths[0]}:",
            code.source,
        ]
        weigh = lambda size: at_length(size, lengths[0])  # noqa: B023
        tile_peak = max(tile_peak, order.peak(code.order, code.outputs, weigh))
        codes.append(code)
    step_peak = 0
    for title, step in _steps(program.forward):
        code = Code(step.outer(Call()), [None] * len(step.graph.inputs))
        lines += [f"# Each of {title}:", code.source]
        step_peak = max(step_peak, order.peak(code.order, code.outputs))
        codes.append(code)
    return lines, codes, order.peak(codes[0].order, codes[0].outputs) + tile_peak + step_peak


def _steps(executable: Executable) -> Iterator[tuple[str, Executable]]:
    """The body of each loop over steps, and of the loops within those."""
    for title, body in steps_in(executable.with_calls.outputs):
        yield title, (step := Executable(closed(body), tiled=False))
        yield from _steps(step)


def _compilation(executable: Executable, call: Call) -> Iterator[str]:
    """What `jit` would not simply hand to Inductor."""
    written = "jit would write it out as {:,} scalar statements".format
    if executable.has_loops:
        for _, body in steps_in(executable.with_calls.outputs):
            if kernel := written_out.step_kernel(body):
                yield written(kernel.statements)
            else:
                yield from _compilation(Executable(closed(body)), Call())
    elif found := executable.tileable and written_out.over_points(executable.graph.outputs):
        yield from (written(kernel.statements) for kernel in found[1])
    else:
        for reason in filter(None, map(why_uncompiled, executable.compiled_graphs(call))):
            yield f"jit would run it uncompiled, because {reason}"


def _bridge(program: Program, job: Job) -> Bridge | None:
    wanted = tuple(i for i, x in enumerate(job.tensors) if x.requires_grad)
    bridge = program.bridge(wanted) if wanted and torch.is_grad_enabled() else None
    return bridge if bridge and bridge.pullbacks else None


def _saved_bytes(program: Program, job: Job, call: Call) -> int:
    bridge = _bridge(program, job)
    kept = bridge.kept(bridge.keeps(call)) if bridge else []
    return sum(typical(order.nbytes(node.type)) for nodes in kept for node in nodes)


def _under_jit(job: Job, call: Call) -> list[str]:
    """What `jit` has built for this recording so far, and what its next call will keep."""
    program = held_program(job, compile_with_inductor)
    if program is None:
        return ["jit's cache: empty for this recording"]
    table = program.variants
    lines = [f"jit's cache: {len(table)} variants, {table.hits} hits, {table.misses} misses"]
    if bridge := _bridge(program, job):
        expected = "is expected" if bridge.expected else "has not followed the last calls"
        lines += [f"  a backward pass {expected}, and gets {bridge.keeps(call).value}"]
    return lines
