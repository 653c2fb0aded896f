"""oneDNN's matrix product, which PyTorch offers only through private operators."""

import torch


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`x @ weight.T + bias` by oneDNN, on ordinary CPU tensors. It has no derivative."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return result


def onednn_packed(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """A copy of a weight in the order that `onednn_linear` reads it, for about so many rows."""
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight.default(weight, rows)
    return packed
