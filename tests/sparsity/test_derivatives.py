"""Sparse and coloured derivatives, held against PyTorch's autograd."""

import functools
import random

import pytest
import torch
from oracles import randn
from torch.autograd import functional
from torch.nn import functional as F
from torch.testing import assert_close

import jetfold
from jetfold import explain, sparse
from jetfold._api.inspection import inspect_call
from jetfold._graph import Graph
from jetfold._planner.search import as_written
from jetfold._runtime.executable import Call
from jetfold._runtime.program import Program
from jetfold._sparsity import analysis, planning

SIZE = 48


def steps(rng):
    """Maps of a vector onto one of the same length, each of which joins only a few entries."""
    index = torch.tensor(rng.choices(range(SIZE), k=SIZE))
    mask, kernel, block = index % 3 == 0, randn(2, 1, 2, 2), randn(2, 2)
    matrix = torch.sparse_coo_tensor(torch.stack([index, index.roll(1)]), randn(SIZE), (SIZE, SIZE))
    shift = rng.randint(1, 5)

    def written(u):
        v = u.clone()
        v[shift::7] = u[: len(v[shift::7])].sin()
        v[index[:3].unique()] = 1.0
        return v

    return [
        lambda u: u.roll(shift).tanh() * u,
        lambda u: u[index].sin() + u,
        lambda u: u.index_add(0, index, u.cos()),
        lambda u: torch.where(mask, u.flip(0), u.square() / 4),
        lambda u: torch.where(u > 0, u.roll(1), u.sin()),
        lambda u: F.pad(u[None], (1, 1), "reflect")[0].unfold(0, 3, 1).logsumexp(1),
        lambda u: F.conv2d(u.view(2, 4, 6), kernel, padding=1, groups=2)[:, 1:, :-1].flatten(),
        lambda u: F.avg_pool1d(u[None].sin(), 3, 1, 1)[0],
        lambda u: F.max_pool1d(u[None], 2).repeat_interleave(2) * u,
        lambda u: torch.linalg.solve(u.view(-1, 2, 2).sin() + 3 * torch.eye(2), block).flatten(),
        lambda u: (u.view(-1, 2) @ block).softmax(1).T.flatten(),
        lambda u: (matrix @ u[:, None])[:, 0].tanh(),
        lambda u: torch.eye(SIZE).double().roll(shift, 0) @ u * u,
        lambda u: torch.cat([u.square().mean()[None], u[1:] * u[0].cos()]),
        lambda u: u.scatter_reduce(0, index, u.cos(), "prod"),
        written,
    ]


def program(seed):
    rng = random.Random(seed)
    available = steps(rng)
    chosen = [available[seed % len(available)], *rng.choices(available, k=rng.randint(0, 2))]

    def f(u):
        for step in chosen:
            u = step(u)
        return u

    return f


@pytest.fixture
def eager_to_colour(monkeypatch):
    monkeypatch.setattr(planning, "_CHEAP", 0)


@pytest.mark.parametrize("seed", range(32))
def test_random_programs(seed):
    f, x = program(seed), randn(SIZE)
    energy = lambda u: f(u).sin().sum()
    for point in (x, -x):
        assert_close(sparse.jacobian(f)(point).to_dense(), functional.jacobian(f, point))
    assert_close(sparse.hessian(energy)(x).to_dense(), functional.hessian(energy, x))


@pytest.mark.parametrize("seed", range(32, 48))
def test_random_programs_with_dense_results(seed):
    """Whatever it costs, the coloured plan is the one that runs."""
    f, x = program(seed), randn(SIZE)
    energy = lambda u: f(u).sin().sum()
    for g, expected in (
        (jetfold.jacfwd(f), functional.jacobian(f, x)),
        (jetfold.jacrev(f), functional.jacobian(f, x)),
        (jetfold.hessian(energy), functional.hessian(energy, x)),
    ):
        assert_close(run_coloured(g, x), expected)


def run_coloured(g, x):
    _, job, staged, *_ = inspect_call(g, (x,))
    given = dict(zip(staged.inputs, job.tensors, strict=True))
    found = planning.colour_jacobians(staged.outputs, given, 1e9)
    outputs = as_written(staged.outputs if found is None else found.outputs)
    return Program(Graph(staged.inputs, outputs))(job.tensors, Call())[-1]  # checks come first


def rates(u):
    return u.roll(1) - 2 * u + u.roll(-1) + u.relu() * u.roll(2)


def entries(f, x):
    return sparse.jacobian(f)(x).values().numel()


