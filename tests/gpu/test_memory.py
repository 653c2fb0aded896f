"""A step's memory on a card of a given size."""

import pytest
import torch
from gpu.jobs import counted, hessians, loss_of, network, step
from oracles import randn
from programs import mlp

import jetfold
from jetfold._targets.limits import budget_on

MB = 1 << 20


def test_chunk_size_bounds_a_training_step(pretend):
    net = mlp([2, 32, 32, 3])
    loss = loss_of(jetfold, hessians, net, chunk_size=250)
    small, large = (counted(pretend, step, loss, net, randn(n, 2)).peak_bytes for n in (500, 4000))
    assert large < 2 * small


def test_memory_does_not_grow_with_the_batch(pretend):
    net = network(hessians)
    loss = loss_of(jetfold, hessians, net)
    with pretend.card_of(64 * MB):
        for points in (200, 700, 2000):
            assert counted(pretend, step, loss, net, randn(points, 2)).peak_bytes < 20 * MB


@pytest.mark.parametrize(("held", "terms"), [(0, 6), (56, 1)])
def test_a_step_fits_beside_other_terms_and_tensors(held, terms, pretend):
    net, x = network(hessians), randn(400, 2)
    term = loss_of(jetfold, hessians, net)
    loss = lambda x: sum(term(x + k) for k in range(terms))
    expected = step(loss, net, x)
    with pretend.card_of(64 * MB + torch.cuda.memory_allocated()):
        others = torch.empty(held * MB, dtype=torch.uint8)
        torch.testing.assert_close(step(loss, net, x), expected)
        del others


def test_the_budget_follows_the_card_unless_it_is_set(pretend, device, budget):
    assert budget_on(device) == pretend.CARD.total_memory // 2
    budget(MB)
    assert budget_on(device) == MB
