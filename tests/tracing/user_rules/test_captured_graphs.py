"""Hooks and backward rules that differentiate, as implicit layers do."""

import pytest
import torch
from oracles import randn
from torch import nn
from torch.autograd import functional
from torch.testing import assert_close
from tracing.eager import check, names

import jetfold

LAYER = nn.Linear(4, 4).double()


def layer(z, x):
    return torch.tanh(0.5 * LAYER(z) + x)


def fixed_point(x):
    with torch.no_grad():
        z = torch.zeros_like(x)
        for _ in range(3):
            z = layer(z, x)
    return z


def pull(y, x, v, **options):
    return torch.autograd.grad(y, x, v, retain_graph=True, **options)[0]


def by_grad(after, before, v):
    return pull(after, before, v + pull(after, before, v, materialize_grads=True))


def by_a_scalar(after, before, v):
    with torch.enable_grad():
        return pull((after * v).sum() + before.square().sum(), before, None)


def by_backward(after, before, v):
    after.backward(v, retain_graph=True, inputs=[before])
    return before.grad


def until_it_settles(after, before, v):
    u = v
    while u.abs().max() > 1e-2:
        u = pull(after, before, u)
    return u


def by_rows(after, before, v):
    rows = jetfold.vmap(lambda u: pull(after, before, u))
    return rows(torch.stack([v, v * v])).sum(0)


def equilibrium(adjoint, f=layer):
    def solve(x):
        z = layer(fixed_point(x), x)
        before = z.detach().requires_grad_()
        after = f(before, x)
        z.register_hook(lambda v: v + adjoint(after, before, v))
        return z

    return solve


@pytest.mark.parametrize("adjoint", [by_grad, by_a_scalar, by_backward, until_it_settles, by_rows])
def test_a_hook_differentiates_a_graph_that_it_has_captured(adjoint):
    check(equilibrium(adjoint), second=False)


def gradient_step(z, x):
    (slope,) = torch.autograd.grad(layer(z, x).square().sum(), z, create_graph=True)
    return z - 0.1 * slope


@pytest.mark.parametrize("f", [gradient_step, jetfold.vmap(layer)], ids=["gradient", "vmap"])
def test_the_captured_graph_may_hold_a_transform(f):
    check(equilibrium(by_grad, f), second=False)


@pytest.mark.filterwarnings("ignore:jetfold.jit found no")
@pytest.mark.parametrize("wrap", [jetfold.vmap, jetfold.jit])
def test_an_equilibrium_layer_trains(wrap):
    solve = equilibrium(by_grad)
    wrapped = wrap(solve)
    for x in randn(3, 5, 4):
        losses = [f(x).square().sum() for f in (wrapped, solve)]
        assert_close(*(torch.autograd.grad(loss, LAYER.weight) for loss in losses))


def test_a_hook_differentiates_by_a_tensor_in_the_middle_and_by_a_weight():
    def f(x):
        before = x.detach().requires_grad_()
        middle = before @ (LAYER.weight * 2)
        after = middle.sin()
        y, weight = x * 1, LAYER.weight
        y.register_hook(
            lambda v: pull(after, middle, v) + pull(after, before, v) + pull(after, weight, v)[0]
        )
        return y

    check(f, second=False)


def test_a_hook_that_removes_itself_runs_for_every_sample():
    def f(x):
        before = fixed_point(x).requires_grad_()
        after = layer(before, x)

        def hook(v):
            handle.remove()
            return v + until_it_settles(after, before, v)

        handle = after.register_hook(hook)
        return after

    check(f, second=False)


@pytest.mark.parametrize("transforms", [jetfold, torch.func], ids=["jetfold", "torch.func"])
def test_a_hook_calls_a_transform_on_what_it_has_captured(transforms):
    def f(x):
        z, given = layer(fixed_point(x), x), x.detach()
        fixed = z.detach()
        z.register_hook(lambda v: transforms.vjp(lambda t: layer(t, given), fixed)[1](v)[0])
        return z

    check(f, second=False)


def test_a_graph_that_was_not_kept_is_refused_and_not_taken_as_zero():
    def f(x):
        y, z = x.sin(), x * 1
        z.register_hook(lambda v: pull(y, x, v, materialize_grads=True))
        return z.sum()

    for slope in (jetfold.grad(f), jetfold.vmap(jetfold.grad(f))):
        with pytest.raises(jetfold.UnsupportedError, match="Compute that part again"):
            slope(randn(2, 3))


class SavedGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.cos()
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            y = layer(leaf, leaf) * scale
        ctx.save_for_backward(x, leaf, y)
        return y.detach()

    @staticmethod
    def backward(ctx, v):
        x, leaf, y = ctx.saved_tensors
        assert leaf.requires_grad and y.requires_grad
        return pull(y, leaf, v) * x


class GraphOfTheArgument(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.cos()
        with torch.enable_grad():
            ctx.graph = [x, x.sin() * scale]
        return x * 2

    @staticmethod
    def backward(ctx, v):
        x, y = ctx.graph
        return pull(y, x, v)


class Accumulating(SavedGraph):
    @staticmethod
    def backward(ctx, v):
        _, leaf, y = ctx.saved_tensors
        y.backward(v, inputs=[leaf])
        return leaf.grad


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return layer(x, x)

    @staticmethod
    def backward(ctx, v):
        (x,) = [t for t in ctx.saved_tensors if t.requires_grad]
        nested = torch.is_grad_enabled()
        with torch.enable_grad():
            return pull(layer(x, x), x, v, create_graph=nested)


class JacobianInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slopes = functional.jacobian(lambda t: t.sin().sum(), x.detach())
        return x.sin()

    @staticmethod
    def backward(ctx, v):
        return v * ctx.slopes


FUNCTIONS = (SavedGraph, GraphOfTheArgument, Accumulating, Recomputing, JacobianInForward)


@pytest.mark.parametrize("cls", **names({cls.__name__: cls for cls in FUNCTIONS}))
def test_a_function_uses_autograd(cls):
    check(cls.apply, second=cls is Recomputing)


def test_a_function_differentiates_one_argument_by_another():
    class Implicit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, after, before):
            ctx.save_for_backward(after, before)
            return z.clone()

        @staticmethod
        def backward(ctx, v):
            return v + pull(*ctx.saved_tensors, v), None, None

    def f(x):
        before = x.detach().requires_grad_()
        return Implicit.apply(x.sin(), layer(before, x), before)

    check(f, second=False)


def test_a_rule_sees_the_class_of_what_it_saved():
    class Doubling(torch.Tensor):
        def __mul__(self, other):
            return 2 * self.as_subclass(torch.Tensor) * other

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.as_subclass(torch.Tensor) ** 2

        @staticmethod
        def backward(ctx, v):
            return ctx.saved_tensors[0] * v

    check(lambda x: Square.apply(x.as_subclass(Doubling)))


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_draw_in_a_rule_is_refused_where_all_samples_must_get_the_same(reads_values):
    def f(x):
        def noisy(v):
            return v * (v.item() if reads_values else 1) * torch.rand(())

        y = x * 1
        y.register_hook(noisy)
        return y

    assert jetfold.vmap(jetfold.grad(f), randomness="different")(torch.ones(3)).std() > 0
    with pytest.raises(jetfold.UnsupportedError, match="Draw in the forward pass"):
        jetfold.vmap(jetfold.grad(f), randomness="same")(torch.ones(3))
    pullback = jetfold.vjp(f, torch.ones(()))[1]
    with pytest.raises(jetfold.UnsupportedError, match="Draw in the forward pass"):
        jetfold.vmap(pullback, randomness="same")(torch.ones(3))
