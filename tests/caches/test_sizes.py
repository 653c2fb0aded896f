"""Sizes that keep changing get one program, which gives what a plan for each size would."""

import gc
import logging
import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from tracing.eager import names

import jetfold
from jetfold._caches import programs
from jetfold._tracing import signature, signature_cache, tape

WIDTH = 8
WEIGHT = torch.linspace(-1, 1, 3 * WIDTH, dtype=torch.float64).view(3, WIDTH)
SIZES = [5, 7, 12, 9, 30, 8, 3, 17, 24, 41, 6]


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.fixture
def plans(caplog, monkeypatch):
    """`plans()` gives the message of each plan so far."""
    monkeypatch.setattr(programs, "_families", {})
    caplog.set_level(logging.INFO, "jetfold.plan")
    return lambda: [x.getMessage() for x in caplog.records if x.name == "jetfold.plan"]


def neighbours(x):
    with torch.no_grad():
        i, j = (torch.cdist(x, x) < 9).triu(1).nonzero().T
    return x.new_zeros(len(x), WIDTH).index_add(0, i, ((x[i] - x[j]) @ WEIGHT).sin()).tanh().sum()


def all_pairs(x):
    i, j = torch.triu_indices(len(x), len(x), 1)
    return (x[i] - x[j]).norm(dim=1).cos().sum()


def written(x):
    y = torch.zeros(len(x) + 2, 3, dtype=x.dtype)
    y[1:-1] = x.sin()
    y[-1] += x[0]
    return (y[2:] * y[:-2]).sum()


class Cubed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x**3)
    backward = staticmethod(lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2)


ENERGIES = {
    "neighbours": neighbours,
    "all pairs": all_pairs,
    "len": lambda x: (x @ WEIGHT).tanh().sum() / len(x) * x.shape[0] ** -0.5,
    "mean": lambda x: (x - x.mean(0)).square().mean() + x.var(0).sum(),
    "attention": lambda x: ((x @ x.T).softmax(-1) @ x).square().mean(),
    "differences": lambda x: (x[1:] - x[:-1]).cos().sum() + x[-1].prod(),
    "flat": lambda x: x.flatten().sin().view(-1, 3).cumsum(0).square().sum(),
    "square": lambda x: (x[:, None] - x).flatten(0, 1).cos().mean(0).prod(),
    "mask": lambda x: x[x.abs() > 0.1].log1p().nan_to_num().sum() + x.sum(),
    "unique": lambda x: (x.sum() * (x * 50).round().detach().unique()).sin().sum(),
    "arange": lambda x: (
        (x[:, 0] * torch.arange(len(x)) + torch.eye(len(x)).double() @ x[:, 1]).exp2().log().sum()
    ),
    "joined": lambda x: torch.cat([x, x.sin(), x[:2]]).logsumexp(0).prod(),
    "written": written,
    "custom": lambda x: Cubed.apply(x).mean(),
    "mapped": lambda x: jetfold.vmap(jetfold.grad(lambda t: (t @ WEIGHT).sin().prod()))(x).std(),
}


def by_autograd(energy, x):
    return torch.autograd.grad(energy(x.requires_grad_()), x)[0]


@pytest.mark.parametrize("energy", **names(ENERGIES))
def test_the_third_size_is_the_last_that_is_planned(energy, plans):
    points = [randn(n, 3).abs() for n in SIZES]
    forces = list(map(jetfold.grad(energy), points))
    assert len(plans()) == 3, plans()
    for x in (randn(2, 3).abs(), randn(1, 3).abs()):
        points.append(x)
        forces.append(jetfold.grad(energy)(x))
    for x, found in zip(points, forces, strict=True):
        assert_close(found, by_autograd(energy, x), equal_nan=True)


def layer(x):
    return (x @ WEIGHT).tanh().cumsum(0).mean(1)


