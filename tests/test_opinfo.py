"""A seeded slice of PyTorch's operator samples. `tools/operations.py` runs them all."""

import copy
import importlib.util
import random
from pathlib import Path

import pytest
import torch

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


def _flat_slope(x):
    """sin, with the right first derivative and a second derivative of zero."""
    fixed = x.detach()
    return fixed.sin() + (x - fixed) * fixed.cos()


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


def test_the_page_names_a_variant_only_where_its_verdict_differs():
    text = operations.page(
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
        "| unsupported | `torch.linalg` | `det` |",
        "| fallback | `torch` | `min.reduction_no_dim` |",
        "| own rule | `torch` | `max` `min.binary` |",
    ]
