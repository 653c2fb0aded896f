"""The kernels that a GPU's target chooses. PyTorch dispatches them, so a CPU runs them too."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from oracles import check_operation, randn
from torch import nn
from torch.testing import assert_close

import jetfold
from jetfold._lowerings.sequences import attention, recurrent
from jetfold._targets import target_of
from jetfold._tracing import trace

LAYERS = {
    "relu": lambda: nn.RNN(2, 3, 2, nonlinearity="relu", bias=False, batch_first=True),
    "gru": lambda: nn.GRU(2, 3, bidirectional=True),
    "lstm": lambda: nn.LSTM(2, 3, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(2, 3, proj_size=2, bias=False),
}
MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]).bool()
ATTENTIONS = {
    "causal": lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True, scale=0.4),
    "masked": lambda *xs: F.scaled_dot_product_attention(*xs, MASK),
    "learnt mask": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q @ v.mT),
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch, pytestconfig):
    if pytestconfig.getoption("device") == "pretend":
        pytest.skip("the pretend device has no fused kernels")

    def chosen(device):
        target = target_of(device)
        kernels = target.kernels._replace(
            flash_attention=False, chosen_attention=(torch.float64,), fused_recurrent=True
        )
        return dataclasses.replace(target, kernels=kernels)

    monkeypatch.setattr(trace, "_signatures", {})
    for module in (attention, recurrent):
        monkeypatch.setattr(module, "target_of", chosen)


def program_of(f, *args):
    return str(jetfold.explain(f, *args))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_right_at_every_order(name):
    point = randn(2, 2, 3, 2), randn(2, 2, 4, 2), randn(2, 2, 4, 2)
    check_operation(lambda *xs: ATTENTIONS[name](*xs).sin(), *point, order=2)


def test_per_sample_gradients_of_attention_stay_fused():
    slopes = jetfold.vmap(jetfold.grad(lambda x: ATTENTIONS["causal"](x, x, x).sin().sum()))
    program = program_of(slopes, randn(5, 2, 2, 3, 2))
    assert "chosen_attention_backward" in program and "softmax" not in program


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_is_right_on_its_kernel_and_beyond(name):
    layer, x = LAYERS[name]().double(), randn(4, 3, 2).requires_grad_()

    def loss(x):
        y, last = layer(x)
        return y.sin().sum() + last[-1].cos().sum()

    assert "recurrent_layer_backward" in program_of(jetfold.grad(loss), x)
    assert "recurrent_layer" not in program_of(jetfold.hessian(loss), x)
    with torch.backends.cudnn.flags(enabled=False):  # which has no second derivative
        (expected,) = torch.autograd.grad(loss(x), x, create_graph=True)
    found = jetfold.grad(loss)(x)
    assert_close(found, expected)
    inputs = [x, *layer.parameters()]
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)))
    with torch.inference_mode():
        assert_close(jetfold.grad(loss)(x.detach().clone()), expected)


def test_a_jacobian_of_a_recurrent_layer_is_right():
    layer, x = LAYERS["gru"]().double(), randn(4, 3, 2)
    f = lambda x: layer(x)[1]
    assert_close(jetfold.jacrev(f)(x), torch.autograd.functional.jacobian(f, x))
