"""The family `whole-batch`: training steps written with `torch.autograd.grad` on all points.

Every back end runs the same loss. `inductor` is the most that PyTorch alone can do with it:
`torch.compile` cannot differentiate twice, so `make_fx` first flattens the whole step.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jetfold._bench.workload import AUTOGRAD, BACKWARD, JIT, Call, Settings, Workload, compiled_for

INDUCTOR = "inductor"
_VISCOSITY = 0.05
_FUNCTIONS, _SENSORS = 8, 16


class Problem(NamedTuple):
    loss: Callable[..., Tensor]
    """It takes the networks, and then the data."""
    networks: tuple[tuple[int, ...], ...]
    data: tuple[tuple[int, ...], ...]


def _slopes(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def _laplacian(slopes: Tensor, x: Tensor) -> Tensor:
    return torch.stack([_slopes(slopes[:, i], x)[:, i] for i in range(x.shape[1])]).sum(0)


def _mean_square(x: Tensor) -> Tensor:
    return x.square().mean()


def _navier_stokes(net: nn.Module, points: Tensor, normals: Tensor) -> Tensor:
    """The first rows lie on a wall, where the pressure has no slope along the normal."""
    x, wall = points.detach().requires_grad_(), len(normals)
    flow = net(x)
    du, dv, dp = (_slopes(flow[:, i], x) for i in range(3))
    residuals = [
        (flow[:, :2] * slopes).sum(1) + dp[:, i] - _VISCOSITY * _laplacian(slopes, x)
        for i, slopes in enumerate((du, dv))
    ]
    inside = torch.stack([*residuals, du[:, 0] + dv[:, 1]], 1)[wall:]
    return _mean_square(inside) + _mean_square((dp[:wall] * normals).sum(1))


def _poisson(net: nn.Module, points: Tensor) -> Tensor:
    x = points.detach().requires_grad_()
    return _mean_square(_laplacian(_slopes(net(x), x), x) - x.sin().prod(1))


def _beam(net: nn.Module, points: Tensor) -> Tensor:
    """u'''' = -1, clamped at the first point and free at the last."""
    x = points.detach().requires_grad_()
    u = [net(x)]
    for _ in range(4):
        u.append(_slopes(u[-1], x))
    ends = torch.cat([u[0][0], u[1][0], u[2][-1], u[3][-1]])
    return _mean_square(u[4] + 1) + ends.square().sum()


def _deeponet(
    branch: nn.Module, trunk: nn.Module, points: Tensor, sensors: Tensor, sources: Tensor
) -> Tensor:
    """Burgers' equation for each of several sources, in a loop over them."""
    x, losses = points.detach().requires_grad_(), []
    for u, source in zip(branch(sensors) @ trunk(x).tanh().T, sources, strict=True):
        u_x, u_t = _slopes(u, x).unbind(1)
        losses.append(_mean_square(u_t + u * u_x - _VISCOSITY * _slopes(u_x, x)[:, 0] - source))
    return torch.stack(losses).mean()


def _network(widths: tuple[int, ...]) -> nn.Module:
    network = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layer = nn.Linear(inputs, outputs)
        nn.init.normal_(layer.weight, std=inputs**-0.5)
        network.extend([layer, nn.Tanh()])
    return network[:-1]


def loss_workload(name: str, problem: Problem) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        networks = [_network(widths).to(settings.device) for widths in problem.networks]
        data = [torch.rand(shape).to(settings.device) for shape in problem.data]
        weights = [weight for network in networks for weight in network.parameters()]
        loss = compiled_for(backend, lambda *data: problem.loss(*networks, *data))

        def step(*data: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            value = loss(*data)
            return value.detach(), torch.autograd.grad(value, weights, materialize_grads=True)

        if backend != INDUCTOR:
            return lambda: step(*data)
        from torch.fx.experimental.proxy_tensor import make_fx

        compiled = torch.no_grad()(torch.compile(make_fx(step)(*data), fullgraph=True))
        return lambda: tuple(compiled(*data))

    def count_parameters() -> int:
        layers = (pair for widths in problem.networks for pair in itertools.pairwise(widths))
        return sum((inputs + 1) * outputs for inputs, outputs in layers)

    tasks, backends = (BACKWARD,), (AUTOGRAD, INDUCTOR, JIT)
    return Workload(name, "whole-batch", tasks, tasks, backends, prepare, count_parameters)


PROBLEMS = {
    "batch_navier_stokes": Problem(_navier_stokes, ((2, *[128] * 4, 3),), ((8000, 2), (500, 2))),
    "batch_poisson": Problem(_poisson, ((3, *[128] * 4, 1),), ((4000, 3),)),
    "batch_beam": Problem(_beam, ((1, *[64] * 3, 1),), ((4000, 1),)),
    "batch_deeponet": Problem(
        _deeponet,
        ((_SENSORS, *[128] * 4), (2, *[128] * 4)),
        ((1000, 2), (_FUNCTIONS, _SENSORS), (_FUNCTIONS, 1000)),
    ),
}

WORKLOADS = tuple(itertools.starmap(loss_workload, PROBLEMS.items()))
