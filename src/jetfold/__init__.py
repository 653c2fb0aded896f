"""A derivative compiler for PyTorch, with the API of `torch.func`."""
