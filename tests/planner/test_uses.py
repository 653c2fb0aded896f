"""Use analysis may merge two entries of a derivative only if nothing tells them apart."""

import random

import pytest
import torch
from oracles import randn
from programs import assert_every_plan_agrees, every_plan, random_program, vectors_per_point

import jetfold
from jetfold import grad, hessian, jacfwd, jacrev, vmap


def _steps(factor):
    """Functions of two tensors of shape (3, 3, 3, 3) that are linear in them, or nearly so."""
    eye = torch.eye(3, dtype=torch.float64)
    return [
        lambda a, b: a + b,
        lambda a, b: a - 2 * b,
        lambda a, b: a.detach() + b,
        lambda a, b: a.transpose(0, 1) + b,
        lambda a, b: a.transpose(1, 2) - b,
        lambda a, b: a.transpose(2, 3) - b,
        lambda a, b: a.flip(0) - b,
        lambda a, b: a.flip(2, 3) + b,
        lambda a, b: a - b.mean(0),
        lambda a, b: a - b.sum(1, keepdim=True),
        lambda a, b: a - b[1],
        lambda a, b: a[:, :1] + b[:1],
        lambda a, b: a * factor,
        lambda a, b: a * factor[:, :1, :1, :1] + b / factor[0, 0].exp(),
        lambda a, b: a * eye[:, :, None, None] + b * eye,
        lambda a, b: a @ eye.flip(0) + b,
        lambda a, b: torch.einsum("st,tuij->suij", eye.roll(1, 0), a) - b,
        lambda a, b: torch.where(eye > 0, a, b),
        lambda a, b: torch.cat([a[:1], b[1:]]),
        lambda a, b: torch.cat([a[..., :1], b[..., 1:]], -1),
        lambda a, b: a[[2, 0, 1]] - b[:, :, [1, 1, 0]],
        lambda a, b: a.reshape(9, 9).T.reshape(a.shape) + b,
        lambda a, b: vmap(lambda u, v: u.mT + v, (0, 1))(a, b),
    ]


ENDS = [
    lambda h: h[..., 0, 0] + h[..., 1, 1],
    lambda h: h[..., 0, 1],
    lambda h: h.diagonal(0, 2, 3).sum(-1),
    lambda h: h.diagonal(0, 2, 3).sum(),
    lambda h: h[0, :, 2, 2] - h[1, :, 0, 2],
]


@pytest.mark.parametrize("seed", range(40))
def test_random_uses_across_samples_and_entries(seed):
    rng = random.Random(seed)
    f, weights = random_program(rng, 3, 3, length=3)
    factor = randn(3, 3, 3, 3).requires_grad_()
    steps, end = rng.choices(_steps(factor), k=rng.randint(1, 3)), rng.choice(ENDS)
    others = [rng.randrange(i + 1) for i in range(len(steps))]
    on_grid = seed % 2
    second = vmap(hessian(lambda x: f(x)[0])) if on_grid else hessian(f)

    def program(x):
        values = [vmap(second)(x)]
        for step, other in zip(steps, others, strict=True):
            values.append(step(values[-1], values[other]))
        return end(values[-1])

    x = randn(*[3] * (2 + on_grid)).requires_grad_()
    assert_every_plan_agrees(program, x, [*weights, factor])


def test_a_detached_entry_is_not_merged_with_a_live_one():
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)

    def use(x):
        h = hessian(lambda x: scale * (x[0] ** 2 + 5 * x[1] ** 2))(x)
        return h[0, 0].detach() + h[1, 1]

    for (result,) in every_plan(use, randn(2))[0].values():
        assert (result.item(), torch.autograd.grad(result, scale)[0].item()) == (24, 10)


FLUXES = [
    lambda f: lambda x: jacrev(f)(x)[0],
    lambda f: lambda x: x.sum().exp() * jacfwd(f)(x),
    lambda f: lambda x: (j := jacrev(f)(x)) / (1 + j.square().sum()).sqrt() + f(x)[:, None],
    lambda f: lambda x: grad(lambda y: f(y)[0])(x).sin() * grad(lambda y: f(y)[1])(x).detach(),
    lambda f: lambda x: jacrev(lambda y: f(y) * x[0])(x),
]


@pytest.mark.parametrize("flux", FLUXES)
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
def test_the_divergence_of_a_flux(flux, outer):
    f, weights = random_program(random.Random(1), 3, 2, length=4)
    divergence = vmap(lambda x: outer(flux(f))(x).diagonal(0, -2, -1).sum(-1))
    assert_every_plan_agrees(divergence, randn(4, 3).requires_grad_(), weights)


def test_a_flux_of_several_arguments():
    f, weights = random_program(random.Random(2), 3, 3, length=4)

    def flux(a, t):
        by_a, by_t = jacrev(lambda a, t: f(torch.cat([a, t[None]])), (0, 1))(a, t)
        return by_a * t, by_t.sin() + a[0]

    derivative = lambda x: jacfwd(flux, (0, 1))(x[:2], x[2])
    assert_every_plan_agrees(derivative, randn(3).requires_grad_(), weights)


@pytest.mark.parametrize(
    "operator",
    [
        lambda f: lambda x: vmap(torch.trace)(hessian(f)(x)),
        lambda f: lambda x: (x[0] * hessian(f)(x)).diagonal(0, 1, 2).sum(1),
        lambda f: lambda x: jacfwd(lambda y: jacrev(f)(y)[0])(x).trace(),
        lambda f: lambda x: jacrev(lambda y: y[0].exp() * jacrev(f)(y))(x).diagonal(0, 1, 2).sum(1),
    ],
)
def test_these_too_are_laplacians(operator):
    assert vectors_per_point(operator, 6, 4) == 1 + 6 + 1


@pytest.mark.parametrize("points", [10, 1_000_000])
def test_a_trace_outside_the_vmap_is_seen_at_any_batch_size(points):
    weight, x = randn(96, 20), randn(1, 20).expand(points, 20)
    f = lambda x: weight.T @ (weight @ x).tanh()
    inside = vmap(lambda x: hessian(f)(x).diagonal(0, 1, 2).sum(1))
    outside = lambda x: vmap(vmap(torch.trace))(vmap(hessian(f))(x))
    assert jetfold.explain(outside, x).flops == jetfold.explain(inside, x).flops
