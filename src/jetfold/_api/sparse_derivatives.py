"""`sparse.jacobian` and `sparse.hessian`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from jetfold import _primitives as p
from jetfold._api.arguments import Argnums, Function, wraps
from jetfold._api.derivatives import Recorded, grad, record_call
from jetfold._autodiff.staged import JACOBIAN
from jetfold._caches.patterns import Coloured, colouring_of
from jetfold._caches.programs import traced
from jetfold._errors import unsupported
from jetfold._graph import Node
from jetfold._sparsity.passes import Seeds, compressed
from jetfold._tracing import tape
from jetfold._tracing.placeholder import placeholder
from jetfold._tracing.session import unflatten
from jetfold._tracing.sparse.tensor import Structure
from jetfold._tracing.sparse.trees import SparseSpec
from jetfold._tracing.trace import Trace


@dataclass(frozen=True)
class _Entries(tape.Staged):
    """Each block's values. After the variables come the two colourings, and then the sources."""

    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        params, end = dict(self.params), self.outputs + self.variables
        ys, xs = operands[: self.outputs], operands[self.outputs : end]
        columns, rows = map(Seeds, operands[end : end + 2], params["passes"])
        results = compressed(ys, xs, columns, rows, params["tiled"])
        return [
            p.like(p.take(results, sources), xs[i % len(xs)])
            for i, sources in enumerate(operands[end + 2 :])
        ]


def _constant(trace: Trace, tensor: Tensor) -> Tensor:
    return placeholder(trace.input(tensor, flags=0))


def _matrices(trace: Trace, recorded: Recorded, found: Coloured, tiled: bool) -> list[Tensor]:
    indices = [found.columns, found.rows, *(block.sources for block in found.blocks)]
    operands = (*recorded.outputs, *recorded.variables)
    operands += tuple(trace.input(x, flags=0).value for x in indices)
    counts = len(recorded.outputs), len(recorded.variables), len(found.blocks)
    params = {"passes": found.passes, "tiled": tiled, "description": found.description}
    step = _Entries(JACOBIAN, *counts, tuple(params.items()))
    first, matrices = trace.record(step, operands, trace.flags_of(operands)), []
    for i, block in enumerate(found.blocks):
        type = recorded.inputs[i % len(recorded.inputs)]
        values = trace.result(first + i, tape.dense(type.with_shape((len(block.sources),))))
        offsets, columns = (_constant(trace, x).clone() for x in (block.offsets, block.columns))
        shape = (len(block.offsets) - 1, tape.dense(type).size.numel())
        matrices.append(Structure((offsets, columns), shape).holding(values))
    return matrices


def descriptions(recorded: tape.Tape) -> list[str]:
    """Of each sparse Jacobian on a tape."""
    steps = (step for step, _ in recorded.entries if isinstance(step, _Entries))
    return [dict(step.params)["description"] for step in steps]


def _check_on_replay(trace: Trace, found: Coloured) -> None:
    """`jit` compares the indices in its program, and records again if they have changed."""
    for value, assumed in found.assumed.items():
        if isinstance(assumed, Tensor):
            given = trace.result(value, tape.meta_of(trace.tensors[value]))
            message = "the indices of a sparse derivative have changed since it was traced"
            trace.require(given.eq(_constant(trace, assumed)), RuntimeError(message))


def _sparse_jacobian(api: str, func: Function, argnums: Argnums, has_aux: bool) -> Function:
    def body(trace: Trace, args: Any, kwargs: Any) -> Any:
        tiled = not trace.maps and not trace.sweeps
        trace.sweeps += 1
        try:
            recorded, spec = record_call(
                trace, api, "reverse", func, (args, kwargs), argnums, has_aux
            )
        finally:
            trace.sweeps -= 1
        if any(type.dtype.is_complex for type in recorded.inputs + recorded.types):
            raise RuntimeError(f"{api}: Expected all inputs and outputs to be real, not complex")
        if type(spec) is SparseSpec:
            raise unsupported(f"{api} by a sparse tensor", "Differentiate by its values instead.")
        matrices, width = [], len(recorded.inputs)
        if width:
            found = colouring_of(trace, recorded.outputs, recorded.variables)
            _check_on_replay(trace, found)
            matrices = _matrices(trace, recorded, found, tiled)
        rows = [unflatten(matrices[i * width :][:width], spec) for i in range(len(recorded.types))]
        result = unflatten(rows, recorded.spec)
        return (result, recorded.aux) if has_aux else result

    @wraps(func)
    def matrix(*args: Any, **kwargs: Any) -> Any:
        return traced(lambda trace: body(trace, args, kwargs))

    return matrix


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian as a CSR matrix of shape (the output's entries, the argument's entries).

    Its pattern is proved from the program, so it holds at every point, and may store zeros. Several
    arguments or outputs give a matrix for each pair, nested as `jacrev` nests its blocks.
    """
    return _sparse_jacobian("sparse.jacobian", f, argnums, has_aux)


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Hessian of a scalar function, as `jacobian` gives a matrix. Both triangles are stored."""
    return _sparse_jacobian("sparse.hessian", grad(f, argnums, has_aux), argnums, has_aux)
