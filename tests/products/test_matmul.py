"""`jetfold.matmul` means what `torch.matmul` means, and copies less."""

import random
import weakref

import pytest
import torch
from products.layouts import scrambled
from products.observe import Observer
from torch.testing import assert_close

from jetfold import matmul
from jetfold._products import matmul as implementation


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Small products use autograd's rules and large ones our own. Run small operands as both."""
    if request.param == "large":
        monkeypatch.setattr(implementation, "_MIN_ELEMENTS", 0)
    implementation._choose.cache_clear()
    yield
    implementation._choose.cache_clear()


def random_operands(rng, dtype=torch.float64):
    size = lambda: rng.choice([1, 2, 3, 5] * 8 + [0])
    batch, (m, k, n) = [size() for _ in range(rng.randrange(4))], (size(), size(), size())
    operands = []
    for matrix in (m, k), (k, n):
        own = [rng.choice([size, size, 1]) for size in batch[rng.randint(0, 1) * 2 :]]
        operands.append(scrambled(rng, [k] if rng.random() < 0.15 else [*own, *matrix], dtype))
    return operands


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_values_and_two_orders_of_gradients(dtype):
    rng = random.Random(0)
    for _ in range(400):
        a, b = random_operands(rng, dtype)
        a = a.conj() if rng.random() < 0.3 else a
        assert_close(matmul(a, b), torch.matmul(a, b))
        wanted = [x.requires_grad_() for x in rng.choice([[a], [b], [a, b]])]
        cotangent = scrambled(rng, torch.matmul(a, b).shape, dtype)
        results = []
        for product in matmul, torch.matmul:
            linear = torch.autograd.grad(product(a, b), wanted, cotangent)
            first = torch.autograd.grad(product(a, b) ** 2, wanted, cotangent, create_graph=True)
            second = torch.autograd.grad(sum((g * g).real.sum() for g in first), wanted)
            results.append((linear, first, second))
        assert_close(*results)


