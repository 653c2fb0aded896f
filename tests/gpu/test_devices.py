"""What differs on a device other than the CPU, apart from speed and memory."""

import contextvars
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from oracles import randn
from programs import mlp
from torch import nn
from torch.testing import assert_close

import jetfold
from jetfold import grad, jit, vmap
from jetfold._backends.inductor import private
from jetfold._lowerings import promotion
from jetfold._tracing import signature


@pytest.fixture
def no_float64(pretend, monkeypatch):
    """As Apple's GPU, where a copy that also widens has given zeros without an error."""
    to, target_of = torch.Tensor.to, promotion.target_of

    def refusing(x, *args, **kwargs):
        y = to(x, *args, **kwargs)
        if y.dtype is torch.float64 and (x.is_cuda or y.is_cuda):
            raise TypeError("this device has no float64")
        return y

    def narrow(device):
        target = target_of(device)
        kernels = target.kernels._replace(float64=device.type == "cpu")
        return dataclasses.replace(target, kernels=kernels)

    monkeypatch.setattr(torch.Tensor, "to", refusing)
    monkeypatch.setattr(promotion, "target_of", narrow)


def test_coefficients_are_read_from_a_device_without_float64(no_float64):
    net, x = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(8, 2)
    operator = lambda h: h[0, 0] - 4.5 * h[1, 1]
    wave = lambda api: api.vmap(lambda t: operator(api.hessian(net)(t)[0]))(x)
    assert_close(wave(jetfold), wave(torch.func))


def test_rules_that_need_float64_take_it_on_the_host(no_float64):
    a, x = torch.rand(5) + 1, torch.rand(5) + 1
    wide, h = [t.cpu().double() for t in (a, x)], 1e-6
    slope = (torch.igamma(wide[0] + h, wide[1]) - torch.igamma(wide[0] - h, wide[1])) / (2 * h)
    assert_close(grad(lambda a: torch.igamma(a, x).sum())(a).cpu(), slope.float())


@pytest.mark.parametrize(
    "f",
    [
        lambda t: (t * t).unsqueeze(0).clone().squeeze_(0),
        lambda t: (t * t).t_(),
        lambda t: (t * t).detach_() * t,
        lambda t: torch.neg(t.detach(), out=t.new_empty(0)) * t,
        lambda t: t.quantile(0.3, dim=1),
    ],
    ids=["squeeze_", "t_", "detach_", "out", "quantile"],
)
def test_a_shape_can_change_in_place(f):
    x = randn(3, 4).requires_grad_()
    assert_close(grad(lambda t: f(t).sum())(x), torch.autograd.grad(f(x).sum(), x)[0])


def test_batched_cotangents_reach_the_devices_autograd_thread():
    x, slopes = randn(4, 2), vmap(grad(lambda t: t.sin().prod()))
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(slopes, x, vectorize=True), jacobian(slopes, x))


def test_a_backward_pass_compiles_with_its_callers_settings(monkeypatch):
    setting, seen = contextvars.ContextVar("setting", default="default"), []
    monkeypatch.setattr(private, "inductor_compile", lambda m, *_: seen.append(setting.get()) or m)
    setting.set("changed")
    jit(lambda t: t.sin() * t.cosh())(randn(5).requires_grad_()).sum().backward()
    assert seen == ["changed"] * 2


def test_jit_draws_from_the_devices_generator(device):
    f, rates, found = jit(torch.poisson), torch.full((16,), 50.0), []
    for rank in (0, 1, 0):
        torch.manual_seed(0)
        torch.cuda.manual_seed_all(rank)
        found.append(f(rates))
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])
    generator = torch.Generator(device)
    assert jit(lambda x: torch.poisson(x, generator))(rates).device == device


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_draws_as_torch_func_does(randomness):
    x, found = torch.ones(3, 4, 6), []
    for api in (jetfold, torch.func):
        torch.manual_seed(0)
        found.append(api.vmap(lambda t: F.dropout(t.T, 0.3), randomness=randomness)(x))
    assert_close(*found)


def test_no_kernel_of_a_device_is_tried_on_pivots_of_zero(monkeypatch):
    packed, pivots = torch.linalg.lu_factor(randn(7, 7))
    probe, tried = signature.Application._probe, []

    def watched(application, meta):
        tried.append((application.op.__name__, meta))
        return probe(application, meta)

    monkeypatch.setattr(signature.Application, "_probe", watched)
    grad(lambda t: torch.lu_unpack(t, pivots)[1].sum())(packed)
    assert ("lu_unpack.default", True) in tried and ("lu_unpack.default", False) not in tried


def test_a_device_without_an_index_is_the_current_one(pretend, without_inductor):
    x = randn(3)
    for f in (lambda t: torch.arange(7, device="cuda") * 2, lambda t: t.to("cuda") * 2):
        for transformed in (vmap(f), jit(f)):
            for index in (0, 1):
                with torch.cuda.device(index):
                    assert transformed(x).device == torch.device("cuda", index)


def test_a_recurrent_layer_takes_traced_weights_where_there_is_cudnn(pretend, monkeypatch):
    layer, x = nn.RNN(3, 4).double(), randn(5, 2, 3)
    expected = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.is_cuda)
    slopes = grad(lambda w: jetfold.functional_call(layer, {"weight_hh_l0": w}, x)[0].sum())
    assert_close(slopes(layer.weight_hh_l0), expected)


@pytest.mark.parametrize("size", [4, 1500])
@pytest.mark.parametrize("combine", [torch.mul, torch.matmul, lambda t, host: t[0, 0] * host])
def test_tensors_on_two_devices_are_refused_at_any_size(size, combine):
    on_host = torch.ones(size, size, device="cpu")
    with pytest.raises(RuntimeError, match="device"):
        grad(lambda t: combine(t, on_host).sum())(torch.ones(size, size))


def test_a_network_may_span_two_devices(pretend):
    first, second, x = mlp([2, 4, 3]), mlp([3, 4, 1]), randn(5, 2)
    expected = torch.vmap(torch.func.hessian(lambda t: second(first(t))))(x)
    second.to("cuda:0")
    found = vmap(jetfold.hessian(lambda t: second(first(t).to("cuda:0"))))(x)
    assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts_as_a_loop_does(dtype, device):
    net, x = mlp([2, 8, 3]).float(), torch.randn(5, 2)
    f = lambda t: (net(t), net(t).sum(), net(t) ** 2, net(t).softmax(0), net(t) @ net(t))
    with torch.autocast(device.type, dtype):
        expected = tuple(map(torch.stack, zip(*map(f, x), strict=True)))
        assert_close(vmap(f)(x), expected, rtol=0.02, atol=0.02)
