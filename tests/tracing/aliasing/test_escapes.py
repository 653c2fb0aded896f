"""Tensors that the function leaves behind, also when it fails."""

import functools

import pytest
import torch
from oracles import randn
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import jetfold


def keeping(kept, make):
    def f(x):
        kept.extend(make(x))
        return (x * x).sum()

    return f


@pytest.mark.parametrize("transform", [jetfold.grad, jetfold.jacfwd, jetfold.hessian])
def test_an_escaped_tensor_is_an_ordinary_one_with_its_history(transform):
    kept, x = [], randn(3).requires_grad_()
    transform(keeping(kept, lambda t: [t.sin()]))(x)
    assert type(kept[0]) is torch.Tensor
    assert_close(torch.autograd.grad(kept[0].sum(), x)[0], x.cos())


def test_escaped_views_still_share_memory():
    kept, weight = [], nn.Parameter(randn(3))
    make = lambda _: [zeros := torch.zeros(3), zeros[1:], weight.detach(), weight[1:]]
    jetfold.vmap(keeping(kept, make))(randn(4, 3))
    kept[0].add_(1)
    weight.data.add_(1)
    assert_close(kept[1:], [torch.ones(2), weight, weight[1:]])
    assert [x.requires_grad for x in kept] == [False, False, False, True]


def test_a_mask_that_is_cached_in_one_call_serves_the_next():
    mask = functools.cache(lambda n: torch.ones(n, n, dtype=torch.float64).tril())
    jacobian = jetfold.vmap(jetfold.jacrev(lambda x: mask(len(x)) @ x))
    assert_close([jacobian(randn(2, 3))[1] for _ in range(2)], [mask(3)] * 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)]
)
def test_a_module_that_sets_its_own_weight(wrap):
    layer = wrap(nn.Linear(3, 3).double())
    jacobians = jetfold.vmap(jetfold.jacrev(layer))(randn(2, 3))
    assert_close(jacobians[0], layer.weight)
    source = list(layer.parameters())[-1]
    assert_close(*(torch.autograd.grad(y.sum(), source) for y in (jacobians[0], layer.weight)))


def test_a_module_that_is_built_inside_can_be_trained_afterwards():
    kept, x = [], torch.randn(2, 3)
    jetfold.grad(keeping(kept, lambda _: [nn.Linear(3, 1)]))(x)
    kept[0](x).sum().backward()
    assert type(kept[0].weight) is nn.Parameter
    assert_close(kept[0].weight.grad, x.sum(0, keepdim=True))


def test_a_mapped_tensor_cannot_be_used_after_its_vmap():
    kept = []
    jetfold.vmap(keeping(kept, lambda t: [t.sin()]))(randn(4, 3))
    assert kept[0].shape == (3,)
    for use in (lambda: kept[0] * 2, lambda: jetfold.grad(lambda t: t @ kept[0])(randn(3))):
        with pytest.raises(RuntimeError, match=r"used outside it \(at .*test_escapes.py"):
            use()


def test_a_failed_call_keeps_its_side_effects():
    kept, count, x = [], torch.zeros(()), randn(3)

    def f(t):
        kept.append(t.sin())
        count.add_(1)
        raise KeyError

    with pytest.raises(KeyError):
        jetfold.grad(f)(x)
    assert_close((kept[0] + 0, count), (x.sin(), torch.ones(())))


def test_a_failed_inner_transform_can_be_caught():
    def f(x):
        try:
            return jetfold.vmap(lambda t: t if t > 0 else -t)(x).sum()
        except RuntimeError:
            return x.abs().sum()

    x = randn(3)
    assert_close(jetfold.grad(f)(x), x.sign())
