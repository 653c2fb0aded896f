"""The pseudoinverse, and least squares, whose solution is a product with it."""

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Tangents
from jetfold._lowerings.linalg import matrices as m
from jetfold._lowerings.registry import Computed, aten, decomposition, emit, lowering
from jetfold._targets import target_of


def _tall_tangent(a: Node, inverse: Node, da: Node) -> Node:
    """dP = -P dA P + P Pᴴ dAᴴ (I - A P) + (I - P A) dAᴴ Pᴴ P at constant rank (Golub and Pereyra).

    The products are ordered so that no square matrix has the longer side.
    """
    mixed = p.matmul(inverse, da)
    residual = m.adjoint(da) - p.matmul(p.matmul(m.adjoint(da), a), inverse)
    outside = m.adjoint(mixed) - p.matmul(p.matmul(inverse, a), m.adjoint(mixed))
    gram = p.matmul(inverse, m.adjoint(inverse))
    return p.matmul(outside - mixed, inverse) + p.matmul(gram, residual)


def _pinv_jvp(node: Node, tangents: Tangents) -> Node | None:
    a, da = node.args[0], tangents[0]
    if da is None:
        return None
    if a.shape[-2] >= a.shape[-1]:
        return _tall_tangent(a, node, da)
    return p.swap(_tall_tangent(p.swap(a), p.swap(node), p.swap(da)))


def _pinv_kernel(
    a: Tensor, *tolerances: Tensor, names: tuple[str, ...], hermitian: bool
) -> Computed:
    return torch.linalg.pinv(a, hermitian=hermitian, **dict(zip(names, tolerances, strict=True)))


PINV = m.matrix_primitive(
    "pinv",
    lambda a, *_, **__: p.swap(a).type,
    _pinv_kernel,
    jvp=_pinv_jvp,
    batch=p.batch_leading(),
    flops=m.cubic(22),
)


@lowering(aten.linalg_pinv.atol_rtol_tensor)
def _pinv(a: Node, *, atol: Node | None, rtol: Node | None, hermitian: bool) -> Node:
    given = {name: x for name, x in (("atol", atol), ("rtol", rtol)) if x is not None}
    tolerances = [p.broadcast(p.convert(x, None, a.device), a.shape[:-2]) for x in given.values()]
    return PINV(a, *tolerances, names=tuple(given), hermitian=hermitian)


def _validate(a: Tensor, b: Tensor, driver: str) -> None:
    fault = None
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        fault = "parameter `driver` should be one of (gels, gelsy, gelsd, gelss)"
    elif a.ndim < 2 or b.ndim < 1 or a.ndim - b.ndim not in (0, 1):
        fault = "input must have at least 2 dimensions, and other as many or one fewer"
    elif a.dtype != b.dtype:
        fault = f"Expected input and other to have the same dtype, not {a.dtype} and {b.dtype}"
    elif a.shape[-2] != b.shape[-1 if m.is_vector(a, b) else -2]:
        fault = "input.size(-2) should match the number of rows of other"
    if fault:
        raise RuntimeError(f"torch.linalg.lstsq: {fault}")


@decomposition(aten.linalg_lstsq)
def _lstsq(a: Tensor, b: Tensor, rcond: float | None, *, driver: str | None) -> Computed:
    """The driver decides which of the other results are empty."""
    driver = (driver or target_of(a.device).kernels.lstsq_driver).lower()
    _validate(a, b, driver)
    if driver == "gels":  # it assumes full rank
        rcond = 0.0
    elif rcond is not None and rcond < 0:
        rcond = torch.finfo(a.dtype).eps
    vector = m.is_vector(a, b)
    columns = b.unsqueeze(-1) if vector else b
    x = emit(p.matmul, torch.linalg.pinv(a, rtol=rcond), columns)  # `@` would obey autocast
    residuals, values = (a.new_empty(0, dtype=a.dtype.to_real()) for _ in range(2))
    rank = a.new_empty(0, dtype=torch.int64)
    if driver != "gels":
        rank = torch.linalg.matrix_rank(a.detach(), rtol=rcond).expand(x.shape[:-2]).clone()
    if driver in ("gelsd", "gelss"):
        values = torch.linalg.svdvals(a).expand(*x.shape[:-2], -1).clone()
    if driver != "gelsy" and a.shape[-2] > a.shape[-1]:
        # PyTorch gives no residuals below full rank. A shape cannot depend on a mapped value.
        known = driver != "gels" and _torch.state.trace.has_value(rank) and not rank.is_meta
        if not known or _torch.state.trace.assume(rank == a.shape[-1]):
            misfit = emit(p.matmul, a, x) - columns
            residuals = (misfit * misfit.conj()).real.sum(-2)
    return x.squeeze(-1) if vector else x, residuals, rank, values
