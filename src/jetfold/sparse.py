"""Sparse Jacobians and Hessians, and products with a sparse matrix whose derivatives stay sparse.

Patterns are CSR or COO tensors. The three products work under every jetfold transform, and under
PyTorch's autograd outside one. Leading axes of the dense operands broadcast, against each other
and against a batched pattern's own. No step allocates m × n or nnz × k elements.
"""

from jetfold._api.sparse import sampled_addmm, sddmm, spmm
from jetfold._api.sparse_derivatives import hessian, jacobian

__all__ = ["hessian", "jacobian", "sampled_addmm", "sddmm", "spmm"]
