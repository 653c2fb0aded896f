"""The large models' cells against central differences, on reduced models in float64.

These include the seven cells that functorch failed in 2022, and the four that no peer can run.
"""

from functools import partial

import pytest
import torch

from jetfold._bench.models import attention, detr, resnet, speech
from jetfold._bench.workloads.tasks import FAST_TASKS, draw_vector, task_call

pytestmark = pytest.mark.usefixtures("float64")

SHALLOW = (1, 1, 1, 2)
REDUCED = {
    "resnet18": partial(resnet.resnet18, (3, 3, 40, 40), width=2, depths=SHALLOW),
    "fcn_resnet": partial(resnet.fcn_resnet, (2, 3, 24, 24), width=2, depths=SHALLOW),
    "detr": partial(
        detr.detr, (2, 3, 64, 96), width=2, depths=SHALLOW, hidden=16, layers=1, queries=10
    ),
    "wav2letter": partial(speech.wav2letter, narrow=6, wide=8),
    "deepspeech": partial(
        speech.deepspeech, (3, 1, 9, 24), channels=2, hidden=4, layers=2, target_length=3
    ),
    "transformer": partial(attention.transformer, (5, 3), width=8, heads=2, hidden=12),
}
STEP = 1e-7  # small enough that no unit crosses a kink


def seeded(function, *arguments):
    """Every evaluation of detr has to drop the same units."""
    torch.manual_seed(1)
    return function(*arguments)


def slope(function, inputs, direction):
    ahead, behind = (
        seeded(function, *(x + sign * STEP * v for x, v in zip(inputs, direction, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * STEP)


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def check(name, task, backend):
    if name == "detr":
        pytest.importorskip("scipy")
    torch.manual_seed(0)
    f, inputs = model = REDUCED[name]()
    directions = [tuple(map(torch.randn_like, inputs)) for _ in range(3)]
    vector = draw_vector(task, inputs) if task == "vjp" else directions[0]
    value, result = seeded(task_call(model, task, backend, vector))

    def gradient(*point):
        point = [x.requires_grad_() for x in point]
        return flat(torch.autograd.grad(f(*point), point))

    if task == "vjp":
        got = torch.stack([flat(result) @ flat(direction) for direction in directions])
        wanted = vector * torch.stack([slope(f, inputs, direction) for direction in directions])
    elif task == "jvp":
        got, wanted = result, slope(f, inputs, vector)
    else:  # PyTorch's gradient, which `test_pytorchs_gradient` vouches for
        got, wanted = flat(result), slope(gradient, inputs, vector)
    torch.testing.assert_close(value, seeded(f, *inputs))
    assert wanted.norm() > 0
    assert (got - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("name", REDUCED)
def test_pytorchs_gradient(name):
    check(name, "vjp", "autograd")


@pytest.mark.parametrize("task", ["vhp", "jvp"])
@pytest.mark.parametrize("name", ["resnet18", "fcn_resnet", "detr", "wav2letter"])
def test_the_reference_back_end_where_it_runs(name, task):
    check(name, task, "autograd")


@pytest.mark.parametrize("task", FAST_TASKS)
@pytest.mark.parametrize("name", REDUCED)
def test_jetfold(name, task):
    check(name, task, "jetfold")
