"""Solve Burgers' equation with a physics-informed neural network.

    u_t + u u_x = ν u_xx,    u(x, 0) = -sin(πx),    u(±1, t) = 0,    ν = 0.01 / π

This is the problem of Raissi, Perdikaris and Karniadakis (2019). A thin shock forms at x = 0. The
network is trained with Adam and then with a quasi-Newton method, on points that are redrawn where
the residual is large, and is compared with the Cole-Hopf solution.

    python examples/burgers.py
    python examples/burgers.py --impl torch.func
"""

import argparse
import importlib
import math
import time
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

VISCOSITY = 0.01 / math.pi
WIDTH = 20
REDRAW_EVERY = 250


class Velocity(nn.Module):
    """u at a point (x, t). The initial and boundary conditions hold for any weights."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, WIDTH),
            nn.Tanh(),
            nn.Linear(WIDTH, WIDTH),
            nn.Tanh(),
            nn.Linear(WIDTH, WIDTH),
            nn.Tanh(),
            nn.Linear(WIDTH, 1),
        )

    def forward(self, point):
        x, t = point.unbind(-1)
        return -torch.sin(math.pi * x) + t * (1 - x**2) * self.net(point).squeeze(-1)


def residuals(func, u, points):
    """How far `u` is from the equation at each point. `func` is jetfold or torch.func."""

    def residual(point):
        u_x, u_t = func.grad(u)(point)
        u_xx = func.hessian(u)(point)[0, 0]
        return u_t + u(point) * u_x - VISCOSITY * u_xx

    return func.vmap(residual)(points)


@torch.no_grad()
def draw_points(func, u, count):
    """Spread half of the points evenly, and draw the rest in proportion to the squared residual."""
    square = torch.quasirandom.SobolEngine(2, scramble=True).draw(10 * count)
    points = square * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0])
    points = points.to(next(u.parameters()).device)
    even, candidates = points[: count // 2], points[count // 2 :]
    chosen = torch.multinomial(residuals(func, u, candidates).square(), count - len(even))
    return torch.cat([even, candidates[chosen]])


class SelfScaledBroyden:
    """A quasi-Newton method of Broyden's family, with Al-Baali's scaling of the inverse Hessian.

    It keeps a dense matrix, so it suits up to a few thousand weights. On this problem it gets much
    further than L-BFGS.
    """

    def __init__(self, parameters):
        self.parameters = list(parameters)
        weights = parameters_to_vector(self.parameters)
        self.inverse_hessian = torch.eye(len(weights), device=weights.device)

    def minimize(self, loss_fn, steps):
        """Take up to `steps` steps and return the loss. The curvature carries over to next time."""

        def evaluate(weights):
            vector_to_parameters(weights, self.parameters)
            loss = loss_fn()
            gradients = torch.autograd.grad(loss, self.parameters)
            return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])

        weights = parameters_to_vector(self.parameters).detach()
        loss, gradient = evaluate(weights)
        decrease = math.inf
        for _ in range(steps):
            direction = -(self.inverse_hessian @ gradient)
            slope = float(gradient @ direction)
            # A full step is often too long, so start from one that would repeat the last decrease.
            guess = min(1.0, -2 * decrease / slope)
            found = wolfe_search(evaluate, weights, direction, loss, slope, guess)
            if found is None:
                break
            length, new_loss, new_gradient = found
            step = length * direction
            self.update(step, new_gradient - gradient, -length * float(step @ gradient))
            decrease = loss - new_loss
            weights, loss, gradient = weights + step, new_loss, new_gradient
        vector_to_parameters(weights, self.parameters)
        return loss

    def update(self, s, y, sBs):
        """Learn from a step s that changed the gradient by y. B is the inverse of the matrix H.

        H ← (H - Hy Hyᵀ / yHy + φ yHy v vᵀ) / τ + s sᵀ / ys,    v = s / ys - Hy / yHy

        φ = τ = 1 is BFGS. Here both follow from how badly H predicted the step's curvature.
        """
        Hy = self.inverse_hessian @ y
        ys, yHy = float(y @ s), float(y @ Hy)
        b, h = sBs / ys, yHy / ys
        a = max(b * h - 1, 1e-12)  # never negative but for rounding, by Cauchy-Schwarz
        rho = min(1, h * (1 - math.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        root = sigma ** (1 / (1 - len(s)))
        shrink = min(1, 1 / b)
        tau = shrink * min(root, 1 / theta) if theta > 0 else min(shrink * root, sigma)
        phi = (1 - theta) / sigma

        vectors = torch.stack([Hy, s / ys - Hy / yHy, s], dim=1)
        factors = s.new_tensor([-1 / (yHy * tau), phi * yHy / tau, 1 / ys])
        self.inverse_hessian.addmm_(vectors * factors, vectors.T, beta=1 / tau)


def wolfe_search(evaluate, weights, direction, loss, slope, length):
    """Find a step that lowers the loss and flattens its slope: its length, loss and gradient."""
    short, long = 0.0, math.inf
    for _ in range(30):
        new_loss, gradient = evaluate(weights + length * direction)
        if not new_loss <= loss + 1e-4 * length * slope:  # a NaN also counts as too long
            long = length
        elif gradient @ direction < 0.9 * slope:
            short = length
        else:
            return length, new_loss, gradient
        length = min((short + long) / 2, 4 * length)
    return None


def cole_hopf(points):
    """The exact solution: a weighted mean of the initial values at y = x - √(4νt) z.

    The weights are exp(-z² - cos(πy) / (2πν)). They are smooth and negligible beyond |z| = 12, so a
    plain sum over an even grid converges to rounding error.
    """
    x, t = points.unsqueeze(-1).unbind(-2)
    z = torch.linspace(-12, 12, 201, device=points.device)
    y = x - (4 * VISCOSITY * t).sqrt() * z
    weights = (-(z**2) - torch.cos(math.pi * y) / (2 * math.pi * VISCOSITY)).softmax(-1)
    return -(weights * torch.sin(math.pi * y)).sum(-1)


def plot(grid, predicted, exact, path):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    field, slices, error = figure.subplots(1, 3)
    x, t = grid.unbind(-1)
    for axes, values, title, colours in [
        (field, predicted, "u(x, t)", "RdBu_r"),
        (error, (predicted - exact).abs(), "absolute error", "magma"),
    ]:
        figure.colorbar(axes.pcolormesh(t, x, values, cmap=colours))
        axes.set(xlabel="t", ylabel="x", title=title)
    for i in (10, 30, 90):
        slices.plot(x[:, i], predicted[:, i], linewidth=3, label=f"t = {t[0, i]:.1f}")
        slices.plot(x[:, i], exact[:, i], "k--", linewidth=1)
    slices.set(xlabel="x", ylabel="u", title="network, and Cole-Hopf (dashed)")
    slices.legend()
    figure.savefig(path, dpi=120)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--impl", choices=["jetfold", "torch.func"], default="jetfold")
    parser.add_argument("--jit", action="store_true", help="compile the loss with jetfold.jit")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="burgers.png", help="where to save the plot")
    parser.add_argument("--points", type=int, default=1500, help="collocation points")
    parser.add_argument("--adam-steps", type=int, default=500)
    parser.add_argument("--steps", type=int, default=4750, help="quasi-Newton steps")
    args = parser.parse_args()
    if args.jit and args.impl != "jetfold":
        parser.error("--jit needs --impl jetfold")
    return args


def main():
    args = parse_arguments()
    func = importlib.import_module(args.impl)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(args.seed)
    start = time.perf_counter()
    u = Velocity().to(args.device)

    def loss_fn(points):
        return residuals(func, u, points).square().mean()

    if args.jit:
        loss_fn = func.jit(loss_fn)

    grid = torch.cartesian_prod(torch.linspace(-1, 1, 256), torch.arange(100) / 100)
    grid = grid.view(256, 100, 2).to(args.device)
    exact = cole_hopf(grid)

    @torch.no_grad()
    def error():
        return (u(grid) - exact).norm() / exact.norm()

    def report(method, step, loss):
        print(f"{method:7} {step:5}  loss {loss:.3e}  error {error():.2e}", flush=True)

    adam = torch.optim.Adam(u.parameters(), lr=5e-3)
    for step in range(args.adam_steps):
        if step % REDRAW_EVERY == 0:
            points = draw_points(func, u, args.points)
        adam.zero_grad()
        loss = loss_fn(points)
        loss.backward()
        adam.step()
        if step % REDRAW_EVERY == 0:
            report("Adam", step + 1, loss.item())

    broyden = SelfScaledBroyden(u.parameters())
    for step in range(0, args.steps, REDRAW_EVERY):
        steps = min(REDRAW_EVERY, args.steps - step)
        # In the end the error comes from the gaps between the points, so finish on more of them.
        finishing = step >= 0.85 * args.steps
        points = draw_points(func, u, 4 * args.points if finishing else args.points)
        report("Broyden", step + steps, broyden.minimize(partial(loss_fn, points), steps))

    print(f"relative L2 error: {error():.3e}")
    print(f"time: {time.perf_counter() - start:.1f} s with {args.impl}")
    plot(grid.cpu(), u(grid).detach().cpu(), exact.cpu(), args.output)
    print(f"plot: {args.output}")


if __name__ == "__main__":
    main()
