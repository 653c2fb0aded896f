"""All access to PyTorch's private interfaces. `tests/test_torch.py` checks each assumption."""

import torch


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`x @ weight.T + bias` by oneDNN, on ordinary CPU tensors. It has no derivative."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return result