def test_the_pattern_is_the_programs_and_not_the_points():
    u, mask = -torch.ones(40), torch.arange(40) < 10
    assert entries(rates, u) == 160
    assert entries(lambda u: torch.where(u > 0, u.roll(1), u), u) == 80
    assert entries(lambda u: torch.where(mask, u, rates(u)), u) == 10 + 120
    assert entries(lambda u: u.roll(1).detach() * u, u) == 40
    identity = torch.eye(40)
    assert entries(lambda u: identity @ u, u) == 1600
    assert entries(lambda u: u[u.argsort()], u) == 1600
    assert sparse.hessian(lambda u: (u.relu() + 3 * u.roll(1)).sum())(u).values().numel() == 0


def test_a_mean_that_only_one_row_reads_leaves_the_others_sparse():
    f = lambda u: torch.cat([u[1:] * u[0], (u - u.mean()).square().sum()[None]])
    assert entries(f, torch.randn(100_000)) == 2 * 99_999 + 100_000


def test_a_pattern_that_is_too_dense_is_refused_with_its_size():
    with pytest.raises(
        torch.OutOfMemoryError, match=r"test_derivatives.*1,000,000,000,000 entries"
    ):
        sparse.jacobian(lambda u: u - u.mean())(torch.ones(1_000_000))


@pytest.mark.parametrize("wrap", [lambda f: f, jetfold.jit])
def test_indices_are_checked_on_each_call(wrap):
    edges, x = torch.stack([torch.arange(59), torch.arange(1, 60)]), randn(60, 3)
    energy = lambda x: (x[edges[0]] - x[edges[1]]).square().sum(1).log1p().sum()
    dense, stored = wrap(jetfold.hessian(energy)), wrap(sparse.hessian(energy))
    for _ in range(2):
        for _ in range(2):
            expected = functional.hessian(energy, x)
            assert_close(dense(x), expected)
            assert_close(stored(x).to_dense(), expected.view(180, 180))
        edges[1] = torch.randperm(60)[:59]


def test_a_python_integer_may_be_an_index():
    x = randn(12)
    for shift in range(1, 6):
        f = lambda u, shift=shift: u[(torch.arange(12) + shift) % 12] * u
        assert_close(sparse.jacobian(f)(x).to_dense(), functional.jacobian(f, x))


def test_a_repeated_call_analyses_nothing(monkeypatch):
    f = lambda step: sparse.jacobian(lambda u: u + step * rates(u))(randn(30))
    first = f(0.1)
    monkeypatch.setattr("jetfold._sparsity.analysis.find_pattern", None)
    second = f(0.2)
    first.col_indices().zero_()
    assert torch.equal(f(0.3).col_indices(), second.col_indices()) and second.col_indices().any()


@pytest.mark.parametrize("wrap", [lambda f: f, jetfold.jit])
def test_values_backpropagate(wrap):
    k, x = randn(30).requires_grad_(), randn(31).requires_grad_()
    energy = lambda x: (k * x.diff().cos()).sum()
    found = wrap(sparse.hessian(energy))(x).values(), functional.hessian(energy, x, True)
    assert_close(*(torch.autograd.grad(h.square().sum(), (k, x)) for h in found))


def test_within_other_transforms():
    points, jacobian = randn(3, 20), sparse.jacobian(rates)
    expected = jetfold.vmap(jetfold.jacrev(rates))(points)
    assert_close(jetfold.vmap(jacobian)(points).to_dense(), expected)
    found = jetfold.grad(lambda u: (jacobian(u) @ u).square().sum())(points[0])
    product = lambda u: (jetfold.jacfwd(rates)(u) @ u).square().sum()
    assert_close(found, jetfold.grad(product)(points[0]))


def test_of_a_function_that_holds_transforms():
    residual = lambda u: jetfold.vmap(jetfold.grad(lambda v: v.prod()))(u.unfold(0, 2, 1))
    x = randn(20)
    found = sparse.jacobian(residual)(x)
    assert found.values().numel() <= 76
    assert_close(found.to_dense(), jetfold.jacfwd(residual)(x).view(38, 20))


def test_several_arguments_and_outputs_give_blocks():
    u, v = randn(4, 3), randn(4).float()
    f = lambda u, v: ({"a": u * v[:, None], "b": v.diff()}, "aux")
    found, aux = sparse.jacobian(f, (0, 1), has_aux=True)(u, v)
    expected = jetfold.jacrev(lambda u, v: f(u, v)[0], (0, 1))(u, v)
    assert aux == "aux" and found["b"][0].values().numel() == 0
    for name in "ab":
        for block, dense in zip(found[name], expected[name], strict=True):
            assert_close(block.to_dense(), dense.reshape(block.shape))

    energy = lambda u, v: (u.sum(1) * v).sin().sum()
    found, expected = (h(energy, (0, 1))(u, v.double()) for h in (sparse.hessian, jetfold.hessian))
    for block, dense in zip(sum(found, ()), sum(expected, ()), strict=True):
        assert_close(block.to_dense(), dense.reshape(block.shape))


