"""Covariances, segments, fake quantisation, backward kernels, and layers that draw."""

import pytest
import torch
import torch.nn.functional as nnf
from oracles import check_operation, randn
from torch.autograd.functional import vjp
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")
aten = torch.ops.aten


def test_weighted_covariance():
    counts = torch.tensor([1, 3, 0, 2])
    f = lambda x, w: (x.cov(aweights=w.exp()), x[0].cov(fweights=counts, aweights=w.exp()))
    check_operation(f, randn(2, 4), randn(4), order=2)
    with pytest.raises(RuntimeError, match="negative"):
        jetfold.vmap(lambda n: randn(2, 4).cov(fweights=n), randomness="same")(-counts[None])


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
def test_segments(reduce):
    lengths, offsets = torch.tensor([[2, 0, 3], [1, 3, 1]]), torch.tensor([0, 1, 2])

    def f(x):
        by_lengths = torch.segment_reduce(x, reduce, lengths=lengths, axis=1, initial=0.5)
        return by_lengths.sin(), torch.segment_reduce(x, reduce, offsets=offsets)

    check_operation(f, randn(2, 5, 2), order=2)


SCALES, ZEROS = torch.tensor([0.1, 0.3, 0.07]), torch.tensor([0, 2, -1], dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "quantise",
    [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
        lambda x: torch.fake_quantize_per_tensor_affine(x, SCALES[1], ZEROS[1], -8, 7),
        lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 0, -8, 7),
        lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS / 3, 0, -8, 7),
    ],
)
def test_fake_quantisation_passes_gradients_straight_through(quantise, dtype):
    x, f = torch.randn(2, 3, 20).to(dtype), lambda x: (quantise(x) ** 2).sum()
    assert_close(jetfold.vmap(quantise)(x), torch.stack([quantise(row) for row in x]))
    assert_close(jetfold.vmap(jetfold.grad(f))(x), torch.stack([vjp(f, row)[1] for row in x]))


def _pool_backward(ct, x):
    places = nnf.max_pool2d(x, 2, return_indices=True)[1]
    return aten.max_pool2d_with_indices_backward(ct, x, [2], [], [0], [1], False, places) * x


BACKWARDS = {
    "activations": (
        lambda ct, x: (
            aten.gelu_backward(ct, x, approximate="tanh") + aten.silu_backward(ct, x),
            aten.softplus_backward(ct, x, 2, 20) + aten.threshold_backward(ct, x, 0.1),
            aten.tanh_backward(ct, x) + aten.sigmoid_backward(ct, x) + aten.mish_backward(ct, x),
            aten.native_dropout_backward(ct, x > 0, 2.0) + aten.hardtanh_backward(ct, x, -1, 1),
        ),
        (5,),
        (5,),
    ),
    "pooling": (_pool_backward, (2, 2, 2), (2, 4, 4)),
    "convolution": (
        lambda ct, x, w: (
            torch.nn.grad.conv2d_weight(x, w.shape, ct, stride=2),
            torch.nn.grad.conv2d_input(x.shape, w, ct, stride=2),
        ),
        (2, 3, 2, 2),
        (2, 2, 5, 4),
        (3, 2, 2, 2),
    ),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_backward_kernel(name):
    f, *shapes = BACKWARDS[name]
    check_operation(f, *(randn(*shape) for shape in shapes), order=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rrelu_draws_as_each_sample_alone_would(dtype):
    def f(x):
        torch.manual_seed(3)
        return nnf.rrelu(x, 0.1, 0.9, training=True)

    x = torch.randn(3, 4, 5, dtype=dtype)
    assert_close(jetfold.vmap(f, randomness="same")(x), torch.stack([f(row) for row in x]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_negative_padding_index_of_a_bag_counts_from_the_end(mode):
    index, offsets = torch.tensor([4, 1, 1, 0, 4, 2]), torch.tensor([0, 3])
    bags = lambda table: nnf.embedding_bag(index, table, offsets, mode=mode, padding_idx=-1)
    check_operation(bags, randn(5, 2), order=1)


def test_a_literal_on_the_meta_device():
    f = lambda x: (x * torch.tensor(2.0, device=x.device)).sum()
    assert jetfold.grad(f)(torch.empty(3, device="meta")).is_meta


def test_narrow_at_a_mapped_start():
    x, starts = randn(2, 5), torch.tensor([0, 3, -4])
    windows = jetfold.vmap(lambda start: x.narrow(1, start, 2))
    assert_close(windows(starts), torch.stack([x.narrow(1, start, 2) for start in starts]))
    with pytest.raises(IndexError, match="does not fit"):
        windows(starts + 1)
