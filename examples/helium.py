"""Find the ground state of the helium atom by variational Monte Carlo, with a neural wavefunction.

In atomic units, for electrons at distances r₁ and r₂ from the nucleus and r₁₂ from each other,

    H = -Δ / 2 - 2 / r₁ - 2 / r₂ + 1 / r₁₂

The energy is the mean of the local energy Hψ / ψ over positions drawn from ψ². No ψ has a lower one
than the ground state's -2.9037 hartree. Hartree-Fock, which ignores correlation, gives -2.8617.

    python examples/helium.py
    python examples/helium.py --impl torch.func
"""

import argparse
import importlib
import math
import time
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import nn

EXACT_ENERGY = -2.903724
CHARGE = 2
WIDTH = 16
REPORT_EVERY = 50


def distances(positions):
    """r₁, r₂ and r₁₂, from the six coordinates of the two electrons."""
    first, second = positions[..., :3], positions[..., 3:]
    return first.norm(dim=-1), second.norm(dim=-1), (first - second).norm(dim=-1)


class LogWavefunction(nn.Module):
    """log ψ. The spins are opposite, so ψ is symmetric in the positions and has no nodes."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, WIDTH),
            nn.Tanh(),
            nn.Linear(WIDTH, WIDTH),
            nn.Tanh(),
            nn.Linear(WIDTH, 1, bias=False),  # a bias would only rescale ψ
        )

    def forward(self, positions):
        r1, r2, r12 = distances(positions)
        # Kato's cusps: these slopes at r = 0 cancel the infinities of the potential. The network's
        # inputs are flat at r = 0, so that it cannot spoil them.
        cusps = -CHARGE * (r1 + r2) + r12 / (2 + r12)
        s1, s2, s12 = (torch.log1p(r**2) for r in (r1, r2, r12))
        features = torch.stack([s1 + s2, (s1 - s2) ** 2, s12], dim=-1)
        return cusps + self.net(features).squeeze(-1)


def local_energies(func, log_psi, walkers):
    """Hψ / ψ at each walker. `func` is jetfold or torch.func."""

    def local_energy(positions):
        # Δψ / ψ = Δ log ψ + |∇ log ψ|²
        laplacian = func.hessian(log_psi)(positions).trace()
        kinetic = -(laplacian + func.grad(log_psi)(positions).square().sum()) / 2
        r1, r2, r12 = distances(positions)
        return kinetic - CHARGE / r1 - CHARGE / r2 + 1 / r12

    return func.vmap(local_energy)(walkers)


@torch.no_grad()
def metropolis(log_psi, walkers, moves):
    """Move every walker along its own Markov chain, whose stationary density is ψ²."""
    current = log_psi(walkers)
    for _ in range(moves):
        proposals = walkers + 0.35 * torch.randn_like(walkers)
        proposed = log_psi(proposals)
        accept = torch.rand_like(current).log() < 2 * (proposed - current)
        walkers = torch.where(accept[:, None], proposals, walkers)
        current = torch.where(accept, proposed, current)
    return walkers


def plot(history, energy, error_bar, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(history, linewidth=1, label="training")
    axes.errorbar(len(history), energy, error_bar, fmt="o", capsize=4, label="final measurement")
    axes.axhline(EXACT_ENERGY, color="black", linestyle="--", label="exact")
    axes.set(xlabel="step", ylabel="energy (hartree)", title="The ground state of helium")
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--impl", choices=["jetfold", "torch.func"], default="jetfold")
    parser.add_argument("--jit", action="store_true", help="compile the energy with jetfold.jit")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="helium.png", help="where to save the plot")
    parser.add_argument("--walkers", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=400, help="Adam steps")
    parser.add_argument("--measurements", type=int, default=100, help="per walker, after training")
    args = parser.parse_args()
    if args.jit and args.impl != "jetfold":
        parser.error("--jit needs --impl jetfold")
    return args


def main():
    args = parse_arguments()
    func = importlib.import_module(args.impl)
    torch.manual_seed(args.seed)
    start = time.perf_counter()
    log_psi = LogWavefunction().to(args.device)
    energies_at = partial(local_energies, func, log_psi)
    if args.jit:
        energies_at = func.jit(energies_at)

    def sample(walkers):
        walkers = metropolis(log_psi, walkers, moves=10)
        with torch.no_grad():
            return walkers, energies_at(walkers)

    walkers = metropolis(log_psi, 0.5 * torch.randn(args.walkers, 6).to(args.device), moves=200)
    adam = torch.optim.Adam(log_psi.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, args.steps)
    history = []
    for step in range(args.steps):
        walkers, energies = sample(walkers)
        # H is Hermitian, so the gradient of the energy is 2 cov(local energy, ∂ log ψ / ∂ weights).
        adam.zero_grad()
        (2 * (energies - energies.mean()) * log_psi(walkers)).mean().backward()
        adam.step()
        schedule.step()
        history.append(energies.mean().item())
        if step % REPORT_EVERY == 0:
            print(f"step {step:4}  mean {history[-1]:.4f}  std {energies.std():.4f}", flush=True)

    # One walker's samples are correlated, but with the weights fixed the walkers are independent.
    # So the error bar comes from the spread of the walkers' own means.
    walkers = metropolis(log_psi, walkers, moves=200)
    means = walkers.new_zeros(args.walkers)
    for _ in range(args.measurements):
        walkers, energies = sample(walkers)
        means += energies / args.measurements
    energy, error_bar = means.mean().item(), means.std().item() / math.sqrt(args.walkers)

    print(f"energy: {energy:.5f} +/- {error_bar:.5f} hartree")
    print(f"error: {energy - EXACT_ENERGY:+.5f} against the exact {EXACT_ENERGY}")
    print(f"time: {time.perf_counter() - start:.1f} s with {args.impl}")
    plot(history, energy, error_bar, args.output)
    print(f"plot: {args.output}")


if __name__ == "__main__":
    main()