TRANSFORMS = {
    "jvp": lambda F, x: F.jvp(layer, (x,), (x.cos(),)),
    "vjp": lambda F, x: F.vjp(layer, x)[1](x[:, 0]),
    "jacrev": lambda F, x: F.jacrev(layer)(x),
    "jacfwd": lambda F, x: F.jacfwd(lambda w: (x @ w).sin().mean(1))(WEIGHT),
    "hessian": lambda F, x: F.hessian(lambda t: layer(t).square().sum())(x),
    "both axes of a vmap": lambda F, x: F.vmap(F.grad(lambda t: layer(t).sum()))(
        x * x[:, :1, None]
    ),
    "Hessians under a gradient": lambda F, x: F.grad(
        lambda w: F.vmap(F.hessian(lambda t: (t @ w).sin().prod()))(x)[:, 0, 0].square().mean()
    )(WEIGHT),
}


@pytest.mark.parametrize("transform", **names(TRANSFORMS))
def test_sizes_become_symbols_under_any_transform(transform, plans):
    for n in (25, 27, 32, 29, 50, 28, 37):
        x = randn(n, 3)
        assert_close(transform(jetfold, x), transform(torch.func, x))
    assert len(plans()) == 3, plans()


KERNELS = {
    "solve": lambda x: torch.linalg.solve(x @ x.T + torch.eye(len(x)), x).sin().sum(),
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(len(x))).sin().sum(),
    "pdist": lambda x: torch.pdist(x).cos().sum(),
    "fft": lambda x: torch.fft.fft(x, dim=0).real.sin().sum(),
}


@pytest.mark.parametrize("f", **names(KERNELS))
def test_a_heavy_kernels_cost_and_shape_fix_no_size(f, plans):
    for x in (randn(n, 3) for n in (5, 7, 9, 12, 6, 20)):
        assert_close(jetfold.grad(f)(x), by_autograd(f, x.clone()))
    assert len(plans()) == 3, plans()


def test_a_pullback_that_is_trained_through_is_planned_once_too(plans):
    def step(F, x):
        w = WEIGHT.clone().requires_grad_()
        energy, pullback = F.vjp(lambda t: (t[1:] @ w).tanh().mean(), x)
        return torch.autograd.grad(pullback(torch.ones_like(energy))[0].square().sum(), w)

    for sizes in (SIZES, [n + 30 for n in SIZES]):
        planned = len(plans())
        for x in (randn(n, 3) for n in sizes):
            assert_close(step(jetfold, x), step(torch.func, x))
    assert len(plans()) == planned


def test_two_sizes_that_agreed_by_chance_come_apart(plans):
    f = lambda x, y: x.sin().mean() * y.cos().mean()
    for n, m in ((4, 4), (5, 5), (6, 6), (7, 9), (9, 7), (11, 11), (2, 30)):
        x, y = randn(n), randn(m)
        assert_close(jetfold.grad(f, (0, 1))(x, y), torch.func.grad(f, (0, 1))(x, y))
    assert len(plans()) == 4
    assert "a size that has always been s0 is 9, where s0 = 7" in plans()[-1]


def test_a_coincidence_that_changes_a_meaning_gets_its_own_program():
    """`cross` takes the first axis of 3, and `solve` reads a right side of n × n as n vectors."""
    crossed = lambda x: torch.cross(x, x.sin()).square().sum()
    solved = lambda b: (
        torch.linalg.solve(torch.eye(4).double().expand(4, 4, 4) + 0.1, b).sin().sum()
    )
    for n in (5, 6, 7, 3, 4, 8):
        for f, x in ((crossed, randn(n, 3)), (solved, randn(4, n))):
            assert_close(jetfold.grad(f)(x), by_autograd(f, x))


