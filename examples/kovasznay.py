"""Solve the steady Navier-Stokes equations for Kovasznay's flow behind a grid, at Re = 40.

    (v · ∇) v + ∇p = Δv / Re,    ∇ · v = 0    on [-0.5, 1] × [-0.5, 1.5]

A network maps a point to its velocity and pressure. It is given the equations and the velocity on
the boundary, and is compared with the closed form inside. One process trains it by a damped
Gauss-Newton method. Under torchrun the method is BFGS, and each rank takes a share of the points.

    python examples/kovasznay.py
    python examples/kovasznay.py --method bfgs
    python examples/kovasznay.py --impl torch.func
    torchrun --nproc-per-node 2 examples/kovasznay.py
"""

import argparse
import importlib
import math
import time
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

REYNOLDS = 40
CORNER = (-0.5, -0.5)
SIZE = (1.5, 2.0)
WIDTH = 24
STEPS = {"gauss-newton": 700, "bfgs": 4000}
REPORTS = 16


def exact_velocity(points):
    x, y = points.unbind(-1)
    rate = REYNOLDS / 2 - math.sqrt(REYNOLDS**2 / 4 + 4 * math.pi**2)
    wake, phase = torch.exp(rate * x), 2 * math.pi * y
    return torch.stack([1 - wake * phase.cos(), rate / (2 * math.pi) * wake * phase.sin()], dim=-1)


class Flow(nn.Module):
    """The two velocities and the pressure at a point. A first layer of sines suits a wavy flow."""

    def __init__(self):
        super().__init__()
        self.waves = nn.Linear(2, WIDTH)
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))

    def forward(self, point):
        return self.net(torch.sin(8 * self.waves(point)))


def equations(func, flow, point):
    """How far a flow is from the three equations at a point. `func` is jetfold or torch.func."""
    velocity = flow(point)[:2]
    jacobian = func.jacrev(flow)(point)
    laplacian = func.hessian(flow)(point).diagonal(dim1=1, dim2=2).sum(-1)
    momentum = jacobian[:2] @ velocity + jacobian[2] - laplacian[:2] / REYNOLDS
    divergence = jacobian[0, 0] + jacobian[1, 1]
    return torch.cat([momentum, divergence[None]])


def mismatch(flow, point):
    """The error at a boundary point, weighted against the equations."""
    return math.sqrt(5) * (flow(point)[:2] - exact_velocity(point))


class Loss(nn.Module):
    """The loss as a module: DistributedDataParallel must see the derivatives inside `forward`."""

    def __init__(self, func, flow, jit):
        super().__init__()
        self.func = func
        self.flow = flow
        self.evaluate = func.jit(self.loss) if jit else self.loss

    def loss(self, interior, boundary):
        inside = self.func.vmap(partial(equations, self.func, self.flow))(interior)
        outside = self.func.vmap(partial(mismatch, self.flow))(boundary)
        return inside.square().sum(1).mean() + outside.square().sum(1).mean()

    def forward(self, interior, boundary):
        return self.evaluate(interior, boundary)


def from_unit_square(points):
    return torch.tensor(CORNER) + torch.tensor(SIZE) * points


def draw_points(count, seed):
    """Spread `count` points inside the domain, and a quarter as many on its boundary."""
    interior = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(count)
    along = torch.linspace(0, 1, math.ceil(count / 16))
    sides = torch.cartesian_prod(along, torch.tensor([0.0, 1.0]))
    return from_unit_square(interior), from_unit_square(torch.cat([sides, sides.flip(-1)]))


def least_squares(func, flow, interior, boundary):
    """Two functions of the flattened weights: the residuals, and their Jacobian.

    The residuals' squares add up to the loss. Each depends on one point, so the Jacobian's rows are
    per-sample gradients.
    """
    shapes = {name: p.shape for name, p in flow.named_parameters()}

    def at_point(condition, weights, point):
        parts = zip(
            shapes.items(), weights.split([s.numel() for s in shapes.values()]), strict=True
        )
        named = {name: part.view(shape) for (name, shape), part in parts}
        return condition(partial(functional_call, flow, named), point)

    def rows(transform, weights):
        blocks = []
        for condition, points in (partial(equations, func), interior), (mismatch, boundary):
            each = func.vmap(transform(partial(at_point, condition)), in_dims=(None, 0))
            blocks.append(each(weights, points).flatten(0, 1) / math.sqrt(len(points)))
        return torch.cat(blocks)

    return partial(rows, lambda f: f), partial(rows, func.jacrev)


def gauss_newton(func, residuals, jacobian, weights, jit):
    """Minimise |r|² by Levenberg and Marquardt's method. Yield the weights and loss of each step.

    The step v solves (JᵀJ + λ) v = -Jᵀ r. The valley that it follows is curved, so the same solve
    for r″, the second derivative along v, bends it: this is geodesic acceleration.
    """

    def linearise(weights):
        J = jacobian(weights)
        return J, J.T @ J

    def second_derivative(weights, v):
        along = lambda f: lambda w: func.jvp(f, (w,), (v,))[1]
        return along(along(residuals))(weights)

    def solve(r):
        return -torch.cholesky_solve((r @ J)[:, None], factor)[:, 0]

    compiled = func.jit if jit else lambda f: f
    evaluate, linearise, bend = map(compiled, (residuals, linearise, second_derivative))
    r, damping, identity = evaluate(weights), 1e-2, torch.eye(len(weights), device=weights.device)
    while True:
        J, normal = linearise(weights)
        for _ in range(30):
            factor, failed = torch.linalg.cholesky_ex(normal + damping * identity)
            if not failed:
                v = solve(r)
                trial = weights + v + solve(bend(weights, v)) / 2
                if (new := evaluate(trial)) @ new < r @ r:
                    weights, r, damping = trial, new, damping / 2
                    break
            damping *= 3
        else:
            return  # no step is short enough to gain, so the loss is down to rounding
        yield weights, float(r @ r)


