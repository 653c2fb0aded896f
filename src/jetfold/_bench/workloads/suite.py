"""The family `models`: PyTorch's nine models, each on the ten tasks."""

from collections.abc import Callable

import torch

from jetfold._bench.models.attention import multiheadattn, transformer
from jetfold._bench.models.detr import detr
from jetfold._bench.models.model import Model
from jetfold._bench.models.regression import ppl_robust_reg, ppl_simple_reg
from jetfold._bench.models.resnet import fcn_resnet, resnet18
from jetfold._bench.models.speech import deepspeech, wav2letter
from jetfold._bench.workload import AUTOGRAD, FUNC, JETFOLD, JIT, Call, Settings, Workload
from jetfold._bench.workloads.tasks import ALL_TASKS, FAST_TASKS, draw_vector, task_call

FAMILY = "models"


def scalar_workload(
    name: str,
    family: str,
    build: Callable[[Settings], Model],
    default_tasks: tuple[str, ...] = FAST_TASKS,
    reads_values: bool = False,
) -> Workload:
    """The ten tasks on the scalar function that `build` makes.

    A function that `reads_values` in Python has to be recorded on every call, so its `jit` cells
    ask for that.
    """

    def prepare(task: str, backend: str, settings: Settings) -> Call:
        model = build(settings)
        return task_call(model, task, backend, draw_vector(task, model[1]), retrace=reads_values)

    def count_parameters() -> int:
        return sum(x.numel() for x in build(Settings())[1])

    return Workload(
        name,
        family,
        ALL_TASKS,
        default_tasks,
        (AUTOGRAD, FUNC, JETFOLD, JIT),
        prepare,
        count_parameters,
        follows_default_dtype=True,
    )


def _model(
    builder: Callable[..., Model],
    tasks: tuple[str, ...] = FAST_TASKS,
    reads_values: bool = False,
    *,
    small: tuple[int, ...] = (),
    full: tuple[int, ...] = (),
) -> Workload:
    def build(settings: Settings) -> Model:
        shape = full if settings.size == "full" else small
        with torch.device(settings.device):
            return builder(shape) if shape else builder()

    return scalar_workload(builder.__name__, FAMILY, build, tasks, reads_values)


WORKLOADS = (
    _model(resnet18, small=(4, 3, 128, 128), full=(32, 3, 224, 224)),
    _model(fcn_resnet, small=(2, 3, 96, 96), full=(8, 3, 480, 480)),
    _model(detr, reads_values=True, small=(2, 3, 128, 192), full=(2, 3, 800, 1200)),
    _model(ppl_simple_reg, ALL_TASKS),
    _model(ppl_robust_reg, ALL_TASKS),
    _model(wav2letter),
    _model(deepspeech, ("vjp",), reads_values=True, small=(4, 1, 161, 100), full=(10, 1, 161, 500)),
    _model(transformer, small=(16, 32), full=(64, 128)),
    _model(multiheadattn),
)
