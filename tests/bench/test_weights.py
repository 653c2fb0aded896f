"""The plain code and the plans by hand compute the same."""

import dataclasses

import pytest
import torch

from jetfold._bench.agreement import quantities, relative_error
from jetfold._bench.workload import Settings
from jetfold._bench.workloads import weights


@pytest.mark.parametrize("backend", ["by-hand", "jetfold", "jetfold-jit"])
@pytest.mark.parametrize("name", ["ntk", "clipping", "gauss_newton"])
def test_a_back_end_agrees_with_torch_func(name, backend, without_inductor):
    problem = weights.PROBLEMS[name]
    widths = (problem.widths[0], 60, 70, 5, problem.widths[-1])
    reduced = dataclasses.replace(problem, widths=widths, points=270)
    results = []
    for each in (backend, "torch.func"):
        torch.manual_seed(0)
        call = weights.weights_workload(name, reduced).prepare("forward", each, Settings())
        results.append(quantities(call()))
    assert relative_error(*results) < 1e-5