def bfgs(evaluate, weights):
    """Minimise by BFGS with backtracking, and yield the weights and the loss after each step.

    `evaluate` gives the loss and its gradient. The inverse Hessian H is dense, which for so few
    weights costs little and converges much sooner than L-BFGS.
    """
    H = torch.eye(len(weights), device=weights.device)
    loss, gradient = evaluate(weights)
    while True:
        s = -(H @ gradient)
        for _ in range(30):
            new_loss, new_gradient = evaluate(weights + s)
            if new_loss <= loss + 1e-4 * (gradient @ s):
                break
            s = s / 3
        y = new_gradient - gradient
        if (ys := y @ s) > 0:  # otherwise H would not stay positive definite
            Hy = H @ y
            w = ((1 + y @ Hy / ys) * s / 2 - Hy) / ys
            H.addmm_(torch.stack([s, w], dim=1), torch.stack([w, s]))  # H + s wᵀ + w sᵀ
        weights, loss, gradient = weights + s, new_loss, new_gradient
        yield weights, loss


def plot(grid, predicted, exact, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    streamlines, *panels = figure.subplots(1, 3)
    x, y = grid.permute(2, 1, 0).numpy()
    u, v = predicted.permute(2, 1, 0).numpy()
    streamlines.streamplot(x, y, u, v, color=u, cmap="viridis", density=1.4, linewidth=0.8)
    streamlines.set(xlabel="x", ylabel="y", title="streamlines, coloured by u")
    for axes, name, error in zip(panels, "uv", (predicted - exact).permute(2, 1, 0), strict=True):
        figure.colorbar(axes.pcolormesh(x, y, error.abs(), cmap="magma"))
        axes.set(xlabel="x", title=f"absolute error in {name}")
    figure.savefig(path, dpi=120)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--impl", choices=["jetfold", "torch.func"], default="jetfold")
    parser.add_argument("--method", choices=STEPS, help="default: bfgs under torchrun only")
    parser.add_argument("--jit", action="store_true", help="compile with jetfold.jit")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="kovasznay.png", help="where to save the plot")
    parser.add_argument("--points", type=int, default=512, help="interior points, over all ranks")
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    args = parser.parse_args()
    if args.jit and args.impl != "jetfold":
        parser.error("--jit needs --impl jetfold")
    distributed = dist.is_torchelastic_launched()
    if distributed and args.method == "gauss-newton":
        parser.error("--method gauss-newton runs on one process")
    args.method = args.method or ("bfgs" if distributed else "gauss-newton")
    args.steps = STEPS[args.method] if args.steps is None else args.steps
    return args


def solve(args, rank, ranks):
    func = importlib.import_module(args.impl)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(args.seed)
    start = time.perf_counter()
    flow = Flow().to(args.device)
    points = draw_points(args.points, args.seed)
    interior, boundary = (p.tensor_split(ranks)[rank].to(args.device) for p in points)

    ticks = torch.linspace(0, 1, 101)
    grid = from_unit_square(torch.cartesian_prod(ticks, ticks)).view(101, 101, 2).to(args.device)
    exact = exact_velocity(grid)

    @torch.no_grad()
    def errors():
        u, v = (flow(grid)[..., :2] - exact).norm(dim=(0, 1)) / exact.norm(dim=(0, 1))
        return f"u {u:.3e}, v {v:.3e}"

    def evaluate(weights):
        vector_to_parameters(weights, flow.parameters())
        flow.zero_grad()
        loss = loss_fn(interior, boundary)
        loss.backward()
        loss = loss.detach()
        if ranks > 1:  # DDP averages only the gradients, and all ranks must take the same steps
            dist.all_reduce(loss)
        return loss.item() / ranks, torch.cat([p.grad.flatten() for p in flow.parameters()])

    weights = parameters_to_vector(flow.parameters()).detach()
    if args.method == "bfgs":
        loss_fn = Loss(func, flow, args.jit)
        if ranks > 1:
            loss_fn = DistributedDataParallel(loss_fn)
        steps = bfgs(evaluate, weights)
    else:
        steps = gauss_newton(
            func, *least_squares(func, flow, interior, boundary), weights, args.jit
        )
    for step, (weights, loss) in enumerate(islice(steps, args.steps)):
        vector_to_parameters(weights, flow.parameters())
        if rank == 0 and step % math.ceil(args.steps / REPORTS) == 0:
            print(f"step {step:5}  loss {loss:.3e}  error {errors()}", flush=True)

    if rank == 0:
        print(f"relative L2 error: {errors()}")
        print(f"time: {time.perf_counter() - start:.1f} s with {args.impl}, ranks: {ranks}")
        plot(grid.cpu(), flow(grid)[..., :2].detach().cpu(), exact.cpu(), args.output)
        print(f"plot: {args.output}")


def main():
    args = parse_arguments()
    if dist.is_torchelastic_launched():
        if args.device.type == "cuda":  # each rank takes one of its machine's GPUs
            args.device = torch.device("cuda", dist.get_node_local_rank())
            torch.cuda.set_device(args.device)
        dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
        solve(args, dist.get_rank(), dist.get_world_size())
        dist.destroy_process_group()
    else:
        solve(args, rank=0, ranks=1)


if __name__ == "__main__":
    main()
