"""Whole networks land on the fused kernels, once each, and keep one layout from end to end."""

import pytest
import torch
from programs import Kernels
from torch import nn
from torch.testing import assert_close

import jetfold
from jetfold._backends.inductor import compile
from jetfold._bench.models import attention, resnet
from jetfold._bench.workloads import retracing


def gradient_of(model):
    f, weights = model
    return jetfold.grad(f, tuple(range(len(weights)))), weights


def calls(function, *args):
    function(*args)
    with Kernels() as kernels:
        function(*args)
    return kernels.calls


def test_a_resnet_keeps_one_layout():
    model = resnet.fcn_resnet((2, 3, 64, 64), width=16, depths=(1, 1))
    gradient, weights = gradient_of(model)
    # Gradients of weights with several taps are put into the user's layout, as is one cotangent.
    tapped = sum(w.ndim == 4 and w.shape[-1] > 1 for w in weights)
    assert jetfold.explain(gradient, *weights).copies <= tapped + 1
    counted, layers = calls(gradient, *weights), sum(w.ndim == 4 for w in weights) - 1
    assert counted["native_batch_norm"] == counted["native_batch_norm_backward"] == layers


def test_layers_wider_than_their_batch_transpose_nothing():
    weights, x = (torch.randn(96, 80), torch.randn(72, 96)), torch.randn(70, 80)
    f = lambda a, b: nn.functional.linear(nn.functional.linear(x, a).relu(), b).square().sum()
    assert jetfold.explain(jetfold.grad(f, (0, 1)), *weights).copies == 0


def test_a_transformers_gradient_takes_the_fused_kernels():
    gradient, weights = gradient_of(attention.transformer((5, 3), width=8, heads=2, hidden=12))
    counted = calls(gradient, *weights)
    assert counted["_scaled_dot_product_flash_attention_for_cpu"] == 2
    assert counted["_scaled_dot_product_flash_attention_for_cpu_backward"] == 2
    assert counted["native_layer_norm"] == counted["native_layer_norm_backward"] == 4


def test_reading_a_value_repeats_no_convolution():
    x, weights = torch.randn(2, 16, 24, 24), [torch.randn(16, 16, 3, 3) / 12 for _ in range(2)]

    def f(weights):
        y = torch.conv2d(torch.conv2d(x, weights[0]).sin(), weights[1]).view(2, -1)
        return y[0].square().sum() if y.abs().max() > 0 else y.sum()

    assert_close(jetfold.grad(f)(weights), torch.func.grad(f)(weights), rtol=1e-4, atol=1e-3)
    with torch.profiler.profile() as profile:  # a dispatch mode would not see values being read
        jetfold.grad(f)(weights)
    counted = {event.key: event.count for event in profile.key_averages()}
    assert (counted["aten::_convolution"], counted["aten::convolution_backward"]) == (2, 3)


def test_large_per_sample_gradients_do_not_shorten_the_tiles():
    w, x = torch.randn(300, 300), torch.randn(64, 300)
    gradients = jetfold.vmap(jetfold.grad(lambda w, x: (w @ x).sin().sum()), (None, 0))
    assert calls(gradients, w, x)["cos"] == 1


def test_per_sample_convolutions_are_not_split_into_groups():
    network, images = retracing.per_sample_cnn()
    loss = lambda weights, x: jetfold.functional_call(network, weights, x[None]).square().sum()
    weights = {name: w.detach() for name, w in network.named_parameters()}
    counted = calls(jetfold.vmap(jetfold.grad(loss), (None, 0)), weights, images[:4])
    assert (counted["convolution"], counted["convolution_backward"], counted["bmm"]) == (2, 1, 2)


def test_jit_does_not_compile_a_graph_of_heavy_kernels(monkeypatch):
    monkeypatch.setattr(compile, "Code", lambda *_, **__: pytest.fail("it was compiled"))
    w, x = torch.randn(700, 700) / 30, torch.randn(700, 700)
    gradient = jetfold.grad(lambda w: (x @ w @ w).relu().sum())
    assert_close(jetfold.jit(gradient)(w), gradient(w))