@pytest.mark.usefixtures("either_size")
def test_finite_differences_forward_mode_and_batched_gradients():
    a = torch.randn(2, 3, dtype=torch.complex128, requires_grad=True)
    b = torch.randn(4, 2, 3, 2, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(matmul, (a, b), check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(matmul, (a, b), check_batched_grad=True, fast_mode=True)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integers_are_exact(dtype):
    rng = random.Random(1)
    for _ in range(100):
        a, b = (
            torch.randint(100, (x.untyped_storage().nbytes(),), dtype=dtype).as_strided(
                x.shape, x.stride()
            )
            for x in random_operands(rng)
        )
        assert_close(matmul(a, b), torch.matmul(a, b))


CASES = {
    "broadcast batch": lambda new: (new(3, 16, 16), new(200, 3, 16, 1)),
    "rows over a batch": lambda new: (new(40, 8, 1, 50), new(8, 50, 50)),
    "matrix times vectors": lambda new: (new(128, 128), new(24, 128, 1)),
    "permuted columns": lambda new: (new(64, 64), new(64, 100, 3).transpose(0, 1)),
    "odd unit stride": lambda new: (new(48, 96).as_strided((48, 1, 96), (96, 7, 1)), new(96, 96)),
    "transposed batch": lambda new: (new(4, 32, 128).transpose(0, 1), new(128, 128)),
    "vector times batch": lambda new: (new(300), new(300, 20, 10).transpose(0, 1)),
    "matrix over a wide batch": lambda new: (new(16, 16), new(10, 16, 400)),
    "expanded matrix": lambda new: (new(30, 4, 64), new(64, 64).expand(30, 64, 64)),
}


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("case", CASES)
def test_only_the_result_is_allocated(case):
    a, b = CASES[case](torch.randn)
    with Observer() as seen:
        result = matmul(a, b)
    assert seen.allocations == [result.numel()]
    is_batched = case in ("broadcast batch", "rows over a batch", "matrix over a wide batch")
    assert ("bmm" in seen.names) == is_batched


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("shapes", [((32, 32), (50, 32, 30)), ((1, 32, 32), (50, 32, 2))])
@pytest.mark.parametrize("flip", [False, True])
def test_a_matrix_never_gets_a_gradient_for_each_item(shapes, flip):
    matrix, batch = (torch.randn(shape, requires_grad=True) for shape in shapes)
    result = matmul(batch.mT, matrix) if flip else matmul(matrix, batch)
    with Observer() as seen:
        result.backward(torch.ones_like(result))
    assert max(seen.allocations) <= batch.numel() < len(batch) * matrix.numel()


def test_a_huge_broadcast_allocates_only_its_result():
    a, b = torch.empty(4096, 256, 1, 100, device="meta"), torch.empty(256, 100, 100, device="meta")
    with Observer() as seen:
        assert matmul(a, b).shape == a.shape
    assert set(seen.names) <= {"permute", "view", "_unsafe_view", "bmm"}


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_half_precision_is_as_accurate_as_torchs(case, dtype):
    torch.manual_seed(0)
    a, b = (x.requires_grad_() for x in CASES[case](lambda *shape: torch.randn(shape, dtype=dtype)))
    cotangent = torch.randn_like(a @ b)

    def run(product, a, b):
        result = product(a, b)
        return result, *torch.autograd.grad(result, (a, b), cotangent.to(result.dtype))

    exact = run(torch.matmul, a.double(), b.double())
    for ours, theirs, truth in zip(run(matmul, a, b), run(torch.matmul, a, b), exact, strict=True):
        assert ours.dtype == dtype
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


def test_a_sum_along_an_expanded_axis_does_not_overflow_in_half_precision():
    a = torch.full((2, 2, 1), 2.0**-10, dtype=torch.float16).expand(2, 2, 4096)
    b = torch.full((4096, 3), 64.0, dtype=torch.float16)
    assert matmul(a, b).eq(256).all()


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("case", CASES)
def test_autocast(case):
    a, b = CASES[case](torch.randn)
    b.requires_grad_()
    with torch.autocast(a.device.type, torch.bfloat16):
        result, expected = matmul(a, b), torch.matmul(a, b)
        assert matmul(a.double(), b.double()).dtype == torch.float64
        assert matmul(a.bfloat16(), b).dtype == torch.bfloat16
    assert_close(result, expected)
    assert torch.autograd.grad(result.sum(), b)[0].dtype == torch.float32


@pytest.mark.usefixtures("either_size")
def test_out():
    rng = random.Random(2)
    for _ in range(100):
        a, b = random_operands(rng)
        expected = torch.matmul(a, b)
        transposed = a.new_empty(expected.shape[::-1]).permute(tuple(range(expected.ndim))[::-1])
        for out in a.new_empty(0), a.new_empty(expected.shape), transposed:
            assert matmul(a, b, out=out) is out
            assert_close(out, expected)
    a, b = CASES["broadcast batch"](torch.randn)
    with pytest.warns(UserWarning, match="resized"):
        matmul(a, b, out=torch.empty(3))
    with pytest.raises(RuntimeError, match="dtype"):
        matmul(a, b, out=torch.empty(0, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        matmul(a.requires_grad_(), b, out=torch.empty(0))


@pytest.mark.usefixtures("either_size")
def test_the_result_can_be_written_to():
    rng = random.Random(3)
    for _ in range(100):
        a, b = random_operands(rng)
        a.requires_grad_()
        gradients = [torch.autograd.grad(f(a, b).mul_(2).sum(), a) for f in (matmul, torch.matmul)]
        assert_close(*gradients)


@pytest.mark.usefixtures("either_size")
def test_an_operand_is_kept_only_for_the_others_gradient():
    a, b = CASES["broadcast batch"](torch.randn)
    b = b.requires_grad_() * 2
    result, memory = matmul(a, b), weakref.ref(b.untyped_storage())
    del b
    assert result.requires_grad and memory() is None


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(()), torch.ones(3)),
        (torch.ones(2, 2, 3), torch.ones(4, 2)),
        (torch.ones(2, 2, 1), torch.ones(4, 2)),
        (torch.ones(2, 2, 3), torch.ones(3, 3, 2)),
        (torch.ones(2, 3), torch.ones(4, 3, 1, dtype=torch.float64)),
        (torch.ones(2, 3, dtype=torch.bool), torch.ones(4, 3, 1, dtype=torch.bool)),
        (torch.ones(2, 3), 2.0),
    ],
)
def test_errors_are_torchs(a, b):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.matmul(a, b)
    with pytest.raises(expected.type):
        matmul(a, b)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.usefixtures("either_size")
def test_other_kinds_of_tensor_go_to_torch():
    a, b = torch.randn(3, 3), torch.randn(5, 4, 3, 2)
    assert_close(matmul(a.to_sparse(), a), a @ a)
    assert_close(matmul(a.to_sparse_csr(), a), a @ a)
    assert_close(torch.func.vmap(matmul, (None, 0))(a, b), a @ b)
    assert_close(torch.func.grad(lambda a: matmul(a, b).sum())(a), b.sum((0, 1, 3)).expand(3, 3))


def test_large_float32_products_and_their_gradients():
    a, b = torch.randn(2, 300, 256, requires_grad=True), torch.randn(256, 320, requires_grad=True)
    cotangent = torch.randn(2, 300, 320)
    ours, exact = matmul(a, b), (a.double() @ b.double()).float()
    assert ours.is_contiguous()
    assert_close(
        *([y, *torch.autograd.grad(y, (a, b), cotangent)] for y in (ours, exact)), atol=1e-3, rtol=0
    )
