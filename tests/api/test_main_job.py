"""Batched Hessians of a network, then `.backward()`: on jetfold's own transforms, on any device."""

import copy

import pytest
import torch
from programs import mlp
from torch.profiler import ProfilerActivity, profile, record_function
from torch.testing import assert_close

import jetfold
from jetfold import jacfwd, jacrev, vmap


def main_job(net, x):
    def predict(point):
        with record_function("predict"):
            y = net(point)
        return y, y

    hessian, y = vmap(jacfwd(jacrev(predict, has_aux=True), has_aux=True))(x)
    hessian.square().mean().backward()
    return hessian, y, [p.grad for p in net.parameters()]


def by_autograd(net, x):
    x = x.clone().requires_grad_()
    rows = lambda y: torch.autograd.grad(y.sum(), x, create_graph=True)[0]
    y = net(x)
    hessian = torch.stack(
        [torch.stack([rows(slope) for slope in rows(entry).T], 1) for entry in y.T], 1
    )
    gradients = torch.autograd.grad(hessian.square().mean(), [*net.parameters()], allow_unused=True)
    return hessian, y, list(gradients)


def test_it_needs_neither_functorch_nor_forward_ad_nor_autograd_grad(monkeypatch):
    net, x = mlp([2, 11, 11, 3]), torch.randn(7, 2, dtype=torch.float64)
    expected = by_autograd(net, x)

    def refuse(*args, **kwargs):
        raise AssertionError("one of PyTorch's own transforms was called")

    banned = {
        torch.func: "vmap grad grad_and_value vjp jvp jacrev jacfwd hessian linearize",
        torch._C._functorch: "_vmap_increment_nesting _grad_increment_nesting "
        "_jvp_increment_nesting _add_batch_dim _wrap_for_grad",
        torch.autograd.forward_ad: "make_dual unpack_dual enter_dual_level",
        torch.autograd: "grad",
        torch: "vmap _make_dual",
    }
    for module, listed in banned.items():
        for name in listed.split():
            monkeypatch.setattr(module, name, refuse)
    assert_close(main_job(net, x), expected)


def test_a_profiler_range_runs_once_a_call():
    net, x = mlp([2, 4, 3]), torch.randn(7, 2, dtype=torch.float64)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        for _ in range(3):
            main_job(net, x)
    assert sum(event.name == "predict" for event in recorded.events()) == 3


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4), (torch.bfloat16, 0.1)]
)
def test_dtypes(dtype, tolerance):
    net, x = mlp([2, 16, 16, 3]), torch.randn(33, 2, dtype=torch.float64)
    hessian, y, gradients = main_job(copy.deepcopy(net).to(dtype), x.to(dtype))
    expected = by_autograd(net, x)
    pairs = [(hessian, expected[0]), (y, expected[1]), (gradients[0], expected[2][0])]
    for result, reference in pairs:
        assert (result.dtype, result.device) == (dtype, x.device)
        bound = tolerance * reference.abs().max().item()
        assert_close(result.double(), reference, rtol=0, atol=bound)


def test_the_meta_device_gives_shapes_without_memory():
    with torch.device("meta"):
        net, x = mlp([2, 512, 512, 3]), torch.randn(1000, 2, dtype=torch.float64)
        scaled = jetfold.grad(lambda t: (t * torch.tensor(2.0) * torch.ones(2)).sqrt().sum())(x)
    hessian, _, gradients = main_job(net, x)
    assert [t.shape for t in (hessian, gradients[0], scaled)] == [
        (1000, 3, 2, 2),
        (512, 2),
        x.shape,
    ]
    assert all(t.is_meta for t in (hessian, gradients[0], scaled))


def test_numbers_values_draws_and_rules_stay_on_the_device():
    x = torch.randn(6, 3)

    def f(t, weight):
        y = t.sin() * weight * torch.tensor(2.0)
        y.register_hook(lambda g: 3 * g)
        return y.sum() if y.isfinite().all() else -y.sum()

    for weight in (0.1, 0.2, 0.3, 0.4):
        assert_close(jetfold.grad(f)(x, weight), 6 * weight * x.cos())
    outcomes = []
    for api in (jetfold, torch.func):
        torch.manual_seed(1)
        outcomes.append(api.vmap(torch.rand_like, randomness="different", chunk_size=4)(x))
    assert_close(*outcomes)
