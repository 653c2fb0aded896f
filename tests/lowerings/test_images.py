"""Pooling, interpolation and sampling on grids."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracles import check_operation, randn
from torch.testing import assert_close

import jetfold

SAMPLES = torch.tensor([[[0.2, 0.7], [0.9, 0.4]]]).double()
POOLS = {
    "max 1d": (lambda x: F.max_pool1d(x, 3, 2, 1), (2, 2, 6)),
    "max 2d": (lambda x: F.max_pool2d(x, 2, 2, 1, 2, ceil_mode=True), (2, 2, 5, 4)),
    "max 3d, unbatched": (lambda x: F.max_pool3d(x, 2, 1), (2, 3, 2, 3)),
    "adaptive max 1d": (lambda x: F.adaptive_max_pool1d(x, 3), (2, 2, 5)),
    "adaptive max 3d": (lambda x: F.adaptive_max_pool3d(x, (2, 1, 2)), (1, 2, 3, 2, 3)),
    "fractional": (
        lambda x: F.fractional_max_pool2d(x, 2, 3, _random_samples=SAMPLES),
        (1, 2, 5, 6),
    ),
    "average 1d": (lambda x: F.avg_pool1d(x, 3, 2, 1, True, False), (2, 6)),
    "average 2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, True), (2, 2, 4, 5)),
    "average 3d": (lambda x: F.avg_pool3d(x, 2, divisor_override=3), (1, 2, 2, 4, 3)),
    "adaptive average 2d": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)), (2, 2, 5, 4)),
    "adaptive average 3d": (lambda x: F.adaptive_avg_pool3d(x, (2, 1, 4)), (2, 3, 2, 3)),
    "global average": (lambda x: F.adaptive_avg_pool2d(x, 1), (2, 3, 2, 3)),
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (2, 2, 4, 4)),
    "unpool, overlapping": (
        lambda x: F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1),
        (2, 2, 6),
    ),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_at_every_order(name):
    f, shape = POOLS[name]
    spaced = torch.randperm(torch.Size(shape).numel()).double().view(shape) / 10
    check_operation(lambda x: f(x).sin(), spaced)


def test_the_first_of_tied_maxima_takes_the_derivative():
    f, x = lambda x: F.max_pool2d(x, 2).sum(), torch.ones(2, 2, 2)
    expected = torch.tensor([[1.0, 0], [0, 0]]).expand(2, 2, 2)
    assert_close(jetfold.grad(f)(x), expected)
    assert_close(jetfold.jacfwd(f)(x), expected)


def test_unpooling_refuses_an_index_outside_the_output():
    with pytest.raises((RuntimeError, IndexError)):
        jetfold.vmap(lambda x: F.max_unpool1d(x, torch.tensor([[0, 9]]), 2))(randn(3, 1, 2))


MODES = [
    *((mode, rank, False) for mode in ("nearest", "nearest-exact", "area") for rank in (1, 2, 3)),
    *(("linear", 1, False), ("trilinear", 3, False)),
    *((mode, 2, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)),
]


@pytest.mark.parametrize(("mode", "rank", "antialias"), MODES)
def test_interpolation_at_every_order(mode, rank, antialias):
    f = lambda x: F.interpolate(x, (5, 2, 3)[:rank], mode=mode, antialias=antialias).sin()
    check_operation(f, randn(2, 2, *(3, 4, 2)[:rank]), order=2)


@pytest.mark.parametrize(("mode", "rank", "antialias"), MODES)
def test_interpolation_by_any_factor_has_the_right_transpose(mode, rank, antialias):
    """A factor close to 1 or 2 gives the size of a special case, but not its weights."""
    rng = random.Random(0)
    for _ in range(60):
        factors = [rng.choice([0.6, 1.0, 1.1, 1.3, 1.7, 2.0, 2.1]) for _ in range(rank)]
        corners = rng.random() < 0.5 if "near" in mode[1:] or mode == "bicubic" else None
        x = randn(1, rng.choice([1, 5]), *(rng.randint(4, 11) for _ in range(rank)))
        f = lambda x: F.interpolate(x, None, factors, mode, corners, antialias=antialias)  # noqa: B023
        y, pullback = jetfold.vjp(f, x)
        ct = torch.randn_like(y)
        assert_close(y, f(x))
        assert_close((pullback(ct)[0] * x).sum(), (ct * y).sum())


def test_antialiasing_to_one_column_is_the_transpose_of_one_row():
    x, f = (
        randn(1, 2, 3, 4),
        lambda x, size: F.interpolate(x, size, mode="bilinear", antialias=True),
    )
    assert_close(jetfold.vjp(lambda x: f(x, (5, 1)), x)[0], f(x.mT, (1, 5)).mT)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("bilinear", 3), ("nearest", 2), ("bicubic", 2)]
)
def test_grid_sample(mode, rank, padding, corners):
    f = lambda x, grid: F.grid_sample(x, grid, mode, padding, corners).sin()
    x, grid = randn(2, 2, *(3, 4, 2)[:rank]), randn(2, *(2, 2, 1)[:rank], rank) * 1.2
    check_operation(f, x, grid, order=2, tolerance=1e-4)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 2)])
def test_affine_grid(size, corners):
    rank = len(size) - 2
    check_operation(lambda theta: F.affine_grid(theta, size, corners), randn(2, rank, rank + 1))
