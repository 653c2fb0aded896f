"""`laplacian`, `hessian_diagonal` and `divergence`, and Hessians that are unusual."""

import math

import pytest
import torch
from oracles import randn
from programs import every_plan
from torch.autograd import functional
from torch.testing import assert_close

import jetfold
from jetfold import divergence, grad, hessian, hessian_diagonal, jacfwd, jacrev, laplacian, vmap


def test_the_operators_of_a_plane_wave():
    k, x = randn(3), randn(3)
    wave = lambda r: torch.exp(1j * (k @ r))
    assert_close(laplacian(wave)(x), -(k @ k) * wave(x))
    assert_close(hessian_diagonal(wave)(x), -k * k * wave(x))
    assert_close(divergence(lambda r: k * wave(r))(x), 1j * (k @ k) * wave(x))
    both = vmap(laplacian(lambda r: {"log": wave(r).log(), "real": r @ r}))(x[None])
    assert_close(both, {"log": wave(x)[None] * 0, "real": x.new_full((1,), 6)})


def cubes(leaves):
    return sum((x**3).sum() * (i + 1) for i, x in enumerate(leaves))


@pytest.mark.parametrize("count", [2, 20])
def test_the_operators_by_many_tensors(count):
    leaves = [randn(*[2] * (i % 3)) for i in range(count)]
    diagonal = [6 * x * (i + 1) for i, x in enumerate(leaves)]
    total = sum(x.sum() for x in diagonal)
    assert_close(hessian_diagonal(cubes)(leaves), diagonal)
    assert_close(laplacian(cubes)(leaves), total)
    assert_close(divergence(grad(cubes))(leaves), total)


def test_a_laplacians_program_grows_with_the_number_of_tensors():
    few, many = (
        str(jetfold.explain(laplacian(cubes), [randn(2) for _ in range(count)])).count("\n")
        for count in (20, 80)
    )
    assert many < 4.5 * few


@pytest.mark.parametrize(
    "second",
    [
        hessian(lambda t: t @ t),
        laplacian(lambda t: t.square().sum()),
        jacrev(jacrev(lambda t: t[0] * t[1])),
        jacfwd(hessian(lambda t: (t**3).sum())),
        lambda x: jetfold.hvp(lambda t: t @ t, (x,), (torch.ones_like(x),))[1][0],
    ],
)
def test_a_constant_derivative_of_a_polynomial_still_backpropagates(second):
    x = randn(2, 3).requires_grad_()
    assert_close(torch.autograd.grad(vmap(second)(x).square().sum(), x)[0], torch.zeros_like(x))


def test_every_plan_for_a_masked_cdist():
    """Past 25 points, its JVP has tangents in both operands of one product."""
    x, itself = 3 * randn(26, 3), torch.eye(26, dtype=torch.bool)
    i, j = torch.triu_indices(26, 26, 1)
    expected = functional.hessian(lambda x: 2 * (1 / (x[i] - x[j]).norm(dim=-1)).sum(), x)
    coulomb = lambda x: (1 / torch.cdist(x, x).masked_fill(itself, math.inf)).sum()
    results, _ = every_plan(hessian(coulomb), x, only=["adjoint", "as written"])
    assert_close(list(results.values()), [[expected]] * 2)
