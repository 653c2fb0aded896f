"""Results as members of PyTorch's autograd graph."""

import pytest
import torch
from oracles import randn
from programs import mlp
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacrev, vmap


def test_unrelated_outputs_backpropagate_independently():
    a, b, x = randn(3).requires_grad_(), randn(3).requires_grad_(), randn(4, 3)
    upstream = b.exp()
    first, second = vmap(lambda x: ((a * x).sin(), (upstream * x).cos()))(x)
    first.sum().backward()
    assert b.grad is None
    second.sum().backward()
    assert_close(a.grad, (x * (a * x).cos()).sum(0))
    assert_close(b.grad, (-x * upstream * (upstream * x).sin()).sum(0))


def test_outputs_that_merging_joined_each_get_a_backward_pass():
    w, x = randn(3).requires_grad_(), randn(4, 3)
    first, second = vmap(lambda x: ((w * x).sin() * 2, (w * x).sin() * 3))(x)
    first.sum().backward()
    second.sum().backward()
    assert_close(w.grad, 5 * (x * (w * x).cos()).sum(0))
    with pytest.raises(RuntimeError, match="second time"):
        second.sum().backward()


def test_a_parameter_absent_from_the_derivative_gets_none():
    net = mlp([2, 4, 1])
    vmap(grad(lambda x: net(x)[0]))(randn(5, 2)).square().sum().backward()
    assert [p.grad is None for p in net.parameters()] == [False, False, False, True]


def test_a_constant_derivative_does_not_require_grad():
    assert not jacrev(lambda x: 3 * x)(randn(2).requires_grad_()).requires_grad


def test_results_share_no_memory_and_may_be_changed_before_backward():
    w, x = randn(3).requires_grad_(), randn(4, 3)
    results = vmap(lambda x: (y := (w * x).exp(), y, y[:2], y.view(3, 1), x))(x)
    assert len({t.untyped_storage().data_ptr() for t in (*results, x)}) == 6
    assert all(t.is_contiguous() and t._base is None for t in results)
    results[0].mul_(2).sum().backward()
    assert_close(w.grad, 2 * (x * (w * x).exp()).sum(0))


def test_an_input_that_the_backward_pass_does_not_read_may_change():
    w, x = randn(3).requires_grad_(), randn(4, 3)
    expected, result = (w + x).exp().sum(0), vmap(lambda x: (w + x).exp())(x)
    x.zero_()
    result.sum().backward()
    assert_close(w.grad, expected)


def test_a_gradient_that_is_not_finite_is_computed_again_as_written():
    w = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    x = torch.tensor([[-1.0, 4.0], [1.0, -4.0]], dtype=torch.float64)
    vmap(lambda x: hessian(lambda x: (w * x).relu().sqrt().sum())(x).trace())(x).sum().backward()
    positive = torch.tensor([1.0, 4.0], dtype=torch.float64)
    assert_close(w.grad, -(w**-0.5) * positive**-1.5 / 8)


def test_gradcheck_holds_to_second_order():
    def laplacians(w, x):
        return vmap(jetfold.laplacian(lambda x: (w @ x).tanh().prod()))(x)

    inputs = randn(3, 2).requires_grad_(), randn(2, 2).requires_grad_()
    assert torch.autograd.gradcheck(laplacians, inputs)
    assert torch.autograd.gradgradcheck(laplacians, inputs)


@pytest.mark.filterwarnings("ignore:jetfold.jit")
def test_a_loss_scale_keeps_a_small_float16_gradient(budget):
    budget(1 << 12)
    weight, x = torch.ones((), dtype=torch.float16, requires_grad=True), torch.ones(4096).half()
    loss = lambda x: 1e-5 * vmap(lambda point: weight * point)(x).float().mean()
    for f in (lambda x: vmap(loss)(x[None])[0], jetfold.jit(loss)):
        assert_close(torch.autograd.grad(f(x) * 2**16, weight)[0].item(), 0.655, rtol=0.02, atol=0)


CHANGES = {
    "swapped": lambda bias: setattr(bias, "data", bias.data + 1),
    "written": lambda bias: bias.data.add_(1),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_gradient_is_that_of_the_values_that_the_forward_pass_read(change, create_graph, budget):
    budget(1000)
    layer, x = torch.nn.Linear(2, 8).double(), randn(200, 2)
    f = lambda x: layer(x).tanh()
    expected = torch.autograd.grad(f(x).square().mean(), layer.bias)
    loss = vmap(f)(x).square().mean()
    CHANGES[change](layer.bias)
    assert_close(torch.autograd.grad(loss, layer.bias, create_graph=create_graph), expected)


@pytest.mark.filterwarnings("ignore:jetfold.jit")
def test_only_a_run_of_calls_without_a_backward_pass_ends_its_expectation():
    net, x = mlp([2, 4, 1]), randn(5, 2)
    f = jetfold.jit(lambda x: vmap(jacrev(net))(x).square().mean())
    expected = lambda: "a backward pass is expected" in str(jetfold.explain(f, x))
    f(x)
    assert expected()
    losses = [f(x) for _ in range(6)]
    assert not expected()
    sum(losses).backward()
    losses = [f(x) for _ in range(5)]
    assert expected()
    f(x)
    assert not expected()


@pytest.mark.filterwarnings("ignore:jetfold.jit")
def test_explain_counts_the_hits_and_misses_of_jit():
    f, x = jetfold.jit(lambda x: x.cos().exp().sum() * 7), randn(11)
    assert "jit's cache: empty" in str(jetfold.explain(f, x))
    for _ in range(5):
        f(x)
    assert "jit's cache: 1 variants, 4 hits, 1 misses" in str(jetfold.explain(f, x))
