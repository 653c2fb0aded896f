"""Derivatives of a whole batch: mapped where the rows are apart, and as written where they mix."""

import math
import random

import pytest
import torch
import torch.nn.functional as functional
from oracles import randn
from programs import mlp, seeds
from torch import nn
from torch.testing import assert_close

import jetfold
from jetfold._caches import programs
from jetfold._planner import search


def d(y, x, seed=None):
    seed = torch.ones_like(y) if seed is None else seed
    return torch.autograd.grad(y, x, seed, create_graph=True)[0]


def points(x):
    return x.detach().requires_grad_()


def laplacian(u, x):
    first = d(u, x)
    return sum(d(first[..., i], x)[..., i] for i in range(x.shape[-1]))


def by_columns(net, x):
    a, b = points(x[:, :1]), points(x[:, 1:])
    u = net(torch.cat([a, b], 1))
    return d(d(u, a), a) + d(d(u, b), b)


def by_lists(net, x):
    a, b = points(x[:, 0]), points(x[:, 1])
    u = net(torch.stack([a, b], -1))
    u_a, u_b = torch.autograd.grad([u.sum()], [a, b], create_graph=True)
    return d(u_a.sum(), a) + d(u_b.mean(), b) * len(x)


def by_unit_seeds(net, x):
    first, total = d(net(x), x), 0
    for i in range(2):
        seed = torch.zeros_like(first)
        seed[:, i] = 1
        total = total + d(first, x, seed)[:, i]
    return total


def forward_mode(net, x):
    along = lambda f, v: lambda x: torch.func.jvp(f, (x,), (v.expand_as(x),))[1]
    units = torch.eye(2, dtype=x.dtype)
    return sum(along(along(net, v), v)(x) for v in units) + net(x)


def forward_over_reverse(net, x):
    def slopes(x):
        u, pullback = torch.func.vjp(net, x)
        return pullback(torch.ones_like(u))[0]

    units = torch.eye(2, dtype=x.dtype)
    return sum(torch.func.jvp(slopes, (x,), (v.expand_as(x),))[1] @ v for v in units)


def on_the_last_axis(net, x):
    x = points(x.T)
    first = d(net(x.T).T, x)
    return d(first[0], x)[0] + d(first[1], x)[1]


def on_a_grid(net, x):
    x = points(x.view(4, -1, 2))
    return laplacian(net(x), x)


def joined_with_other_points(net, x):
    inside = points(x[8:])
    return laplacian(net(torch.cat([x[:8], inside]))[8:], inside)


def under_a_vmap(net, x):
    return laplacian(torch.vmap(net)(x), x)


LAPLACIANS = {
    "ones": lambda net, x: laplacian(net(x), x),
    "summed": lambda net, x: laplacian(net(x).sum(), x),
    "rescaled": lambda net, x: laplacian(net(2 * x - 1), x),
    "constrained": lambda net, x: laplacian(net(x) * x.prod(1, keepdim=True) + x[:, :1].sin(), x),
    "cut from the batch": lambda net, x: laplacian(net(x[4:]), x),
    "detached statistics": lambda net, x: laplacian(net(x - x.detach().mean(0)), x),
    **{
        f.__name__: f
        for f in (
            by_columns,
            by_lists,
            by_unit_seeds,
            forward_mode,
            forward_over_reverse,
            on_the_last_axis,
            on_a_grid,
            joined_with_other_points,
            under_a_vmap,
        )
    },
}


def value_and_gradients(f, tensors):
    value = f()
    loss = value.square().sum()
    if not loss.requires_grad:
        return value, [torch.zeros_like(x) for x in tensors]
    return value, list(torch.autograd.grad(loss, tensors, materialize_grads=True))


@pytest.fixture
def check(monkeypatch):
    """Holds a function's mapped form against plain autograd, whatever that form costs."""
    monkeypatch.setattr(search, "_ROWS_MARGIN", math.inf)
    monkeypatch.setattr(programs, "_families", {})

    def check(f, *tensors):
        found = value_and_gradients(lambda: programs.traced(lambda _: f()), tensors)
        assert_close(found, value_and_gradients(f, tensors))

    return check