def test_a_derivative_that_the_planner_reads_by_entry_keeps_its_plan(plans):
    """Each dimension has its own forward Laplacian, which serves every batch."""
    laplacian = lambda F: F.vmap(lambda t: F.hessian(lambda u: u.outer(u).sin().sum())(t).trace())
    loss = lambda F: F.grad(lambda s, x: laplacian(F)(s * x).square().mean())
    for n, d in [(n, d) for n in (200, 300, 400, 500) for d in (2, 3, 4)]:
        x, s = randn(n, d), randn(())
        assert_close(loss(jetfold)(s, x), loss(torch.func)(s, x))
    assert len(plans()) <= 9


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_guard_from_a_late_backward_pass_holds_no_call_to_another_size(create_graph):
    """The derivative of a product at indices loops over their number, and is built last."""

    def f(x, w):
        index = torch.arange(len(x)) % 2
        return x.new_ones(2).scatter_reduce(0, index, x * w.detach() + w, "prod")

    points = [randn(n).requires_grad_() for n in (3, 4, 5, 6, 9, 17)]
    w = randn(()).requires_grad_()
    results = [jetfold.vmap(f, (None, 0))(x, w.expand(2)).sum() for x in points]
    for x, y in zip(points, results, strict=True):
        found = torch.autograd.grad(y, x, create_graph=create_graph)
        assert_close(found, torch.autograd.grad(2 * f(x, w).sum(), x))


def test_a_mapped_axis_of_changing_length_runs_in_tiles(plans, budget):
    budget(20_000)
    per_point = lambda F, w: F.vmap(F.grad(lambda t: (t @ w).sin().prod()))
    step = lambda F, x: F.grad(lambda w: per_point(F, w)(x).square().mean())(WEIGHT)
    for n in (100, 130, 111, 257, 99, 400):
        x = randn(n, 3)
        assert_close(step(jetfold, x), step(torch.func, x))
    assert len(plans()) == 3
    assert next(iter(programs._families.values())).entries[0].program.forward.tileable


def test_sizes_past_the_memory_budget_get_a_program_that_recomputes(plans, budget):
    budget(100_000)
    for n in (5, 6, 7, 8, 200):
        x = randn(n, 3)
        assert_close(jetfold.grad(ENERGIES["attention"])(x), by_autograd(ENERGIES["attention"], x))
    assert len(plans()) == 4


def test_a_new_size_runs_no_trial_kernel(monkeypatch):
    for n in (5, 7, 9):
        jetfold.grad(neighbours)(randn(n, 3))
    trials, zeros = [], signature._zeros
    monkeypatch.setattr(signature, "_zeros", lambda x, meta: trials.append(meta) or zeros(x, meta))
    jetfold.grad(neighbours)(randn(23, 3))
    assert trials and all(trials)  # views take their strides from tensors without memory


BAD = {
    "add": lambda x, y: x + y,
    "product": lambda x, y: x.T @ y,
    "join": lambda x, y: torch.cat([x, y], 1),
    "index_add": lambda x, y: x.index_add(0, torch.zeros(len(x), dtype=torch.long), y),
    "gather": lambda x, y: x.gather(1, y.detach().long() * 0),
    "view": lambda x, y: x.view(len(y), 3),
}


@pytest.mark.parametrize("f", **names(BAD))
def test_sizes_that_do_not_fit_raise_as_in_pytorch(f):
    gradient = jetfold.grad(lambda x, y: f(x, y).sum())
    for n in (4, 5, 6, 7):
        gradient(randn(n, 3), randn(n - (f is BAD["gather"]) * (n % 2), 3))
    with pytest.raises((RuntimeError, IndexError)) as expected:
        f(randn(8, 3), randn(9, 3))
    with pytest.raises(expected.type) as found:
        gradient(randn(8, 3), randn(9, 3))
    assert str(found.value) == str(expected.value)


def test_a_thousand_sizes_leave_the_caches_flat(plans):
    def run(sizes):
        for n in sizes:
            jetfold.grad(ENERGIES["differences"])(randn(n, 3))
        gc.collect()
        return len(gc.get_objects()), len(signature_cache.known), len(tape._metas)

    # The first run must be long enough to push earlier tests' signatures out of the queue.
    before, after = run(range(5, 1105)), run(range(1105, 2105))
    assert all(new - old < 50 for old, new in zip(before, after, strict=True)), (before, after)
    assert len(plans()) == 3


