"""Repeated and long calls: what is planned again, what is kept, and what is shared by threads."""

import gc
import inspect
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as functional
from oracles import randn
from programs import Kernels, mlp
from torch.testing import assert_close
from tracing.eager import names

import jetfold
from jetfold._caches import programs


@pytest.fixture
def plans(monkeypatch):
    """A list with one item for each program that has been planned."""
    planned, original = [], programs.compile_graph
    monkeypatch.setattr(programs, "_families", {})
    monkeypatch.setattr(
        programs, "compile_graph", lambda *args: planned.append(1) or original(*args)
    )
    return planned


def test_the_least_recently_used_program_goes_first(plans, monkeypatch):
    monkeypatch.setattr(jetfold.config, "cache_size", 2)
    counts = []
    for size in (1, 2, 1, 3, 1, 2):
        jetfold.grad(torch.sum)(randn(size))
        counts.append(len(plans))
    assert counts == [1, 2, 2, 3, 3, 4]
    assert len(programs._families) == 2


def test_a_changing_batch_size_is_planned_once(plans):
    net = mlp([2, 8, 1])
    for size in (5, 9, 2, 17, 64, 3):
        jetfold.vmap(jetfold.hessian(net))(randn(size, 2)).square().mean().backward()
    assert len(plans) == 1


ANNEALED = {
    "factor": lambda x, c: c * x.sin() + (1 - c) * x / c,
    "power": lambda x, c: x.exp() ** c + c**x,
    "bound": lambda x, c: x.clamp(-c, c) * torch.where(x > c, x, c),
    "tensor": lambda x, c: x * torch.tensor(c) * torch.full_like(x, c),
    "alpha": lambda x, c: torch.add(x, x.sin(), alpha=c).sub(x * x, alpha=c),
    "value": lambda x, c: x.addcmul(x, x, value=c).addcdiv(x, x.exp(), value=c),
    "slope": lambda x, c: functional.leaky_relu(x, c) * x,
    "sharpness": lambda x, c: functional.softplus(x, c),
    "value read": lambda x, c: x * x.sum().item(),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("f", **names(ANNEALED))
def test_an_annealed_float_becomes_an_input(f, plans):
    for step in range(12):
        x, loss = randn(4), lambda t, c=0.9 ** (step + 1): f(t, c).sum()
        assert_close(jetfold.grad(loss)(x), torch.autograd.functional.jacobian(loss, x))
    assert len(plans) <= 3


def test_one_functions_changing_floats_do_not_change_another_ones_program():
    x, f = randn(4), lambda x: functional.leaky_relu(x, 0.123).add(x, alpha=0.456)
    before = jetfold.make_fx(f)(x).code
    for step in range(1, 9):
        jetfold.vmap(lambda x, c=1 / step: functional.leaky_relu(x, c).add(x, alpha=c))(x)
    assert "leaky_relu" in jetfold.make_fx(f)(x).code == before


def test_numbers_that_compare_equal_are_kept_apart():
    x = torch.ones(2)
    inverse = jetfold.vmap(lambda t, c: 1 / (t * c), (0, None))
    assert [inverse(x, c)[0].item() for c in (0.0, -0.0, 0.0)] == [torch.inf, -torch.inf, torch.inf]


def test_a_thousand_steps_leak_nothing():
    net = mlp([2, 4, 1])
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)

    def train(steps):
        for step in steps:
            f = lambda x, weight=0.999**step: weight * net(x)[0]
            optimiser.zero_grad()
            jetfold.vmap(jetfold.grad(f))(randn(3 + step % 5, 2)).square().mean().backward()
            optimiser.step()
        gc.collect()
        return len(gc.get_objects())

    before = train(range(20))
    assert train(range(20, 1020)) - before < 100


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * 1)
    backward = staticmethod(lambda ctx, g: 2 * g)


def hooked(x, w):
    y = x * w
    y.register_hook(lambda g: g * w)
    return y.sum()


