"""The sparse products outside a transform."""

import gc
import io
import itertools
import random
import weakref

import pytest
import torch
from products.layouts import scrambled
from products.observe import Observer
from products.patterns import LAYOUTS, densify, on_mask, random_mask, random_sparse
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from jetfold._errors import UnsupportedError
from jetfold._kernels.sparse import pattern as patterns
from jetfold._kernels.sparse import products
from jetfold._products import sparse_autograd
from jetfold.sparse import sampled_addmm, sddmm, spmm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|BSR|invariant)")
either_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["csr", "coo"])


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@either_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("group", [60, 1 << 20])
def test_values_and_gradients_match_dense_products(layout, dtype, group, monkeypatch):
    monkeypatch.setattr(products, "_GROUP_ELEMENTS", group)
    rng = random.Random(0)
    for seed in range(60):
        m, n, k = (rng.choice([1, 2, 3, 5, 17] * 4 + [0]) for _ in range(3))
        own, extra = rng.choice([(), (), (2,), (2, 3)]), rng.choice([(), (), (5,), (2, 1)])
        mask, matrix = random_sparse((*own, m, n), rng.randint(0, m * n), layout, dtype, seed)
        batch = lambda: rng.choice([(*extra, *own), own, ()])  # noqa: B023
        a, b = (scrambled(rng, (*batch(), *s), dtype).requires_grad_() for s in ((m, k), (k, n)))
        full = (a @ b).expand(torch.broadcast_shapes((a @ b).shape, mask.shape))
        rows = scrambled(rng, (*batch(), n, k), dtype).requires_grad_()

        values = sddmm(matrix, a, b)
        assert values.shape == (*full.shape[: -mask.ndim], *matrix.values().shape)
        pairs = [(values.flatten(), full[..., mask].flatten())]
        pairs += [(spmm(matrix, values, rows), (full * mask) @ rows)]
        result = sampled_addmm(matrix, a, b, beta=0.5, alpha=-2)
        assert (result.layout, result.shape) == (layout, full.shape)
        expected = 0.5 * matrix.values().flatten() - 2 * full[..., mask]
        pairs += [(result.values().flatten(), expected.flatten())]
        assert_close(result.detach().to_dense()[..., mask], expected, atol=1e-4, rtol=1e-4)
        for pair in pairs:
            options = {"retain_graph": True, "materialize_grads": True}
            cotangent = scrambled(rng, pair[0].shape, dtype)
            results = [
                (y, torch.autograd.grad(y, (a, b, rows), cotangent, **options)) for y in pair
            ]
            tolerance = 1e-3 if dtype == torch.float32 else 1e-10
            assert_close(*results, atol=tolerance, rtol=tolerance)


@either_layout
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_two_orders_by_finite_differences(layout, dtype):
    _, matrix = random_sparse((3, 4), 6, layout, dtype)
    a, b, values, rows = (randn(*s, dtype=dtype) for s in ((3, 2), (2, 4), (6,), (4, 2)))
    for f, args in (
        (lambda a, b: sddmm(matrix, a, b), (a, b)),
        (lambda values, rows: spmm(matrix, values, rows), (values, rows)),
    ):
        assert gradcheck(f, args, check_batched_grad=True)
        assert gradgradcheck(f, args, check_batched_grad=True, fast_mode=True)
    loss = lambda a, b: sampled_addmm(matrix, a, b, beta=2, alpha=0.5).values().sin()
    assert gradcheck(loss, (a, b))
    assert gradgradcheck(loss, (a, b), fast_mode=True)


def test_a_batched_jacobian_can_be_differentiated():
    mask, matrix = random_sparse((3, 4), 6, torch.sparse_csr)
    a, b = randn(3, 2), randn(2, 4)
    results = []
    for f in lambda a: sddmm(matrix, a, b).sin(), lambda a: (a @ b)[mask].sin():
        jacobian = torch.autograd.functional.jacobian(f, a, create_graph=True, vectorize=True)
        results.append(torch.autograd.grad(jacobian.square().sum(), (a, b)))
    assert_close(*results)


