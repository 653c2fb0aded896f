"""The budget where nothing can be tiled, and what a forward pass keeps."""

import random

import pytest
import torch
from oracles import randn
from programs import Kernels, gradients, mlp, random_program
from torch.testing import assert_close

import jetfold
from jetfold import grad, vmap
from jetfold._bench.models.resnet import fcn_resnet
from jetfold._schedule import remat


def chain(weights):
    def f(x):
        for w in weights:
            x = torch.tanh(x @ w)
            x = x - x.mean(0)  # couples the rows, as batch norm does
        return x.square().sum()

    return f


def test_recomputation_meets_the_budget_at_a_modest_cost(budget):
    f, x = chain([randn(16, 16) / 4 for _ in range(24)]), randn(500, 16)
    expected, free = grad(f)(x), jetfold.explain(grad(f), x)
    budget(free.peak_bytes // 2)
    assert jetfold.explain(grad(f), x).peak_bytes <= free.peak_bytes // 2
    with Kernels() as kernels:
        assert_close(grad(f)(x), expected)
    assert 48 < kernels.calls["mm"] <= 2 * 48


@pytest.mark.parametrize("seed", range(8))
def test_any_budget_gives_the_same_results(seed, budget):
    f, weights = random_program(random.Random(seed), 3, 2, length=8)
    x = randn(3)

    def run():
        value, product = jetfold.vhp(lambda x: f(x).sin().sum(), (x,), (x,))
        return value, product, gradients(product, weights)

    expected = run()
    budget(random.Random(seed).choice([0, 100, 400]))
    assert_close(run(), expected)


def test_residuals_are_kept_while_they_fit(budget):
    net, x = mlp([2, 96, 96, 1]), randn(40, 2)

    def rows_in_backward():
        loss = vmap(jetfold.laplacian(net))(x).square().sum()
        with Kernels(96) as kernels:
            loss.backward()
        return kernels.rows / len(x)

    assert jetfold.explain(vmap(jetfold.laplacian(net)), x).saved_bytes > 0
    assert rows_in_backward() == 4
    budget(50_000)
    assert jetfold.explain(vmap(jetfold.laplacian(net)), x).saved_bytes == 0
    assert rows_in_backward() == 8


def test_a_full_size_segmenters_hessian_product_is_planned_within_a_third_of_16_gb(
    budget, monkeypatch
):
    with torch.device("meta"):
        f, weights = fcn_resnet((8, 3, 480, 480))
    scored, regret = [], remat._Replay._regret
    monkeypatch.setattr(remat._Replay, "_regret", lambda *xs: scored.append(1) or regret(*xs))
    budget(16e9 / 3)
    vectors = tuple(map(torch.empty_like, weights))
    assert jetfold.explain(lambda: jetfold.vhp(f, weights, vectors)).peak_bytes <= 16e9 / 3
    assert 0 < len(scored) < 20_000
