"""Stacked products, in the graph that Inductor would be given."""

import random

import pytest
import torch
from oracles import randn
from programs import SMOOTH, Kernels, mlp, navier_stokes, random_program
from torch.testing import assert_close

import jetfold
from jetfold import hessian, jacrev, jit, vmap
from jetfold._backends.inductor.cpu import gemm
from jetfold._rewrites import stacking

pytestmark = pytest.mark.usefixtures("without_inductor")


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 4), (2, 5), (5, 9), (9, 2)])
def test_a_layers_vectors_share_one_product(inputs, outputs):
    net, x = mlp([inputs, 24, 24, 24, outputs]), randn(500, inputs)
    f = vmap(lambda x: (net(x), jacrev(net)(x), hessian(net)(x).diagonal(0, 1, 2).sum(1)))
    with torch.no_grad():
        assert_close((jitted := jit(f))(x), f(x))
        with Kernels(24) as kernels:
            jitted(x)
    assert kernels.rows == 2 * (inputs + 2) * len(x)
    assert kernels.calls["mm"] + kernels.calls["addmm"] == 3 + (inputs > 1)  # one input only scales


@pytest.mark.parametrize(("width", "each_pass"), [(256, 1), (24, 3)])
def test_only_a_wide_layer_trains_in_three_products(width, each_pass, monkeypatch, budget):
    shapes, mm = [], gemm.traced_mm
    monkeypatch.setattr(gemm, "traced_mm", lambda *xs: (shapes.append(xs[:2]), mm(*xs))[1])
    net, x = mlp([2, width, width, width, 3]), randn(600, 2)
    loss = lambda x: vmap(navier_stokes(net))(x).square().mean()
    budget(width * 20_000)
    found = torch.autograd.grad(jit(loss)(x), list(net.parameters()))
    square = [(a, b) for a, b in shapes if [*a.shape, b.shape[1]].count(width) >= 2]
    assert len(square) == 2 * 3 * each_pass
    assert_close(found, torch.autograd.grad(loss(x), list(net.parameters())))


@pytest.mark.parametrize("seed", range(8))
def test_stacked_gradients_agree_with_the_literal_transforms(seed, monkeypatch, budget):
    monkeypatch.setattr(stacking, "_WIDE", 0)
    groups, find = [], stacking._groups
    monkeypatch.setattr(
        stacking, "_groups", lambda xs: (groups.extend(found := find(xs)), found)[1]
    )
    inner, weights = random_program(random.Random(seed), 3, 4, SMOOTH, length=3)
    tied, last = randn(4, 4).requires_grad_(), randn(4, 5).requires_grad_()
    weights += [tied, last]

    def f(x):
        h = (tied @ inner(x)).tanh()
        h = (h @ tied).sin() if seed % 2 else h
        return (h @ last).sin()

    def loss(F):
        point = lambda y: F.hessian(f)(y)[:4].diagonal(0, 1, 2).sum(1) * F.jacrev(f)(y)[1, 0]
        return lambda x: F.vmap(point)(x).square().mean()

    budget(40_000)
    x = randn(60, 3)
    results = [function(x) for function in (jit(loss(jetfold)), loss(torch.func))]
    assert_close(*((y, torch.autograd.grad(y, weights, materialize_grads=True)) for y in results))
    assert any(group.total is not None for group in groups)
