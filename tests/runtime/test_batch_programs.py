"""Random programs over whole batches, in tiles: what is sunk into a loop must give the same."""

import random

import pytest
import torch
from oracles import randn
from programs import gradients
from torch.testing import assert_close

import jetfold

SIZE = 13


def pointwise(F, rng, w):
    """A derivative of a small network, from three entries to three."""
    f = lambda x: w @ (w @ x).tanh() * x.sin()
    return rng.choice(
        [
            f,
            lambda x: F.jacrev(f)(x)[1],
            lambda x: F.hessian(f)(x).diagonal(0, 1, 2).sum(1),
            lambda x: F.hessian(f)(x)[0] @ f(x),
            lambda x: F.jvp(f, (x,), (x.cos(),))[1],
            lambda x: F.vmap(lambda s: (f(x) * s).sum().cos())(x),
        ]
    )


def across(rng, w):
    """A function of two values of shape (SIZE, 3), which may or may not keep the points apart."""
    return rng.choice(
        [
            lambda a, b: a * b,
            lambda a, b: a - b.mean(0),
            lambda a, b: a / (1 + b.var(0)),
            lambda a, b: a * b.square().mean().detach(),
            lambda a, b: a.softmax(0) + b.softmax(1),
            lambda a, b: a @ w + b[:, :1],
            lambda a, b: (a @ b.T) @ a / SIZE,
            lambda a, b: a @ (a.T @ b) / SIZE,
            lambda a, b: a.flip(0) + b.cumsum(0) / SIZE,
            lambda a, b: torch.cat([a[:4], b[4:]]),
            lambda a, b: torch.cat([a[:, 1:], b[:, [2]]], 1),
            lambda a, b: a.reshape(3, SIZE).T + b[0],
            lambda a, b: torch.where(b > 0, a, 0.5 * b) * torch.linspace(0, 1, SIZE)[:, None],
            lambda a, b: (a[:, None] * b[None]).sin().mean(1),
            lambda a, b: (a[:, :, None] * b[:, None]).diagonal(0, 1, 2) + b.amax(0),
        ]
    )


def program(F, seed):
    def f(x, w):
        rng, values = random.Random(seed), [x]
        for step in range(5):
            a, b = values[-1], rng.choice(values)
            if step and rng.random() < 0.6:
                values.append(across(rng, w)(a, b).tanh())
            elif rng.random() < 0.3:
                values.append(F.vmap(pointwise(F, rng, w), 1, 1)(rng.choice([a, b]).T).T)
            else:
                values.append(F.vmap(pointwise(F, rng, w))(rng.choice([a, b])))
        boundary = F.vmap(pointwise(F, rng, w))(x[:5])
        return values[-1].square().mean() + values[-2].sum() / 9 + boundary.mean()

    outermost = [
        lambda x, w: [(F.functionalize(f) if F is jetfold else f)(x, w)],  # only to trace it whole
        lambda x, w: F.grad(f, (0, 1))(x, w),
        lambda x, w: F.jvp(f, (x, w), (x.cos(), w.sin())),
        lambda x, w: [F.vmap(f, (None, 0))(x, torch.stack([w, w.T]))],
    ]
    return outermost[seed % 4]


@pytest.mark.parametrize("seed", range(16))
def test_tiles_do_not_change_a_program_over_batches(seed, budget):
    inputs = [randn(SIZE, 3).requires_grad_(), (randn(3, 3) / 2).requires_grad_()]
    budget(2000)
    found, expected = (list(program(F, seed)(*inputs)) for F in (jetfold, torch.func))
    assert_close(found, expected)
    assert_close(gradients(found, inputs), gradients(expected, inputs))
