"""jetfold's cells agree with a peer's, in every family."""

import dataclasses

import pytest
import torch
from programs import Kernels

import jetfold
from jetfold._bench import registry, worker
from jetfold._bench.agreement import quantities, relative_error
from jetfold._bench.models import regression
from jetfold._bench.workload import Settings
from jetfold._bench.workloads import operators, products, suite
from jetfold._bench.workloads.tasks import ALL_TASKS, FAST_TASKS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


def assert_agrees(workload, task, backend="jetfold"):
    results = []
    for name in (backend, workload.backends[0]):
        torch.manual_seed(0)
        results.append(quantities(workload.prepare(task, name, Settings())()))
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, task) for name in ("ppl_simple_reg", "ppl_robust_reg") for task in ALL_TASKS),
        *(("multiheadattn", task) for task in FAST_TASKS),
        ("log_density", "grad"),
        ("log_density", "hessian"),
        ("per_sample_cnn", "vmap_grad"),
        ("per_sample_transformer", "vmap_grad"),
        ("unrolled_3k", "grad"),
    ],
)
def test_small_workloads(name, task):
    assert_agrees(registry.workloads()[name], task)


def test_jit():
    assert_agrees(registry.workloads()["ppl_simple_reg"], "vhp", "jetfold-jit")


@pytest.mark.filterwarnings("error::jetfold.RetraceWarning")
def test_a_model_that_reads_values_has_jit_cells_that_record_on_every_call(without_inductor):
    calls = []

    def f(x):
        calls.append(x.sum().item())
        return x.sin().sum()

    workload = suite.scalar_workload(
        "f", "test", lambda _: (f, (torch.ones(3),)), reads_values=True
    )
    call = workload.prepare("vjp", "jetfold-jit", Settings())
    for _ in range(20):
        call()
    assert calls == [3] * 20
    assert all("jetfold-jit" in w.backends for w in suite.WORKLOADS)


def test_no_sample_includes_a_compilation(without_inductor, compilations):
    session = worker.Session(worker.Job((), "burgers", "forward", "jetfold-jit", Settings()))
    session.warm_up(None)
    assert len(compilations()) == 2
    session.sample()
    assert len(compilations()) == 2


@pytest.mark.parametrize("task", ["forward", "backward"])
@pytest.mark.parametrize("name", operators.PROBLEMS)
def test_operators(name, task):
    problem = operators.PROBLEMS[name]
    widths = (min(problem.widths[0], 3), 6, 5, problem.widths[-1])
    reduced = dataclasses.replace(problem, widths=widths, points=7)
    assert_agrees(operators.operator_workload(name, reduced), task)


@pytest.mark.parametrize("task", ["forward", "backward"])
def test_products(task):
    operands = products.Operand((2, 4)), products.Operand((5, 4, 3), (3, 15, 1))
    assert_agrees(products.matmul_workload("small", *operands), task)
    for workload in products.sparse_workloads(size=20, entries=60, rank=3):
        assert_agrees(workload, task)


def test_a_users_file_runs_on_the_default_back_ends(measure, workload_file):
    path = workload_file("def workload(device): return lambda x: x.sin().prod(), torch.rand(3)")
    cells = measure(path, "--backend-filter=", "--task-filter=vhp")
    assert [(cell["backend"], cell["status"]) for cell in cells] == [
        ("autograd", "ok"),
        ("torch.func", "ok"),
        ("jetfold", "ok"),
    ]


def test_a_cell_finds_no_program_that_would_spare_it_inductors_memory(measure, workload_file):
    path = workload_file(
        "from jetfold._backends.inductor import disk_cache\n"
        "def workload(device):\n"
        "    assert not disk_cache.consulted\n"
        "    return torch.sum, torch.rand(3)\n"
    )
    (cell,) = measure(path, "--backend-filter=jetfold", "--task-filter=vjp")
    assert cell["status"] == "ok", cell["reason"]


def test_under_jit_many_argument_checks_cost_one_read():
    f, (freedom, *others) = regression.ppl_robust_reg()
    gradient = jetfold.jit(jetfold.grad(f))
    gradient(freedom, *others)
    with Kernels() as kernels:
        gradient(freedom, *others)
    assert not kernels.calls["all"]
    with pytest.raises(ValueError, match="support or constraint"):
        gradient(-freedom, *others)