@pytest.mark.parametrize("name", LAPLACIANS)
def test_each_spelling_is_right_in_tiles(name, check, budget):
    budget(1 << 12)
    net, x = mlp([2, 6, 6, 1]), randn(40, 2).requires_grad_()
    check(lambda: LAPLACIANS[name](net, x), x, *net.parameters())


@pytest.mark.parametrize("name", LAPLACIANS)
def test_each_spelling_sends_four_vectors_in_flat_memory(name):
    net, count = mlp([2, 256, 256, 256, 1]), 100_000
    loss = lambda x: LAPLACIANS[name](net, points(x)).square().mean()
    report = jetfold.explain(loss, randn(count, 2))
    assert "plan: by rows" in str(report) and "runs as written" not in str(report)
    assert report.flops < 4.1 * count * 2 * 2 * 256**2
    assert report.peak_bytes < count * 256 * 8 / 2  # half of one layer's values


def test_a_laplacian_of_many_dimensions_takes_one_vector_more_than_its_gradient(check):
    net, x = mlp([12, 256, 256, 256, 2]), randn(2000, 12).requires_grad_()
    report = jetfold.explain(lambda x: laplacian(net(x), x), x)
    assert report.flops < 14.5 * len(x) * 2 * 2 * 256**2
    net, x = mlp([12, 5, 2]), randn(7, 12).requires_grad_()
    check(lambda: laplacian(net(x) * x.square().sum(1, keepdim=True), x), *net.parameters())


def test_inputs_of_each_row_that_are_not_differentiated_are_tiled_too(check):
    branch, trunk = mlp([3, 256, 256]), mlp([2, 256, 256])

    def residual(source, x):
        return laplacian((branch(source) * trunk(x)).sum(1), x)

    source, x = randn(100_000, 3), randn(100_000, 2).requires_grad_()
    assert jetfold.explain(residual, source, x).peak_bytes < len(x) * 256 * 8 / 2
    source, x = randn(9, 3), randn(9, 2).requires_grad_()
    check(lambda: residual(source, x), *branch.parameters(), *trunk.parameters())


def test_an_input_that_varies_along_one_axis_of_a_grid(check):
    first, second = mlp([2, 9, 9]), mlp([9, 9, 1])
    x, shift = randn(3, 5, 2).requires_grad_(), randn(5, 9).requires_grad_()
    check(lambda: laplacian(second(first(x) * shift), x), x, shift, *first.parameters())


def test_steps_whose_points_come_from_earlier_derivatives(check):
    energy, start = mlp([2, 9, 1]), randn(6, 2).requires_grad_()

    def path():
        x = start
        for _ in range(3):
            x = x - 0.1 * d(energy(x), x)
        return torch.cat([x, d(x[:, 0], start)])

    check(path, start, *energy.parameters())


def test_a_function_that_reads_another_derivative_as_a_constant(check):
    net, other, x = mlp([2, 9, 1]), mlp([2, 9, 1]), randn(6, 2).requires_grad_()

    def f():
        slope = d(net(x), x)
        return laplacian(other(x * slope.detach() + slope.detach().mean(0)), x) + slope[:, 0]

    check(f, x, *net.parameters(), *other.parameters())


def test_a_gradient_by_the_weights_of_a_mapped_loss(check):
    net, x = mlp([2, 9, 1]), randn(6, 2).requires_grad_()
    check(lambda: d(laplacian(net(x), x).square().mean(), net[0].weight), *net.parameters())


def test_points_that_are_all_equal_and_a_derivative_that_is_constant(check, budget):
    budget(1 << 10)
    net, layer = mlp([2, 9, 1]), nn.Linear(2, 40).double()

    def f():
        x = torch.ones(50, 2, dtype=torch.float64, requires_grad=True)
        return laplacian(net(x), x) + d(layer(x), x)[:, 0]

    check(f, *net.parameters(), layer.weight)


