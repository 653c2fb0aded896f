"""The work of a gradient and its backward pass grows with the number of leaves, and no faster."""

import sys

import pytest
import torch
from torch.testing import assert_close

import jetfold


def lines_run(job):
    count = 0

    def on_event(frame, event, arg):
        nonlocal count
        count += event == "line"
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        job()
    finally:
        sys.settrace(previous)
    return count


LOSSES = {
    "separate": lambda xs: sum((x * x).sin().sum() for x in xs),
    "kinked": lambda xs: sum((x.relu() ** 3).sum() for x in xs),
    "joined": lambda xs: torch.cat(xs).sin().sum() ** 2,
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_each_further_leaf_costs_the_same(name, create_graph):
    def cost(count):
        xs = [torch.randn(3 + create_graph, requires_grad=True) for _ in range(count)]

        def step(gradient):
            total = sum(g.sum() for g in gradient(xs))
            return torch.autograd.grad(total, xs, create_graph=create_graph)

        found = []
        lines = lines_run(lambda: found.extend(step(jetfold.grad(LOSSES[name]))))
        assert_close(found, step(torch.func.grad(LOSSES[name])), rtol=1e-3, atol=1e-3)
        return lines

    _, few, more, most = map(cost, (2, 10, 30, 90))
    assert (most - more) / 60 < 1.03 * (more - few) / 20
