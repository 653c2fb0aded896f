"""An `apply` that was bound before the trace, which from torch 2.14 is a native method."""

import pytest
import torch
from torch.testing import assert_close

import jetfold
from jetfold import grad, vmap


class Old(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return x

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.slope * cotangent, None


class New(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(x, slope=7.0):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        New.calls += 1
        ctx.slope = inputs[1]

    backward = Old.backward


ALIASES = [Old.apply, New.apply]


@pytest.mark.parametrize("alias", ALIASES)
def test_the_backward_rule_is_used_at_two_orders(alias):
    f, x = (lambda x: alias(x, 3.0).square()), torch.tensor([1.0, 2.0])
    assert_close(vmap(grad(f))(x), 6 * x)
    assert_close(vmap(grad(grad(f)))(x), torch.full((2,), 18.0))


@pytest.mark.parametrize("alias", ALIASES)
def test_parameters_no_grad_and_escapes(alias):
    weight, kept = torch.tensor(2.0, requires_grad=True), []

    def f(x):
        kept.append(alias(weight, 5.0))
        with torch.no_grad():
            frozen = alias(x, 3.0)
        return kept[-1] * x * frozen

    slope = grad(f)(torch.tensor(4.0))
    assert slope.item() == 8
    assert torch.autograd.grad(slope, weight, retain_graph=True)[0].item() == 20
    assert torch.autograd.grad(kept[0], weight)[0].item() == 5


def test_defaults_are_filled_and_the_context_is_set_up_once(monkeypatch):
    monkeypatch.setattr(New, "calls", 0)
    result = jetfold.functionalize(ALIASES[1])(x := torch.ones((), requires_grad=True))
    assert New.calls == 1
    assert torch.autograd.grad(result, x)[0].item() == 7
