"""The family `forces`: a force field on batches of molecules, each batch of other sizes.

The network passes scalar and vector features along an edge list, as PaiNN does. `forward` gives
energies and forces, and `backward` the gradient of a loss on both. Each call takes several steps,
on the next batches of a long cycle, so the first call holds all the planning.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jetfold._bench.workload import (
    AUTOGRAD,
    BACKWARD,
    FORWARD,
    FUNC,
    JETFOLD,
    JIT,
    Call,
    Settings,
    Workload,
    compiled_for,
    transforms_of,
)

_CUTOFF, _RADIAL, _SPECIES = 4.0, 16, 4
_STEPS = 8
_CYCLE = 256
"""More batches than any cache holds sizes."""


class Batch(NamedTuple):
    positions: Tensor
    species: Tensor
    senders: Tensor
    receivers: Tensor
    owners: Tensor
    """Each atom's molecule."""
    energies: Tensor
    forces: Tensor


def _batch(molecules: int, device: str) -> Batch:
    """Molecules of 9 to 27 atoms, on shaken sites of a cube, with random labels."""
    sites, counts = (
        1.6 * torch.cartesian_prod(*[torch.arange(3.0)] * 3),
        torch.randint(9, 28, (molecules,)),
    )
    positions = torch.cat([sites[torch.randperm(27)[:count]] for count in counts.tolist()])
    positions += 0.15 * torch.randn_like(positions)
    owners = torch.repeat_interleave(counts)
    near = (torch.cdist(positions, positions) < _CUTOFF) & (owners[:, None] == owners)
    receivers, senders = near.fill_diagonal_(False).nonzero().T.contiguous()
    labels = torch.randn(molecules), torch.randn_like(positions)
    parts = (positions, torch.randint(_SPECIES, owners.shape), senders, receivers, owners, *labels)
    return Batch(*(x.to(device) for x in parts))


def _mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter, self.send = nn.Linear(_RADIAL, 3 * width), _mlp(width, width, 3 * width)
        self.first, self.second = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.gate = _mlp(2 * width, width, 3 * width)

    def forward(
        self, s: Tensor, v: Tensor, batch: Batch, basis: Tensor, fade: Tensor, directions: Tensor
    ) -> tuple[Tensor, Tensor]:
        sent = self.send(s).index_select(0, batch.senders) * (self.filter(basis) * fade)
        a, b, c = sent.chunk(3, 1)
        arrows = directions[..., None] * b[:, None] + v.index_select(0, batch.senders) * c[:, None]
        s, v = s.index_add(0, batch.receivers, a), v.index_add(0, batch.receivers, arrows)
        p, q = self.first(v), self.second(v)
        a, b, c = self.gate(torch.cat([s, (q.square().sum(1) + 0.01).sqrt()], 1)).chunk(3, 1)
        return s + a + b * (p * q).sum(1), v + c[:, None] * p


class _Network(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.readout = nn.Embedding(_SPECIES, width), _mlp(width, width, 1)
        self.waves = nn.Parameter(torch.arange(1, _RADIAL + 1) * math.pi / _CUTOFF)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(depth))

    def forward(self, positions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The total energy, and each molecule's."""
        offsets = positions[batch.senders] - positions[batch.receivers]
        r = offsets.square().sum(1, keepdim=True).sqrt()
        edges = (r * self.waves).sin() / r, (1 + (r * (math.pi / _CUTOFF)).cos()) / 2, offsets / r
        s = self.embedding(batch.species)
        v = s.new_zeros(len(s), 3, s.shape[1])
        for layer in self.layers:
            s, v = layer(s, v, batch, *edges)
        each = self.readout(s)[:, 0]
        return each.sum(), torch.zeros_like(batch.energies).index_add(0, batch.owners, each)


def forces_workload(
    name: str, molecules: int, width: int, depth: int, cycle: int = _CYCLE
) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        network = _Network(width, depth).to(settings.device)
        batches = itertools.cycle([_batch(molecules, settings.device) for _ in range(cycle)])
        weights = list(network.requires_grad_(task == BACKWARD).parameters())
        slopes_of = transforms_of(backend).grad(network, has_aux=True)

        def predict(batch: Batch) -> tuple[Tensor, Tensor]:
            if backend != AUTOGRAD:
                slopes, energies = slopes_of(batch.positions, batch)
                return energies, -slopes
            total, energies = network(x := batch.positions.detach().requires_grad_(), batch)
            return energies, -torch.autograd.grad(total, x, create_graph=task == BACKWARD)[0]

        def loss_of(batch: Batch) -> Tensor:
            energies, forces = predict(batch)
            return (
                (energies - batch.energies).square().sum() + (forces - batch.forces).square().sum()
            ) / molecules

        prediction, loss = compiled_for(backend, predict), compiled_for(backend, loss_of)

        def step(batch: Batch) -> tuple[object, ...]:
            if task == FORWARD:
                return tuple(x.detach() for x in prediction(batch))
            value = loss(batch)
            return value.detach(), torch.autograd.grad(value, weights, materialize_grads=True)

        return lambda: [step(batch) for batch in itertools.islice(batches, _STEPS)][-1]

    def count_parameters() -> int:
        with torch.device("meta"):
            return sum(x.numel() for x in _Network(width, depth).parameters())

    tasks, backends = (FORWARD, BACKWARD), (AUTOGRAD, FUNC, JETFOLD, JIT)
    return Workload(name, "forces", tasks, (FORWARD,), backends, prepare, count_parameters)


WORKLOADS = (forces_workload("message_passing", molecules=8, width=64, depth=3),)
