"""Every primitive's pattern, held against its real Jacobian."""

import numpy as np
import pytest
import torch
from samples import evaluate, sampled

from jetfold import _primitives as p
from jetfold._autodiff.forward import push
from jetfold._graph import ancestors, leaf
from jetfold._sparsity import rules
from jetfold._sparsity.analysis import find_pattern

SAMPLES = {name: own for name, own in sampled().items() if own[0][0].op.differentiable}
SUPERSETS = {"max_pool", "scatter_reduce", "convolution_input"}
"""Their rules hold every entry that may win, or every weight."""


def has_derivative(ys, x):
    tangents = [t for t in push(ys, {x: leaf(x.type)}) if t is not None]
    return all(node.op.name != "refused" for node in ancestors(tangents))


def patterns(node, tensors):
    """The pattern that the rule gives, and the entries that forward mode finds not to be zero."""
    args = [leaf(x.type) for x in node.args]
    values = dict(zip(args, tensors, strict=True))
    result = node.op(*args, **node.params)
    ys = [y for y in (result.unpack() if result.parts else [result]) if y.inexact]
    xs = [x for x in args if x.inexact and has_derivative(ys, x)]
    if not ys or not xs or not sum(x.size for x in xs):
        return None
    matrix = find_pattern(ys, xs, values, 1 << 30).matrix
    proved = np.zeros((matrix.length, matrix.bound), bool)
    proved[matrix.owners, matrix.members] = True
    columns = []
    for x in xs:
        seed = leaf(x.type)
        tangents = [p.or_zeros(t, y.type) for t, y in zip(push(ys, {x: seed}), ys, strict=True)]
        for unit in torch.eye(x.size, dtype=x.dtype) * (1 + 2j if x.dtype.is_complex else 1):
            found = evaluate(tangents, {**values, seed: unit.view(x.shape)})
            columns.append(torch.cat([found[t].flatten().nan_to_num(0) != 0 for t in tangents]))
    return proved, torch.stack(columns, 1).numpy()


def pairs(name):
    small = sorted(SAMPLES[name], key=lambda sample: -min(sample[0].size, 24))
    return [pair for sample in small[:4] if (pair := patterns(*sample)) is not None]


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_the_pattern_holds_the_jacobian(name):
    op = SAMPLES[name][0][0].op
    is_exact = op in rules.RULES and not op.elementwise and name not in SUPERSETS | {"contract"}
    for proved, real in pairs(name):
        assert not (real & ~proved).any()
        assert not is_exact or np.array_equal(real, proved)


def test_every_rule_has_a_sample():
    assert {op.name for op in rules.RULES} <= {
        name for name in SAMPLES if SAMPLES[name][0][0].op in rules.RULES and pairs(name)
    }


@pytest.mark.parametrize("name", ["cumsum", "softmax", "fold"])
def test_a_false_rule_is_caught(name, monkeypatch):
    op = SAMPLES[name][0][0].op
    monkeypatch.setitem(rules.RULES, op, rules.RULES[p.SLICE] if name == "fold" else keeps_all)
    with pytest.raises((AssertionError, IndexError)):
        test_the_pattern_holds_the_jacobian(name)


def keeps_all(node, given, context):
    return given[0]
