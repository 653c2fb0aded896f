"""A seeded slice of PyTorch's operator samples. `tools/operations.py` runs them all."""

import copy
import importlib.util
import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import jetfold

_spec = importlib.util.spec_from_file_location(
    "operations", Path(__file__).parents[1] / "tools" / "operations.py"
)
operations = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(operations)
Verdict = operations.Verdict

SLICE = sorted(random.Random(0).sample(sorted(operations.ENTRIES), 60))


def test_a_seeded_slice_meets_the_thresholds():
    outcomes = {name: operations.judge(operations.ENTRIES[name]) for name in SLICE}
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    assert verdicts.count(Verdict.UNJUDGED) < len(SLICE) / 4
    sentence, good = operations.tally(verdicts)
    assert good, (sentence, {n: o for n, o in outcomes.items() if o.verdict > Verdict.OWN})


# PyTorch's own formulas are silently wrong for these, at some order or in some mode.
@pytest.mark.parametrize(
    "name",
    [
        *(f"nn.functional.{x}_norm" for x in ("batch", "group", "instance", "layer", "rms")),
        *(f"linalg.{x}" for x in ("cholesky", "det", "slogdet", "solve", "solve_triangular")),
        *("cdist", "cholesky_inverse", "cholesky_solve", "cumprod", "logcumsumexp", "prod"),
        *("nn.functional.cosine_similarity", "sinc"),
    ],
)
def test_third_order(name):
    outcome = operations.judge(operations.ENTRIES[name], seed=1, count=1, third=True)
    assert outcome.verdict is Verdict.OWN, outcome.reason


def _as_function(op, dtype):
    """A sample as a function of its first tensor, which is mapped in the tests that follow."""
    for sample in operations.samples_of(op, dtype, requires_grad=False):
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        if torch.is_tensor(leaves[0]) and leaves[0].dtype is dtype and 0 < leaves[0].numel() < 999:
            break
    else:
        pytest.skip("no small sample starts with such a tensor")

    def f(x):
        rest = [v.to(x.device, copy=True) if torch.is_tensor(v) else v for v in leaves[1:]]
        first, args, kwargs = tree_unflatten([x.clone(), *rest], structure)
        return [y for y in tree_leaves(op.op(first, *args, **kwargs)) if torch.is_tensor(y)]

    return f, leaves[0]


def _total(results):
    return sum(y.real.sin().sum() for y in results if y.is_floating_point() or y.is_complex())


RUNTIME_SLICE = [operations.ENTRIES[name] for name in SLICE[::3]]
each_entry = pytest.mark.parametrize("op", RUNTIME_SLICE, ids=lambda op: op.full_name)


@each_entry
def test_results_have_pytorchs_dtypes(op):
    dtypes = {torch.bfloat16, torch.float16, torch.int64} & set(op.supported_dtypes("cpu"))
    for dtype in dtypes or [torch.float32]:
        f, x = _as_function(op, dtype)
        mapped = jetfold.vmap(f, randomness="same")(x[None])
        assert [(y.dtype, y.shape[1:]) for y in mapped] == [(y.dtype, y.shape) for y in f(x)]


@each_entry
def test_tiles_agree_with_a_loop_in_the_backward_pass(op):
    f, x = _as_function(op, torch.float64)
    stack = torch.stack([x, x * 0.96, x * 0.92]).requires_grad_()
    totals = jetfold.vmap(lambda x: _total(f(x)), chunk_size=2, randomness="same")(stack)
    looped = torch.stack([_total(f(x)) for x in stack])
    slopes = [torch.autograd.grad(y.square().sum(), stack) for y in (totals, looped)]
    assert_close([totals, slopes[0]], [looped, slopes[1]], equal_nan=True)


@each_entry
def test_gradients_need_no_values(op):
    """Every kernel runs on fake tensors, as `jit` needs, and on the meta device."""
    f, x = _as_function(op, torch.float64)
    slope = jetfold.grad(lambda x: _total(f(x)))
    assert_close(jetfold.make_fx(slope, "fake")(x)(x), slope(x), equal_nan=True)
    assert slope(x.to("meta")).shape == x.shape


def _flat_slope(x):
    """sin, with the right first derivative and a second derivative of zero."""
    fixed = x.detach()
    return fixed.sin() + (x - fixed) * fixed.cos()


def _flat_curvature(x):
    fixed = x.detach()
    return _flat_slope(x) - (x - fixed) ** 2 * fixed.sin() / 2


def test_the_judge_sees_a_wrong_third_derivative():
    entry = copy.copy(operations.ENTRIES["sin"])
    entry.op = _flat_curvature
    assert operations.judge(entry).verdict is Verdict.OWN
    assert operations.judge(entry, third=True).verdict is Verdict.WRONG


def _reads_a_value(x):
    return x.sin() if x.sum().item() < 1e9 else x


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (torch.sin, Verdict.OWN),
        (_flat_slope, Verdict.WRONG),
        (_reads_a_value, Verdict.RAISES),
        (torch.rand_like, Verdict.UNJUDGED),
    ],
)
def test_the_judge_tells_right_from_wrong(function, verdict):
    entry = copy.copy(operations.ENTRIES["sin"])
    entry.op = function
    assert operations.judge(entry).verdict is verdict


@pytest.mark.parametrize(
    ("counts", "good"),
    [
        ({Verdict.OWN: 80, Verdict.FALLBACK: 17, Verdict.RAISES: 3, Verdict.UNJUDGED: 9}, True),
        ({Verdict.OWN: 79, Verdict.FALLBACK: 21}, False),
        ({Verdict.OWN: 96, Verdict.RAISES: 4}, False),
        ({Verdict.OWN: 999, Verdict.WRONG: 1}, False),
        ({Verdict.UNJUDGED: 5}, False),
    ],
)
def test_thresholds(counts, good):
    assert operations.tally([v for v, count in counts.items() for _ in range(count)])[1] is good


def test_the_page_lists_the_exceptions_and_a_variant_only_where_it_differs():
    text = operations.section(
        {
            "max.binary": Verdict.OWN,
            "max.reduction_no_dim": Verdict.OWN,
            "min.binary": Verdict.OWN,
            "min.reduction_no_dim": Verdict.FALLBACK,
            "linalg.det": Verdict.RAISES,
            "cos": Verdict.UNJUDGED,
        }
    )
    assert text.splitlines()[-3:] == [
        "| --- | --- | --- |",
        "| unsupported | `torch.linalg` | `det` |",
        "| fallback | `torch` | `min.reduction_no_dim` |",
    ]
