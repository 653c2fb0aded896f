"""`make_fx`: the optimised program as a module."""

from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import Function, wraps
from jetfold._api.inspection import export_call
from jetfold._backends.inductor import private
from jetfold._backends.python import Code
from jetfold._errors import UnsupportedError, unsupported
from jetfold._graph import Graph
from jetfold._limits.rewrite import take_limits
from jetfold._planner.search import as_written, plan
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.executable import strides_of
from jetfold._tracing import sparse
from jetfold._tracing.session import unflatten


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
        session, job, staged, count, _ = export_call(f, args)
        if sparse.trees.holds_sparse(_torch.tree_flatten(args)[0]) or (
            type(session.spec) is sparse.trees.SparseSpec
        ):
            raise unsupported("a sparse argument or result of make_fx", "Use its values instead.")
        # A module cannot run again as written, so it takes the best plan that needs no check.
        staged = Graph(staged.inputs, take_limits(staged.outputs).exact())
        unchecked = (x.outputs for x in plan(staged).candidates if not x.checked)
        best = next(unchecked, None) or as_written(staged.outputs)
        graph = Graph(staged.inputs, drop_markers(best))
        code = Code(graph, strides_of(job.tensors), target="aten", owned=len(graph.outputs))
        positions = {id(tensor): i for i, tensor in enumerate(job.tensors)}

        def program(*given: Any) -> Any:
            tensors = [x for x in _torch.tree_flatten(given)[0] if isinstance(x, Tensor)]
            tensors += job.tensors[count:]
            for draw in session.notes.draws:
                tensors[session.inputs.index(draw.value)] = draw.sample([])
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


def _has_tensor(tree: object) -> bool:
    return any(isinstance(x, Tensor) for x in _torch.tree_flatten(tree)[0])


class _Constants:
    """Holds a module's callers to the constants that it was traced with. They may be left out."""

    def __init__(self, args: tuple[object, ...]) -> None:
        self.count = len(args)
        self.constants = {i: arg for i, arg in enumerate(args) if not _has_tensor(arg)}

    def __call__(self, module: object, args: tuple[object, ...]) -> tuple[object, ...]:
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
