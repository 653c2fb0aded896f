"""Whether two back ends computed the same thing."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Quantities: TypeAlias = list[list[Tensor]]

_CHUNK = 1 << 20  # elements widened to float64 at a time


def _leaves(tree: object) -> Iterator[Tensor]:
    if isinstance(tree, tuple | list):
        for child in tree:
            yield from _leaves(child)
    else:
        tensor = torch.as_tensor(tree).detach()
        yield (tensor if tensor.layout == torch.strided else tensor.values()).cpu()


def quantities(result: Sequence[object]) -> Quantities:
    """The dense tensors in each quantity of a call's result."""
    return [list(_leaves(quantity)) for quantity in result]


def _squared_norm(x: Tensor) -> float:
    return float(x.abs().double().square().sum())


def _relative_distance(got: list[Tensor], wanted: list[Tensor]) -> float:
    distance = size = 0.0
    for x, y in zip(got, wanted, strict=True):
        for a, b in zip(x.reshape(-1).split(_CHUNK), y.reshape(-1).split(_CHUNK), strict=True):
            distance += _squared_norm(a - b)
            size += _squared_norm(b)
    if distance == 0:
        return 0.0
    return math.sqrt(distance / size) if size > 0 and math.isfinite(distance) else math.inf


def relative_error(got: Quantities, wanted: Quantities) -> float:
    """The largest |got - wanted| / |wanted| among the quantities, in the Euclidean norm.

    A quantity is judged as a whole because some of its tensors are pure rounding noise, such as the
    gradient of a bias that a batch norm cancels. Other shapes, and NaNs, give infinity. Dtypes may
    differ, since `torch.func.jvp` widens the tangent of a scalar times a Python float.
    """

    def shapes(result: Quantities) -> list[list[torch.Size]]:
        return [[x.shape for x in quantity] for quantity in result]

    if shapes(got) != shapes(wanted):
        return math.inf
    return max(map(_relative_distance, got, wanted), default=0.0)
