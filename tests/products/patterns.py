"""Random sparse tensors, with stored zeros and empty rows."""

import math

import torch

LAYOUTS = [torch.sparse_csr, torch.sparse_coo]


def random_mask(shape, nnz, seed=0):
    """Booleans, `nnz` of which are true in each matrix."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    ranks = torch.rand(*shape[:-2], math.prod(shape[-2:]), generator=generator).argsort(-1)
    return (ranks < nnz).view(shape)


def on_mask(mask, values, layout):
    """The sparse tensor with `values`, in row-major order, where `mask` is true."""
    where = mask.nonzero().t()
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            where, values.flatten(), mask.shape, is_coalesced=True, check_invariants=mask.is_cpu
        )
    shape = (*mask.shape[:-2], values.numel() // math.prod(mask.shape[:-2]))
    offsets = torch.nn.functional.pad(mask.sum(-1).cumsum(-1), (1, 0))
    columns = where[-1].contiguous().view(shape)
    return torch.sparse_csr_tensor(
        offsets, columns, values.reshape(shape), mask.shape, check_invariants=True
    )


def random_sparse(shape, nnz, layout, dtype=torch.float64, seed=0):
    """A mask and a sparse tensor on it, whose first stored value is zero."""
    mask = random_mask(shape, nnz, seed)
    values = torch.randn(int(mask.sum()), dtype=dtype)
    values[:1] = 0
    return mask, on_mask(mask, values, layout)


def densify(mask, values):
    """The dense matrix with `values` where `mask` is true, by dense operations only."""
    slots = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)
    return values.flatten()[slots] * mask
