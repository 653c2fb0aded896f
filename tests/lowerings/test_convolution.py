import random

import pytest
import torch
import torch.nn.functional as F
from oracles import check_operation, randn
from torch.testing import assert_close

import jetfold

CASES = {
    "1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 1), (2, 3, 7), (4, 3, 3), (4,)),
    "2d": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2)),
        (2, 2, 5, 4),
        (3, 2, 3, 2),
        (3,),
    ),
    "3d": (lambda x, w: F.conv3d(x, w, padding=1), (1, 2, 3, 2, 3), (2, 2, 2, 3, 2)),
    "unbatched": (F.conv2d, (2, 4, 4), (3, 2, 2, 2)),
    "same": (lambda x, w: F.conv2d(x, w, padding="same"), (1, 2, 4, 4), (2, 2, 3, 3)),
    "grouped": (lambda x, w: F.conv2d(x, w, groups=2), (2, 4, 4, 3), (6, 2, 2, 2)),
    "depthwise": (lambda x, w: F.conv1d(x, w, groups=3), (2, 3, 5), (3, 1, 2)),
    "pointwise": (lambda x, w: F.conv2d(x, w, stride=2), (2, 3, 5, 4), (4, 3, 1, 1)),
    "padded pointwise": (lambda x, w: F.conv2d(x, w, None, 2, 1), (2, 3, 3, 4), (4, 3, 1, 1)),
    "idle taps": (lambda x, w: F.conv1d(x, w, None, 2, 5), (2, 2, 3), (3, 2, 11)),
    "heavy weight": (
        lambda x, w: F.conv2d(x, w / 30, None, 2, 1),
        (1, 128, 3, 4),
        (128, 128, 3, 3),
    ),
    "transposed": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, (1, 0), 2),
        *((2, 4, 3, 2), (4, 3, 3, 2), (6,)),
    ),
    "output padding past the stride": (
        lambda x, w: F.conv_transpose1d(x, w, output_padding=2, dilation=3),
        *((2, 2, 3), (2, 3, 2)),
    ),
    "transposed 3d": (
        lambda x, w: F.conv_transpose3d(x, w, stride=2),
        (1, 2, 2, 2, 2),
        (2, 1, 2, 1, 2),
    ),
    "time first": (lambda x, w, b: F.conv_tbc(x, w, b, 1), (5, 2, 3), (2, 3, 4), (4,)),
}


@pytest.mark.parametrize("name", CASES)
def test_every_order(name):
    f, *shapes = CASES[name]
    check_operation(
        lambda *xs: f(*xs).sin(), *(randn(*shape) / 2 for shape in shapes), tolerance=1e-4
    )


def test_complex():
    x, w = (torch.randn(shape, dtype=torch.complex128) for shape in ((1, 2, 4), (2, 2, 2)))
    check_operation(F.conv1d, x, w, order=2)


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry_in_float32(seed):
    """Unit axes make a layout ambiguous, and wide padding leaves taps idle."""
    pick = random.Random(seed).randint
    rank, groups = pick(1, 3), pick(1, 2)
    taps, stride, gap = ([pick(1, top) for _ in range(rank)] for top in (5, 3, 2))
    padding = [d * (k // 2) + pick(0, 1) for k, d in zip(taps, gap, strict=True)]
    x = torch.randn(pick(1, 2), groups * pick(1, 2), *(pick(1, 4) for _ in range(rank)))
    w = torch.randn(groups * pick(1, 3), x.shape[1] // groups, *taps)
    f = lambda x, w: getattr(F, f"conv{rank}d")(x, w, None, stride, padding, gap, groups)
    y, pullback = jetfold.vjp(f, x, w)
    ct = torch.randn_like(y)
    expected = torch.autograd.functional.vjp(f, (x.double(), w.double()), ct.double())
    assert_close((y, pullback(ct)), expected, check_dtype=False, atol=1e-4, rtol=1e-4)
    assert all(each.is_contiguous() for each in (y, *pullback(ct)))


@pytest.mark.parametrize(("groups", "side"), [(1, 3), (1, 8), (2, 4)])
def test_per_sample_gradients_in_tiles(groups, side):
    w, images = randn(4, 2 // groups, 3, 3), randn(7, 2, side, side)
    loss = lambda w, x: F.conv2d(x[None], w, padding=1, groups=groups).sin().sum()
    expected = [torch.autograd.functional.vjp(loss, (w, x))[1][0] for x in images]
    result = jetfold.vmap(jetfold.grad(loss), (None, 0), chunk_size=3)(w, images)
    assert_close(result, torch.stack(expected))


def test_an_empty_batch_has_a_zero_gradient():
    loss = lambda w: F.conv2d(randn(0, 2, 4, 4), w).sum()
    assert_close(jetfold.grad(loss)(randn(3, 2, 2, 2)), torch.zeros(3, 2, 2, 2).double())


def kernel_counts(call):
    call()
    with torch.profiler.profile() as profile:
        call()
    return {event.key.removeprefix("aten::"): event.count for event in profile.key_averages()}


def test_a_gradient_takes_one_fused_kernel_for_each_operand():
    x, w = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
    gradient = jetfold.grad(
        lambda x, w: torch.convolution(x, w, None, [1], [0], [1], False, [0], 1).sin().sum(), (0, 1)
    )
    assert kernel_counts(lambda: gradient(x, w))["convolution_backward"] == 2
