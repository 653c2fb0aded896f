"""Reductions, scans and sorting."""

import itertools
import math

import pytest
import torch
from oracles import check_operation, randn
from torch.linalg import vector_norm
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")
JACOBIANS = (jetfold.jacrev, jetfold.jacfwd)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


CASES = {
    "extrema": lambda x: (x.amax(0) * x.min(), x.amin((0, 1), True).sin(), x.aminmax(dim=1)),
    "indexed": lambda x: (x.max(1).values.sin(), x.min(0, True), x.argmax(), x.argmin(1, True)),
    "moments": lambda x: (x.var(), x.std(0), torch.std_mean(x, 1, correction=0), x.nanmean(1)),
    "norms": lambda x: [vector_norm(x, order, 1) for order in (2, 1, 0, 3, 4, 1.5, math.inf)],
    "cusped norms": lambda x: [vector_norm(x.exp(), order) for order in (0.5, -1, -math.inf)],
    "distances": lambda x: (x[0].dist(x[1], 3), x.renorm(2, 1, 1.0), x.norm(dim=0) ** 4),
    "products": lambda x: (x.prod(), x.prod(0), x.prod(1, True)),
    "scans": lambda x: (x.cumsum(1).sin(), x.cumprod(1), x.cumprod(0), x.logcumsumexp(-1)),
    "running extrema": lambda x: x.cummax(1).values * x.cummin(0).values,
    "sorting": lambda x: (x.sort(descending=True)[0].sin(), x.topk(2, 0, False), x.argsort(0)),
    "statistics": lambda x: (x.median() * x.nanmedian(1)[0], x.kthvalue(2), x.quantile(0.3, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    check_operation(CASES[name], randn(3, 6))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0)])
def test_tensors_with_no_axes_or_no_entries(shape):
    def f(x):
        scans = (x.cumsum(-1), x.cumprod(-1), x.logcumsumexp(-1), *x.cummax(-1), *x.sort())
        return (*scans, x.prod(), x.prod(-1), x.norm(), x.nansum(), x.median(), x.any(), x.all(-1))

    x = randn(2, *shape)
    expected = [torch.stack(column) for column in zip(*map(f, x), strict=True)]
    assert_close(jetfold.vmap(f)(x), expected, equal_nan=True)
    smooth = lambda x: (x.cumprod(-1).logcumsumexp(-1).sum() + x.prod(-1).sum()) * x.norm()
    assert_close(jetfold.grad(smooth)(x[0]), torch.autograd.functional.vjp(smooth, x[0])[1])


@pytest.mark.parametrize("entries", [[2, 0, 3, 5, 7, 4], [0, 2, 0, 3, 5], [3, 0, 0, 0, 2], [0, 3]])
def test_products_with_zero_entries(entries):
    n = len(entries)
    expected = torch.zeros(n, n, n, dtype=torch.float64)
    for last in range(n):
        for i, j in itertools.permutations(range(last + 1), 2):
            others = (entries[k] for k in range(last + 1) if k not in (i, j))
            expected[last, i, j] = math.prod(others)
    for outer, inner in itertools.product(JACOBIANS, repeat=2):
        assert_close(outer(inner(lambda x: x.cumprod(0)))(tensor(entries)), expected)
        assert_close(outer(inner(torch.prod))(tensor(entries)), expected[-1])


def test_a_long_running_product_agrees_with_autograd():
    for length in (7, 64, 65, 1000):
        x = 1 + randn(2, length) / 50
        f = lambda x: x.cumprod(1).sin().sum()
        assert_close(jetfold.grad(f)(x), torch.autograd.functional.vjp(f, x)[1])


@pytest.mark.parametrize("jacobian", JACOBIANS)
def test_logcumsumexp_across_a_wide_range(jacobian):
    x = tensor([-math.inf, -2000, 0, 2000, 2000])
    f = lambda x: x.logcumsumexp(0)[1:]
    weights = torch.stack([x.masked_fill(torch.arange(5) > i, -math.inf) for i in range(1, 5)])
    weights = weights.softmax(1)
    assert_close(jacobian(f)(x), weights)
    curvature = weights.diag_embed() - weights[:, :, None] * weights[:, None]
    assert_close(jacobian(jacobian(f))(x), curvature)


