"""PyTorch's `cond`, `while_loop` and `scan`, judged by the same programs in plain Python."""

import pytest
import torch
from oracles import randn
from programs import Kernels
from torch._higher_order_ops import scan
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jacrev, jit, vmap

pytestmark = pytest.mark.usefixtures("without_inductor")
plain_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


def numbers(*values):
    return torch.tensor(values, dtype=torch.float64)


def root_or_line(x):
    return torch.cond(x > 0, lambda x: x.sqrt(), lambda x: x / 2, (x,))


@plain_and_jit
@pytest.mark.parametrize("outer", [grad, jacfwd])
@pytest.mark.parametrize("inner", [grad, jacfwd])
def test_a_branch_that_is_not_taken_reaches_no_derivative(wrap, outer, inner):
    x = numbers(-1, 0, 4)
    assert_close(wrap(vmap(inner(root_or_line)))(x), numbers(0.5, 0.5, 0.25))
    assert_close(wrap(vmap(outer(inner(root_or_line))))(x), numbers(0, 0, -1 / 32))
    one = wrap(outer(inner(root_or_line)))
    assert_close(torch.stack([one(t) for t in x]), numbers(0, 0, -1 / 32))


@plain_and_jit
def test_it_reaches_nothing_that_the_branch_closes_over(wrap):
    weight, scale = randn(3, 3).requires_grad_(), numbers(2).requires_grad_()
    xs = torch.cat([randn(2, 3).abs(), -randn(2, 3).abs()])

    def f(x, cond=torch.cond):
        return cond(x[0] > 0, lambda: (weight.T @ x.log()) * (scale * x).sqrt(), lambda: x * 3, ())

    loop = torch.stack([f(x, lambda test, a, b, _: a() if test else b()) for x in xs])
    found, expected = (
        torch.autograd.grad(y.square().sum(), (weight, scale)) for y in (wrap(vmap(f))(xs), loop)
    )
    assert_close(found, expected)


def test_the_samples_of_a_branch_share_its_weights(capsys):
    weight = randn(64, 64)

    def loss(weight, xs):
        return vmap(lambda x: torch.cond(x[0] > 0, lambda: (weight @ x).sin(), x.cos, ()))(xs).sum()

    assert jetfold.explain(grad(loss), weight, randn(100, 64)).peak_bytes < 20 * weight.nbytes


