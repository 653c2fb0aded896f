"""Pairwise distances against finite differences, and PyTorch's subgradients."""

import math

import pytest
import torch
from oracles import central_hessian, check_operation, randn
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")
POWERS = [0, 0.5, 1, 1.5, 2, 3, math.inf]


def apart(*shape):
    """No two entries are close, so every power is smooth."""
    return torch.randperm(math.prod(shape)).view(shape) / 4 + 0.03 * randn(*shape)


@pytest.mark.parametrize("width", [2, 9])
@pytest.mark.parametrize("power", POWERS)
def test_smooth_points(power, width):
    x = apart(7, width)
    both = lambda x, y: (torch.cdist(x, y, power), torch.pdist(y, power))
    check_operation(both, x[:4].view(2, 2, width), x[4:], order=3 if power == 2 else 2)


@pytest.mark.parametrize("width", [3, 9])
@pytest.mark.parametrize("power", POWERS)
def test_ties_and_zero_distances_follow_pytorch(power, width):
    x = torch.randint(3, (5, width)).double()
    x[1] = x[0]
    weights = randn(5, 5)
    f = lambda x: (torch.cdist(x, x, power) * weights).sum() + torch.pdist(x, power).sum()
    expected = torch.autograd.functional.vjp(f, x)[1]
    assert_close(jetfold.grad(f)(x), expected)
    assert_close(jetfold.jacfwd(f)(x), expected)


@pytest.mark.parametrize("width", [2, 9])
@pytest.mark.parametrize("power", [1.5, 2, 3])
def test_hessian_passes_the_zero_diagonal(power, width):
    x, f = apart(2, width), lambda x: torch.cdist(x, x, power).sin().sum()
    assert_close(jetfold.hessian(f)(x), central_hessian(f, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [3, 40])
def test_near_points_far_from_the_origin(width):
    x, weights = 100 + 0.05 * torch.randn(30, width), torch.randn(30, 30)
    exact = lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    value, pull = jetfold.vjp(lambda x: torch.cdist(x, x), x)
    expected, slope = torch.autograd.functional.vjp(exact, x.double(), weights.double())
    assert not value.diagonal().any()
    assert_close(value, expected.float())
    assert_close(pull(weights)[0], slope.float())


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (3, 0), (0, 9), (1, 9)])
def test_empty(shape):
    f = lambda x: torch.cdist(x, x, math.inf).sum() + torch.pdist(x).sum()
    assert_close(jetfold.grad(f)(randn(*shape)), torch.zeros(shape, dtype=torch.float64))


def test_wide_points_are_at_distance_zero_from_themselves():
    x = torch.rand(30, 1).repeat(1, 2000)  # equal terms round alike, so their errors add up
    assert not jetfold.functionalize(torch.cdist)(x, x).diagonal().any()


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
@pytest.mark.parametrize("width", [2, 9])
def test_a_function_of_squared_distances_is_smooth_where_points_meet(width, mode):
    y = randn(3, width) / 3
    x, scale = y[:2].clone(), 1 + randn(3).abs()
    distances = lambda x: torch.cdist(x, y, compute_mode=mode)
    for f in (
        lambda x: (distances(x) ** 2).sum(),
        lambda x: torch.exp(-0.5 * (distances(x) / scale) ** 2).sum(),
        lambda x: (0.5 * distances(x).T * distances(x).T).sin().sum(),
        lambda x: torch.pdist(torch.cat([x, y])).square().sum(),
    ):
        expected = central_hessian(f, x)
        for second in (jetfold.hessian(f), jetfold.jacrev(jetfold.jacrev(f))):
            assert_close(second(x), expected, rtol=1e-5, atol=1e-5)


def test_distances_by_products():
    f = lambda x, y: torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")
    check_operation(f, randn(2, 3, 2) + 5, randn(4, 2) + 5)


def test_a_far_point_does_not_spoil_the_gradient_of_near_ones():
    x = torch.randn(30, 3)
    x[20:] += 1e6
    f = lambda x: torch.cdist(x, x)[:20, :20].sum()
    assert_close(jetfold.grad(f)(x), jetfold.grad(f)(x.double()).float(), rtol=1e-4, atol=1e-4)
