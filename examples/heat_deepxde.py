"""Solve the heat equation with DeepXDE, sped up by one line.

    u_t = u_xx / π²,    u(x, 0) = sin(πx),    u(0, t) = u(1, t) = 0

The solution is exp(-t) sin(πx). It needs `pip install deepxde`.

    python examples/heat_deepxde.py
    python examples/heat_deepxde.py --plain
"""

import argparse
import os
import time

import numpy as np

import jetfold

os.environ.setdefault("DDE_BACKEND", "pytorch")
import deepxde as dde


def equation(xt, u):
    return dde.grad.jacobian(u, xt, j=1) - dde.grad.hessian(u, xt, i=0, j=0) / np.pi**2


def exact(xt):
    return np.exp(-xt[:, 1:]) * np.sin(np.pi * xt[:, :1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plain", action="store_true", help="train without jetfold")
    parser.add_argument("--points", type=int, default=2500)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()

    dde.config.set_random_seed(0)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.IC(domain, exact, lambda _, at_start: at_start),
        dde.icbc.DirichletBC(domain, exact, lambda _, at_wall: at_wall),
    ]
    data = dde.data.TimePDE(domain, equation, conditions, args.points, 80, 160, "pseudo")
    model = dde.Model(data, dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "Glorot normal"))
    if not args.plain:
        jetfold.accelerate(model)

    start = time.perf_counter()
    model.compile("adam", lr=1e-3)
    model.train(args.steps)
    print(f"time: {time.perf_counter() - start:.1f} s")

    points = domain.random_points(10_000)
    error = dde.metrics.l2_relative_error(exact(points), model.predict(points))
    print(f"relative L2 error: {error:.4e}")


if __name__ == "__main__":
    main()
