"""Softmax and the losses."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as nnf
from oracles import central_jacobian, check_operation, randn
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")

LABELS = torch.tensor([2, 0, -100, 1])
SIGNS = torch.tensor([1.0, -1.0, -1.0], dtype=torch.float64)
WEIGHT = torch.tensor([0.5, 2.0, 1.5], dtype=torch.float64)
TEXT = torch.tensor([[1, 1, 2], [2, 1, 0], [0, 0, 0]])

CASES = {
    "softmax": (lambda x: x.softmax(0) * x.log_softmax(-1), (2, 3)),
    "logsumexp": (lambda x: x.logsumexp((0, 2), True) * x.logsumexp(1, True), (2, 2, 3)),
    "no_axes": (lambda x: x.softmax(0) + x.log_softmax(0) + x.logsumexp(0) ** 3, ()),
    "mse": (lambda x, y: nnf.mse_loss(x, y) * nnf.l1_loss(x, y, reduction="sum"), (3,), (3,)),
    "huber": (lambda x, y: nnf.huber_loss(x, y, "none", 0.7), (8,), (8,)),
    "smooth_l1": (lambda x, y: nnf.smooth_l1_loss(x, y, beta=0.7), (8,), (8,)),
    "bce": (lambda x, y: nnf.binary_cross_entropy(x.sigmoid(), y.sigmoid(), WEIGHT), (3,), (3,)),
    "logits": (
        lambda x, y, w: nnf.binary_cross_entropy_with_logits(x, y, WEIGHT, pos_weight=w),
        *[(2, 3), (2, 3), (3,)],
    ),
    "nll": (lambda x: nnf.nll_loss(x.sin(), LABELS.view(2, 2), WEIGHT), (2, 3, 2)),
    "soft_targets": (lambda x, y: nnf.cross_entropy(x, y, WEIGHT, label_smoothing=0.2), (3,), (3,)),
    "kl": (lambda x, y: nnf.kl_div(x, y.softmax(0), reduction="batchmean"), (2, 3), (2, 3)),
    "soft_margin": (lambda x: nnf.soft_margin_loss(x, SIGNS), (3,)),
    "multi_margin": (lambda x: nnf.multi_margin_loss(x, TEXT[1], 2, 0.8, WEIGHT), (3, 3)),
    "multilabel": (lambda x: nnf.multilabel_margin_loss(x.sin(), TEXT - 1), (3, 3)),
    "ranking": (lambda x, y: nnf.margin_ranking_loss(x.sin(), y, SIGNS, 1.0), (3,), (3,)),
    "gaussian": (lambda x, y, v: nnf.gaussian_nll_loss(x, y, v.exp(), True), (2, 3), (3,), (2,)),
    "ctc": (lambda x: nnf.ctc_loss(x, TEXT, (4, 3, 2), (3, 2, 0), reduction="none"), (4, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    f, *shapes = CASES[name]
    check_operation(f, *(randn(*shape) for shape in shapes))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_cross_entropy_options(weight, smoothing, reduction):
    options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
    for x, labels in [
        (randn(4, 3), LABELS),
        (randn(2, 3, 2), LABELS.view(2, 2)),
        (randn(3), LABELS[0]),
    ]:
        f = lambda x, labels=labels: nnf.cross_entropy(x, labels, **options)
        jacobian, value = jetfold.jacrev(lambda x, f=f: (f(x), f(x)), has_aux=True)(x)
        assert_close((value, jacobian), (f(x), central_jacobian(f, x)))


def test_a_label_out_of_range_raises():
    for label in (3, -1):
        with pytest.raises(IndexError):
            jetfold.vmap(jetfold.grad(nnf.cross_entropy))(randn(2, 3), torch.tensor([0, label]))


def test_ignoring_every_label_gives_no_gradient():
    x, labels = randn(2, 3), torch.full((2,), -100)
    for weight in (None, WEIGHT):
        slope, value = jetfold.grad_and_value(nnf.cross_entropy)(x, labels, weight)
        assert value.isnan() and not slope.any()


def test_first_order_reverse_mode_runs_on_the_fused_kernels():
    def f(x):
        return nnf.cross_entropy(x.softmax(0), LABELS)

    program = jetfold.make_fx(jetfold.vmap(jetfold.grad(f)))(randn(2, 4, 3))
    names = [str(node.target) for node in program.graph.nodes]
    assert sum("softmax_backward_data" in name for name in names) == 2
    assert not any("aten.exp." in name for name in names)


@pytest.mark.parametrize("f", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_masked_scores_have_no_derivatives(f):
    x = torch.tensor([0.3, -1.0, -math.inf], dtype=torch.float64)
    first = lambda x: f(x, 0).reshape(-1)[0]
    for outer, inner in itertools.product([jetfold.jacfwd, jetfold.jacrev], repeat=2):
        expected = nnf.pad(torch.autograd.functional.hessian(first, x[:2]), (0, 1, 0, 1))
        assert_close(outer(inner(first))(x), expected)


def test_logsumexp_keeps_its_weights_at_large_arguments():
    assert_close(
        jetfold.grad(lambda x: x.logsumexp(0))(torch.full((2,), 1e20)), torch.full((2,), 0.5)
    )


def test_curvature_at_zero_and_far_away():
    x = torch.tensor([0.0, 200.0, -200.0])
    logits = lambda x: nnf.binary_cross_entropy_with_logits(x, torch.tensor(0.25))
    margin = lambda x: nnf.soft_margin_loss(x, torch.tensor(-1.0))
    huber = lambda x: nnf.huber_loss(x, torch.tensor(0.0))
    for f, slopes, curvature in [
        (logits, [0.25, 0.75, -0.25], 0.25),
        (margin, [0.5, 1.0, 0.0], 0.25),
        (huber, [0.0, 1.0, -1.0], 1.0),
    ]:
        assert_close(jetfold.vmap(jetfold.grad(f))(x), torch.tensor(slopes))
        assert_close(jetfold.vmap(jetfold.hessian(f))(x), torch.tensor([curvature, 0, 0]))


def test_binary_cross_entropy_at_certainty_and_beyond():
    x, target = torch.tensor([0.0, 0.0, 1.0, 1.0]), torch.tensor([0.0, 1.0, 0.0, 1.0])
    f = nnf.binary_cross_entropy
    assert_close(jetfold.grad_and_value(f)(x, target), torch.func.grad_and_value(f)(x, target))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        jetfold.grad(f)(x + 0.5, target)


def test_gaussian_variances_are_checked_and_floored():
    f = lambda v: nnf.gaussian_nll_loss(torch.ones(2), torch.zeros(2), v, eps=0.5)
    variance = torch.tensor([0.1, 2.0])
    assert_close(jetfold.grad_and_value(f)(variance), torch.func.grad_and_value(f)(variance))
    with pytest.raises(ValueError, match="negative"):
        jetfold.vmap(f)(-variance[None])


@pytest.mark.skipif(not hasattr(nnf, "linear_cross_entropy"), reason="needs a newer PyTorch")
def test_chunked_linear_cross_entropy():
    options = torch.nn.LinearCrossEntropyOptions()
    f = lambda x, w: nnf.linear_cross_entropy(x, w, LABELS, reduction="none", options=options)
    check_operation(f, randn(4, 2), randn(3, 2), order=2)


def by_enumeration(scores, text):
    """CTC by its definition: the sum over the paths that spell the text."""
    paths = itertools.product(range(scores.shape[1]), repeat=len(scores))
    spelt = [p for p in paths if [k for k, _ in itertools.groupby(p) if k] == text]
    return -scores.gather(1, torch.tensor(spelt).T).sum(0).logsumexp(0)


@pytest.mark.parametrize("shift", [0, 60])
def test_ctc_on_scores_that_are_not_normalised(shift):
    x = randn(4, 3) + shift
    x[1, 2] = -math.inf
    f = lambda x: nnf.ctc_loss(x, torch.tensor([1, 2]), [4], [2], reduction="sum")
    exact = lambda x: by_enumeration(x, [1, 2])
    for transform in (jetfold.jacrev, jetfold.jacfwd):
        assert_close(transform(f)(x), torch.autograd.functional.jacobian(exact, x))
    assert_close(jetfold.hessian(f)(x), torch.autograd.functional.hessian(exact, x))


def test_ctc_per_sample_gradients_with_mapped_lengths():
    x, frames, lengths = randn(3, 5, 3), torch.tensor([5, 3, 2]), torch.tensor([3, 2, 0])
    f = lambda x, *rest: nnf.ctc_loss(x.log_softmax(-1).transpose(0, 1), *rest)
    alone = lambda *sample: f(*(part[None] for part in sample))
    slopes = jetfold.vmap(jetfold.grad(alone))(x, TEXT, frames, lengths)
    assert_close(slopes / 3, torch.func.grad(f)(x, TEXT, frames, lengths))
    assert_close(slopes / 3, jetfold.grad(f)(x, TEXT[TEXT > 0], frames, lengths))
    with pytest.raises(RuntimeError, match="input_lengths"):
        jetfold.vmap(alone)(x, TEXT, frames + 1, lengths)


def test_ctc_forgives_a_target_that_is_too_long():
    f = lambda x: nnf.ctc_loss(x, TEXT, [3, 3, 3], [3, 2, 0], zero_infinity=True)
    x = randn(3, 3, 3)
    check_operation(f, x, order=2)
    assert not jetfold.grad(f)(x)[:, 0].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_dtypes_and_devices(device, dtype):
    def f(x):
        target, labels = x.detach().flip(0).sigmoid(), LABELS.to(x.device)
        text = TEXT[1, :2].to(x.device)
        return torch.stack(
            [
                nnf.cross_entropy(x, labels, label_smoothing=0.1),
                nnf.binary_cross_entropy(x.sigmoid(), target),
                nnf.binary_cross_entropy_with_logits(x, target),
                nnf.smooth_l1_loss(x, target) + nnf.mse_loss(x, target),
                nnf.ctc_loss(x, text, [4], [2]),
            ]
        )

    x = randn(4, 3)
    jacobian = jetfold.jacrev(f)(x.to(device, dtype))
    assert (jacobian.dtype, jacobian.device.type) == (dtype, device)
    if device == "cpu":
        assert_close(jacobian.double(), jetfold.jacrev(f)(x), atol=0.02, rtol=0.02)
