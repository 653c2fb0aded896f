"""The family `sparsity`: derivatives that are nearly all zeros, and Laplacians over particles."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as functional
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

FAMILY = "sparsity"
_SIDE, _ATOMS, _REACH, _FEATURES = 32, 100, 3, 32
_ELECTRONS, _WALKERS, _WIDTH, _PAIR_WIDTH = 16, 16, 128, 16

Function = Callable[[Tensor], Tensor]


def _weight(inputs: int, outputs: int) -> Tensor:
    return torch.randn(inputs, outputs) / math.sqrt(inputs)


def _rates(state: Tensor) -> Tensor:
    """The Brusselator: two species that react and diffuse on a periodic grid."""
    u, v = state.view(2, _SIDE, _SIDE)

    def spread(c: Tensor) -> Tensor:
        return c.roll(1, 0) + c.roll(-1, 0) + c.roll(1, 1) + c.roll(-1, 1) - 4 * c

    reaction = u * u * v - 3.4 * u
    return torch.stack([1 - u + reaction + 10 * spread(u), 10 * spread(v) - reaction]).flatten()


def _brusselator(task: str, backend: str, settings: Settings) -> Call:
    """The Jacobian times a vector, which jetfold takes from a sparse matrix."""
    state, vector = 0.5 + torch.rand(2, 2 * _SIDE**2, device=settings.device)
    F = transforms_of(backend)
    jacobian = F.jacfwd(_rates) if backend == FUNC else F.sparse.jacobian(_rates)
    matrix = compiled_for(backend, jacobian)
    return lambda: (matrix(state) @ vector,)


def _chain() -> tuple[Function, Tensor]:
    """Two rounds of messages along a helix of atoms."""
    k = torch.arange(_ATOMS)
    rest = torch.stack([1.1 * k, 0.6 * torch.cos(2.1 * k), 0.6 * torch.sin(2.1 * k)], 1)
    apart = (k[:, None] - k).abs()
    senders, receivers = ((apart > 0) & (apart <= _REACH)).nonzero().T
    waves, start = torch.linspace(0.5, 4, 16), torch.randn(_ATOMS, _FEATURES)
    rounds = [(_weight(16, _FEATURES), _weight(_FEATURES, _FEATURES)) for _ in range(2)]

    def energy(x: Tensor) -> Tensor:
        r = (x[senders] - x[receivers]).norm(dim=1, keepdim=True)
        basis, h = torch.sin(r * waves) / r, start
        for filters, mixing in rounds:
            inbox = torch.zeros_like(h).index_add(0, receivers, h[senders] * (basis @ filters))
            h = h + functional.silu(inbox @ mixing)
        return h.tanh().sum()

    return energy, rest + 0.03 * torch.randn_like(rest)


def _phonons(task: str, backend: str, settings: Settings) -> Call:
    with torch.device(settings.device):
        energy, x = _chain()
    hessian = transforms_of(backend).hessian(energy)
    return partial(compiled_for(backend, lambda x: (hessian(x),)), x)


def _log_wavefunction() -> Function:
    """Features of each electron and of each pair, pooled as in FermiNet, and one determinant."""
    singles = [_weight(12, _WIDTH), _weight(2 * _WIDTH + _PAIR_WIDTH, _WIDTH)]
    pairs, orbitals = _weight(4, _PAIR_WIDTH), _weight(_WIDTH, _ELECTRONS)
    identity = torch.eye(_ELECTRONS)

    def log_psi(x: Tensor) -> Tensor:
        offsets, r = x[:, None] - x, x.norm(dim=1, keepdim=True)
        distances = (offsets.square().sum(2) + identity).sqrt()
        one, two = torch.cat([x, r], 1), torch.cat([offsets, distances[..., None]], 2)
        for weight, pair in zip(singles, (two, (two @ pairs).tanh()), strict=True):
            one = (torch.cat([one, one.mean(0).expand_as(one), pair.mean(0)], 1) @ weight).tanh()
        log_size: Tensor = ((one @ orbitals + 4 * identity) * (-r).exp()).slogdet()[1]
        return log_size

    return log_psi


def _electrons(task: str, backend: str, settings: Settings) -> Call:
    with torch.device(settings.device):
        log_psi, walkers = _log_wavefunction(), torch.randn(_WALKERS, _ELECTRONS, 3)
    F = transforms_of(backend)
    # Forward mode is wrong through a mapped `slogdet` in torch.func, so all use reverse mode twice.
    laplacian = lambda x: F.jacrev(F.grad(log_psi))(x).view(x.numel(), -1).trace()
    return partial(compiled_for(backend, lambda x: (F.vmap(laplacian)(x),)), walkers)


def _workload(
    name: str, task: str, prepare: Callable[[str, str, Settings], Call], unknowns: int
) -> Workload:
    backends = (FUNC, JETFOLD, JIT)
    return Workload(name, FAMILY, (task,), (task,), backends, prepare, lambda: unknowns)


WORKLOADS = (
    _workload("brusselator", "jacobian", _brusselator, 2 * _SIDE**2),
    _workload("phonons", "hessian", _phonons, 3 * _ATOMS),
    _workload("electrons", "forward", _electrons, 3 * _ELECTRONS),
)
