"""Custom `autograd.Function`s, of both styles."""

import ctypes
import types

import numpy as np
import pytest
import torch
from oracles import randn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from tracing.eager import check, names

import jetfold


def function(forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Custom", (Function,), {k: staticmethod(f) for k, f in methods.items()}).apply


def sine(ctx, x):
    ctx.save_for_backward(x)
    ctx.shape = x.shape
    return x.sin()


def twice_cosine(ctx, g):
    return (2 * g * ctx.saved_tensors[0].cos()).view(ctx.shape.numel()).view(ctx.shape)


def exp_in_place(ctx, x):
    ctx.mark_dirty(x)
    ctx.save_for_backward(x.exp_())
    return x


def through_a_view(x):
    y = x * 1
    function(exp_in_place, lambda ctx, g: g * ctx.saved_tensors[0])(y[0])
    return y


def several(ctx, x, scale):
    ctx.save_for_backward(x)
    index, ctx.scale = x.argmax(), scale
    ctx.mark_non_differentiable(index)
    return x.sin(), index, "text", x.cos()


def several_backward(ctx, a, index, text, b):
    (x,) = ctx.saved_tensors
    return ctx.scale * (a * x.cos() - b * x.sin()), None


def boxed(ctx, x):
    ctx.box = types.SimpleNamespace(tensors=[x])
    return x.sin()


SMOOTH = {
    "saved": function(sine, twice_cosine),
    "amp": function(
        torch.amp.custom_fwd(sine, device_type="cpu"),
        torch.amp.custom_bwd(twice_cosine, device_type="cpu"),
    ),
    "dirty view": through_a_view,
    "several results": lambda x: function(several, several_backward)(x, 1.0)[3],
    "kept in an object": function(boxed, lambda ctx, g: g * ctx.box.tensors[0].cos()),
    "closed over": lambda x: function(sine, lambda ctx, g: g * x.cos())(x),
    "new style": lambda x: function(
        lambda x, k=3.0: x * k,
        lambda ctx, g: (g * ctx.k, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "k", inputs[1]),
    )(x),
}


@pytest.mark.parametrize("f", **names(SMOOTH))
def test_a_function_at_two_orders_and_under_vmap(f):
    check(f)


def by_autograd(ctx, g):
    with torch.enable_grad():
        x = ctx.saved_tensors[0].detach().requires_grad_()
        x.sin().backward(2 * g)
    return x.grad


def by_numpy(ctx, g):
    return torch.from_numpy(g.detach().numpy() * np.cos(ctx.saved_tensors[0].detach().numpy()))


def clipped(ctx, g):
    return g / g.norm() if g.norm() > 1 else g


OPAQUE_RULES = {f.__name__: function(sine, f) for f in (by_autograd, by_numpy, clipped)}


@pytest.mark.parametrize("f", **names(OPAQUE_RULES))
def test_a_backward_that_cannot_be_traced_runs_but_gives_no_forward_mode(f):
    check(f, second=False)
    with pytest.raises(jetfold.UnsupportedError):
        jetfold.jacfwd(f)(randn(3))


def test_a_backward_that_drops_its_gradient_from_the_graph_gives_no_forward_mode():
    with pytest.raises(jetfold.UnsupportedError, match="Give it a jvp"):
        jetfold.jacfwd(function(sine, lambda ctx, g: g.detach()))(randn(3))


def test_forward_mode_without_a_jvp_follows_the_backward():
    x = randn(3)
    for backward in (twice_cosine, once_differentiable(twice_cosine)):
        assert_close(jetfold.jacfwd(function(sine, backward))(x), torch.diag(2 * x.cos()))


def test_once_differentiable_refuses_a_second_derivative():
    f = function(sine, once_differentiable(twice_cosine))
    with pytest.raises(jetfold.UnsupportedError, match="once_differentiable"):
        jetfold.jacrev(jetfold.jacrev(f))(randn(3))


def test_a_backward_may_write_to_its_gradient():
    f, x = function(lambda ctx, x: x.view_as(x), lambda ctx, g: g.mul_(-2)), randn(3)
    for _ in range(2):
        assert_close(jetfold.grad(lambda t: (f(t) + t).sum())(x), -torch.ones_like(x))


def test_a_backward_runs_once_a_call_on_the_objects_that_forward_kept():
    def forward(ctx, x, log):
        ctx.log = log
        return x * 1

    f, log = function(forward, lambda ctx, g: (ctx.log.append(g.sum().item()) or g, None)), []
    for scale in (1.0, 2.0):
        jetfold.grad(lambda t, scale=scale: (scale * f(t, log)).sum())(randn(3))
    assert log == [3.0, 6.0]


def test_a_parameter_that_backward_closes_over_gets_its_gradient():
    weight, x = randn(3).requires_grad_(), randn(3)
    slope = jetfold.grad(lambda t: function(sine, lambda ctx, g: g * weight**2)(t).sum())(x)
    assert_close(torch.autograd.grad(slope.sum(), weight)[0], 2 * weight)


def test_a_forward_that_needs_addresses_runs_on_real_tensors():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.shape = x.shape
        source, result = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
        ctypes.memmove(result.data_ptr(), source.data_ptr(), x.nbytes)
        return result

    check(function(forward, twice_cosine), mapped=False, second=False)


class NumpyPower(Function):
    @staticmethod
    def forward(x, k):
        return torch.tensor(x.detach().numpy() ** k)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.k = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return g * ctx.k * NumpyPower.apply(ctx.saved_tensors[0], ctx.k - 1), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return NumpyPower.backward(ctx, tangent)[0]

    @staticmethod
    def vmap(info, dims, x, k):
        return NumpyPower.apply(x, k), dims[0]


def test_a_numpy_function_with_its_own_vmap_rule():
    f, x = lambda t: NumpyPower.apply(t, 3), randn(2, 3)
    check(f)
    assert_close(jetfold.vmap(jetfold.vmap(jetfold.jacfwd(jetfold.grad(f))))(x), 6 * x)


def test_a_backward_with_too_few_results_raises():
    f = function(lambda ctx, a, b: a * b, lambda ctx, g: g)
    with pytest.raises(RuntimeError, match="incorrect number of gradients"):
        jetfold.grad(lambda t: f(t, t).sum())(randn(3))


def test_a_backward_that_gives_zeros_has_a_zero_forward_mode():
    f = function(sine, lambda ctx, g: torch.zeros_like(g))
    assert not jetfold.jacfwd(f)(randn(3)).any()


class ExpAndRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(exp := x.exp(), root := x.sqrt())
        return exp, root

    @staticmethod
    def backward(ctx, by_exp, by_root):
        exp, root = ctx.saved_tensors
        total = 0 if by_exp is None else by_exp * exp
        return total if by_root is None else total + by_root / (2 * root)


@pytest.mark.parametrize("inference", [False, True])
def test_an_unused_result_has_no_gradient_at_second_order(inference):
    f, zeros = lambda x: ExpAndRoot.apply(x)[0], torch.zeros(2, dtype=torch.float64)
    for _ in range(2):
        f = jetfold.grad(f)
        with torch.inference_mode(inference):
            assert_close(f(zeros[0]), zeros[0] + 1)
            assert_close(jetfold.vmap(f)(zeros), zeros + 1)
