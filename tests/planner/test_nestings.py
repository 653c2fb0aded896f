"""The literal transforms against finite differences, and every plan against the literal ones."""

import random

import pytest
import torch
from oracles import central_jacobian, randn
from programs import KINKED, SINGULAR, SMOOTH, every_plan, gradients, random_program, seeds
from torch.testing import assert_close

import jetfold


def by_vmap_of_jvp(f):
    def jacobian(x):
        column = lambda v: jetfold.jvp(f, (x,), (v,))[1]
        return jetfold.vmap(column, out_dims=-1)(torch.eye(len(x), dtype=x.dtype))

    return jacobian


def by_vmap_of_vjp(f):
    def jacobian(x):
        y, pullback = jetfold.vjp(f, x)
        basis = torch.eye(y.numel(), dtype=y.dtype).reshape(-1, *y.shape)
        return jetfold.vmap(pullback)(basis)[0].reshape(*y.shape, -1)

    return jacobian


JACOBIANS = [jetfold.jacfwd, jetfold.jacrev] * 2 + [by_vmap_of_jvp, by_vmap_of_vjp]


def random_use(rng, n):
    """A linear function of a derivative's last two axes, or of its first."""
    i, j = rng.randrange(n), rng.randrange(n)
    weights = torch.randn(n, n, dtype=torch.float64)
    return rng.choice(
        [
            lambda h: h,
            lambda h: h[0],
            lambda h: h[..., i, j],
            lambda h: h[..., i, :],
            lambda h: h.diagonal(0, -2, -1),
            lambda h: h.diagonal(0, -2, -1).sum(-1),
            lambda h: h[..., i, j] - h[..., j, i] + h[..., 0, 0],
            lambda h: torch.stack(
                [h[..., 0, 0] + 3 * h[..., i, j], h[..., 0, 0] / 2 - h[..., j, j]]
            ),
            lambda h: torch.einsum("...ij,ij", h, weights),
            lambda h: h @ torch.arange(1.0, n + 1, dtype=h.dtype),
            lambda h: (h * torch.eye(n)).sum((-2, -1)) * h[..., j, i].sin(),
            lambda h: h.sum(-1).flip(-1) + h.mean(0)[..., i, :].sum(),
            lambda h: h[..., [i, 0], [j, 0]].tril() if h.dim() == 3 else h.triu(),
        ]
    )


@pytest.mark.parametrize("seed", seeds(24, quick=10))
def test_each_order_is_the_difference_quotient_of_the_one_below(seed):
    rng = random.Random(seed)
    n = rng.randint(1, 3)
    f, _ = random_program(rng, n, rng.randint(1, 3), length=4)
    x = randn(n)
    for _ in range(3):
        below, f = f, rng.choice(JACOBIANS)(f)
        literal = every_plan(f, x)[0]["as written"][0]
        assert_close(literal, central_jacobian(below, x), rtol=1e-5, atol=1e-6)
        assert_close(f(x), literal)


@pytest.mark.parametrize("seed", seeds(60, quick=24))
def test_every_plan_agrees_with_the_nesting_as_written(seed):
    rng = random.Random(seed)
    n = rng.choice([1, 2, 2, 3, 6])
    f, weights = random_program(rng, n, rng.randint(1, 3), SMOOTH + KINKED, length=5)
    derivative = f
    for _ in range(rng.choice([2, 2, 2, 3]) if n < 6 else 2):
        derivative = rng.choice(JACOBIANS[:4])(derivative)
    use, first = random_use(rng, n), rng.choice(JACOBIANS[:2])(f)
    residual = lambda x: (use(derivative(x)), first(x)[:, -1] * f(x))
    x = randn(3, n).index_fill(0, torch.tensor(0), 0).requires_grad_()  # one point is on the kinks
    outside = lambda x: [jetfold.vmap(use)(jetfold.vmap(derivative)(x))]

    results, _ = every_plan(jetfold.vmap(residual) if seed % 4 else outside, x)

    expected = results.pop("as written")
    expected_gradients = gradients(expected, [x, *weights], retain_graph=True)
    for name, actual in results.items():
        assert_close(actual, expected, msg=lambda text, name=name: f"{name}: {text}")
        assert_close(gradients(actual, [x, *weights], retain_graph=True), expected_gradients)


@pytest.mark.parametrize("seed", seeds(24, quick=10))
def test_no_plan_is_less_finite_than_the_nesting_as_written(seed):
    rng = random.Random(seed)
    f, weights = random_program(rng, 2, 2, SINGULAR, length=4)
    outer, inner, use = rng.choice(JACOBIANS[:2]), rng.choice(JACOBIANS[:2]), random_use(rng, 2)
    x = torch.cat([randn(4, 2), torch.zeros(1, 2)])

    results, _ = every_plan(jetfold.vmap(lambda x: use(outer(inner(f))(x))), x)

    expected = results.pop("as written")
    expected += gradients(expected, weights, retain_graph=True)
    for actual in results.values():
        actual += gradients(actual, weights, retain_graph=True)
        for a, b in zip(actual, expected, strict=True):
            assert_close(a[b.isfinite()], b[b.isfinite()])


@pytest.mark.parametrize("seed", range(12))
def test_plans_of_several_arguments_and_outputs(seed):
    rng = random.Random(seed)
    f, weights = random_program(rng, 5, 3, length=4)

    def g(a, t):
        y = f(torch.cat([a.reshape(-1), t[None]]))
        return {"field": y[:2], "scalar": y[2], "constant": weights[0].sum()}

    def blocks(a, t):
        h = rng_outer(rng_inner(g, (0, 1)), (0, 1))(a, t)
        if seed % 2:
            return h
        return h["field"][0][0][:, 0, 1, 1, 0] + h["field"][1][1], h["scalar"][1][0].sum()

    rng_outer, rng_inner = rng.choice(JACOBIANS[:2]), rng.choice(JACOBIANS[:2])
    results, _ = every_plan(blocks, randn(2, 2), randn())
    assert "adjoint" in results
    for actual in results.values():
        assert_close(actual, results["as written"])


@pytest.mark.parametrize("seed", seeds(24, quick=10))
def test_nested_passes_commute_only_where_the_nesting_does(seed):
    rng = random.Random(seed)
    n = rng.choice([2, 3, 4])
    partly_frozen = lambda x: x.sin() * x.flip(0).detach()
    f, weights = random_program(rng, n, 2, [*SMOOTH, *KINKED, partly_frozen], length=3)
    inner, x = random_use(rng, n), randn(n)
    weighted = rng.choice([lambda x: 1, lambda x: x[0].cos()])
    outer = rng.choice([jetfold.laplacian, jetfold.hessian_diagonal, jetfold.jacfwd])
    results, _ = every_plan(outer(lambda x: inner(jetfold.hessian(f)(x)) * weighted(x)), x)
    expected = results.pop("as written")
    slopes = gradients(expected, weights)
    assert results
    for found in results.values():
        assert_close(found, expected)
        assert_close(gradients(found, weights), slopes)
