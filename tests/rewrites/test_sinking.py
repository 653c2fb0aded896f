"""Work that keeps the mapped axis joins its loop."""

import pytest
import torch
from oracles import randn
from torch.nn import functional as F
from torch.testing import assert_close

import jetfold

TAILS = {
    "softmax": lambda y: y.softmax(-1)[:, 0],
    "layer_norm": lambda y: F.layer_norm(y, (16,)).sin(),
    "determinant": lambda y: torch.linalg.slogdet(y.view(-1, 4, 4) + 5 * torch.eye(4))[1],
    "cumsum": lambda y: y.cumsum(1).amax(1),
}


def loss_with(tail):
    weight = randn(3, 16).requires_grad_()
    return weight, lambda xs: tail(jetfold.vmap(lambda x: (x @ weight).tanh())(xs)).square().mean()


@pytest.mark.parametrize("name", TAILS)
def test_a_loss_after_vmap_needs_no_memory_for_the_batch(name, budget):
    budget(1 << 20)
    loss = loss_with(TAILS[name])[1]
    assert jetfold.explain(loss, randn(100_000, 3)).peak_bytes < 2 << 20


@pytest.mark.parametrize("name", [*TAILS, "softmax_over_samples"])
def test_a_loss_after_vmap_is_right_in_tiles(name, budget):
    budget(1 << 14)
    (weight, loss), xs = loss_with(TAILS.get(name, lambda y: y.softmax(0))), randn(300, 3)
    found, expected = jetfold.functionalize(loss)(xs), loss(xs)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, weight) for y in (found, expected)))
