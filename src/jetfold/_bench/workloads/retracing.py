"""The family `retracing`: programs of many small operations, where recording each call shows.

The back end `jetfold` records on every call. These functions are pure, so `jetfold-jit` replays
them, and its time is what would be left with no recording and with fused kernels.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TypeAlias

import torch
import torch.nn.functional as functional
from torch import Tensor, nn

from jetfold._bench.models.model import Model
from jetfold._bench.workload import (
    FUNC,
    JETFOLD,
    JIT,
    Call,
    Settings,
    Workload,
    compiled_for,
    transforms_of,
)

FAMILY = "retracing"
_BATCH, _CLASSES = 64, 10

Classifier: TypeAlias = tuple[nn.Module, Tensor]


def log_density() -> Model:
    """A hierarchical Student-t regression over eight groups, in about 100 operations."""
    groups, points, features = 8, 16, 3
    data = [(torch.randn(points, features), torch.randn(points)) for _ in range(groups)]

    def function(theta: Tensor) -> Tensor:
        coefficients, offsets, log_scale = theta[:features], theta[features:-1], theta[-1]
        precision = (-log_scale).exp()
        total = -0.5 * theta.square().sum() - groups * points * log_scale
        for group, (x, y) in enumerate(data):
            residual = (y - (x @ coefficients).tanh() - offsets[group]) * precision
            total = total - 2.5 * (residual.square() / 4).log1p().sum()
        return total

    return function, (0.3 * torch.randn(features + groups + 1),)


def unrolled(operations: int) -> Model:
    """Symplectic Euler steps of eight pendulums, five operations to a step."""

    def function(angle: Tensor) -> Tensor:
        velocity = torch.zeros_like(angle)
        for _ in range(operations // 5):
            velocity = velocity - 1e-3 * angle.sin()
            angle = angle + 1e-3 * velocity
        return angle.square().sum()

    return function, (torch.rand(8),)


def per_sample_cnn() -> Classifier:
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 64), nn.ReLU(), nn.Linear(64, _CLASSES)),
    )
    return network, torch.rand(_BATCH, 1, 28, 28)


def per_sample_transformer() -> Classifier:
    vocabulary, length, width = 100, 16, 64
    network = nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(nn.TransformerEncoderLayer(width, 4, 128, 0.0, batch_first=True) for _ in range(2)),
        nn.Flatten(),
        nn.Linear(length * width, _CLASSES),
    )
    return network, torch.randint(vocabulary, (_BATCH, length))


def _derivatives(
    name: str, build: Callable[[], Model], tasks: tuple[str, ...], backends: tuple[str, ...]
) -> Workload:
    """Each task is the name of a transform."""

    def prepare(task: str, backend: str, settings: Settings) -> Call:
        with torch.device(settings.device):
            f, (x,) = build()
        transform = getattr(transforms_of(backend), task)
        return partial(compiled_for(backend, lambda x: (transform(f)(x),)), x)

    return Workload(name, FAMILY, tasks, tasks, backends, prepare, lambda: build()[1][0].numel())


def _per_sample_gradients(
    F: ModuleType, network: nn.Module, parameters: dict[str, Tensor], inputs: Tensor, labels: Tensor
) -> tuple[list[Tensor]]:
    def loss(parameters: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        logits = F.functional_call(network, parameters, (x[None],))
        return functional.cross_entropy(logits, label[None])

    gradients = F.vmap(F.grad(loss), in_dims=(None, 0, 0))(parameters, inputs, labels)
    return ([gradients[name] for name in parameters],)


def _per_sample(build: Callable[[], Classifier]) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        with torch.device(settings.device):
            network, inputs = build()
            labels = torch.randint(_CLASSES, (_BATCH,))
        parameters = {name: p.detach() for name, p in network.named_parameters()}
        compute = partial(_per_sample_gradients, transforms_of(backend), network)
        return partial(compiled_for(backend, compute), parameters, inputs, labels)

    def count_parameters() -> int:
        return sum(p.numel() for p in build()[0].parameters())

    tasks, backends = ("vmap_grad",), (FUNC, JETFOLD, JIT)
    return Workload(build.__name__, FAMILY, tasks, tasks, backends, prepare, count_parameters)


WORKLOADS = (
    _derivatives("log_density", log_density, ("grad", "hessian"), (FUNC, JETFOLD, JIT)),
    _per_sample(per_sample_cnn),
    _per_sample(per_sample_transformer),
    # These two show how tracing grows. Under jit they would only time Inductor on a huge graph.
    _derivatives("unrolled_3k", partial(unrolled, 3_000), ("grad",), (FUNC, JETFOLD)),
    _derivatives("unrolled_30k", partial(unrolled, 30_000), ("grad",), (FUNC, JETFOLD)),
)