def test_an_ensemble_maps_a_whole_batch_loss(check):
    x, weights = randn(6, 2).requires_grad_(), randn(3, 2, 9).requires_grad_()
    one = lambda w: laplacian((x @ w).tanh().sum(1), x)
    expected = value_and_gradients(lambda: torch.stack([one(w) for w in weights]), [weights])
    assert_close(value_and_gradients(lambda: jetfold.vmap(one)(weights), [weights]), expected)


def test_products_with_each_row_of_an_identity_under_two_vmaps(check):
    net, x = mlp([2, 9, 3]), randn(6, 2).requires_grad_()

    def product(seed, direction):
        slopes = lambda x: torch.func.vjp(net, x)[1](seed.expand(len(x), 3))[0]
        return torch.func.jvp(slopes, (x,), (direction.expand_as(x),))[1]

    seeds, directions = torch.eye(3).double(), torch.eye(2).double()
    hessians = torch.vmap(torch.vmap(product, (None, 0)), (0, None))
    check(lambda: hessians(seeds, directions), x, *net.parameters())


def test_a_deep_network_of_equal_layers_keeps_its_rows_apart():
    net = mlp([2, *[64] * 40, 1])
    report = jetfold.explain(lambda x: laplacian(net(x), x), randn(2000, 2).requires_grad_())
    assert "plan: by rows" in str(report)


def test_a_diagonal_that_index_lists_pick_gets_the_taylor_pass():
    net = mlp([3, 128, 128, 128, 1])

    def loss(x):
        first = d(net(x), x)
        second = torch.cat([d(first[:, [i]], x) for i in range(3)], 1)
        return second[:, [0, 4, 8]].sum(1).square().mean()

    assert "plan: by rows, Taylor" in str(jetfold.explain(loss, randn(4000, 3).requires_grad_()))


def test_a_result_that_only_reverse_mode_keeps_finite(check):
    net, x = mlp([2, 9, 1]), randn(20, 2).requires_grad_()
    level = net(x).median().item() + 1e-3
    check(lambda: d((net(x) - level).relu().sqrt(), x), x)


def subtract_the_mean(h):
    return h - h.mean(0)


def normalise(h):
    return functional.batch_norm(h, None, None, training=True)


def attend(h):
    return (h @ h.T).softmax(1) @ h


def roll(h):
    return h + h.roll(1, 0)


def accumulate(h):
    return h.cumsum(0)


def reinterpret(h):
    return h.reshape(h.shape[::-1]).T


def scale_by_one_row(h):
    return h * h[3, 1]


def divide_by_the_largest(h):
    return h / h.abs().amax()


MIXERS = [subtract_the_mean, attend, roll, accumulate, reinterpret, scale_by_one_row]
MIXERS += [divide_by_the_largest, normalise]


@pytest.mark.parametrize("mix", MIXERS)
def test_explain_names_the_line_that_mixes_rows(mix, check):
    first, second, x = mlp([2, 5, 5]), mlp([5, 5, 1]), randn(8, 2).requires_grad_()
    f = lambda x: laplacian(second(mix(first(x))), x)
    text = str(jetfold.explain(f, x))
    assert f"test_rows.py:{mix.__code__.co_firstlineno + 1} mixes the rows" in text
    assert text.count("runs as written") == 1 and "by rows" not in text
    if mix is normalise:  # PyTorch's third derivative of batch norm is wrong
        assert_close(programs.traced(lambda _: f(x)), f(x))
    else:
        check(lambda: f(x), x, *first.parameters())


def test_layer_norm_keeps_rows_apart():
    """PyTorch's third derivative of it is wrong, so the reference spells it out."""
    first, second, x = mlp([2, 64, 64]), mlp([64, 64, 1]), randn(500, 2).requires_grad_()
    fused = lambda x: laplacian(second(functional.layer_norm(first(x), (64,), eps=0)), x)
    by_hand = lambda h: (h - h.mean(1, keepdim=True)) / h.std(1, correction=0, keepdim=True)
    assert "plan: by rows" in str(jetfold.explain(fused, x))
    assert_close(
        value_and_gradients(lambda: programs.traced(lambda _: fused(x)), [x]),
        value_and_gradients(lambda: laplacian(second(by_hand(first(x))), x), [x]),
    )


