"""PyTorch's type promotion, for lowerings."""

import functools

import torch

from jetfold._graph import Node
from jetfold._primitives import CPU, WEAK, Operand, convert, scalar
from jetfold._targets import target_of


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def _number_dtype(number: Operand) -> torch.dtype:
    if isinstance(number, Node):
        return torch.get_default_dtype() if number.inexact else torch.int64
    if isinstance(number, complex):
        return torch.get_default_dtype().to_complex()
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64


def result_dtype(*operands: Operand) -> torch.dtype:
    """Tensors with axes outrank those without, and those outrank numbers, within a category."""
    ranks: tuple[list[torch.dtype], ...] = ([], [], [])
    for x in operands:
        if isinstance(x, Node) and x.op is not WEAK:
            ranks[0 if x.shape else 1].append(x.dtype)
        else:
            ranks[2].append(_number_dtype(x))
    result, *lower = (functools.reduce(torch.promote_types, rank) for rank in ranks if rank)
    for dtype in lower:
        if _category(dtype) > _category(result):
            keeps_width = result.is_floating_point and result is not torch.bfloat16
            result = result.to_complex() if keeps_width else torch.promote_types(result, dtype)
    return result


def promote(*operands: Operand, inexact: bool = False) -> list[Node]:
    """The operands as nodes of their common dtype. With `inexact`, integers become floats."""
    dtype = result_dtype(*operands)
    if inexact and _category(dtype) < 2:
        dtype = torch.get_default_dtype()
    device = next((x.device for x in operands if isinstance(x, Node) and x.device != CPU), CPU)
    return [
        convert(x, dtype, device) if isinstance(x, Node) else scalar(x, dtype, device)
        for x in operands
    ]


def floating(x: Node) -> Node:
    """Integers as the default float, and anything else unchanged."""
    return x if x.inexact else convert(x, torch.get_default_dtype())


def doubled(x: Node) -> Node:
    """In float64, and on the host if its own device has none."""
    return convert(x, torch.float64, x.device if target_of(x.device).kernels.float64 else CPU)


def widened(x: Node) -> Node:
    """Half precision as float32, in which PyTorch's fused kernels do their arithmetic."""
    return convert(x, torch.float32) if x.dtype in (torch.float16, torch.bfloat16) else x