@plain_and_jit
def test_a_branch_that_is_not_taken_cannot_raise(wrap):
    table = randn(3)

    def f(x):
        index, matrix = x.long(), torch.eye(2, dtype=x.dtype) * (x - 1.5)
        looked_up = torch.cond(x < 3, lambda: table[index] + 6 // index, lambda: x + 0, ())
        factor = torch.cond(x > 1.5, lambda: torch.linalg.cholesky(matrix)[0, 0], lambda: x * 0, ())
        return looked_up + factor

    assert_close(wrap(vmap(f))(numbers(1, 5.5)), torch.stack([table[1] + 6, numbers(7.5)[0]]))
    each = wrap(jetfold.functionalize(f))
    assert_close([each(x) for x in numbers(1, 5.5)], [table[1] + 6, numbers(7.5)[0]])


def test_a_branch_that_is_taken_still_raises():
    root = lambda a: torch.cond(a.sum() < 9, torch.linalg.cholesky, torch.clone, (a,))
    with pytest.raises(torch.linalg.LinAlgError):
        vmap(root)(-torch.ones(2, 1, 1))


def test_jit_runs_only_the_heavy_branch_that_is_taken():
    weight = randn(8, 8)
    f = jit(lambda x: torch.cond(x[0, 0] > 0, lambda x: x @ weight, lambda x: x * 2, (x,)))
    for sign in (1, -1):
        x = sign * randn(8, 8).abs()
        assert_close(f(x), x @ weight if sign > 0 else x * 2)
    with Kernels() as kernels:
        f(x)
    assert not kernels.calls["mm"]


def test_under_jit_only_the_branch_that_is_taken_draws():
    def f(x):
        return (
            torch.cond(x > 0, lambda: torch.rand(()), lambda: torch.ones(()), ()),
            torch.rand(()),
        )

    def run(g):
        torch.manual_seed(0)
        return [g(x) for x in numbers(-1, 1, -1)]

    assert_close(run(jit(f)), run(jetfold.functionalize(f)))


def test_a_mapped_branch_may_not_write_to_what_lies_outside_it():
    def f(x):
        total = x.clone()
        return torch.cond(x > 0, lambda: total.add_(1) * 1, lambda: x * 1, ()) + total

    with pytest.raises(jetfold.UnsupportedError, match="Return the new value"):
        vmap(f)(numbers(1, -1))


def test_pytorchs_own_cond_works_afterwards():
    f = lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
    vmap(f)(torch.ones(4, 2))
    try:
        assert_close(f(torch.ones(2)), torch.ones(2).sin())
    finally:
        torch.compiler.reset()


def heron(a):
    unfinished = lambda y, _: (y * y - a).abs() > 1e-13 * a
    step = lambda y, steps: ((y + a / y) / 2, steps + 1)
    return torch.while_loop(unfinished, step, (torch.ones_like(a), torch.tensor(0)))


@plain_and_jit
def test_a_while_loop_stops_for_each_sample(wrap):
    a, root = numbers(1, 2, 900), lambda a: heron(a)[0]
    roots, steps = wrap(vmap(heron))(a)
    assert_close(roots, a.sqrt())
    assert steps.tolist() == [0, 5, 9]
    a = a[1:]
    for transform in (grad, jacfwd):
        assert_close(wrap(vmap(transform(root)))(a), 0.5 / a.sqrt())
        assert_close(wrap(transform(root))(a[0]), 0.5 / a[0].sqrt())
        assert_close(wrap(vmap(grad(transform(root))))(a), -0.25 / a**1.5)
    assert_close(wrap(jacrev(vmap(vmap(root))))(a[None])[0, :, 0], torch.diag(0.5 / a.sqrt()))


def test_a_sample_that_has_stopped_puts_no_nan_into_a_gradient():
    rate = numbers(1).requires_grad_()
    logarithms = lambda x: torch.while_loop(lambda y: y > 0, lambda y: ((y * rate[0]).log(),), (x,))
    xs = numbers(0.5, 2, 20, -1)
    expected = torch.stack([xs[0], (xs[1] * rate[0]).log()])
    found = vmap(logarithms)(xs)[0]
    assert_close(found[:2], (expected * rate).log())
    assert_close(torch.autograd.grad(found[[0, 3]].sum(), rate)[0], numbers(1))


@pytest.mark.parametrize(
    "step", [lambda x: x - torch.rand_like(x), lambda x: x - x.item()], ids=["draws", "reads"]
)
def test_what_one_recording_of_a_body_cannot_repeat_is_refused(step):
    f = lambda x: torch.while_loop(lambda y: y > 0, lambda y: (step(y),), (x,))
    with pytest.raises(jetfold.UnsupportedError, match="body of a while_loop"):
        vmap(f, randomness="different")(numbers(1, 2))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    def step(state, inputs):
        following = (inputs["weight"] @ state).tanh()
        return following, {"norm": following @ following}

    def scanned(x, weights):
        last, rows = scan(step, x, {"weight": weights}, reverse=reverse)
        return last, rows["norm"]

    def looped(x, weights):
        norms = []
        for weight in weights.flip(0) if reverse else weights:
            x, row = step(x, {"weight": weight})
            norms.append(row["norm"])
        return x, torch.stack(norms[::-1] if reverse else norms)

    x, weights = randn(2), randn(200, 2, 2)
    assert_close(jetfold.functionalize(scanned)(x, weights), looped(x, weights))
    total = lambda f: lambda x: f(x, weights)[1].sum()
    assert_close(hessian(total(scanned))(x), torch.autograd.functional.hessian(total(looped), x))


def test_branches_and_loops_nest():
    def f(x):
        halve = lambda y: (torch.cond(y[0] > y[1], lambda: y.sin() / 2, lambda: y.flip(0) / 2, ()),)
        return torch.while_loop(lambda y: y @ y > 0.01, halve, (x,))[0]

    xs = randn(4, 2)
    assert_close(vmap(jacrev(f))(xs), torch.stack([jacfwd(f)(x) for x in xs]))


def test_a_loop_in_a_branch_that_is_not_taken_does_not_run():
    halved = lambda x: torch.while_loop(lambda y: (y < 0) | (y > 1), lambda y: (y / 2 - 0.1,), (x,))
    f = lambda x: torch.cond(x > 0, lambda: halved(x)[0], lambda: x * 1, ())
    assert_close(vmap(f)(numbers(-1, 2)), numbers(-1, 0.9))


def test_another_higher_order_operator_is_refused_by_name():
    with pytest.raises(jetfold.UnsupportedError, match=r"map_impl.*vmap"):
        grad(lambda x: torch._higher_order_ops.map(torch.sin, x).sum())(randn(4, 2))


def test_make_fx_takes_a_branch_and_refuses_a_loop():
    weight, x = randn(3, 3), randn(3).abs()
    f = lambda x: torch.cond(x[0] > 0, lambda: weight @ x, lambda: x * 2, ())
    module = jetfold.make_fx(f)(x)
    assert_close([module(x), module(-x)], [weight @ x, -2 * x])
    with pytest.raises(jetfold.UnsupportedError, match="make_fx"):
        jetfold.make_fx(heron)(x[0])


@plain_and_jit
def test_sizes_that_keep_changing(wrap):
    slopes = wrap(grad(lambda a: (vmap(heron)(a)[0] + vmap(root_or_line)(a)).sum()))
    for count in (2, 5, 7, 9, 12):
        a = randn(count).abs() + 1
        assert_close(slopes(a), 1 / a.sqrt())
