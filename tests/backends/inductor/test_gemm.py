"""The product of compiled programs, on any processor that can run it."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from products.layouts import scrambled
from programs import mlp
from torch.testing import assert_close

from jetfold import jit, laplacian, vmap
from jetfold._backends.inductor.cpu import gemm
from jetfold._kernels import onednn


@pytest.fixture(autouse=True)
def products(monkeypatch, threads):
    """The sizes of each product that reaches the kernel."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the processor has no AVX-512")
    sizes, function = [], gemm.kernel()
    counted = lambda *args: (sizes.append(args[8:11]), function(*args))
    monkeypatch.setattr(onednn, "_blas_is_slow", lambda: True)
    monkeypatch.setattr(gemm, "kernel", lambda: counted)
    threads(2)
    return sizes


def product(a, b, bias=None):
    """In the middle of a longer buffer, whose ends must stay as they are."""
    buffer = torch.full((len(a) * b.shape[1] + 200,), 7.0)
    out = gemm.mm(a, b, bias, out=buffer[100:-100].view(len(a), -1).fill_(torch.nan))
    assert buffer[:100].eq(7).all() and buffer[-100:].eq(7).all()
    return out


def assert_exact_on_integers(rng, m, k, n):
    a, b, bias = (scrambled(rng, shape, torch.float32) for shape in ((m, k), (k, n), (n,)))
    for x in (a, b, bias):
        x.as_strided([x.untyped_storage().nbytes() // 4], [1], 0).mul_(3).round_()
    expected = a.double() @ b.double()
    assert torch.equal(product(a, b).double(), expected)
    assert torch.equal(product(a, b, bias).double(), expected + bias)


def test_every_edge_and_layout_is_exact_on_integers():
    rng = random.Random(0)
    for _ in range(300):
        m, n = (rng.choice([rng.randint(1, 70), rng.randint(90, 330)]) for _ in range(2))
        k = rng.choice([rng.randint(1, 40), rng.randint(1, 400), 1024, 1025, 2100])
        assert_exact_on_integers(rng, m, k, n)


@pytest.mark.parametrize(("k", "parts"), [(1024, 4), (2047, 4), (5003, 16), (40_001, 32)])
def test_a_long_sum_is_exact_in_parts(k, parts):
    rng = random.Random(k)
    for _ in range(8):
        m, n = rng.randint(1, 70), rng.randint(1, 64)
        assert gemm._parts(m, k, n) == parts
        assert_exact_on_integers(rng, m, k, n)


def test_a_narrow_layers_gradient_suits_once_its_sum_is_long():
    rows = torch.ones(512, 20)
    assert gemm.suits(rows.t(), rows)
    assert not gemm.suits(rows[1:].t(), rows[1:])
    assert gemm._parts(512, 100_000, 512) == 1  # each part would hold a whole result


def test_a_nan_stays_in_its_row_or_column():
    a, b = torch.ones(53, 21), torch.ones(70, 21).t()
    a[-1, -1], a[5, 0], b[3, -1] = torch.nan, torch.inf, torch.nan
    assert_close(product(a, b), a @ b, equal_nan=True)


@pytest.mark.parametrize(("m", "k", "n"), [(250, 1300, 300), (21, 9001, 30)])
def test_the_result_depends_on_neither_the_threads_nor_other_callers(threads, m, k, n):
    pairs = [(torch.randn(k, m).t(), torch.randn(k, n)) for _ in range(4)]
    expected = [product(*pair) for pair in pairs]
    for count in (1, 3, 16):
        threads(count)
        with ThreadPoolExecutor(4) as pool:
            assert all(map(torch.equal, pool.map(lambda pair: product(*pair), pairs), expected))


def test_it_leaves_some_products_to_pytorch(threads):
    threads(8)
    a = torch.ones(200, 200)
    assert gemm.suits(a, a)
    assert not gemm.suits(a.double(), a.double())
    assert not gemm.suits(a, a[:, :1])
    assert not gemm.suits(a[:20], a[:, :20])  # work for one thread
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert not gemm.suits(a, a)


def test_beside_a_fast_blas_it_takes_only_large_products(monkeypatch):
    monkeypatch.setattr(onednn, "_blas_is_slow", lambda: False)
    a = torch.ones(200, 200)
    assert gemm.suits(a, a)
    assert gemm.suits(a, a.t()) and not gemm.suits(a.t(), a)
    assert not gemm.suits(a[:100], a)
    assert not gemm.suits(a[:, :100], a[:100])
    assert not gemm.suits(a, a[:, :100])
    assert not gemm.suits(a.double(), a.double())
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert not gemm.suits(a, a)


def test_without_the_library_pytorch_runs_the_product(monkeypatch):
    monkeypatch.setattr(gemm, "kernel", lambda: None)
    a, b, bias = torch.randn(20, 30), torch.randn(30, 40), torch.randn(40)
    assert_close(product(a, b, bias), a @ b + bias)


@pytest.mark.parametrize(("points", "first", "second"), [(150, 70, 100), (1100, 20, 24)])
def test_a_compiled_training_step_runs_on_it(products, points, first, second):
    net, x = mlp([3, first, second, 1]).float(), torch.randn(points, 3)
    loss = lambda x: vmap(laplacian(net))(x).square().mean()
    weights = [layer.weight for layer in net[::2]]
    (jitted := jit(loss))(x).backward()
    products.clear()  # compiling runs the program too
    found = torch.autograd.grad(jitted(x), weights)
    hidden = sum(m * k * n for m, k, n in products if {first, second} <= {m, k, n})
    assert hidden == 3 * 5 * points * first * second
    net.double()
    expected = torch.autograd.grad(loss(x.double()), weights)
    assert_close([g.double() for g in found], expected, rtol=1e-4, atol=1e-6)