def test_reverse_mode_defines_it():
    x = torch.tensor([-1.0, 4.0, -2.0, 1.0])
    assert_close(
        sparse.jacobian(lambda u: u.relu().sqrt())(x).values(), torch.tensor([0, 0.25, 0, 0.5])
    )

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, u: u.clone())
        backward = staticmethod(lambda ctx, g: g.flip(0))

    assert_close(sparse.jacobian(Reversed.apply)(x).to_dense(), torch.eye(4).flip(0))


@pytest.mark.parametrize("size", [0, 1])
def test_the_smallest_sizes(size):
    assert_close(sparse.jacobian(torch.exp)(torch.zeros(size)).to_dense(), torch.eye(size))


def test_a_banded_hessian_costs_a_few_gradients(capsys):
    mixing, x = torch.randn(2, 256), torch.randn(1000)
    energy = lambda x: (x.unfold(0, 2, 1) @ mixing).tanh().sum()
    assert explain(jetfold.hessian(energy), x).flops < 12 * explain(jetfold.grad(energy), x).flops
    assert "2,998 entries, density 0.003, 3 colours" in capsys.readouterr().out
    explain(sparse.hessian(energy), x)
    assert "2,998 entries, density 0.003, 3 colours" in capsys.readouterr().out


def test_a_coloured_plan_is_as_finite_as_the_nesting():
    x = randn(400)
    f = lambda u: torch.where(u > 0, u.sqrt(), u) * u[0]
    g = lambda u: torch.cat([u.relu().sqrt(), u.sum()[None]])
    assert jetfold.jacfwd(f)(x).isfinite().all() and jetfold.jacrev(g)(x).isfinite().all()


def test_the_analysis_stops_at_the_first_dense_layer(monkeypatch, eager_to_colour):
    layers, seen = [randn(64, 64) for _ in range(6)], []
    rule = analysis.pattern_of
    monkeypatch.setattr(analysis, "pattern_of", lambda *args: seen.append(1) or rule(*args))
    jetfold.jacfwd(lambda x: functools.reduce(lambda h, w: (h @ w).tanh(), layers, x))(randn(64))
    assert 0 < len(seen) <= 3


def test_a_refined_mesh_is_still_coloured(monkeypatch):
    jacobian, coloured, dense = jetfold.jacfwd(rates), [], planning._dense
    monkeypatch.setattr(planning, "_dense", lambda *args: coloured.append(1) or dense(*args))
    for size in (5, 6, 7, 8, 1100, 1200, 1300):
        coloured.clear()
        assert jacobian(torch.ones(size)).sum() == 2 * size
        assert coloured or size < 1000


@pytest.mark.filterwarnings("ignore")
def test_each_step_of_a_loop_widens_the_band():
    from torch._higher_order_ops import scan

    def step(u, size):
        u = u + size * (u.roll(1) * u).sin()
        return u, u[:2].clone()

    def final(u):
        u, starts = scan(step, u, sizes)
        return torch.cat([u, starts.flatten()])

    x, sizes = randn(30), randn(4)
    found = sparse.jacobian(final)(x)
    assert found.values().numel() == 30 * 5 + 2 * (2 + 3 + 4 + 5)
    assert_close(found.to_dense(), jetfold.jacrev(final)(x))
    energy = lambda u: final(u).square().sum()
    assert_close(sparse.hessian(energy)(x).to_dense(), jetfold.hessian(energy)(x))


def test_a_dense_result_is_coloured_again_for_indices_that_stay(monkeypatch):
    index, x, analysed = torch.randperm(600), randn(600), []
    find = analysis.find_pattern
    counted = lambda ys, xs, given, *rest: (
        analysed.append(bool(given)) or find(ys, xs, given, *rest)
    )
    monkeypatch.setattr(analysis, "find_pattern", counted)
    jacobian = jetfold.jacfwd(lambda u: u[index].sin())
    for stays, count in ((2, 1), (1, 1), (1, 1), (3, 2)):
        for _ in range(stays):
            assert_close(jacobian(x), torch.eye(600)[index] * x.cos())
        assert sum(analysed) == count
        index.copy_(torch.randperm(600))
