"""Constants, which keep their structure until code is generated."""

import math
from collections.abc import Iterable

import torch

from jetfold._graph import Node, Number, Primitive, Size, Type

CPU = torch.device("cpu")


def _scalar_kernel(
    value: Number, sign: float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value = math.inf * sign  # `full` refuses what arithmetic would round to infinity
    return torch.full((), value, dtype=dtype, device=device)


SCALAR = Primitive(
    "scalar", lambda value, sign, dtype, device: Type((), dtype, device), _scalar_kernel
)
IOTA = Primitive(
    "iota",
    lambda size, device: Type((size,), torch.int64, device),
    lambda size, device: torch.arange(size, device=device),
)
SIZE = Primitive(
    "size",
    lambda size, dtype, device: Type((), dtype, device),
    lambda size, dtype, device: _scalar_kernel(size, 1, dtype, device),
    simplify=lambda size, dtype, device: (
        None if isinstance(size, Size) else scalar(size, dtype, device)
    ),
)
"""A symbolic size as a value. A mapped axis counts in full, even where it runs in tiles."""
BASIS = Primitive(
    "basis",
    lambda size, dtype, device: Type((size, size), dtype, device),
    lambda size, dtype, device: torch.eye(size, dtype=dtype, device=device),
)
"""The identity matrix that seeds a Jacobian. Unlike a user's `eye`, products with it fold away."""

TABLE = Primitive(
    "table",
    lambda values, dtype, device: Type((len(values),), dtype, device),
    lambda values, dtype, device: torch.tensor(values, dtype=dtype, device=device),
)


def scalar(value: Number, dtype: torch.dtype, device: torch.device) -> Node:
    """A constant with no axes."""
    if isinstance(value, Size):
        return SIZE(size=value, dtype=dtype, device=device)
    if dtype.is_complex:
        value = complex(value)
    elif dtype.is_floating_point:
        value = float(value.real)
    else:
        value = bool(value) if dtype is torch.bool else int(value.real)
    # The sign keeps 0.0 and -0.0 apart, which compare equal.
    return SCALAR(value=value, sign=math.copysign(1, value.real), dtype=dtype, device=device)


def iota(size: int, device: torch.device) -> Node:
    """0, 1, ..., size - 1 as int64."""
    return IOTA(size=size, device=device)


def table(values: Iterable[Number], dtype: torch.dtype, device: torch.device) -> Node:
    """A constant vector."""
    return TABLE(values=tuple(values), dtype=dtype, device=device)