HOLDERS = {
    "grad": lambda x, w: jetfold.grad(lambda t: (t * w).sin().sum())(x),
    "branch": lambda x, w: jetfold.grad(lambda t: t @ w if t @ w > 0 else -t @ w)(x),
    "vjp": lambda x, w: jetfold.vjp(lambda t: (t * w).sin(), x)[1](x),
    "linearize": lambda x, w: jetfold.linearize(lambda t: (t * w).sin(), x)[1](x),
    "write": lambda x, w: jetfold.vmap(lambda t: t.mul_(2) * w.data.add_(1))(x),
    "custom": lambda x, w: jetfold.grad(lambda t: Doubled.apply(t * w).sum())(x),
    "hook": lambda x, w: jetfold.grad(hooked)(x, w),
    "weights of a Hessian": lambda x, w: jetfold.grad(
        lambda t: jetfold.hessian(lambda u: u.sin().prod())(t).diagonal() @ w.detach()
    )(x),
}


@pytest.mark.parametrize("call", **names(HOLDERS))
def test_no_tensor_outlives_its_call_even_without_the_collector(call):
    call(randn(3), randn(3).requires_grad_())
    x, w = randn(3), randn(3).requires_grad_()
    references = weakref.ref(x), weakref.ref(w)
    gc.disable()
    try:
        call(x, w)
        del x, w
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_share_programs_but_no_results(plans):
    weight = randn(3).requires_grad_()

    def work(seed):
        x = torch.full((50, 3), seed / 10, dtype=torch.float64)
        slopes = jetfold.vmap(jetfold.grad(lambda t: Doubled.apply(t * weight).sin().sum()))(x)
        assert_close(slopes, 2 * weight * (x * weight).cos())
        assert_close(torch.func.grad(lambda t: t.sin().sum())(x), x.cos())
        return torch.autograd.grad(slopes.sum(), weight)[0].shape

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [weight.shape] * 24
    assert len(plans) <= 4


def pendulums(angle, steps):
    velocity = torch.zeros_like(angle)
    for _ in range(steps):
        velocity = velocity - 1e-3 * angle.sin()
        angle = angle + 1e-3 * velocity
    return angle.square().sum()


def trajectory(x, steps):
    path = x.new_zeros(steps, len(x))
    for step in range(steps):
        path[step] = x = x - 1e-3 * x.sin()
    return path.square().sum()


def reversed_trajectory(x, steps):
    path = x.new_zeros(len(x), steps + 1)
    for step in reversed(range(steps)):
        path[:, step] = path[:, step + 1].clone().cos() * x
    return path.sum()


def descent(x, steps):
    for _ in range(steps):
        x = x - 1e-3 * jetfold.grad(lambda t: t.cos().sum())(x)
    return x.sum()


@pytest.mark.parametrize(
    ("f", "steps"), [(pendulums, 6000), (trajectory, 200), (reversed_trajectory, 200)]
)
def test_a_long_loop_needs_no_deep_recursion(f, steps):
    x, limit = randn(2), sys.getrecursionlimit()
    expected = torch.autograd.functional.jacobian(lambda t: f(t, steps), x)
    sys.setrecursionlimit(len(inspect.stack(0)) + 150)
    try:
        result = jetfold.grad(f)(x, steps)
    finally:
        sys.setrecursionlimit(limit)
    assert_close(result, expected)


@pytest.mark.parametrize("f", [trajectory, descent])
def test_the_work_of_a_first_call_grows_linearly(f):
    def calls(steps):
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            jetfold.grad(f)(randn(3), steps)
        finally:
            sys.setprofile(None)
        return count

    calls(2)
    assert calls(240) < 2.3 * calls(120)


def test_a_repeated_call_runs_only_the_programs_kernels():
    x = randn(3)
    slope = jetfold.grad(lambda t: t.sin().sum())
    slope(x)
    with Kernels() as kernels:
        slope(x)
    assert kernels.calls == {"cos": 1}


def test_a_function_that_is_defined_in_each_call_is_planned_once_and_let_go(plans):
    def slope(weight, x):
        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda ctx, t: t * weight)
            backward = staticmethod(lambda ctx, gradient: gradient * weight)

        return jetfold.grad(lambda t: Scaled.apply(t).sum())(x)

    for _ in range(2):
        weight = randn(3)
        assert_close(slope(weight, randn(3)), weight)
    reference = weakref.ref(weight)
    del weight
    gc.collect()
    assert reference() is None
    assert len(plans) == 1
