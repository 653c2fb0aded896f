"""The family `mechanics`: long loops and tiny tensors, as control and material laws have them."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from jetfold._bench.workload import (
    FUNC,
    JETFOLD,
    JIT,
    Call,
    Settings,
    Workload,
    compiled_for,
    transforms_of,
)

FAMILY = "mechanics"
_CART, _POLE, _LENGTH, _GRAVITY, _STEP = 1.0, 0.1, 0.5, 9.81, 0.02
_SHEAR, _BULK, _YIELD, _NEWTON_STEPS = 80.0, 170.0, 0.25, 8


def _cart_pole(x: Tensor, u: Tensor) -> Tensor:
    """The rates of position, angle, speed and spin under a force."""
    angle, speed, spin, force = x[1], x[2], x[3], u[0]
    s, c = angle.sin(), angle.cos()
    mass, pull = _CART + _POLE * s * s, _LENGTH * spin**2
    push = (force + _POLE * s * (pull + _GRAVITY * c)) / mass
    torque = force * c + _POLE * pull * c * s + (_CART + _POLE) * _GRAVITY * s
    return torch.stack([speed, spin, push, -torque / (_LENGTH * mass)])


def _runge_kutta(x: Tensor, u: Tensor) -> Tensor:
    a = _cart_pole(x, u)
    b = _cart_pole(x + _STEP / 2 * a, u)
    c = _cart_pole(x + _STEP / 2 * b, u)
    d = _cart_pole(x + _STEP * c, u)
    return x + _STEP / 6 * (a + 2 * b + 2 * c + d)


def rollout(F: ModuleType, controls: Tensor, start: Tensor) -> tuple[Tensor, ...]:
    """A trajectory's cost, and its gradient by the controls."""

    def cost(controls: Tensor) -> Tensor:
        x, terms = start, []
        for u in controls:
            x = _runge_kutta(x, u)
            terms.append((x * x).sum() + 0.1 * (u * u).sum())
        return torch.stack(terms).sum()

    return tuple(F.grad_and_value(cost)(controls))


def expansion(F: ModuleType, states: Tensor, controls: Tensor) -> tuple[Tensor, ...]:
    """The Jacobians and Hessians of one step, at each point of a horizon."""

    def at(x: Tensor, u: Tensor) -> tuple[Tensor, ...]:
        (xx, _), (ux, uu) = F.hessian(_runge_kutta, (0, 1))(x, u)
        return *F.jacfwd(_runge_kutta, (0, 1))(x, u), xx, ux, uu

    return tuple(F.vmap(at)(states, controls))


def plastic(F: ModuleType, strains: Tensor, identity: Tensor) -> tuple[Tensor, ...]:
    """The consistent tangent of J2 plasticity with saturating hardening, by a radial return."""

    def stress(strain: Tensor) -> Tensor:
        strain = (strain + strain.T) / 2
        trial = 2 * _SHEAR * (strain - strain.trace() / 3 * identity)
        mises = (1.5 * (trial * trial).sum()).sqrt()

        def excess(flow: Tensor) -> Tensor:
            return mises - 3 * _SHEAR * flow - (_YIELD + 0.2 * (1 - (-30 * flow).exp()) + flow)

        flow = torch.zeros_like(mises)
        for _ in range(_NEWTON_STEPS):
            flow = flow - excess(flow) / F.grad(excess)(flow)
        flow = torch.where(mises > _YIELD, flow, 0.0)
        return (1 - 3 * _SHEAR * flow / mises) * trial + _BULK * strain.trace() * identity

    return (F.vmap(F.jacfwd(stress))(strains),)


def _workload(
    compute: Callable[..., tuple[Tensor, ...]], task: str, inputs: Callable[[], list[Tensor]]
) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        args = [x.to(settings.device, torch.float64) for x in inputs()]
        return partial(compiled_for(backend, partial(compute, transforms_of(backend))), *args)

    return Workload(
        compute.__name__, FAMILY, (task,), (task,), (FUNC, JETFOLD, JIT), prepare, lambda: 0
    )


WORKLOADS = (
    _workload(rollout, "grad", lambda: [torch.randn(200, 1), torch.randn(4)]),
    _workload(expansion, "hessian", lambda: [torch.randn(200, 4), torch.randn(200, 1)]),
    _workload(plastic, "jacfwd", lambda: [2e-3 * torch.randn(20_000, 3, 3), torch.eye(3)]),
)
