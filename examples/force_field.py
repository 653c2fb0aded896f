"""Fit a message-passing network to the energies and forces of Morse clusters, then run dynamics.

Two atoms at a distance r have the energy (1 - exp(-a (r - 1)))² - 1. The clusters have 4 to 13
atoms, so every batch has other numbers of atoms and edges. Nothing is padded. The forces are the
network's gradient, so they conserve energy, up to the error of the integrator.

    python examples/force_field.py
    python examples/force_field.py --impl torch.func
"""

import argparse
import importlib
import math
import time
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

STIFFNESS = 2.5
CUTOFF = 3.0
WIDTH, RADIAL, DEPTH = 32, 16, 2
BATCH = 16
TIME_STEP = 0.005
REPORT_EVERY = 100


class Batch(NamedTuple):
    """Several clusters as one graph. `owners` gives each atom's cluster."""

    positions: torch.Tensor
    senders: torch.Tensor
    receivers: torch.Tensor
    owners: torch.Tensor
    energies: torch.Tensor
    forces: torch.Tensor


def morse(positions):
    return ((1 - torch.exp(-STIFFNESS * (torch.pdist(positions) - 1))) ** 2 - 1).sum()


def draw_cluster():
    """Some sites of a close-packed lattice that lie near one point, shaken, with their labels."""
    cells = torch.cartesian_prod(*[torch.arange(-2.0, 3.0)] * 3)
    sites = cells[cells.sum(1) % 2 == 0] / math.sqrt(2)
    count = int(torch.randint(4, 14, ()))
    nearest = (sites - torch.rand(3)).norm(dim=1).argsort()[:count]
    positions = (sites[nearest] + 0.07 * torch.randn(count, 3)).requires_grad_()
    energy = morse(positions)
    (slopes,) = torch.autograd.grad(energy, positions)
    return positions.detach(), energy.detach(), -slopes


def neighbours(positions, owners):
    """Both directions of each pair of one cluster's atoms within the cutoff."""
    near = (torch.cdist(positions, positions) < CUTOFF) & (owners[:, None] == owners)
    return near.fill_diagonal_(False).nonzero().T.contiguous()


def collate(clusters, device):
    positions, energies, forces = zip(*clusters, strict=True)
    owners = torch.repeat_interleave(torch.tensor([len(x) for x in positions]))
    positions = torch.cat(positions)
    parts = (*neighbours(positions, owners), owners, torch.stack(energies), torch.cat(forces))
    return Batch(*(x.to(device) for x in (positions, *parts)))


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs))


class Network(nn.Module):
    """Each atom's energy. A message is its sender's features times a filter of the distance."""

    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("centres", torch.linspace(0.6, CUTOFF, RADIAL))
        self.filters = nn.ModuleList(nn.Linear(RADIAL, WIDTH) for _ in range(DEPTH))
        self.updates = nn.ModuleList(mlp(WIDTH, WIDTH) for _ in range(DEPTH))
        self.readout = mlp(WIDTH, 1)

    def forward(self, positions, senders, receivers):
        r = (positions[senders] - positions[receivers]).square().sum(1, keepdim=True).sqrt()
        basis = torch.exp(-(((r - self.centres) * (RADIAL / CUTOFF)) ** 2) / 2)
        fade = (1 + torch.cos(r * (math.pi / CUTOFF))) / 2  # no jump when an edge comes or goes
        features = self.start.expand(len(positions), WIDTH)
        for weigh, update in zip(self.filters, self.updates, strict=True):
            messages = features[senders] * weigh(basis) * fade
            arriving = positions.new_zeros(len(positions), WIDTH).index_add(0, receivers, messages)
            features = features + update(arriving)
        return self.readout(features)[:, 0]


def predict(func, network, batch):
    """Each cluster's energy, and each atom's force."""

    def total(positions):
        each = network(positions, batch.senders, batch.receivers)
        return each.sum(), torch.zeros_like(batch.energies).index_add(0, batch.owners, each)

    slopes, energies = func.grad(total, has_aux=True)(batch.positions)
    return energies, -slopes


