"""All access to PyTorch's private interfaces. `tests/test_torch.py` checks each assumption."""