def test_a_custom_backward_rule_is_kept(check):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    net, x = mlp([2, 9, 1]), randn(6, 2).requires_grad_()
    check(lambda: laplacian(net(Doubling.apply(x)), x), *net.parameters())


def write_one_entry(h):
    result = h.clone()
    result[2, 0] = h[2, 0] * h[-1, -1]
    return result


APART = [
    torch.tanh,
    lambda h: h.softmax(1),
    lambda h: h - h.logsumexp(1, keepdim=True),
    lambda h: h * h.sum(1, keepdim=True).sin(),
    lambda h: h.flip(1) * h,
    lambda h: h.roll(1, 1) + h.cumsum(1),
    lambda h: h[:, [0, 0, 2, 1]],
    lambda h: h.T.cos().T,
    lambda h: h.view(2, -1, 2, 2).mT.reshape(h.shape),
    lambda h: h * torch.arange(len(h))[:, None] / len(h),
    lambda h: h * h.detach().sin() - h.detach().mean(0),
    lambda h: torch.where(h > 0, h, h * h),
    lambda h: torch.cat([h[:, :1] * h[:, 1:2], h[:, 1:]], 1),
    lambda h: (h.view(-1, 2, 2) @ h.view(-1, 2, 2)).flatten(1).sin(),
]
MIXING = [
    *MIXERS[:-1],
    write_one_entry,
    lambda h: h.flip(0),
    lambda h: h[[1, 0, *range(2, len(h))]],
    lambda h: torch.cat([h[:-1], h[-1:] * h[:1]]),
    lambda h: torch.cat([h[:, :3], h[:, 3:].softmax(0)], 1),
    lambda h: h.tril(),
    lambda h: h.T.reshape(h.shape),
]
ENDINGS = [
    lambda y: y,
    lambda y: y[:, 0],
    lambda y: y[:, -1:].sum(),
    lambda y: y[1:3],
    lambda y: y.square().mean(),
    lambda y: y.flatten()[::3],
    lambda y: y[:2] * y[2:4],
    lambda y: y[:, 0] @ torch.arange(len(y), dtype=y.dtype),
]


def random_program(rng):
    """Layers, and then derivatives of what came before, by two groups of columns."""
    count = rng.choice([4, 6])  # with 4 rows of 4 features, only the program tells the axes apart
    a, b = randn(count, 1).requires_grad_(), randn(count, 3).requires_grad_()
    weights = [(randn(4, 4) / 2).requires_grad_() for _ in range(3)]
    layers = [rng.choice(MIXING if rng.random() < 0.12 else APART) for _ in range(6)]
    rounds = [
        (rng.choice(ENDINGS), rng.random() < 0.3, rng.random() < 0.5, layers.pop())
        for _ in range(rng.randint(1, 3))
    ]

    def f():
        x = h = torch.cat([a, b], 1)
        for weight, layer in zip(weights, layers, strict=False):
            h = layer((h @ weight + h).sin())
        u = h
        for ending, weighted, inner, layer in rounds:
            y = ending(h)
            seed = y.detach().cos() if weighted else torch.ones_like(y)
            if inner:
                slopes = d(y, x, seed)
            else:
                slopes = torch.cat(torch.autograd.grad(y, [a, b], seed, create_graph=True), 1)
            h = layer(slopes.sin()) + u * slopes[:, :1]
        return h

    return f, [a, b, *weights]


@pytest.mark.parametrize("seed", seeds(200, 20))
def test_random_programs_agree_with_autograd(seed, check):
    torch.manual_seed(seed)
    f, tensors = random_program(random.Random(seed))
    check(f, *tensors)