def dynamics(func, network, cluster, steps, device):
    """Velocity Verlet from rest, with unit masses. Gives the kinetic and potential energies."""
    batch = collate([cluster], device)
    velocities, history = torch.zeros_like(batch.positions), []
    with torch.no_grad():
        potential, forces = predict(func, network, batch)
        for _ in range(steps):
            history.append((velocities.square().sum().item() / 2, potential.item()))
            velocities += forces * (TIME_STEP / 2)
            positions = batch.positions + velocities * TIME_STEP
            senders, receivers = neighbours(positions, batch.owners)
            batch = batch._replace(positions=positions, senders=senders, receivers=receivers)
            potential, forces = predict(func, network, batch)
            velocities += forces * (TIME_STEP / 2)
    return torch.tensor(history, dtype=torch.float64)


def plot(losses, true_forces, forces, history, path):
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    training, parity, motion = figure.subplots(1, 3)
    training.semilogy(losses, linewidth=0.7)
    training.set(xlabel="step", ylabel="loss", title="Training")
    parity.plot(true_forces.flatten().cpu(), forces.flatten().cpu(), ".", markersize=2)
    parity.axline((0, 0), slope=1, color="black", linewidth=0.7)
    parity.set(xlabel="true force", ylabel="predicted force", title="Held-out clusters")
    times, changes = torch.arange(len(history)) * TIME_STEP, history - history[0]
    motion.plot(times, changes, label=["kinetic", "potential"])
    motion.plot(times, changes.sum(1), color="black", label="total")
    motion.set(xlabel="time", ylabel="change of energy", title="Molecular dynamics")
    motion.legend()
    figure.savefig(path, dpi=120)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--impl", choices=["jetfold", "torch.func"], default="jetfold")
    parser.add_argument("--jit", action="store_true", help="compile the loss with jetfold.jit")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="force_field.png", help="where to save the plot")
    parser.add_argument("--clusters", type=int, default=512, help="to train on")
    parser.add_argument("--steps", type=int, default=1000, help="Adam steps")
    parser.add_argument("--md-steps", type=int, default=400, help="steps of molecular dynamics")
    args = parser.parse_args()
    if args.jit and args.impl != "jetfold":
        parser.error("--jit needs --impl jetfold")
    if min(args.clusters, args.md_steps) < 1:
        parser.error("--clusters and --md-steps must be at least 1")
    return args


def main():
    args = parse_arguments()
    func = importlib.import_module(args.impl)
    torch.manual_seed(args.seed)
    start = time.perf_counter()
    clusters = [draw_cluster() for _ in range(args.clusters)]
    held_out = [draw_cluster() for _ in range(64)]
    network = Network().to(args.device)

    def loss_of(batch):
        energies, forces = predict(func, network, batch)
        misfit = (energies - batch.energies).square().mean()
        return (forces - batch.forces).square().mean() + misfit / 100

    if args.jit:
        loss_of = func.jit(loss_of)
    adam = torch.optim.Adam(network.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, args.steps)
    losses = []
    for step in range(args.steps):
        chosen = torch.randint(args.clusters, (BATCH,)).tolist()
        batch = collate([clusters[i] for i in chosen], args.device)
        adam.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        adam.step()
        schedule.step()
        losses.append(loss.item())
        if step % REPORT_EVERY == 0:
            sizes = f"{len(batch.positions):3} atoms  {len(batch.senders):4} edges"
            print(f"step {step:4}  {sizes}  loss {losses[-1]:.3e}", flush=True)

    test = collate(held_out, args.device)
    with torch.no_grad():
        _, forces = predict(func, network, test)
    error = (forces - test.forces).norm() / test.forces.norm()
    largest = max(held_out, key=lambda cluster: len(cluster[0]))
    history = dynamics(func, network, largest, args.md_steps, args.device)
    drift = (history.sum(1) - history[0].sum()).abs().max()

    print(f"relative L2 error: {error:.3e} in the forces of {len(held_out)} held-out clusters")
    hottest = history[:, 0].max()
    print(f"energy drift: {drift:.2e} in {args.md_steps} steps (kinetic: up to {hottest:.2f})")
    print(f"time: {time.perf_counter() - start:.1f} s with {args.impl}")
    plot(losses, test.forces, forces, history, args.output)
    print(f"plot: {args.output}")


if __name__ == "__main__":
    main()
