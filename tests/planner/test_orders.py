"""Derivatives up to the fifth order: every plan against the literal nesting, and their vectors."""

import random

import pytest
import torch
import torch.nn.functional as nnf
from oracles import randn
from programs import (
    KINKED,
    SMOOTH,
    assert_every_plan_agrees,
    every_plan,
    mlp,
    random_program,
    seeds,
)
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jacrev, laplacian, vmap


def d(u, *axes):
    for axis in axes:
        u = (lambda g, i: lambda x: grad(g)(x)[i])(u, axis)
    return u


def random_operator(rng, u, n, order):
    """A scalar function of u and its derivatives, built from the inside out."""
    while order:
        i, j, w = rng.randrange(n), rng.randrange(n), rng.uniform(-2, 2)
        first = rng.choice([jacfwd, jacrev])(u)
        second = rng.choice([jacfwd, jacrev])(first)
        steps = [
            (1, lambda x, f=first, i=i: f(x)[i]),
            (1, lambda x, f=first, u=u, i=i, j=j, w=w: f(x)[i] + w * f(x)[j] - u(x)),
            (1, lambda x, f=first, u=u, i=i: f(x)[i] * (u(x) + x[0]).sin()),
            (1, lambda x, f=first: f(x).sum()),
            (2, lambda x, s=second: s(x).trace()),
            (2, lambda x, f=first, s=second, i=i, j=j, w=w: f(x)[i] - w * s(x)[j, j]),
            (2, lambda x, s=second, i=i, j=j: s(x)[i, j] * x[j].cos() + s(x)[0, 0]),
        ]
        taken, u = rng.choice([step for step in steps if step[0] <= order])
        order -= taken
    return u


@pytest.mark.parametrize("seed", seeds(45, quick=9))
def test_every_plan_of_a_random_operator_agrees_with_the_nesting(seed):
    rng, order = random.Random(seed), 3 + seed % 3
    n = rng.randint(1, 3 if order == 3 else 2)
    f, weights = random_program(rng, n, 1, SMOOTH + KINKED, length=7 - order)
    operator = random_operator(rng, lambda x: f(x)[0], n, order)
    assert_every_plan_agrees(vmap(operator), randn(2, n), weights if order == 3 else ())


