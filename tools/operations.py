"""Measure jetfold on PyTorch's operator samples (OpInfo), and write the table of operations.

    python tools/operations.py              every entry; writes docs/operations.md
    python tools/operations.py --only fft   the entries that match a pattern; writes nothing
    python tools/operations.py --seed 1 --samples 8 --third     other samples; writes nothing

Each sample becomes a scalar function on a line through its point. Finite differences along that
line give its first two derivatives, and seven nestings of the transforms must agree with them.
Third derivatives are judged by differences of the second, once that has passed.
"""

import argparse
import enum
import functools
import multiprocessing
import random
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import jetfold

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operations.md"
HEADING = "## Measured support"
"""The page is rewritten from this line on."""
MUST_PASS, MUST_BE_OWN = 0.97, 0.80
NESTINGS = ("vmap", "grad", "jvp", "vmap grad", "grad grad", "jvp jvp", "vmap jvp grad")
"""Outermost transform first."""
THIRD_ORDER = ("grad grad grad", "jvp grad grad", "grad jvp jvp", "jvp jvp jvp")
SAMPLES_JUDGED, TRIED_FOR_EACH, LARGEST_SAMPLE = 3, 4, 5000
NEIGHBOUR = 1e-3
"""`vmap` maps two points: the sample's, and the one this far along the line."""
STENCILS = torch.tensor([[0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]).double() / 12
"""The value and the first two derivatives from five points, to fourth order in their spacing."""

# The samples of as_strided read memory outside their tensor, which a displaced copy lacks.
ENTRIES = {
    op.full_name: op
    for op in op_db
    if op.supports_autograd
    and torch.float64 in op.supported_dtypes("cpu")
    and not op.name.startswith("as_strided")
}


class Verdict(enum.IntEnum):
    """An entry gets the worst verdict of any of its checks."""

    UNJUDGED = 0
    OWN = 1
    FALLBACK = 2
    RAISES = 3
    WRONG = 4


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""


class Line:
    """A random weighted sum of a sample's results, as a function of its differentiable tensors."""

    def __init__(self, op, sample):
        self.op, self.sample = op, sample
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [i for i, x in enumerate(self.leaves) if getattr(x, "requires_grad", False)]
        self.point = tuple(self.leaves[i].detach().clone() for i in self.places)
        self.weights = [torch.randn(y.shape, dtype=y.dtype) for y in self.results(self.point)]
        self.direction = tuple(torch.randn_like(x) for x in self.point)

    def results(self, point):
        given = dict(zip(self.places, point, strict=True))
        # An operation may update its other tensors, such as running statistics, so they are copied.
        leaves = [
            given[i] if i in given else x.clone() if torch.is_tensor(x) else x
            for i, x in enumerate(self.leaves)
        ]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        result = self.op.gradcheck_wrapper(self.op.op, first, *args, **kwargs)
        return [
            torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
            for y in tree_leaves(self.sample.output_process_fn_grad(result))
            if torch.is_tensor(y) and y.dtype in (torch.float64, torch.complex128)
        ]

    def __call__(self, *point):
        return sum((y * w).sum() for y, w in zip(self.results(point), self.weights, strict=True))

    def at(self, t):
        return tuple(x + t * v for x, v in zip(self.point, self.direction, strict=True))

    def along(self, gradients):
        return sum((g * v).sum() for g, v in zip(gradients, self.direction, strict=True))

    def differences(self, step):
        """Rows are the orders 0 to 2, and columns the two mapped points."""
        values = [
            [float(self(*self.at(t + k * step))) for t in (0, NEIGHBOUR)] for k in range(-2, 3)
        ]
        scales = torch.tensor([[1], [step], [step**2]], dtype=torch.float64)
        return STENCILS @ torch.tensor(values, dtype=torch.float64) / scales

    def reference(self):
        """The differences, or `None` where they cannot judge the sample."""
        table = self.differences(5e-4)
        smooth = torch.allclose(self.differences(1e-3), table, rtol=1e-5, atol=1e-5)
        # PyTorch declares some results to have no derivative, though they move with the input.
        slope = self.along(torch.autograd.functional.vjp(self, self.point)[1])
        return table if smooth and table.isfinite().all() and agree(slope, table[1, 0]) else None

    def transformed(self, name, f):
        if name == "vmap":
            return jetfold.vmap(f, randomness="same")
        if name == "jvp":
            return lambda *xs: jetfold.jvp(f, xs, self.direction)[1]
        return lambda *xs: self.along(jetfold.grad(f, tuple(range(len(xs))))(*xs))

    def nested(self, nesting):
        f = self
        for name in reversed(nesting.split()):
            f = self.transformed(name, f)
        return f

    def with_third_order(self, table):
        """The table with one more row, or `None` where the second derivative is not smooth."""
        second = self.nested("jvp grad")
        coarse, fine = (
            (second(*self.at(step)) - second(*self.at(-step))).detach() / (2 * step)
            for step in (2e-5, 1e-5)
        )
        smooth = fine.isfinite() and torch.allclose(coarse, fine, rtol=1e-4, atol=1e-4)
        return torch.cat([table, fine.expand(1, 2)]) if smooth else None

    def check(self, nesting, table):
        names, f = nesting.split(), self.nested(nesting)
        if names[0] == "vmap":
            args = [torch.stack(pair) for pair in zip(self.point, self.at(NEIGHBOUR), strict=True)]
            expected = table[len(names) - 1]
        else:
            args, expected = self.point, table[len(names), 0]
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                actual = f(*args).detach()
            except Exception as error:
                return Outcome(Verdict.RAISES, f"{nesting}: {error!r}")
        if not agree(actual, expected):
            return Outcome(Verdict.WRONG, f"{nesting}: {actual.tolist()}, not {expected.tolist()}")
        fallbacks = [w for w in caught if w.category is jetfold.FallbackWarning]
        if fallbacks:
            return Outcome(Verdict.FALLBACK, str(fallbacks[0].message).partition(" (at")[0])
        return Outcome(Verdict.OWN)


def agree(actual, expected):
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-3, 1e-3)


