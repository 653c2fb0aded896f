"""The workloads compute what they claim to, as far as the peers can show."""

import dataclasses
import math

import pytest
import torch

from jetfold._bench import registry
from jetfold._bench.agreement import quantities, relative_error
from jetfold._bench.models import attention, detr, regression, resnet, speech
from jetfold._bench.workload import Settings
from jetfold._bench.workloads import operators, orders, products, retracing
from jetfold._bench.workloads.tasks import ALL_TASKS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")

IMAGES = (1, 3, 32, 32)


def result(workload, task, backend):
    torch.manual_seed(0)
    return quantities(workload.prepare(task, backend, Settings())())


def assert_agree(workload, task, first, second):
    error = relative_error(result(workload, task, second), result(workload, task, first))
    assert error < 1e-4


@pytest.mark.parametrize(
    ("build", "tensors", "scalars"),
    [
        (lambda: resnet.resnet18(IMAGES), 62, 11_689_512),
        (lambda: resnet.fcn_resnet(IMAGES), 164, 32_957_013),
        (lambda: detr.detr(IMAGES), 352, 41_459_616),
        (regression.ppl_simple_reg, 1, 11),
        (regression.ppl_robust_reg, 3, 22),
        (speech.wav2letter, 24, 26_187_278),
        (lambda: speech.deepspeech((1, 1, 161, 100)), 59, 86_598_944),
        (lambda: attention.transformer((2, 2)), 27, 10_134_546),
        (attention.multiheadattn, 4, 400),
    ],
)
def test_models_have_their_real_sizes(build, tensors, scalars):
    _, inputs = build()
    assert (len(inputs), sum(x.numel() for x in inputs)) == (tensors, scalars)


def test_the_dilated_trunk_keeps_an_eighth_of_the_resolution():
    layers, channels = resnet.trunk((1, 1, 2, 2), 2, bottleneck=True, dilate=True)
    assert layers(torch.rand(1, 3, 64, 64)).shape == (1, channels, 8, 8)
    convolutions = [m for m in layers.modules() if isinstance(m, torch.nn.Conv2d)]
    assert [m.dilation[0] for m in convolutions if m.kernel_size == (3, 3)] == [1, 1, 1, 2, 2, 4]


def test_generalised_iou():
    unit = torch.tensor([[0.5, 0.5, 1, 1]])
    others = torch.tensor([[0.5, 0.5, 1, 1], [1, 0.5, 1, 1], [2.5, 0.5, 1, 1]])
    assert detr.generalised_iou(unit, others).tolist() == [pytest.approx([1, 1 / 3, -1 / 3])]


@pytest.mark.parametrize("task", ALL_TASKS)
@pytest.mark.parametrize("model", ["ppl_simple_reg", "ppl_robust_reg"])
def test_pytorchs_back_ends_agree_on_every_task(model, task):
    assert_agree(registry.workloads()[model], task, "autograd", "torch.func")


PROBLEMS = operators.PROBLEMS | orders.PROBLEMS


def reduced_operator(name):
    problem = PROBLEMS[name]
    widths = (min(problem.widths[0], 3), 6, 5, problem.widths[-1])
    return operators.operator_workload(name, dataclasses.replace(problem, widths=widths, points=7))


@pytest.mark.parametrize("task", ["forward", "backward"])
@pytest.mark.parametrize("name", [name for name in PROBLEMS if name != "order_8"])
def test_the_hand_written_loop_computes_the_operator(name, task):
    assert_agree(reduced_operator(name), task, "torch.func", "autograd")


@pytest.mark.parametrize("name", orders.PROBLEMS)
def test_jetfold_computes_the_high_order_and_the_diffusion(name):
    assert_agree(reduced_operator(name), "forward", "autograd", "jetfold")


@pytest.mark.parametrize(
    ("name", "task", "backend"),
    [
        ("navier_stokes", "backward", "jax"),
        ("pinn_hessian_tanh", "forward", "jax-fwd"),
        ("laplacian", "forward", "folx"),
    ],
)
def test_the_optional_peers_compute_the_operator(name, task, backend):
    workload = reduced_operator(name)
    if backend not in workload.backends:
        pytest.skip(f"{backend} is not installed")
    assert_agree(workload, task, "autograd", backend)


@pytest.mark.parametrize(
    ("name", "task", "vectors"),
    [
        ("pinn_hessian_tanh", "forward", 6),
        ("pinn_hessian_relu", "forward", 1),
        ("navier_stokes", "backward", 3 * 4),
        ("bilaplacian", "forward", 14),
    ],
)
def test_the_floor_multiplies_the_best_plans_vectors(name, task, vectors, monkeypatch):
    work = []
    monkeypatch.setattr(torch, "mm", lambda a, b, out: work.append(a.numel() * b.shape[1]))
    assert result(reduced_operator(name), task, "floor") == []
    assert sum(work) == vectors * 7 * 6 * 5


def test_einsum_is_the_same_product_on_strided_operands():
    right = products.Operand((5, 4, 3), (3, 15, 1))
    assert right.draw("cpu").stride() == (3, 15, 1)
    workload = products.matmul_workload("small", products.Operand((2, 4)), right)
    assert_agree(workload, "backward", "torch.matmul", "torch.einsum")


def test_the_sparse_peer_gives_a_gradient_for_every_operand():
    for workload in products.sparse_workloads(size=20, entries=1, rank=3):
        _, *gradients = result(workload, "backward", "torch.sparse")
        assert sum(x.numel() for (x,) in gradients) == workload.count_parameters()


def test_per_sample_gradients_have_one_row_for_each_sample():
    workload = registry.workloads()["per_sample_cnn"]
    (gradients,) = result(workload, "vmap_grad", "torch.func")
    assert sum(gradient[0].numel() for gradient in gradients) == workload.count_parameters()
    assert {len(gradient) for gradient in gradients} == {64}


@pytest.mark.parametrize(
    ("build", "operations"), [(retracing.log_density, 100), (lambda: retracing.unrolled(500), 500)]
)
def test_the_retracing_jobs_are_as_long_as_they_say(build, operations):
    calls = []

    class Counter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    f, inputs = build()
    with Counter():
        f(*inputs)
    assert len(calls) == pytest.approx(operations, abs=10)


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([[3.0, 4.5]], [[3.0, 4.0]], 0.1),
        ([[1e6], [2.0]], [[1e6], [1.0]], 1.0),
        ([[0.0]], [[0.0]], 0.0),
        ([[1.0]], [[0.0]], math.inf),
        ([[math.nan]], [[math.nan]], math.inf),
        ([[1.0, 1.0]], [[1.0]], math.inf),
    ],
)
def test_relative_error(got, wanted, error):
    got, wanted = (quantities([torch.tensor(x) for x in side]) for side in (got, wanted))
    assert relative_error(got, wanted) == pytest.approx(error)
