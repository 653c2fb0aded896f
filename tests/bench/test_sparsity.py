"""The family `sparsity`."""

import pytest
import torch

from jetfold._bench.workload import FUNC, JETFOLD, Settings
from jetfold._bench.workloads import sparsity


@pytest.mark.parametrize("workload", sparsity.WORKLOADS, ids=lambda workload: workload.name)
def test_jetfold_agrees_with_the_peer(workload, monkeypatch):
    for name, size in {"_SIDE": 6, "_ATOMS": 12, "_ELECTRONS": 6, "_WALKERS": 2}.items():
        monkeypatch.setattr(sparsity, name, size)
    results = []
    for backend in (FUNC, JETFOLD):
        torch.manual_seed(0)
        results += workload.prepare(workload.tasks[0], backend, Settings())()
    assert (results[0] - results[1]).norm() < 1e-3 * results[0].norm()
