"""Products with a sparse matrix, whose derivatives of every order stay sparse.

Patterns are CSR or COO tensors. All three functions work under every jetfold transform, and under
PyTorch's autograd outside one. Leading axes of the dense operands broadcast, against each other
and against a batched pattern's own. No step allocates m × n or nnz × k elements.
"""

from jetfold._api.sparse import sampled_addmm, sddmm, spmm

__all__ = ["sampled_addmm", "sddmm", "spmm"]
