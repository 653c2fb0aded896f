"""The family `forces`."""

import logging

import pytest
import torch

from jetfold._bench.agreement import quantities, relative_error
from jetfold._bench.workload import Settings
from jetfold._bench.workloads import forces


@pytest.mark.parametrize(("task", "backend"), [("forward", "jetfold-jit"), ("backward", "jetfold")])
def test_it_agrees_with_autograd_and_the_first_call_plans_all(
    task, backend, without_inductor, caplog
):
    workload, results = forces.forces_workload("small", 3, width=8, depth=1, cycle=16), []
    for each in ("autograd", backend):
        torch.manual_seed(0)
        call = workload.prepare(task, each, Settings())
        call()
        with caplog.at_level(logging.INFO, "jetfold.plan"):
            results.append(quantities(call()))
    assert relative_error(*results) < 1e-4
    assert not [x for x in caplog.records if x.name == "jetfold.plan"]