def samples_of(op, dtype, seed=0, requires_grad=True):
    """An entry's samples, in a seeded order."""
    torch.manual_seed(seed)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    random.Random(op.name + "+" * seed).shuffle(samples)
    return samples


def has_a_usable_size(sample):
    """Some entries' samples are mostly empty, and would use up the tries."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    point = [x for x in leaves if getattr(x, "requires_grad", False)]
    size = sum(x.numel() for x in point)
    return 0 < size < LARGEST_SAMPLE and all(x.layout == torch.strided for x in point)


def judge(op, seed=0, count=SAMPLES_JUDGED, third=False):
    """The worst outcome on a seeded choice of the entry's smooth samples."""
    outcomes = []
    with warnings.catch_warnings(action="ignore"):
        usable = list(filter(has_a_usable_size, samples_of(op, torch.float64, seed)))
        for sample in usable[: TRIED_FOR_EACH * count]:
            try:
                line = Line(op, sample)
                table = line.reference()
            except Exception:  # PyTorch itself refuses the sample, or a point near it
                continue
            if table is None:
                continue
            worst = max(line.check(nesting, table) for nesting in NESTINGS)
            if third and worst.verdict < Verdict.RAISES:
                table = line.with_third_order(table)
                if table is not None:
                    worst = max(worst, *(line.check(nesting, table) for nesting in THIRD_ORDER))
            outcomes.append(worst)
            if len(outcomes) == count:
                break
    return max(outcomes, default=Outcome(Verdict.UNJUDGED))


def _judge_in_worker(name, **options):
    torch.set_num_threads(1)
    return judge(ENTRIES[name], **options)


