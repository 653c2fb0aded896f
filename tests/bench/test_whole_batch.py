"""The family `whole-batch`."""

import pytest
import torch

from jetfold._bench import registry
from jetfold._bench.agreement import quantities, relative_error
from jetfold._bench.workload import Settings
from jetfold._bench.workloads import whole_batch


def error_of(backend, name):
    """Against `autograd`, with narrow networks and few points."""
    loss, networks, data = whole_batch.PROBLEMS[name]
    shrunk = lambda shapes: tuple(tuple(n if n < 20 else n // 16 for n in s) for s in shapes)
    problem = whole_batch.Problem(loss, shrunk(networks), shrunk(data))
    results = []
    for each in (backend, "autograd"):
        torch.manual_seed(0)
        call = whole_batch.loss_workload(name, problem).prepare("backward", each, Settings())
        results.append(quantities(call()))
    return relative_error(*results)


@pytest.mark.parametrize("name", whole_batch.PROBLEMS)
def test_jit_agrees_with_autograd(name, without_inductor):
    assert error_of("jetfold-jit", name) < 1e-4


@pytest.mark.slow
def test_inductor_agrees_with_autograd():
    assert error_of("inductor", "batch_poisson") < 1e-4


def test_jit_runs_unasked_only_where_jetfold_has_no_other_mode():
    plain, batch = registry.select(registry.workloads(), model_filter="burgers,batch_beam")
    assert batch.backends == ("autograd", "inductor", "jetfold-jit")
    assert "jetfold-jit" not in plain.backends
