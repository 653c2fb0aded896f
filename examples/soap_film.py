"""Find a soap film by finite elements and Newton's method, with a sparse Hessian.

A film over the square |x|, |y| <= 1.2 takes the least area that its rim allows. If the rim lies on
Scherk's surface, z = log(cos y / cos x), so does the whole film. The area of a mesh of triangles is
plain PyTorch; jetfold finds which heights meet, and SciPy solves for each step.

    python examples/soap_film.py
    python examples/soap_film.py --cells 400
"""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy.sparse import csr_array
from scipy.sparse.linalg import spsolve

import jetfold

HALF_WIDTH = 1.2


def mesh(cells):
    """The vertices of a square grid, and the corners of the two triangles in each of its cells."""
    line = torch.linspace(-HALF_WIDTH, HALF_WIDTH, cells + 1, dtype=torch.float64)
    vertices = torch.cartesian_prod(line, line)
    grid = torch.arange(len(vertices)).view(cells + 1, cells + 1)
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    return vertices, torch.stack([a, b, c, a, c, d], -1).view(-1, 3)


def newton(area, heights, steps):
    """The area is convex, so halving a step until it descends is enough."""
    slope, curvature = jetfold.grad(area), jetfold.sparse.hessian(area)
    for step in range(steps):
        gradient, matrix = slope(heights), curvature(heights)
        print(f"step {step:2}  area {area(heights):.10f}  slope {gradient.norm():.1e}", flush=True)
        if gradient.norm() < 1e-10:
            break
        parts = (x.numpy() for x in (matrix.values(), matrix.col_indices(), matrix.crow_indices()))
        change = torch.from_numpy(spsolve(csr_array(tuple(parts), matrix.shape), gradient.numpy()))
        while area(heights - change) > area(heights) + 1e-12:
            change /= 2
        heights = heights - change
    print(f"Hessian: {len(heights):,} rows, {len(matrix.values()):,} stored entries")
    return heights


def plot(vertices, film, exact, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    side = round(len(vertices) ** 0.5)
    x, y = vertices.T.view(2, side, side)
    fields = {"height": film, "error": film - exact}
    for axes, (title, field) in zip(figure.subplots(1, 2), fields.items(), strict=True):
        figure.colorbar(axes.contourf(x, y, field.view(side, side), 20, cmap="RdBu_r"))
        axes.set(title=title, xlabel="x", ylabel="y", aspect="equal")
    figure.savefig(path, dpi=150)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=128, help="along each side (at least 2)")
    parser.add_argument("--steps", type=int, default=50, help="at most so many of Newton's")
    parser.add_argument("--output", type=Path, default="soap_film.png", help="the plot")
    args = parser.parse_args()
    if args.cells < 2 or args.steps < 1:
        parser.error("--cells must be at least 2, and --steps at least 1")
    if not args.output.parent.is_dir():
        parser.error(f"the folder {args.output.parent} does not exist")
    return args


def main():
    args = parse_arguments()
    start = time.perf_counter()
    vertices, triangles = mesh(args.cells)
    x, y = vertices.T
    exact = (y.cos() / x.cos()).log()
    (inside,) = (vertices.abs().amax(1) < HALF_WIDTH - 1e-9).nonzero(as_tuple=True)

    def area(heights):
        film = exact.index_copy(0, inside, heights)
        a, b, c = torch.cat([vertices, film[:, None]], 1)[triangles].unbind(1)
        return torch.linalg.cross(b - a, c - a).norm(dim=1).sum() / 2

    # The first guess is a saddle that meets the rim at its corners and in the middle of its sides.
    guess = exact.max() * (x**2 - y**2) / HALF_WIDTH**2
    film = exact.index_copy(0, inside, newton(area, guess[inside], args.steps))

    print(f"relative L2 error: {(film - exact).norm() / exact.norm():.2e}")
    print(f"time: {time.perf_counter() - start:.1f} s")
    plot(vertices, film, exact, args.output)
    print(f"plot: {args.output}")


if __name__ == "__main__":
    main()
