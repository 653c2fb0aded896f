"""Operations that fail on their values: at once where those are known, or else after the run."""

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import user_line
from jetfold._lowerings.linalg.lu import solve_system
from jetfold._lowerings.registry import Computed, Overload, aten, decomposition, emit, require

_LinAlgError = torch.linalg.LinAlgError  # type: ignore[attr-defined]


@decomposition(aten._linalg_check_errors)
def check(info: Tensor, name: str, *, is_matrix: bool) -> None:
    trace = _torch.state.trace
    if trace.has_value(info):
        if trace.replayable and trace.assume(info == 0):
            return
        status = trace.value(info)
        with _torch.Suspended():
            if not status.is_meta:
                aten._linalg_check_errors(status, name, is_matrix=is_matrix)
        return
    fault = "not positive-definite" if "cholesky" in name else "singular"
    error = _LinAlgError(f"{name}: a matrix is {fault} (at {user_line()})")
    require(info == 0, error)


def _check_on_request(op: Overload, name: str) -> None:
    @decomposition(op)
    def checked(a: Tensor, *args: object, check_errors: bool, **options: object) -> Computed:
        if not check_errors:
            return NotImplemented
        results = op(a, *args, **options)
        check(results[-1], name, is_matrix=a.ndim == 2)
        return results


for _name in ("cholesky_ex", "inv_ex", "lu_factor_ex", "solve_ex"):
    _check_on_request(getattr(aten, f"linalg_{_name}").default, f"torch.linalg.{_name}")


@decomposition(aten.linalg_solve)
def _solve(a: Tensor, b: Tensor, *, left: bool) -> Computed:
    """The check asks for the factors alone, and the program then takes those as given."""
    aten.linalg_solve_ex.default(a, b, left=left)  # never run; it has PyTorch check the arguments
    packed, pivots, info = aten.linalg_lu_factor_ex.default(a)
    check(info, "torch.linalg.solve", is_matrix=a.ndim == 2)
    return emit(solve_system, a, packed, pivots, b, left)


@decomposition(aten.cholesky)
def _cholesky(a: Tensor, upper: bool) -> Computed:
    return aten.linalg_cholesky(a, upper=upper)


@decomposition(aten.cholesky_inverse)
def _check_factor(factor: Tensor, upper: bool) -> Computed:
    if factor.ndim >= 2:
        error = _LinAlgError(f"cholesky_inverse: a matrix is singular (at {user_line()})")
        require(factor.diagonal(0, -2, -1) != 0, error)
    return NotImplemented  # the lowering gives the result