FUNCTIONS = {
    "tanh": torch.tanh,
    "sin": torch.sin,
    "gelu": nnf.gelu,
    "power": lambda x: (2 + x.cos()) ** (1 + x.flip(0) ** 2),
    "quotient": lambda x: x.sin() / (3 + x.flip(0).sum(0).tanh()),
    "atan2": lambda x: torch.atan2(x, 2 + x.flip(0).cos()),
    "softmax": lambda x: x.softmax(0),
    "complex": lambda x: torch.exp(1j * x).real,
    "logdet": lambda x: torch.linalg.slogdet(torch.outer(x, x.flip(0)) + 5 * torch.eye(2))[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_fifth_derivative_is_the_difference_quotient_of_the_fourth(name):
    w, t, step = randn(2) / 2, randn(), 1e-5
    fourth = grad(grad(grad(grad(lambda t: (FUNCTIONS[name](w * t.sin()) * w).sum()))))
    quotient = (fourth(t + step) - fourth(t - step)) / (2 * step)
    assert_close(grad(fourth)(t), quotient, rtol=1e-6, atol=1e-7)


def test_a_high_derivative_has_its_closed_form():
    tenth, t = lambda t: (t * 0.5).exp() * t.sin(), randn(4)
    for _ in range(10):
        tenth = grad(tenth)
    assert_close(vmap(tenth)(t), ((0.5 + 1j) ** 10 * torch.exp((0.5 + 1j) * t)).imag)


def lap(u):
    return lambda x: hessian(u)(x).trace()


def by_arguments(u):
    f = lambda t, x: u(torch.stack([t, x]))
    u_t, u_x, u_xx = grad(f, 0), grad(f, 1), grad(grad(f, 1), 1)
    return lambda p: u_t(*p) + f(*p) * u_x(*p) - 0.01 * u_xx(*p)


OPERATORS = {
    "burgers": (2, 3, lambda u: lambda x: d(u, 1)(x) + u(x) * d(u, 0)(x) - d(u, 0, 0)(x) / 9),
    "burgers by arguments": (2, 3, by_arguments),
    "heat": (3, 4, lambda u: lambda x: grad(u)(x)[2] - 0.1 * hessian(u)(x)[:2, :2].trace()),
    "kuramoto": (2, 5, lambda u: lambda x: d(u, 1)(x) + d(u, 0, 0)(x) + d(u, 0, 0, 0, 0)(x)),
    "plate": (2, 9, lambda u: lambda x: sum(d(u, i, i, j, j)(x) for i in (0, 1) for j in (0, 1))),
    "trilaplacian": (3, 30, lambda u: lap(lap(lap(u)))),
    "graded plate": (2, 9, lambda u: lap(lambda x: (2 + x[0].sin()) * lap(u)(x))),
    "eighth": (1, 9, lambda u: d(u, *[0] * 8)),
    "sum of a Hessian": (9, 3, lambda u: lambda x: hessian(u)(x).sum()),
    "row of a Hessian": (20, 4, lambda u: lambda x: hessian(u)(x)[3]),
    "third": (10, 132, lambda u: jacfwd(hessian(u))),
    "gradient of a Laplacian": (20, 44, lambda u: grad(lap(u))),
    "eikonal beside one curvature": (20, 4, lambda u: lambda x: grad(u)(x).norm() - d(u, 0, 0)(x)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_vectors_of_an_operator(name):
    inputs, vectors, operator = OPERATORS[name]
    net, x = mlp([inputs, 4096, 4096, 1], dtype=torch.float32), torch.randn(500, inputs)
    with torch.no_grad():
        report = jetfold.explain(vmap(operator(lambda x: net(x)[0])), x)
    assert vectors <= report.flops / (len(x) * 2 * 4096**2) < 1.05 * vectors


@pytest.mark.parametrize("name", [name for name in OPERATORS if OPERATORS[name][0] < 4][:-3])
def test_value_of_an_operator(name):
    inputs, _, operator = OPERATORS[name]
    net = mlp([inputs, 3, 1])
    assert_every_plan_agrees(operator(lambda x: net(x)[0]), randn(inputs), [*net.parameters()])


@pytest.mark.parametrize("viscosity", [1e-30, 1e-3, 1e20])
def test_an_extreme_coefficient_stays_within_float32(viscosity):
    u, x = lambda x: (x[0] + 2 * x[1]).sin(), torch.tensor([[0.3, 0.4]])
    residual = vmap(lambda x: grad(u)(x)[1] - viscosity * hessian(u)(x)[0, 0])
    for (found,) in every_plan(residual, x)[0].values():
        assert_close(found, 2 * torch.tensor([1.1]).cos() + viscosity * torch.tensor([1.1]).sin())


SCOPES = {
    "mixed": lambda f: lambda x: grad(grad(grad(f, 0), 1), 0)(x[0], x[1]),
    "one point twice": lambda f: lambda x: jacfwd(lambda t: sum(grad(f, (0, 1))(t, t)))(x[0]),
    "both at one point": lambda f: lambda x: sum(hessian(f, (0, 1))(x[0], x[0])[1]),
    "new coordinates": lambda f: hessian(lambda x: grad(grad(f))(x[0].sin(), x[0] * x[1])),
    "one point from the other": lambda f: (
        lambda x: grad(f, 0)(x[0], t := x[0].cos()) - grad(grad(f, 1), 1)(x[0], t)
    ),
    "the value too": lambda f: hessian(
        lambda x: torch.mul(*jetfold.grad_and_value(lambda y: f(*y))(x))
    ),
    "a closed-over point": lambda f: (
        lambda x: hessian(lambda y: f(*y) * hessian(lambda z: f(*z))(x).trace())(x)
    ),
    "under a gradient by the other": lambda f: grad(
        lambda x: vmap(lambda t: grad(f, 1)(t, x[0]) - grad(grad(f))(t, x[0]))(x * x).sum()
    ),
}


@pytest.mark.parametrize("name", SCOPES)
def test_variables_keep_their_meaning_when_derivatives_are_gathered(name):
    net = mlp([2, 3, 1])
    program = SCOPES[name](lambda t, x: net(torch.stack([t, x]))[0])
    assert_every_plan_agrees(program, randn(2).requires_grad_(), [*net.parameters()])


def test_each_point_gets_its_own_method():
    few, many = mlp([2, 256, 256, 40]), mlp([30, 256, 256, 1])
    both = lambda x: (hessian(few)(x[:2]), hessian(many)(x))
    x = randn(500, 30)
    with torch.no_grad():
        together = jetfold.explain(vmap(both), x).flops
        apart = [jetfold.explain(vmap(hessian(f)), x[:, : f[0].in_features]) for f in (few, many)]
    assert together == sum(report.flops for report in apart)


def test_explain_names_a_limit():
    report = jetfold.explain(laplacian(lambda x: x.sin().sum()), torch.ones(20_000))
    assert "the planner met a limit: a derivative has too many entries" in str(report)


@pytest.mark.parametrize("space", [slice(1, None), slice(None, None, 2)])
def test_a_heat_equation_in_many_dimensions_makes_no_square_value(space):
    def residual(net):
        u = lambda x: net(x)[0]
        return vmap(lambda x: grad(u)(x)[0] - hessian(u)(x)[space, space].trace())

    report = jetfold.explain(residual(mlp([600, 8, 1])), randn(20, 600))
    assert report.flops < 20 * 600 * 8 * 10 and report.peak_bytes < 600 * 600 * 8
    assert_every_plan_agrees(residual(net := mlp([14, 3, 1])), randn(2, 14), [*net.parameters()])