STEPS = [
    lambda x, y: x.sin() * len(y),
    lambda x, y: x - x.mean(0),
    lambda x, y: x / x.square().sum(1, keepdim=True).add(1).sqrt(),
    lambda x, y: (x @ y.T).softmax(-1) @ y,
    lambda x, y: torch.cat([x, y]),
    lambda x, y: x[1:] * x[:-1],
    lambda x, y: x[:4],
    lambda x, y: x[-3:],
    lambda x, y: x[::2],
    lambda x, y: x[: len(y)],
    lambda x, y: x[len(x) // 2 :],
    lambda x, y: x[x[:, 0] > 0],
    lambda x, y: x + y if len(x) == len(y) else x * 2,
    lambda x, y: x.cos() if len(x) > 4 else x.flip(0),
    lambda x, y: (x[:, None] * y).flatten(0, 1)[:40],
    lambda x, y: x.T.reshape(-1, 3),
    lambda x, y: x.squeeze(0).view(-1, 3).repeat(2, 1),
    lambda x, y: x.roll(1, 0) + x.cumsum(0),
    lambda x, y: x.sort(0).values * torch.arange(len(x))[:, None],
    lambda x, y: functional.pad(x, (0, 0, 1, len(y))),
    lambda x, y: y.new_zeros(len(y) + 1, 3).index_add(0, torch.arange(len(x)) % (len(y) + 1), x),
    lambda x, y: (x @ x.T).tril().diagonal()[:, None] * x,
    lambda x, y: functional.layer_norm(x, (3,)),
    lambda x, y: torch.einsum("ia,ja,jb->ib", x, y, y).tanh(),
    lambda x, y: torch.cat([piece.sin() for piece in x.chunk(2)[::-1]]),
    lambda x, y: x.clone().index_fill_(0, torch.arange(len(x))[1::3], 2.0),
    lambda x, y: x.topk(min(len(x), 3), 0).values,
    lambda x, y: sum((row * x for row in y[:2]), x),
]
OUTER = [
    lambda f, x, y: jetfold.grad(lambda *args: f(*args).sin().sum(), (0, 1))(x, y),
    lambda f, x, y: jetfold.jvp(f, (x, y), (x.cos(), y.sin())),
    lambda f, x, y: jetfold.jacrev(f)(x, y),
    lambda f, x, y: jetfold.vjp(lambda t: f(t, y).sum(0), x)[1](WEIGHT[:, 0]),
    lambda f, x, y: torch.autograd.grad(
        jetfold.grad(lambda t: f(t, y).sin().sum() + (t * y.sum()).sum())(x).square().sum(),
        y.requires_grad_(),
    ),
]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_gives_at_each_size_what_a_fresh_plan_does(seed, monkeypatch):
    rng = random.Random(seed)
    steps, outer = rng.choices(STEPS, k=rng.randint(1, 4)), OUTER[seed % len(OUTER)]

    def f(x, y):
        for step in steps:
            x = step(x, y)
        return x

    for call in range(14):
        n = rng.choice([0, 1, 2, 3, 4]) if call > 4 and rng.random() < 0.4 else rng.randint(2, 12)
        m = n if rng.random() < (0.9 if call < 4 and seed % 2 else 0.2) else rng.randint(1, 9)
        x, y = randn(n, 3), randn(m, 3).requires_grad_(outer is OUTER[-1])
        found = outer(f, x, y)
        with monkeypatch.context() as fresh:
            fresh.setattr(programs, "_families", {})
            fresh.setattr(signature_cache._Family, "derive", lambda *_: None)
            kept = dict(signature_cache.known)
            signature_cache.known.clear()
            assert_close(found, outer(f, x, y), equal_nan=True)
            signature_cache.known.clear()
            signature_cache.known.update(kept)
