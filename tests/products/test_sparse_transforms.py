"""The sparse products, and PyTorch's spellings of them, under jetfold's transforms.

Each is compared with the same function written on dense tensors, under `torch.func`.
"""

import pytest
import torch
from products.observe import Observer
from products.patterns import LAYOUTS, densify, on_mask, random_mask, random_sparse
from replaying import recordings
from torch.testing import assert_close

import jetfold
from jetfold.sparse import sampled_addmm, sddmm, spmm

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse (CSR|CSC|BSR|invariant)", "error::jetfold.FallbackWarning"
)
either_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["csr", "coo"])
M, N, K, NNZ = 3, 4, 2, 6


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def stack(args, count=3):
    return [torch.stack([x * (i + 1) for i in range(count)]) for x in args]


def scalar(f):
    return lambda *args: f(*args).sin().sum()


def backward(lib, f, args):
    leaves = [x.clone().requires_grad_() for x in args]
    penalty = lib.grad(scalar(f), 1)(*leaves).square().sum()
    first = torch.autograd.grad(penalty, leaves, create_graph=True)
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda lib, f, args: lib.grad(scalar(f), ALL)(*args),
    "jvp": lambda lib, f, args: lib.jvp(f, args, tuple(x.cos() for x in args)),
    "vjp": lambda lib, f, args: lib.vjp(f, *args)[1](lib.functionalize(f)(*args)),
    "jacrev": lambda lib, f, args: lib.jacrev(f, ALL)(*args),
    "jacfwd": lambda lib, f, args: lib.jacfwd(f, ALL)(*args),
    "hessian": lambda lib, f, args: lib.hessian(scalar(f), ALL)(*args),
    "third": lambda lib, f, args: lib.jacrev(lib.hessian(scalar(f), 1), 0)(*args),
    "vmap": lambda lib, f, args: lib.vmap(f)(*stack(args)),
    "vmap of one": lambda lib, f, args: lib.vmap(f, (None, 0, None))(
        args[0], stack(args)[1], args[2]
    ),
    "per sample": lambda lib, f, args: lib.vmap(
        lib.grad(scalar(f), ALL), (0, None, None), chunk_size=2
    )(stack(args)[0], *args[1:]),
    "backward": backward,
}


@either_layout
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_products_under_every_transform(layout, transform):
    mask, matrix = random_sparse((M, N), NNZ, layout)
    stored, where = densify(mask, matrix.values()), mask.nonzero().unbind(1)

    def sparse(a, b, values):
        sampled = sampled_addmm(matrix, a, b, beta=2, alpha=0.5).values()
        return spmm(matrix, sddmm(matrix, a, b).tanh() * values + sampled, b.t())

    def dense(a, b, values):
        sampled = (2 * stored + 0.5 * a @ b)[where]
        return densify(mask, (a @ b)[where].tanh() * values + sampled) @ b.t()

    args, run = (randn(M, K), randn(K, N), randn(NNZ)), TRANSFORMS[transform]
    assert_close(run(jetfold, sparse, args), run(torch.func, dense, args))


@either_layout
def test_complex_and_batched_operands(layout):
    dtype = torch.complex128
    mask, matrix = random_sparse((2, M, N), NNZ, layout, dtype)
    a, b = randn(3, 2, M, K, dtype=dtype), randn(K, N, dtype=dtype)
    sparse = lambda a, b: spmm(matrix, sddmm(matrix, a, b), b.t()).abs().sum()
    dense = lambda a, b: (((a @ b) * mask) @ b.t()).abs().sum()
    assert_close(jetfold.grad(sparse, (0, 1))(a, b), torch.func.grad(dense, (0, 1))(a, b))


def build(matrix, values):
    """PyTorch's constructor, on the pattern of `matrix`."""
    if matrix.is_sparse:
        return torch.sparse_coo_tensor(matrix.indices(), values, matrix.shape)
    return torch.sparse_csr_tensor(
        matrix.crow_indices(), matrix.col_indices(), values, matrix.shape
    )


def canonical(s):
    return s.coalesce() if s.is_sparse else s


def softmax(d, mask):
    return torch.where(mask, d, -1e9).softmax(1) * mask


