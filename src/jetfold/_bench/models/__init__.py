"""The nine models of PyTorch's functional autograd benchmark.

Each builder draws its weights and data, and returns a `Model`. Its defaults are the real
architecture; the tests pass smaller numbers. Batch norm keeps no running statistics anywhere, as in
PyTorch's benchmark, because `torch.func` cannot update them.
"""
