"""Tangents tied to particles, and products that are spared, against the nesting as written."""

import random

import pytest
import torch
from oracles import randn
from torch.autograd import functional
from torch.testing import assert_close

import jetfold
from jetfold import explain, laplacian, vmap
from jetfold._rewrites.particles import choice

COUNT, WIDTH = 8, 4


def layers(rng):
    """Maps of each particle's features onto as many."""
    w, wide, scale = randn(WIDTH, WIDTH), randn(6 * WIDTH, WIDTH) / 3, randn(COUNT, 1)
    senders, receivers = (torch.tensor(rng.choices(range(COUNT), k=11)) for _ in range(2))

    def pairs(h):
        offsets = h[:, None] - h
        two = torch.cat([offsets, (offsets.square().sum(2, keepdim=True) + 1).sqrt()], 2)
        return (two[..., 1:] @ w).sin()[COUNT // 2 :].mean(0) + two.tanh().sum(1)[:, :-1]

    def attention(h):
        q, k, v = (x.view(COUNT, 2, 2).transpose(0, 1) for x in (h @ w, h.sin(), h))
        return ((q @ k.mT).softmax(2) @ v).transpose(0, 1).flatten(1)

    return [
        lambda h: (h @ w).tanh() + h,
        lambda h: h.sin() * scale / (1 + h.square().sum(1, keepdim=True)),
        lambda h: torch.where(h > 0, h.square(), h.flip(1)).relu(),
        lambda h: h.softmax(1).cumsum(1).float().double(),
        lambda h: (torch.cat([h, h.mean(0).repeat(5).expand(COUNT, -1)], 1) @ wide).tanh(),
        lambda h: h.index_add(0, receivers, (h[senders] * h[receivers].cos()) @ w),
        lambda h: torch.cat([h[:3].sin(), h[3:] * h[:-3]]),
        lambda h: h * h.sum(0).cos() + (h.T @ h).sin().sum(0),
        lambda h: (h @ h.T).tanh() @ h,
        lambda h: h.T.contiguous().view(COUNT, WIDTH).sin(),
        lambda h: torch.einsum("if,jf,kf->kf", h, h.roll(1, 0), h.cos()) / 9,
        pairs,
        attention,
    ]


def network(seed, embedding):
    rng = random.Random(seed)
    available = layers(rng)
    chosen = [available[seed % len(available)], *rng.choices(available, k=rng.randint(0, 2))]

    def f(x):
        h = x.view(COUNT, -1) @ embedding
        for layer in chosen:
            h = layer(h)
        return h.sin().sum() + (h.T @ h + torch.eye(WIDTH)).slogdet()[1]

    return f


@pytest.fixture
def always(monkeypatch):
    """The rewrites are kept whatever they cost."""
    costs = iter(range(1 << 30))
    monkeypatch.setattr(choice, "_cost", lambda outputs: next(costs))


@pytest.mark.parametrize("seed", range(26))
def test_random_networks(seed, always):
    embedding = (randn(1 + seed % 3, WIDTH) / 2).requires_grad_()
    f, walkers = network(seed, embedding), randn(2, COUNT * len(embedding))
    hessians = torch.stack([functional.hessian(f, x, create_graph=True) for x in walkers])
    close = lambda a, b: assert_close(a, b, rtol=1e-4, atol=1e-4)
    found = vmap(laplacian(f))(walkers), hessians.diagonal(0, 1, 2).sum(1)
    close(*found)
    close(*(torch.autograd.grad(y.square().sum(), embedding) for y in found))
    with torch.no_grad():
        close(jetfold.hessian(f)(walkers[0]), hessians[0])


def vectors(f, count, work):
    """How many times the Laplacian at some walkers does a function's own heavy work."""
    return explain(vmap(laplacian(f)), torch.randn(4, count, 3)).flops / (4 * work)


@pytest.mark.parametrize("count", [8, 32])
def test_a_layer_on_each_particle_takes_five_vectors(count):
    first, second = torch.randn(3, 256), torch.randn(256, 256)
    f = lambda x: ((x @ first).tanh() @ second).tanh().mean(0).sin().sum()
    assert vectors(f, count, count * 2 * 256**2) < 5.5


def test_a_layer_on_each_pair_takes_eight():
    first, second = torch.randn(3, 256), torch.randn(256, 256)
    f = lambda x: (((x[:, None] - x) @ first).tanh() @ second).tanh().mean(0).sin().sum()
    assert vectors(f, 16, 16 * 16 * 2 * 256**2) < 9


def test_a_mean_that_is_joined_to_each_row_is_multiplied_once():
    h, w = torch.randn(64, 256), torch.randn(512, 256)
    f = lambda h: (torch.cat([h, h.mean(0).expand_as(h)], 1) @ w).tanh()
    assert explain(vmap(f), h[None]).flops < 0.6 * 64 * 2 * 512 * 256


def test_a_determinants_curvature_takes_one_product_for_each_direction():
    matrices = torch.randn(20, 64, 64)
    f = lambda x: (x @ matrices.flatten(1)).view(64, 64).slogdet()[1]
    assert explain(laplacian(f), torch.randn(20)).flops < 1.5 * 20 * 2 * 64**3