SPELLINGS = {  # of a sparse s (or its dense d and mask) of shape (M, N), and a dense x of (N, K)
    "sparse.mm": (lambda s, x: torch.sparse.mm(s, x), lambda d, x, _: d @ x),
    "@": (lambda s, x: s @ x, lambda d, x, _: d @ x),
    "jetfold.matmul": (lambda s, x: jetfold.matmul(s, x), lambda d, x, _: d @ x),
    "mv": (lambda s, x: s.mv(x[:, 0]), lambda d, x, _: d @ x[:, 0]),
    "dense @": (lambda s, x: x[:M].t() @ s, lambda d, x, _: x[:M].t() @ d),
    "transposed": (lambda s, x: torch.mm(s.t(), x[:M]), lambda d, x, _: d.t() @ x[:M]),
    "addmm": (
        lambda s, x: torch.sparse.addmm(x[:M], s, x, beta=2, alpha=3),
        lambda d, x, _: 2 * x[:M] + 3 * d @ x,
    ),
    "linear": (
        lambda s, x: torch.nn.functional.linear(s, x.t(), x[0]),
        lambda d, x, _: d @ x + x[0],
    ),
    "sampled_addmm": (
        lambda s, x: torch.sparse.sampled_addmm(s, x[:M], x.t(), beta=2).to_dense(),
        lambda d, x, mask: 2 * d + x[:M] @ x.t() * mask,
    ),
    "values": (lambda s, x: canonical(s).values().sum() * x, lambda d, x, _: d.sum() * x),
    "arithmetic": (
        lambda s, x: (-(2 * s).tanh() / x[0, 0] * x[:, 1]).pow(2) @ x,
        lambda d, x, _: (-(2 * d).tanh() / x[0, 0] * x[:, 1]).pow(2) @ x,
    ),
    "add": (
        lambda s, x: x[:, 0].expand(M, N) + (s - s.sin()),
        lambda d, x, _: x[:, 0] + d - d.sin(),
    ),
    "layouts": (
        lambda s, x: s.t().to_sparse_csr().to_sparse().to(torch.float64).T @ x,
        lambda d, x, _: d @ x,
    ),
    "sparse_mask": (
        lambda s, x: (x[:M] @ x.t()).sparse_mask(s).sum() * s.sum(),
        lambda d, x, mask: (x[:M] @ x.t() * mask).sum() * d.sum(),
    ),
    "softmax": (
        lambda s, x: torch.sparse.softmax(s, 1) @ x,
        lambda d, x, mask: softmax(d, mask) @ x,
    ),
}


@either_layout
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_pytorchs_spellings(layout, spelling):
    sparse, dense = SPELLINGS[spelling]
    mask, matrix = random_sparse((M, N), NNZ, layout)
    values, x = matrix.values(), randn(N, K)
    built = scalar(lambda values, x: sparse(build(matrix, values), x))
    reference = scalar(lambda values, x: dense(densify(mask, values), x, mask))
    expected = torch.func.grad(reference, (0, 1))(values, x)
    assert_close(jetfold.grad(built, (0, 1))(values, x), expected)
    assert_close(jetfold.grad(scalar(lambda x: sparse(matrix, x)))(x), expected[1])
    assert_close(
        jetfold.vmap(jetfold.hessian(built), (0, None))(stack([values])[0], x),
        torch.func.vmap(torch.func.hessian(reference), (0, None))(stack([values])[0], x),
    )


@either_layout
def test_a_sparse_argument_has_a_sparse_gradient(layout):
    mask, matrix = random_sparse((M, N), NNZ, layout)
    d, x = matrix.to_dense(), randn(N, K)
    f = lambda s: (s @ x).sin()
    gradient = jetfold.grad(lambda tree: f(tree["s"]).sum())({"s": matrix})["s"]
    assert gradient.layout == layout and gradient._nnz() == NNZ
    assert_close(gradient.to_dense(), torch.func.grad(lambda s: f(s).sum())(d) * mask)
    assert_close(jetfold.jacrev(f)(matrix).to_dense(), torch.func.jacrev(f)(d) * mask)
    assert_close(jetfold.vjp(f, matrix)[1](torch.ones(M, K))[0], gradient)
    other = random_sparse((M, N), 7, layout, seed=1)[1]
    for tangent in matrix, other, other.to_dense():
        expected = torch.func.jvp(f, (d,), (tangent.to_dense() * mask,))
        assert_close(jetfold.jvp(f, (matrix,), (tangent,)), expected)
        nested = jetfold.functionalize(lambda t: jetfold.jvp(f, (matrix,), (t,)))
        assert_close(nested(tangent), expected)


