"""The ten derivatives of a scalar function, as each back end spells them."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd import functional

from jetfold._bench.memory import available_bytes
from jetfold._bench.models.model import Model
from jetfold._bench.workload import AUTOGRAD, FUNC, Call, compiled_for, transforms_of

FAST_TASKS = ("vjp", "vhp", "jvp")
ALL_TASKS = (
    *FAST_TASKS,
    *("hvp", "jacobian", "hessian", "hessian_fwdrev", "hessian_revrev", "jacfwd", "jacrev"),
)

Inputs: TypeAlias = tuple[Tensor, ...]
Task: TypeAlias = Callable[..., tuple[object, ...]]  # of the inputs and the vector


def _by_autograd(f: Callable[..., Tensor]) -> dict[str, Task]:
    jacobian, hessian = partial(functional.jacobian, f), partial(functional.hessian, f)
    return {
        "vjp": partial(functional.vjp, f, strict=True),
        "vhp": partial(functional.vhp, f, strict=True),
        "jvp": partial(functional.jvp, f, strict=True),
        "hvp": partial(functional.hvp, f, strict=True),
        "jacobian": lambda x, _: (jacobian(x, strict=True),),
        "hessian": lambda x, _: (hessian(x, strict=True),),
        "hessian_fwdrev": lambda x, _: (
            hessian(x, vectorize=True, outer_jacobian_strategy="forward-mode"),
        ),
        "hessian_revrev": lambda x, _: (hessian(x, vectorize=True),),
        "jacfwd": lambda x, _: (jacobian(x, vectorize=True, strategy="forward-mode"),),
        "jacrev": lambda x, _: (jacobian(x, vectorize=True),),
    }


def _by_transforms(
    F: ModuleType, f: Callable[..., Tensor], argnums: tuple[int, ...], has_products: bool
) -> dict[str, Task]:
    """Every call sets its transforms up afresh, as users do."""

    def vjp(x: Inputs, v: Tensor) -> tuple[object, ...]:
        value, pullback = F.vjp(f, *x)
        return value, pullback(v)

    def vhp(x: Inputs, v: Inputs) -> tuple[object, ...]:
        _, pullback, value = F.vjp(F.grad_and_value(f, argnums), *x, has_aux=True)
        return value, pullback(v)

    def hvp(x: Inputs, v: Inputs) -> tuple[object, ...]:
        _, product, value = F.jvp(F.grad_and_value(f, argnums), x, v, has_aux=True)
        return value, product

    return {
        "vjp": vjp,
        "vhp": (lambda x, v: F.vhp(f, x, v)) if has_products else vhp,
        "jvp": lambda x, v: F.jvp(f, x, v),
        "hvp": (lambda x, v: F.hvp(f, x, v)) if has_products else hvp,
        "jacobian": lambda x, _: (F.jacrev(f, argnums)(*x),),
        "hessian": lambda x, _: (F.hessian(f, argnums)(*x),),
        "hessian_fwdrev": lambda x, _: (F.jacfwd(F.jacrev(f, argnums), argnums)(*x),),
        "hessian_revrev": lambda x, _: (F.jacrev(F.jacrev(f, argnums), argnums)(*x),),
        "jacfwd": lambda x, _: (F.jacfwd(f, argnums)(*x),),
        "jacrev": lambda x, _: (F.jacrev(f, argnums)(*x),),
    }


def draw_vector(task: str, inputs: Inputs) -> Tensor | Inputs:
    """The cotangent or the tangents that `task` multiplies by."""
    if task == "vjp":
        return torch.rand((), dtype=inputs[0].dtype, device=inputs[0].device)
    return tuple(map(torch.rand_like, inputs)) if task in ("vhp", "jvp", "hvp") else ()


def _refuse_oversized_hessian(inputs: Inputs) -> None:
    """A looped Hessian would otherwise take hours to fill the memory, row by row."""
    needed = sum(x.numel() for x in inputs) * sum(x.nbytes for x in inputs)
    if needed > available_bytes():
        raise MemoryError(f"the Hessian alone takes {needed / 1e9:,.0f} GB")


def task_call(
    model: Model, task: str, backend: str, vector: Tensor | Inputs, retrace: bool = False
) -> Call:
    f, inputs = model
    if task.startswith("hessian"):
        _refuse_oversized_hessian(inputs)
    if backend == AUTOGRAD:
        return partial(_by_autograd(f)[task], inputs, vector)

    argnums = tuple(range(len(inputs)))
    tasks = _by_transforms(transforms_of(backend), f, argnums, has_products=backend != FUNC)
    compute = compiled_for(backend, tasks[task], retrace)

    def call() -> tuple[object, ...]:
        with torch.no_grad():
            return compute(inputs, vector)

    return call
