"""PyTorch's `cond`, `while_loop` and `scan`, judged by the same programs in plain Python."""

import pytest
import torch
from oracles import randn
from torch._higher_order_ops import scan
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jit, vmap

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


def test_another_higher_order_operator_is_refused_by_name():
    with pytest.raises(jetfold.UnsupportedError, match=r"map_impl.*vmap"):
        grad(lambda x: torch._higher_order_ops.map(torch.sin, x).sum())(randn(4, 2))
