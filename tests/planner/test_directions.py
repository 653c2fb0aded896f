"""A derivative that is contracted with values takes those as its directions."""

import random

import pytest
import torch
from oracles import randn
from programs import assert_every_plan_agrees, mlp, random_program, vectors_per_point

import jetfold
from jetfold import grad, hessian, hvp, jacfwd, vhp, vmap

RANK = 3


def sigma(x):
    mixing = torch.linspace(-4, 9, len(x) * RANK, dtype=x.dtype).view(-1, RANK).sin()
    return (1 + x.sin() / 2)[:, None] * mixing


def with_time(u, x):
    s, g = sigma(x[1:]), grad(u)(x)
    return g[0] + x[1:] @ g[1:] + 0.5 * (s @ s.T * hessian(u)(x)[1:, 1:]).sum()


def probes(u, x, form):
    return vmap(lambda v: form(u, x, v))(sigma(x).T).mean()


# name: (vectors, the operator at one point)
OPERATORS = {
    "trace": (RANK + 2, lambda u, x: ((s := sigma(x)) @ s.T @ hessian(u)(x)).trace()),
    "scaled": (RANK + 2, lambda u, x: (0.5 * (s := sigma(x)) @ s.T @ hessian(u)(x)).trace()),
    "sandwich": (RANK + 2, lambda u, x: ((s := sigma(x)).T @ hessian(u)(x) @ s).trace()),
    "entrywise": (RANK + 2, lambda u, x: ((hessian(u)(x) @ (s := sigma(x))) * s).sum()),
    "einsum": (RANK + 2, lambda u, x: torch.einsum("ir,jr,ij", s := sigma(x), s, hessian(u)(x))),
    "drift": (
        RANK + 2,
        lambda u, x: ((s := sigma(x)) @ s.T * hessian(u)(x)).sum() / 2 - x @ grad(u)(x),
    ),
    "time": (RANK + 2, with_time),
    "hamilton-jacobi": (
        RANK + 2,
        lambda u, x: ((s := sigma(x)) @ s.T @ hessian(u)(x)).trace() - grad(u)(x).square().sum(),
    ),
    "quadratic form": (3, lambda u, x: x.cos() @ hessian(u)(x) @ x.cos()),
    "outer product": (3, lambda u, x: (torch.outer(x, x) * hessian(u)(x)).sum()),
    "two vectors": (4, lambda u, x: x.cos() @ hessian(u)(x) @ x.sin()),
    "product": (4, lambda u, x: hessian(u)(x) @ x.sin()),
    "along the gradient": (3, lambda u, x: (g := grad(u)(x)) @ hessian(u)(x) @ g),
    "hvp": (3, lambda u, x: x.cos() @ hvp(u, (x,), (x.cos(),))[1][0]),
    "vhp": (3, lambda u, x: (vhp(u, (x,), (x.cos(),))[1][0] * x.cos()).sum()),
    "probes": (RANK + 2, lambda u, x: probes(u, x, lambda u, x, v: v @ hessian(u)(x) @ v)),
    "hvp of probes": (
        RANK + 2,
        lambda u, x: probes(u, x, lambda u, x, v: v @ hvp(u, (x,), (v,))[1][0]),
    ),
    "third order": (4, lambda u, x: jacfwd(hessian(u))(x) @ x @ x @ x),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_each_direction_costs_one_vector(name):
    vectors, operator = OPERATORS[name]
    at_a_point = lambda net: lambda x: operator(lambda y: net(y)[0], x)
    assert vectors_per_point(at_a_point, 30, 1, points=64, width=256) == vectors


@pytest.mark.parametrize("name", OPERATORS)
def test_every_plan_along_values_agrees_with_the_nesting(name):
    net = mlp([4, 3, 1])
    operator = vmap(lambda x: OPERATORS[name][1](lambda y: net(y)[0], x))
    assert_every_plan_agrees(operator, randn(2, 4).requires_grad_(), [*net.parameters()])


def test_thousands_of_inputs_make_no_square_value():
    net, x = mlp([2000, 16, 1]), randn(2000)
    for name in ("drift", "time", "hvp of probes"):
        report = jetfold.explain(lambda x, k=name: OPERATORS[k][1](lambda y: net(y)[0], x), x)
        assert report.peak_bytes < 2000 * 2000


def largest(x):
    return x.topk(RANK).indices


# name: (vectors, the entries that are read)
ENTRIES = {
    "diagonal": (RANK + 2, lambda h, i: h.diagonal()[i].sum()),
    "weighted": (RANK + 2, lambda h, i: (h.diagonal() * torch.arange(len(h)))[i].sum()),
    "pairs": (RANK + 2, lambda h, i: h[i, i].sum()),
    "other pairs": (2 * RANK + 2, lambda h, i: h[i, i - len(h) + 1 - 2 * i.sign()].sum()),
    "block": (RANK + 2, lambda h, i: h[i[:, None], i].square().sum()),
    "rows, then columns": (RANK + 2, lambda h, i: h[i][:, i].square().sum()),
    "one by one": (5, lambda h, i: h[3, 3] + h[7, 7] + h[-1, -1]),
    "scattered": (6, lambda h, i: h[3, 7] + h[1, -1]),
    "adjacent": (4, lambda h, i: h[3, 4] * h[4, 4] + h[3, 3]),
}


def entries_of(net, name):
    return lambda x: ENTRIES[name][1](hessian(lambda y: net(y)[0])(x), largest(x))


@pytest.mark.parametrize("name", ENTRIES)
def test_a_few_entries_cost_a_vector_each_and_no_square_value(name):
    at_a_point = lambda net: entries_of(net, name)
    assert vectors_per_point(at_a_point, 30, 1, points=64, width=256) <= ENTRIES[name][0]
    report = jetfold.explain(entries_of(mlp([2000, 16, 1]), name), randn(2000))
    assert report.peak_bytes < 2000 * 2000


@pytest.mark.parametrize("name", ENTRIES)
def test_every_plan_for_a_few_entries_agrees_with_the_nesting(name):
    net = mlp([40, 3, 1])
    operator = vmap(entries_of(net, name))
    assert_every_plan_agrees(operator, randn(2, 40).requires_grad_(), [*net.parameters()])


def test_new_indices_keep_the_plan():
    net, x = mlp([40, 3, 2]), randn(5, 40)
    estimate = vmap(lambda x, i: hessian(net)(x)[:, i, i].sum(-1), (0, None))
    whole = vmap(hessian(net))(x)
    for i in torch.randint(-40, 40, (3, 4)):
        torch.testing.assert_close(estimate(x, i), whole[..., i, i].sum(-1))
        assert "along values" in str(jetfold.explain(estimate, x, i))
    with pytest.raises(IndexError):
        estimate(x, i + 80)


def _steps(a):
    """Functions of a tensor whose axes are all of size 3, and of three values."""
    m, v = a[0], a[1, 0]
    return [
        lambda h: h @ v,
        lambda h: h @ m[:, :2] @ m[:2] if h.dim() else h,
        lambda h: h * v,
        lambda h: h * (m[:, :2] @ m[:2]) if h.dim() > 1 else h / v[0],
        lambda h: -h.movedim(0, -1),
        lambda h: h.diagonal(0, 0, -1) if h.dim() > 1 else h,
        lambda h: h.sum(-1),
        lambda h: (h[..., 1:] * v[:2]).sum(-1),
        lambda h: h[..., ::2] @ v[1:],
        lambda h: h[1],
        lambda h: (h / torch.outer(v, v).exp()).sum(-1),
    ]


@pytest.mark.parametrize("seed", range(24))
def test_random_contractions(seed):
    rng = random.Random(seed)
    f, weights = random_program(rng, 3, 3, length=2)
    a = randn(2, 3, 3).requires_grad_()
    steps = rng.choices(range(len(_steps(a))), k=4)

    def program(x):
        values, options = [hessian(f)(x)], _steps(a * x.cos())
        for step in steps:
            values.append(options[step](values[-1]) if values[-1].dim() else values[-1])
        return values[-1] @ x if values[-1].dim() else values[-1], values[2] * (seed % 3 == 0)

    assert_every_plan_agrees(lambda x: program(x)[: 1 + seed % 2], randn(3), [*weights, a])