@either_layout
def test_a_closed_over_sparse_tensor_gets_its_gradient(layout):
    mask, matrix = random_sparse((M, N), NNZ, layout)
    d, x = matrix.to_dense().requires_grad_(), randn(5, N)
    matrix.requires_grad_()
    for lib, weight in (jetfold, matrix), (torch.func, d):
        lib.vmap(lib.grad(lambda x: (weight @ x).sin().sum()))(x).square().sum().backward()  # noqa: B023
    assert_close(matrix.grad.to_dense(), d.grad * mask)


@either_layout
def test_sparse_results(layout):
    mask, matrix = random_sparse((M, N), NNZ, layout)
    a, b, g = randn(M, K), randn(K, N), randn(M, N)
    f = lambda a: sampled_addmm(matrix, a, b)
    assert_close(jetfold.functionalize(f)(a), f(a))
    assert_close(jetfold.grad(lambda a: (a.sum(), f(a)), has_aux=True)(a)[1], f(a))
    assert_close(jetfold.jvp(f, (a,), (a,))[1].to_dense(), a @ b * mask)
    value, pullback = jetfold.vjp(f, a)
    assert_close(value, f(a))
    for cotangent in g, on_mask(mask, g[mask], layout):
        assert_close(pullback(cotangent)[0], (g * mask) @ b.t())
    batch = randn(2, 5, M, K).requires_grad_()
    result = jetfold.vmap(jetfold.vmap(f))(batch)
    assert_close(result, f(batch))
    result.values().sum().backward()
    assert_close(batch.grad, (mask.double() @ b.t()).expand(2, 5, M, K))
    with pytest.raises(jetfold.UnsupportedError, match="values"):
        jetfold.jacrev(f)(a)


def test_vmap_over_patterns():
    mask = random_mask((5, M, N), NNZ)
    matrices, x = on_mask(mask, randn(5, NNZ), torch.sparse_csr), randn(N, K)
    run = lambda lib, s: lib.vmap(
        lib.jacrev(lambda s, x: (s @ x).sin(), 1), (0, None), chunk_size=2
    )(s, x)
    expected = run(torch.func, matrices.to_dense())
    assert_close(run(jetfold, matrices), expected)

    def by_edges(edges, values):
        matrix = torch.sparse_coo_tensor(edges, values, (M, N))
        return jetfold.jacrev(lambda x: (matrix @ x).sin())(x), matrix

    edges = mask.nonzero()[:, 1:].view(5, NNZ, 2).mT
    jacobians, stacked = jetfold.vmap(by_edges)(edges, matrices.values())
    assert_close(jacobians, expected)
    assert_close(stacked.to_dense(), matrices.to_dense())
    with pytest.raises(jetfold.UnsupportedError, match="COO"):
        jetfold.vmap(lambda s: s @ x)(stacked)


def test_repeated_positions_add_up_before_a_nonlinear_function():
    edges, values = torch.tensor([[1, 0, 1], [1, 0, 1]]), randn(3)
    f = lambda v: torch.sparse_coo_tensor(edges, v, (2, 2)).square().sum()
    total = 2 * (values[0] + values[2])
    assert_close(jetfold.grad(f)(values), torch.stack([total, 2 * values[1], total]))
    with pytest.raises(RuntimeError, match="uncoalesced"):
        jetfold.grad(lambda v: torch.sparse_coo_tensor(edges, v, (2, 2)).values().sum())(values)


def test_nothing_is_stale():
    _, matrix = random_sparse((M, N), NNZ, torch.sparse_csr)
    f, x = jetfold.jacrev(lambda x: matrix @ x), randn(N)
    assert_close(f(x), matrix.to_dense())
    matrix.values().mul_(2)
    assert_close(f(x), matrix.to_dense())
    matrix = random_sparse((M, N), NNZ, torch.sparse_csr, seed=1)[1]
    assert_close(f(x), matrix.to_dense())


def test_other_operations_run_on_constants_and_refuse_derivatives():
    adjacency, x = random_sparse((N, N), NNZ, torch.sparse_coo)[1], randn(N)
    square = adjacency.to_dense() @ adjacency.to_dense()
    assert_close(jetfold.jacrev(lambda x: (adjacency @ adjacency.clone()) @ x)(x), square)
    with pytest.raises(jetfold.UnsupportedError, match=r"derivatives of.*matmul.*test_sparse_tr"):
        jetfold.grad(lambda s: (s @ s).sum())(adjacency)
    with pytest.raises(jetfold.UnsupportedError, match="in-place"):
        jetfold.grad(lambda x: (adjacency.mul_(2) @ x).sum())(x)