@pytest.mark.parametrize(
    "f",
    [
        *(torch.max, torch.amin, torch.median, torch.nanmedian),
        lambda x: x.max(0).values + 3 * x.median(0).values + 5 * x.mode().values,
        lambda x: x.cummax(0).values @ x.sort().values + x.topk(2).values[0],
        lambda x: x[:2].std() + x[:2].norm() + x[:2].norm(3) + x[:2].norm(1),
        lambda x: x.norm(math.inf) + x.norm(0.5) + x.norm(-1) + x.norm(1.5),
    ],
)
def test_slopes_at_ties_and_zeros_are_autograds(f):
    x = tensor([0, 0, 1, 1, 2, 2])
    for jacobian in JACOBIANS:
        assert_close(jacobian(f)(x), torch.autograd.functional.vjp(f, x)[1])


def test_entries_that_are_nan():
    x = tensor([1, math.nan, 3, 2])
    assert_close(jetfold.grad(torch.nansum)(x), tensor([1, 0, 1, 1]))
    assert_close(jetfold.grad(torch.nanmedian)(x), tensor([0, 0, 0, 1]))
    assert_close(jetfold.grad(torch.max)(x), tensor([0, 1, 0, 0]))


def test_a_squared_norm_keeps_its_curvature_at_zero():
    zero, eye = torch.zeros(3, dtype=torch.float64), torch.eye(3, dtype=torch.float64)
    assert_close(jetfold.hessian(lambda x: x.norm() ** 2)(zero), 2 * eye)
    assert_close(jetfold.hessian(lambda x: x.norm() * x.norm())(zero), 2 * eye)
    assert_close(jetfold.hessian(lambda x: x.std().square())(zero), eye - 1 / 3)
    assert_close(jetfold.hessian(lambda x: (-((x.norm() / 2) ** 2)).exp())(zero), -eye / 2)
    assert_close(jetfold.hessian(lambda x: 3 * x.norm() * x.norm())(zero), 6 * eye)
    assert_close(jetfold.hessian(lambda x: (2 * x.abs()[None]).pow(2).sum())(zero), 8 * eye)


def test_a_scaled_magnitude_is_squared_without_underflow():
    f = lambda x: (x.abs() / 1e-30) ** 2 + (torch.complex(x, x).abs() / 1e-30) ** 2
    assert_close(jetfold.vmap(f)(torch.tensor([1e-30])), torch.tensor([3.0]))


def test_cosine_similarity_at_third_order():
    similarity = torch.nn.functional.cosine_similarity
    check_operation(lambda a, b: (similarity(a, b), similarity(a, b, 0)), randn(2, 3), randn(3))
    at_zero = lambda a: similarity(a, torch.ones_like(a), 0)
    zero = torch.zeros(3, dtype=torch.float64)
    assert_close(jetfold.grad(at_zero)(zero), torch.autograd.functional.vjp(at_zero, zero)[1])


def test_a_masked_distance_of_zero_leaves_the_hessian_finite():
    def energy(r):
        return ((r[:, None] - r).norm(dim=-1) * (1 - torch.eye(3))).sum()

    pairs = lambda r: 2 * sum((a - b).norm() for a, b in itertools.combinations(r, 2))
    r = randn(3, 2)
    assert_close(jetfold.hessian(energy)(r), torch.autograd.functional.hessian(pairs, r))


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("rows", [(), (2,)])
def test_searching_under_vmap(dims, rows):
    def f(edges, x):
        order = edges.argsort()
        first = edges.sort().values.flatten()[:5]
        return (
            torch.searchsorted(edges, x, sorter=order, side="right"),
            torch.bucketize(x, first, out_int32=True),
            torch.searchsorted(first, 0.5),
        )

    stacks = randn(3, *rows, 5).round(), randn(3, 2, 4).round()
    args = [stack[0] if dim is None else stack for stack, dim in zip(stacks, dims, strict=True)]
    samples = [
        [s[0 if d is None else i] for s, d in zip(stacks, dims, strict=True)] for i in range(3)
    ]
    expected = [torch.stack(column) for column in zip(*(f(*s) for s in samples), strict=True)]
    assert_close(jetfold.vmap(f, dims)(*args), expected)
