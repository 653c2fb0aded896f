"""Plain PyTorch as the judge of a traced program."""

import torch
from oracles import randn
from torch.autograd import functional
from torch.testing import assert_close

import jetfold


def scalar(f):
    def weighted(x):
        y = f(x)
        return (y.sin() * torch.arange(1, y.numel() + 1).view(y.shape)).sum()

    return weighted


def check(f, mapped=True, second=True):
    """Hold a function of a 3 × 4 matrix against autograd. The second point reuses the programs."""
    loss = scalar(f)
    for x in randn(2, 3, 4):
        expected = functional.jacobian(loss, x)
        assert_close(jetfold.grad_and_value(loss)(x), (expected, loss(x.clone().requires_grad_())))
    assert_close(jetfold.vjp(loss, x)[1](torch.ones_like(x[0, 0]))[0], expected)
    if second:
        assert_close(jetfold.hessian(loss)(x), functional.hessian(loss, x))
    if mapped:
        batch = randn(2, 3, 4)
        expected = torch.stack([functional.jacobian(loss, x) for x in batch])
        assert_close(jetfold.vmap(jetfold.grad(loss))(batch), expected)


def names(cases):
    """Arguments for `parametrize` from a dictionary of cases."""
    return {"argvalues": list(cases.values()), "ids": list(cases)}
