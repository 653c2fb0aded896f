"""Arithmetic, views, products and the activations of coordinate networks."""

import pytest
import torch
import torch.nn.functional as nnf
from oracles import check_operation, randn

CASES = {
    "arithmetic": (lambda a, b: (a * b - 2 * a) / (3 + b**2) + (1 - a) ** 3, (2, 3), (3,)),
    "power": (lambda a, b: (a * a + 1) ** b + 2**a, (3,), (3,)),
    "roots": (lambda a: (a.exp() + 1).sqrt().log() + (a * a + 1).rsqrt(), (3,)),
    "where": (lambda a, b: torch.where(a > 0, a * b, b.sin()).masked_fill(b > 1, 2), (4,), (4,)),
    "tanh": (lambda a: a.tanh() * a.sigmoid() + a.cos().erf(), (3,)),
    "relu": (lambda a: a.relu() * a.abs(), (5,)),
    "silu": (nnf.silu, (4,)),
    "gelu": (lambda a: nnf.gelu(a) + nnf.gelu(a, approximate="tanh") ** 2, (4,)),
    "softplus": (lambda a: nnf.softplus(a, 2, 1), (6,)),
    "reductions": (lambda a: a.sum(0, keepdim=True) * a.mean((0, 1)) + a.sum(), (2, 3)),
    "views": (lambda a: a.permute(2, 0, 1)[1:, 0, ::2].reshape(-1).sin().expand(2, -1), (2, 3, 4)),
    "split": (lambda a: [x * x.sum() for x in (*a.split(2, 1), *a.unbind(0))], (2, 5)),
    "diagonal": (lambda a: torch.diag_embed(a.diagonal(1, 0, 2).sin(), -1, 0, 2), (2, 3, 4)),
    "joins": (lambda a, b: torch.stack([torch.cat([a, b]), torch.cat([b, a]) ** 2], 1), (2,), (3,)),
    "repeat": (lambda a: a.flip(0).repeat(2, 1, 3).sin(), (2, 2)),
    "matmul": (lambda a, b: (a @ b).sin(), (2, 1, 3, 4), (5, 4, 2)),
    "vector": (lambda a, b: (a @ b) @ (b @ a.T), (3, 4), (4,)),
    "linear": (lambda x, w, b: nnf.linear(x, w, b).tanh(), (2, 3), (4, 3), (4,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), (2,), (3, 4), (4, 2)),
    "einsum": (lambda a, b: torch.einsum("...ii,...ij,kj", a, b, b[0]), (2, 3, 3), (1, 3, 4)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([2, 0], [0, 1])), (2, 3, 4), (4, 2, 5)),
    "bilinear": (nnf.bilinear, (2, 3), (2, 4), (5, 3, 4), (5,)),
    "trace": (lambda a: (a @ a).trace(), (3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    f, *shapes = CASES[name]
    check_operation(f, *(randn(*shape) for shape in shapes))
