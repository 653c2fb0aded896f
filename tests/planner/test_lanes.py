"""The lanes of a Taylor pass, and their tables, against calculus on polynomials."""

import itertools
import math
import random

import pytest
import torch
from programs import every_plan

import jetfold
from jetfold._planner.algebra.elimination import reduced
from jetfold._planner.algebra.lanes import Lanes
from jetfold._planner.algebra.polynomials import product, weighted_sum


def laplacian(n):
    return {(i, i): 1 for i in range(n)}


@pytest.mark.parametrize("n", [1, 2, 7, 40])
def test_the_lanes_of_a_laplacian_and_of_its_square(n):
    assert len(Lanes([laplacian(n)])) == n + 1
    assert len(Lanes([product(laplacian(n), laplacian(n))])) == 1 + 2 * n + n * (n + 1) // 2


def test_a_whole_tensor_has_each_derivative_once():
    wanted = [{m: 1} for m in itertools.combinations_with_replacement(range(5), 4)]
    assert len(Lanes(wanted)) + 1 == math.comb(5 + 4, 4)


def test_a_power_of_one_sum_has_one_direction():
    along = {(0,): 1, (1,): -2, (2,): 3}
    assert Lanes([product(along, product(along, along))]).degrees == [1, 2, 3]


def test_a_tiny_weight_is_kept():
    assert len(reduced([{0: 1, 1: 1}, {0: 2**80, 1: 2**80 + 1}])) == 2


@pytest.mark.parametrize("seed", range(20))
def test_the_tables_differentiate_an_exponential(seed):
    """Of x = exp(b·z) at z = 0, and of x⁵, whose derivatives are known too."""
    rng = random.Random(seed)
    monomial = lambda: tuple(sorted(rng.choices(range(3), k=rng.randint(1, 5))))
    wanted = [{monomial(): rng.randint(1, 4) for _ in range(rng.randint(1, 4))} for _ in range(2)]
    lanes, b = Lanes(wanted, headroom=100), [rng.uniform(-1, 1) for _ in range(3)]

    def of_exponential(polynomial, rate):  # p(∂) exp(rate b·z) at z = 0
        return sum(w * math.prod(rate * b[c] for c in m) for m, w in polynomial.items())

    x = [of_exponential(lane, 1) for lane in lanes.polynomials]
    for k, lane in enumerate(lanes.polynomials):
        fifth_power = sum(  # its j-th derivative at x = 1 is 5! / (5 - j)!
            math.perm(5, j) * w * math.prod(x[c] for c in factors)
            for j in range(1, 6)
            for factors, w in lanes.products(j)[k].items()
        )
        assert fifth_power == pytest.approx(of_exponential(lane, 5))
    for polynomial, row in zip(wanted, lanes.wanted, strict=True):
        rebuilt = weighted_sum((w, lanes.polynomials[k]) for k, w in row.items())
        assert of_exponential(rebuilt, 1) == pytest.approx(of_exponential(polynomial, 1))


@pytest.mark.parametrize("n", [3, 4])
def test_every_plan_of_a_bilaplacian_has_its_closed_form(n):
    k, x = torch.randn(2, n, dtype=torch.float64)
    wave = lambda x: (k @ x).sin() * (k @ x).cos()
    for (found,) in every_plan(jetfold.laplacian(jetfold.laplacian(wave)), x)[0].values():
        torch.testing.assert_close(found, 16 * (k @ k) ** 2 * wave(x))