@either_layout
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("incoming", ["dense", "same", "shifted", "larger", "empty"])
def test_any_incoming_gradient_is_projected_once(layout, batch, incoming, monkeypatch):
    dtype, beta, alpha = torch.complex128, 1 + 2j, 0.5 - 1j
    mask, matrix = random_sparse((*batch, 4, 5), 8, layout, dtype)
    a, b = randn(*batch, 4, 3, dtype=dtype), randn(*batch, 3, 5, dtype=dtype)
    other = lambda nnz, layout, seed: random_sparse(mask.shape, nnz, layout, dtype, seed)[1]
    grad = {
        "dense": lambda: torch.randn(mask.shape, dtype=dtype),
        "same": lambda: other(8, layout, 0),
        "shifted": lambda: other(8, layout, 1),
        "larger": lambda: other(11, layout, 1),
        "empty": lambda: other(0, layout, 0),
    }[incoming]()
    calls, project = [], sparse_autograd.project
    monkeypatch.setattr(sparse_autograd, "project", lambda *a: (calls.append(1), project(*a))[1])

    result = sampled_addmm(matrix.requires_grad_(), a, b, beta=beta, alpha=alpha)
    grad_input, grad_a, grad_b = torch.autograd.grad(result, (matrix, a, b), grad)
    projected = grad.to_dense() * mask
    assert len(calls) == 1
    assert grad_input.layout == layout
    assert_close(grad_input.values().flatten(), projected[mask] * beta.conjugate())
    assert_close(grad_a, alpha.conjugate() * projected @ b.mH)
    assert_close(grad_b, alpha.conjugate() * a.mH @ projected)


@either_layout
@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:])
def test_a_factor_is_kept_only_for_the_others_gradient(layout, needs):
    _, matrix = random_sparse((4, 5), 8, layout)
    leaves = [x.detach() for x in (matrix, randn(4, 3), randn(3, 5))]
    matrix, a, b = (x.requires_grad_(need) for x, need in zip(leaves, needs, strict=True))
    a, b = a + 1, b + 1
    memory = [weakref.ref(x.untyped_storage()) for x in (a, b)]
    result = sampled_addmm(matrix, a, b)
    del a, b
    assert [ref() is not None for ref in memory] == [needs[2], needs[1]]
    result.values().sum().backward()
    assert tuple(leaf.grad is not None for leaf in leaves) == needs


@either_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.bfloat16])
def test_nothing_large_is_allocated(layout, dtype):
    m, n, nnz, k = 200, 300, 5000, 32
    _, matrix = random_sparse((m, n), nnz, layout, dtype)
    leaves = matrix.requires_grad_(), randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)
    with Observer() as seen:
        loss = sampled_addmm(*leaves).values().abs().square().sum()
        grad_input, grad_a, _ = torch.autograd.grad(loss, leaves, create_graph=True)
        (grad_a.abs().sum() + grad_input.values().abs().sum()).backward()
    assert max(seen.allocations) <= max(n * k, 2 * nnz)


