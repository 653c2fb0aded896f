"""The operations that treat all sizes from 2 up alike.

Such an operation asks only that some sizes agree, or else its lowering tests what it asks. Its
meaning does not change where two sizes happen to be equal, and its results are dense. So a trial of
PyTorch's kernel at one size speaks for the others, and its symbols need not be `strict`.
`linalg.solve` is not regular: it reads its right side as vectors if that has the fitting shape.
"""

import functools

import torch

from jetfold import _torch

_NAMES = """_cdist_forward _log_softmax _safe_softmax _softmax _to_copy _unsafe_index _unsafe_view
addmm addmv all amax amin any arange argmax argmin baddbmm bmm cat cdist copy cosine_similarity
cross_entropy_loss cumprod cumsum diag_embed dot einsum embedding empty empty_like eye fill flip
full full_like gather hardswish huber_loss index index_add index_copy index_fill index_put
index_reduce index_select l1_loss layer_norm linalg_cross linalg_vector_norm linear linspace
log_sigmoid log_softmax logsumexp masked_fill matmul max mean min mm mse_loss mv native_layer_norm
new_empty new_full new_ones new_zeros norm one_hot ones ones_like prod repeat rms_norm rsub scatter
scatter_add scatter_reduce smooth_l1_loss softmax sort stack std sum tensordot tril tril_indices
triu triu_indices var where zero zeros zeros_like"""
_LISTED = frozenset(_NAMES.split())


@functools.cache
def is_regular(op: object) -> bool:
    return isinstance(op, _torch.OpOverload) and (
        op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _LISTED
    )
