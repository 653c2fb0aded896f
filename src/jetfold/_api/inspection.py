"""`make_fx` and `explain`: the optimised program as a module, and as a report."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import Function, wraps
from jetfold._api.jit import trace_call
from jetfold._backends.inductor import private
from jetfold._backends.python import Code
from jetfold._caches.programs import new_trace, run_only
from jetfold._errors import UnsupportedError, unsupported
from jetfold._graph import Graph, ancestors, at_length, pipeline, typical
from jetfold._planner.search import Plan, plan
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.executable import Call, Loop, strides_of
from jetfold._runtime.program import Program, assumable, planned
from jetfold._schedule import order
from jetfold._schedule.tile_sizes import tiles
from jetfold._schedule.tiling import LOOP
from jetfold._targets.cost import flops
from jetfold._tracing import sparse
from jetfold._tracing.session import Session, unflatten
from jetfold._tracing.tape import Job, build


def _trace(
    api: str, f: Function, args: Any, once: bool
) -> tuple[Session, Job, Graph, int, list[str]]:
    """Trace without changing anything: only tensors that escape the function are computed."""
    if _torch.is_tracing():
        raise unsupported(f"{api} inside a transform", f"Apply {api} to the outermost function.")
    trace = new_trace(api if once else None)
    trace.lines = None if once else []
    session, count = trace_call(f, args, {}, trace)
    job = session.job
    split = len(job.tape.outputs) - len(session.escaped)
    session.release_escaped(run_only(job, job.tape.outputs[split:]))
    job = job._replace(tape=job.tape._replace(outputs=job.tape.outputs[:split]))
    return session, job, build(job.tape, job.numbers, trace.lines), count, trace.fallbacks


def make_fx(f: Function, tracing_mode: str = "real") -> Function:
    """`make_fx(f)(*args)` gives the optimised, untiled program as a `torch.fx.GraphModule`.

    Arguments that are no tensors are constants, and closed-over tensors become attributes. With
    `tracing_mode="fake"`, no kernel runs.
    """
    if tracing_mode not in ("real", "fake"):
        error = UnsupportedError if tracing_mode == "symbolic" else ValueError
        raise error(f"make_fx has the tracing modes 'real' and 'fake', but not {tracing_mode!r}")

    @wraps(f)
    def to_module(*args: Any) -> torch.fx.GraphModule:
        session, job, staged, count, _ = _trace("make_fx", f, args, once=True)
        if sparse.trees.holds_sparse(_torch.tree_flatten(args)[0]) or (
            type(session.spec) is sparse.trees.SparseSpec
        ):
            raise unsupported("a sparse argument or result of make_fx", "Use its values instead.")
        # A module cannot run again as written, so it takes the best plan that needs no check.
        best = next(candidate for candidate in plan(staged).candidates if not candidate.checked)
        graph = Graph(staged.inputs, drop_markers(best.outputs))
        code = Code(graph, strides_of(job.tensors), target="aten", owned=len(graph.outputs))
        positions = {id(tensor): i for i, tensor in enumerate(job.tensors)}

        def program(*given: Any) -> Any:
            tensors = [x for x in _torch.tree_flatten(given)[0] if isinstance(x, Tensor)]
            tensors += job.tensors[count:]
            for i, sampler in session.draws:
                tensors[i] = sampler()
            results, leaves = iter(code.function(None, *tensors)), list(session.leaves)
            for i in session.slots:
                leaves[i] = next(results)
            for target in session.targets:
                tensors[positions[id(target)]].detach().copy_(next(results))
            for error in session.errors:
                _torch.assert_all(next(results), str(error))
            return unflatten(leaves, session.spec)

        fake = all(node.op.fusible for node in code.order)
        if not fake and tracing_mode == "fake":
            raise unsupported("tracing_mode='fake' with a fallback or a custom rule", "Use 'real'.")
        with torch.no_grad():
            module = private.to_fx(program, args, fake)
        module.graph.eliminate_dead_code()
        module.recompile()
        module.register_forward_pre_hook(_Constants(args))
        return module

    return to_module


def _has_tensor(tree: Any) -> bool:
    return any(isinstance(x, Tensor) for x in _torch.tree_flatten(tree)[0])


class _Constants:
    """Holds a module's callers to the constants that it was traced with. They may be left out."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.count = len(args)
        self.constants = {i: arg for i, arg in enumerate(args) if not _has_tensor(arg)}

    def __call__(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(args) == self.count - len(self.constants):
            given = iter(args)
            return tuple(
                self.constants[i] if i in self.constants else next(given) for i in range(self.count)
            )
        for i, constant in self.constants.items():
            if i < len(args) and args[i] is not constant and args[i] != constant:
                raise ValueError(
                    f"argument {i} was traced as the constant {constant!r}, not {args[i]!r}"
                )
        return args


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
    _, job, staged, _, fell_back = _trace("explain", f, args, once=False)
    with pipeline.recording() as log:
        found = plan(staged, assumable(staged, job.tensors))
        program, call = planned(staged, found, job.tensors), Call(None, job.chunk)
        listing, codes, peak = _listing(program, job, call)
    if stages:
        ends = [program.forward.graph.outputs, *(code.outputs for code in codes)]
        graphs = pipeline.stages(staged.outputs, log, *ends)
        listing = [*(f"# After {name}:\n{text}\n" for name, text in graphs), *listing]
    copies = [copy for code in codes for copy in code.copies]
    work, saved = flops(program.forward.nodes), _saved_bytes(program, job, call)
    fallbacks = tuple(dict.fromkeys(fell_back))
    lines = [*listing, *_plans(found), f"arithmetic: {work:,} flops"]
    lines += [f"peak memory: {peak:,} bytes", f"saved for backward: {saved:,} bytes"]
    lines += [f"copies: {len(copies)}"]
    lines += [f"  {copy.node.line or 'in a derivative'}: {copy.reason}" for copy in copies]
    lines += [f"fallbacks: {', '.join(fallbacks) or 'none'}"]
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
    return lines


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
    return lines, codes, order.peak(codes[0].order, codes[0].outputs) + tile_peak


def _saved_bytes(program: Program, job: Job, call: Call) -> int:
    wanted = tuple(i for i, x in enumerate(job.tensors) if x.requires_grad)
    if not wanted or not torch.is_grad_enabled():
        return 0
    bridge = program.bridge(wanted)
    kept = bridge.kept(bridge.policy(call)) if bridge.pullbacks else []
    return sum(typical(order.nbytes(node.type)) for nodes in kept for node in nodes)