@either_layout
def test_gradients_accumulate_in_a_sparse_leaf(layout):
    _, matrix = random_sparse((4, 5), 8, layout)
    matrix.requires_grad_()
    for _ in range(2):
        sampled_addmm(matrix, randn(2, 4, 3), randn(2, 3, 5), beta=3).values().sum().backward()
    assert_close(matrix.grad.to_dense().sum().item(), 2 * 2 * 3 * 8.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(dtype):
    mask, matrix = random_sparse((6, 400), 2000, torch.sparse_csr)
    # These sums are exact in float32, and far too large to be exact in half precision.
    a, b, values = (torch.randint(16, shape).double() for shape in ((6, 300), (300, 400), (2000,)))
    assert torch.equal(sddmm(matrix, a.to(dtype), b.to(dtype)), (a @ b)[mask].to(dtype))
    exact = densify(mask, values) @ b.t()
    assert torch.equal(spmm(matrix, values.to(dtype), b.t().to(dtype)), exact.to(dtype))


def test_autocast_changes_nothing():
    _, matrix = random_sparse((4, 5), 8, torch.sparse_csr, torch.float32)
    a, b = torch.randn(4, 3), torch.randn(3, 5)
    expected = spmm(matrix, sddmm(matrix, a, b), b.t())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(spmm(matrix, sddmm(matrix, a, b), b.t()), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_uncoalesced_pattern_is_taken_as_stored(dtype):
    rows, columns = torch.tensor([[1, 0, 1, 1, 0, 1], [1, 1, 0, 1, 1, 1]])
    values, a, b = (randn(*shape, dtype=dtype) for shape in ((6,), (2, 3), (3, 2)))
    matrix = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, (2, 2))
    assert_close(sddmm(matrix, a, b), (a @ b)[rows, columns])
    assert_close(spmm(matrix, values, a), matrix.to_dense() @ a)
    assert_close(spmm(matrix, values, a[:, 0]), matrix.to_dense() @ a[:, 0])
    result = sampled_addmm(matrix, a, b, beta=2)
    assert_close(result.to_dense(), 2 * matrix.to_dense() + a @ b * (matrix.to_dense() != 0))
    assert torch.autograd.grad(result.values().sum(), values)[0].tolist() == [2] * 6


def test_int32_indices_and_a_boolean_pattern():
    mask = random_mask((4, 5), 8)
    wide = mask.to_sparse_csr()
    indices = wide.crow_indices().int(), wide.col_indices().int()
    a, b = randn(4, 3), randn(3, 5)
    assert_close(
        sddmm(torch.sparse_csr_tensor(*indices, wide.values(), (4, 5)), a, b), (a @ b)[mask]
    )
    result = sampled_addmm(torch.sparse_csr_tensor(*indices, wide.values().double(), (4, 5)), a, b)
    assert result.col_indices().dtype == torch.int32


def test_work_on_a_pattern_is_reused_until_it_changes_or_dies():
    offsets, columns = torch.tensor([0, 1, 2]), torch.tensor([0, 1])
    build = lambda: torch.sparse_csr_tensor(offsets, columns, torch.ones(2), (2, 2))  # noqa: F821
    find = lambda matrix: patterns.pattern_of(sparse_autograd.indices_of(matrix), (2, 2))
    matrix, x = build(), torch.tensor([[1.0], [2.0]], requires_grad=True)
    before = spmm(matrix, torch.ones(2), x)
    assert find(matrix) is find(build())
    columns.numpy()[:] = 1  # no version counter sees this
    assert spmm(matrix, torch.ones(2), x).tolist() == [[2], [2]]
    assert torch.autograd.grad(before.sum(), x)[0].tolist() == [[1], [1]]
    columns[0] = 7
    with pytest.raises(RuntimeError, match="out of range"):
        spmm(matrix, torch.ones(2), x)
    columns[0] = 0
    pattern = weakref.ref(find(matrix))
    del matrix, columns
    gc.collect()
    assert pattern() is None


def test_a_csr_result_is_independent_and_can_be_saved():
    mask, matrix = random_sparse((4, 5), 8, torch.sparse_csr)
    result = sampled_addmm(matrix, randn(4, 3), randn(3, 5))
    file = io.BytesIO()
    torch.save(result, file)
    file.seek(0)
    assert_close(torch.load(file).detach().to_dense(), result.to_dense())
    result.detach().col_indices().zero_()
    assert_close(matrix.to_dense(), densify(mask, matrix.values()))


def csr(offsets, columns):
    return torch.sparse_csr_tensor(offsets, columns, [1.0] * len(columns), (2, 3))


def coo(rows, columns):
    return torch.sparse_coo_tensor([rows, columns], [1.0] * len(rows), (2, 3))


@pytest.mark.parametrize(
    ("matrix", "error", "message"),
    [
        (lambda: csr([0, 1, 2], [0, 3]), RuntimeError, "column index 3 is out of range"),
        (lambda: csr([0, 1, 2], [-1, 0]), RuntimeError, "column index -1 is out of range"),
        (lambda: csr([0, 9, 2], [0, 1]), RuntimeError, "crow index 9"),
        (lambda: csr([0, 2, 1], [0, 1]), RuntimeError, "must rise"),
        (lambda: csr([1, 1, 2], [0, 1]), RuntimeError, "must rise"),
        (lambda: csr([0, 2], [0, 1]), RuntimeError, "cannot have crow_indices"),
        (lambda: coo([0, 2], [0, 1]), RuntimeError, "row index 2 is out of range"),
        (lambda: coo([0, 1], [0, 5]), RuntimeError, "column index 5 is out of range"),
        (lambda: torch.eye(2, 3), UnsupportedError, "layout torch.strided"),
        (lambda: torch.eye(2, 3).to_sparse_csc(), UnsupportedError, "layout torch.sparse_csc"),
        (lambda: torch.eye(2, 3).to_sparse(1), UnsupportedError, "hybrid"),
        (lambda: torch.ones(2).to_sparse(), RuntimeError, "must be a matrix"),
        (lambda: torch.eye(2).to_sparse(), RuntimeError, "needs `"),
        (lambda: [[1.0]], TypeError, "must be a tensor"),
    ],
)
def test_bad_patterns(matrix, error, message):
    a, b = torch.ones(2, 4), torch.ones(4, 3)
    for f, *args in (sampled_addmm, a, b), (sddmm, a, b), (spmm, torch.ones(2), b.t()):
        with pytest.raises(error, match=message):
            f(matrix(), *args)


def test_bad_operands():
    matrix, a, b = csr([0, 1, 2], [0, 1]), torch.ones(2, 4), torch.ones(4, 3)
    batched = on_mask(random_mask((2, 2, 3), 2), torch.ones(4), torch.sparse_csr)
    for message, call in {
        "needs `mat1`": lambda: sddmm(matrix, a, b[:3]),
        "same dtype": lambda: sddmm(matrix, a, b.double()),
        "`input` and `mat1`": lambda: sampled_addmm(matrix, a.double(), b.double()),
        "floating-point or complex": lambda: sddmm(matrix, a.long(), b.long()),
        "on the device meta": lambda: sddmm(matrix, a, b.to("meta")),
        "for `mat2`": lambda: sddmm(matrix, a, b.to_sparse()),
        "do not broadcast": lambda: sddmm(matrix, a.expand(2, 2, 4), b.expand(3, 4, 3)),
        "ends with the pattern's": lambda: sddmm(batched, a.expand(3, 2, 4), b),
        "has 2 entries": lambda: spmm(matrix, torch.ones(3), b.t()),
        "alpha must be real": lambda: sampled_addmm(matrix, a, b, alpha=1j),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize(
    "scale", [lambda x: x * 2, lambda x: torch.mul(x, 2).clone(), lambda x: x + x]
)
def test_the_values_of_a_scaled_product_have_second_derivatives(scale):
    pattern = torch.eye(2, dtype=torch.float64).to_sparse_csr()
    a = torch.randn(2, 2, dtype=torch.float64, requires_grad=True)

    def second(values):
        (first,) = torch.autograd.grad(values.square().sum(), a, create_graph=True)
        return torch.autograd.grad(first.sum(), a)[0]

    found = second(scale(sampled_addmm(pattern, a, a)).values())
    torch.testing.assert_close(found, second(((a @ a).diagonal() + 1) * 2))