def tally(verdicts):
    """A sentence with the counts, and whether they meet the project's thresholds."""
    counts = Counter(verdicts)
    judged = counts.total() - counts[Verdict.UNJUDGED]
    own, passed = counts[Verdict.OWN], counts[Verdict.OWN] + counts[Verdict.FALLBACK]
    sentence = (
        f"Of {judged} entries, {passed} pass ({own} without the fallback), "
        f"{counts[Verdict.RAISES]} raise and {counts[Verdict.WRONG]} are silently wrong."
    )
    enough = passed >= MUST_PASS * judged and own >= MUST_BE_OWN * judged
    return sentence, judged > 0 and enough and not counts[Verdict.WRONG]


_INTRODUCTION = """\
PyTorch's own operator samples (OpInfo) are run through `vmap`, `grad`, `jvp`, `vmap(grad)`,
`grad(grad)`, `jvp(jvp)` and `vmap(jvp(grad))`, and judged by float64 finite differences. {sentence}
The table lists the exceptions: all the others have jetfold's own rules, which nest to any order.
Entries with no derivative, or with no sample smooth enough to judge, are not counted.
`make operations` wrote this section, with PyTorch {version} on the CPU."""
_LEGEND = """\
| support | meaning |
| --- | --- |
| fallback | PyTorch's reverse formula and a loop over samples, with a `FallbackWarning` |
| unsupported | at least one of the seven nestings raises |"""
_LABELS = {
    Verdict.FALLBACK: "fallback",
    Verdict.RAISES: "unsupported",
    Verdict.WRONG: "wrong",
}
_MODULES = ("nn.functional", "linalg", "fft", "special", "masked")


def section(verdicts):
    """The page's last section. A variant is named only where its verdict differs."""
    variants = defaultdict(dict)
    for name, verdict in verdicts.items():
        if verdict is not Verdict.UNJUDGED:
            variants[ENTRIES[name].name][name] = verdict
    rows = defaultdict(list)
    for operation, found in variants.items():
        module = next((m for m in _MODULES if operation.startswith(f"{m}.")), "")
        alike = len(set(found.values())) == 1
        for name, verdict in ({operation: max(found.values())} if alike else found).items():
            if verdict is not Verdict.OWN:
                rows[-verdict, module].append(name.removeprefix(f"{module}."))
    table = ["| support | module | operations |", "| --- | --- | --- |"]
    for (rank, module), names in sorted(rows.items()):
        listed = " ".join(f"`{name}`" for name in sorted(names))
        table.append(f"| {_LABELS[-rank]} | `{f'torch.{module}'.rstrip('.')}` | {listed} |")
    version = torch.__version__.partition("+")[0]
    text = _INTRODUCTION.format(sentence=tally(verdicts.values())[0], version=version)
    parts = [HEADING, textwrap.fill(text, 100), _LEGEND, "\n".join(table)]
    return "\n\n".join(parts) + "\n"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", metavar="PATTERN", help="a regular expression for entries' names")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes (default: 2)")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples (default: 0)")
    parser.add_argument("--samples", type=int, default=SAMPLES_JUDGED, help="for each entry")
    parser.add_argument("--third", action="store_true", help="judge third derivatives too")
    options = parser.parse_args(argv)
    choice = {"seed": options.seed, "count": options.samples, "third": options.third}
    work = functools.partial(_judge_in_worker, **choice)
    names = [name for name in ENTRIES if re.search(options.only or "", name)]
    verdicts = {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, outcome in zip(names, pool.map(work, names), strict=True):
            verdicts[name] = outcome.verdict
            if outcome.verdict > Verdict.OWN:
                print(f"{name}: {_LABELS[outcome.verdict]}: {outcome.reason[:200]}", flush=True)
    sentence, good = tally(verdicts.values())
    print(sentence)
    if options.only is None and choice == {"seed": 0, "count": SAMPLES_JUDGED, "third": False}:
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section(verdicts))
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