@pytest.mark.parametrize("use", [lambda s: s @ torch.ones(2, 2), lambda s: s.to_dense()])
def test_indices_out_of_range(use):
    f = lambda v: use(torch.sparse_coo_tensor([[0, 0], [0, 2]], v, (2, 2))).square().sum()
    with pytest.raises(RuntimeError, match="column index 2 is out of range"):
        jetfold.grad(f)(torch.ones(2))


def test_a_hessian_vector_product_allocates_nothing_large():
    m, n, nnz, k = 200, 300, 5000, 32
    matrix = random_sparse((m, n), nnz, torch.sparse_csr)[1]
    args = randn(m, k), randn(k, n)
    f = lambda a, b: torch.sparse.sampled_addmm(matrix, a, b).values().sin().sum()
    jetfold.hvp(f, args, args)
    with Observer() as seen:
        jetfold.hvp(f, args, args)
    assert {"sddmm", "spmm"} <= set(seen.names)
    assert max(seen.allocations) < m * n


@either_layout
def test_a_custom_function_may_take_and_save_a_sparse_constant(layout):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, matrix, x):
            ctx.save_for_backward(matrix)
            return matrix @ x

        @staticmethod
        def backward(ctx, grad):
            return None, 2 * (ctx.saved_tensors[0].t() @ grad)

    matrix, x = random_sparse((M, N), NNZ, layout)[1], randn(5, N)
    jacobians = jetfold.vmap(jetfold.jacrev(lambda x: Doubled.apply(matrix, x)))(x)
    assert_close(jacobians, 2 * matrix.to_dense().expand(5, M, N))
    with pytest.raises(jetfold.UnsupportedError, match="sparse argument of Doubled"):
        jetfold.grad(lambda s: Doubled.apply(s, x[0]).sum())(matrix)


@either_layout
def test_a_cached_sparse_tensor_turns_real(layout):
    matrix, x, cache = random_sparse((M, N), NNZ, layout)[1], randn(N), []

    def f(x):
        cache[:] = cache or [matrix * 2]
        return cache[0] @ x

    for _ in range(2):
        assert_close(jetfold.jacfwd(f)(x), 2 * matrix.to_dense())
        assert type(cache[0]) is torch.Tensor
        assert_close(cache[0], matrix * 2)


def test_autocast_is_as_outside_a_transform():
    matrix, x = random_sparse((M, N), NNZ, torch.sparse_coo, torch.float32)[1], torch.randn(N, K)
    f = lambda x: (matrix @ x, torch.sparse.mm(matrix, x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(jetfold.functionalize(f)(x), f(x), atol=0.1, rtol=0.02)


@either_layout
def test_jit_reads_sparse_tensors_afresh(layout):
    masks, (first, second) = zip(
        *(random_sparse((M, N), NNZ, layout, seed=seed) for seed in range(2)), strict=True
    )
    x, holder = randn(N, K), {"matrix": first.clone()}
    by_argument = jetfold.jit(lambda matrix, x: matrix @ x)
    by_closure = jetfold.jit(lambda x: holder["matrix"] @ x)
    with recordings() as calls:
        for matrix in first, second:
            assert_close(by_argument(matrix, x), matrix @ x)
    assert len(calls) == 1
    assert_close(by_closure(x), first @ x)
    holder["matrix"].copy_(second)
    assert_close(by_closure(x), second @ x)
    holder["matrix"] = first.requires_grad_()
    for _ in range(2):
        by_closure(x).sum().backward()
    by_argument(first, x).sum().backward()
    assert_close(first.grad.to_dense(), 3 * x.sum(1) * masks[0])


def test_make_fx_and_explain():
    matrix, x = random_sparse((M, N), NNZ, torch.sparse_csr)[1], randn(N, K)
    f = jetfold.grad(lambda x: (matrix @ x).sin().sum())
    assert_close(jetfold.make_fx(f)(x)(2 * x), f(2 * x))
    assert jetfold.explain(torch.sparse.mm, matrix, x).flops == 2 * NNZ * K
    with pytest.raises(jetfold.UnsupportedError, match="make_fx"):
        jetfold.make_fx(torch.sparse.mm)(matrix, x)
