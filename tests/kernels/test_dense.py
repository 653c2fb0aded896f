"""The kernels give the right product in every layout, whichever library runs it."""

import random

import pytest
import torch
from products.layouts import scrambled

from jetfold import _torch
from jetfold._kernels import dense, onednn

CPU = torch.device("cpu")


@pytest.fixture
def onednn_calls(monkeypatch):
    """Prefer oneDNN on any processor, and list the weights that reach it."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch was built without oneDNN")
    weights = []
    linear = _torch.onednn_linear
    monkeypatch.setattr(onednn, "_blas_is_slow", lambda: True)
    monkeypatch.setattr(
        _torch, "onednn_linear", lambda x, w, b: (weights.append(w), linear(x, w, b))[1]
    )
    return weights


def test_mm_is_right_in_every_layout(onednn_calls):
    rng = random.Random(0)
    for _ in range(100):
        m, k, n = rng.sample([rng.choice([3, 40, 200]), 200, 700], 3)
        a, b = (scrambled(rng, shape, torch.float32) for shape in ((m, k), (k, n)))
        shape = rng.choice([None, (n,), (m, n), (m, 1), (1,), ()])
        bias = None if shape is None else scrambled(rng, shape, torch.float32)
        result = dense.mm(a, b, bias)
        expected = a.double() @ b.double() + (0 if bias is None else bias.double())
        assert result.is_contiguous()
        torch.testing.assert_close(result.double(), expected, atol=2e-3, rtol=1e-4)
    assert len(onednn_calls) > 30
    assert all(w.is_contiguous() or w.t().is_contiguous() for w in onednn_calls)


def test_a_weight_is_packed_once_while_it_is_reused(onednn_calls):
    x, weight = torch.randn(200, 300), torch.randn(300, 300)
    views = [weight, weight.t(), weight[:, 100:], weight[:, :200], weight]
    with onednn.reusing([weight]):
        for view in views:
            torch.testing.assert_close(dense.mm(x, view), x @ view, atol=1e-3, rtol=1e-4)
    assert [w.is_mkldnn for w in onednn_calls] == [True] * 5
    assert len(set(map(id, onednn_calls))) == 4
    weight.zero_()
    assert not dense.mm(x, weight).any()


def test_out_is_filled_by_blas(onednn_calls):
    a, out = torch.ones(256, 256), torch.empty(256, 256)
    assert dense.mm(a, a, a[0], out) is out
    assert out.eq(257).all() and not onednn_calls


@pytest.mark.usefixtures("onednn_calls")
def test_onednn_is_only_for_large_exact_float32_products():
    assert onednn.suits(512, 512, 512, torch.float32, CPU)
    assert not onednn.suits(32, 32, 32, torch.float32, CPU)
    assert not onednn.suits(512, 512, 512, torch.float64, CPU)
    assert not onednn.suits(512, 512, 512, torch.float32, torch.device("meta"))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert not onednn.suits(512, 512, 512, torch.float32, CPU)
    settings = torch.backends.mkldnn.matmul
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        assert not onednn.suits(512, 512, 512, torch.float32, CPU)
    finally:
        settings.fp32_precision = before
