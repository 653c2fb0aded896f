"""Autograd's own features inside a transform: hooks, `grad`, grad modes and checkpoints."""

import pytest
import torch
from oracles import randn
from torch import nn
from torch.autograd import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from tracing.eager import check, names

import jetfold


class Masker:
    def __init__(self, x):
        self.masks = [x.detach()]

    def hook(self, g):
        return g * self.masks[0]


HOOKS = {
    "scaling": lambda x: lambda g: 3 * g,
    "clipping": lambda x: lambda g: g.clamp(-1, 1),
    "watching": lambda x: lambda g: None,
    "closure": lambda x: lambda g: g * x.detach(),
    "default": lambda x: lambda g, scale=x.detach(): g * scale,  # noqa: B008
    "method": lambda x: Masker(x).hook,
    "tensor's method": lambda x: x.detach().mul,
}


@pytest.mark.parametrize("hook_for", **names(HOOKS))
def test_a_tensor_hook_sees_the_uses_before_and_after_it(hook_for):
    def f(x):
        y = x * 2
        before = y * y
        y.register_hook(hook_for(x))
        return before + y.cos()

    check(f, second=False)


def test_a_hook_runs_once_a_call_and_may_keep_its_gradient():
    seen, x = [], randn(3)

    def f(t):
        y = t.sin()
        y.register_hook(seen.append)
        y.register_hook(lambda g: 0 * g).remove()
        return (y * y).sum()

    for calls in (1, 2):
        assert_close(jetfold.grad(f)(x), 2 * x.sin() * x.cos())
        assert_close(seen, [2 * x.sin()] * calls)


def test_a_hook_under_vmap_runs_in_the_later_backward_pass():
    weight, x = randn(3).requires_grad_(), randn(4, 3)

    def f(t):
        y = t * weight
        y.register_hook(lambda g: g * t)
        return y.sum()

    jetfold.vmap(f)(x).sum().backward()
    assert_close(weight.grad, (x * x).sum(0))


def test_a_hook_must_keep_the_shape():
    def f(x):
        x.register_hook(lambda g: g[:1])
        return x.sum()

    with pytest.raises(RuntimeError, match="changed the size"):
        jetfold.grad(f)(randn(3))


MODULE_HOOKS = {
    "register_full_backward_hook": lambda module, inputs, outputs: (2 * inputs[0],),
    "register_full_backward_pre_hook": lambda module, outputs: (2 * outputs[0],),
    "register_forward_pre_hook": lambda module, args: (2 * args[0],),
    "register_forward_hook": lambda module, args, result: result * args[0],
}


@pytest.mark.parametrize("register", MODULE_HOOKS)
def test_module_hooks(register):
    layer = nn.Tanh()
    getattr(layer, register)(MODULE_HOOKS[register])
    check(layer, second=False)


def test_a_module_hook_sees_the_gradients_on_both_sides():
    layer, seen, x = nn.Tanh(), [], randn(3)
    layer.register_full_backward_hook(lambda module, *gradients: seen.append(gradients))
    jetfold.grad(lambda t: (3 * layer(t)).sum())(x)
    assert_close(seen, [((3 / x.cosh() ** 2,), (torch.full_like(x, 3),))])


def test_a_module_hook_that_reads_mapped_values_raises_and_skips_no_sample():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, inputs, _: print(inputs[0].sum().item()))
    with pytest.raises(RuntimeError, match="register_hook in a forward hook"):
        jetfold.vmap(jetfold.grad(lambda t: layer(t).sum()))(randn(3, 2))


def test_the_old_module_hook_is_refused_and_not_ignored():
    layer = nn.Tanh()
    layer.register_backward_hook(lambda *_: None)
    with pytest.raises(jetfold.UnsupportedError, match="register_full_backward_hook"):
        jetfold.grad(lambda t: layer(t).sum())(randn(3))


def slope(y, x, **options):
    return torch.autograd.grad(y, x, **{"create_graph": True, **options})[0]


def by_an_intermediate(x):
    y, same = x.sin(), x.sin()
    return slope((y * y * same).sum(), y)


def by_a_new_leaf(x):
    t = torch.ones(4, dtype=x.dtype, requires_grad=True)
    return slope((t * t * x).sum(), t)


def without_a_graph(x):
    return slope(x.sin().sum(), x, create_graph=False) * x


def with_grad_modes(x):
    with torch.no_grad():
        frozen = x.sin()
        with torch.enable_grad():
            live = x.cos()
    with torch.inference_mode():
        constant = x * x
    return frozen * live + constant.clone() * x


def asking_about_the_graph(x):
    y = x * 2
    facts = [y.requires_grad, not y.is_leaf, y.grad_fn is not None, y.detach().is_leaf]
    facts += [z.requires_grad for z in (torch.ones_like(y), (y > 0).double(), y.max(0)[1] * 1.0)]
    return y * sum(2**i for i, fact in enumerate(facts) if fact)


LAYER = nn.Linear(4, 4).double()
PROGRAMS = {
    **{f.__name__: f for f in (by_an_intermediate, by_a_new_leaf, asking_about_the_graph)},
    "vector": lambda x: slope(x.sin(), x, grad_outputs=x),
    "batched": lambda x: slope(x[0].sin(), x, grad_outputs=x, is_grads_batched=True),
    "jacobian": lambda x: functional.jacobian(torch.sin, x[0], create_graph=True, vectorize=True),
    "hvp": lambda x: functional.hvp(lambda t: t.sin().prod(), x, x, create_graph=True)[1],
    "checkpoints": lambda x: checkpoint_sequential(
        [LAYER, torch.tanh, LAYER, torch.sin], 2, x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("f", **names(PROGRAMS))
def test_programs_that_use_autograd(f):
    check(f)


@pytest.mark.parametrize("f", [without_a_graph, with_grad_modes])
def test_programs_that_stop_gradients(f):
    check(f, second=False)


def test_a_reentrant_checkpoint_is_transparent():
    x = randn(3)
    f = lambda t: checkpoint(torch.sin, t, use_reentrant=True).sum()
    assert_close(jetfold.hessian(f)(x), torch.diag(-x.sin()))


def test_an_unused_input_raises_unless_it_is_allowed():
    def f(x, **options):
        a, b = x * 1, x * 1
        assert torch.autograd.grad(a.sum(), (a, b), **options)[1] is None
        return x.sum()

    with pytest.raises(RuntimeError, match="allow_unused"):
        jetfold.grad(f)(randn(3))
    assert_close(jetfold.grad(f)(torch.zeros(3), allow_unused=True), torch.ones(3))


def test_vmap_over_the_backward_pass_of_an_earlier_result():
    x = randn(3).requires_grad_()
    y = x.sin()
    rows = jetfold.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])
    assert_close(rows(torch.eye(3, dtype=x.dtype)), torch.diag(x.cos()))


def test_backward_inside_a_transform_names_a_remedy():
    with pytest.raises(jetfold.UnsupportedError, match=r"test_autograd.py:\d+\). Use jetfold.grad"):
        jetfold.grad(lambda x: x.sum().backward())(randn(3))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_path_that_lies_partly_outside_the_transform(create_graph):
    x, vector = randn(3).requires_grad_(), randn(3)
    cubes = x**3
    pull = lambda v: torch.autograd.grad(cubes * x, x, v, True, create_graph)[0]
    if create_graph:
        slope = jetfold.functionalize(pull)(vector)
        assert_close(torch.autograd.grad(slope.sum(), x)[0], 12 * x**2 * vector)
    else:
        assert_close(jetfold.vmap(pull)(torch.eye(3).double()), torch.diag(4 * x**3))
