"""Every primitive's axis rule, held against its kernel and against the zeros of its Jacobian."""

import gc

import pytest
import torch
from samples import evaluate, sampled
from torch.testing import assert_close

from jetfold import _lowerings
from jetfold import _primitives as p
from jetfold._graph import Kept, Primitive, Summed, axes_with, axis_rules, leaf

KEEP_NO_AXIS = {
    # They have no arguments.
    *("leaf", "scalar", "size", "iota", "basis", "table", "indices", "factory"),
    *("nearest_places", "interpolation_weights"),
    # Their Python is unseen, draws for all samples from one seed, or only raises.
    *("opaque", "custom", "seeded_draw", "refused"),
    # The statistics of a batch have fewer axes than its result.
    *("batch_norm", "batch_norm_backward"),
    # They run only outside `vmap`.
    *("recurrent_layer", "recurrent_layer_backward"),
    # They stand for a transform, a loop or a kernel, and not for a function of their arguments.
    *("part", "element", "mapped", "push", "pull", "jacobian", "loop", "affine"),
    *("derivative", "along", "operators"),
    *("call", "scan", "repeat", "until", "impure_scan", "impure_repeat", "impure_until"),
    *("row_derivative", "enclosed"),
}


def primitives():
    _lowerings.load()
    found = [x for x in gc.get_objects() if type(x) is Primitive]
    return {
        op.name: op
        for op in found
        if op.name not in KEEP_NO_AXIS and not op.name.startswith("test_")
    }


PRIMITIVES = primitives()


def applied(node, tensors):
    """The parts of a node's operation on tensors, whose kept axes may have any length."""
    leaves = [
        leaf(x.type.with_shape(tuple(t.shape))) for x, t in zip(node.args, tensors, strict=True)
    ]
    shape = list(node.shape)
    for fates, tensor in zip(node.op.axes(node), tensors, strict=True):
        for fate, size in zip(fates, tensor.shape, strict=True):
            if isinstance(fate, Kept):
                shape[fate.axis] = size
    result = p.on_slices(node, leaves, tuple(shape))
    parts = result.unpack() if result.parts else [result]
    values = evaluate(parts, dict(zip(leaves, tensors, strict=True)))
    return [values[part] for part in parts]


def check(node, tensors):
    """Gives the number of fates that were long enough to be put to the test."""
    whole, checked = applied(node, tensors), 0
    fates = [fate for own in node.op.axes(node) for fate in own if isinstance(fate, Kept | Summed)]
    for fate in dict.fromkeys(fates):
        pairs = list(zip(tensors, axes_with(node, fate), strict=True))
        (length,) = {x.shape[axis] for x, axis in pairs if axis is not None}
        if length < 2:
            continue
        pieces = [
            applied(node, [x if axis is None else x.narrow(axis, *window) for x, axis in pairs])
            for window in ((0, 1), (1, length - 1))
        ]
        for part, *halves in zip(whole, *pieces, strict=True):
            joined = torch.cat(halves, fate.axis) if isinstance(fate, Kept) else sum(halves)
            assert_close(joined, part, equal_nan=True, check_dtype=False)
        if isinstance(fate, Kept):
            check_zeros(node, pairs, fate.axis, whole)
        checked += 1
    return checked


def check_zeros(node, pairs, result_axis, whole):
    """A step in the first slice of any argument leaves the result's other slices as they were."""
    for i, (x, axis) in enumerate(pairs):
        if axis is not None and (x.is_floating_point() or x.is_complex()):
            tensors = [tensor for tensor, _ in pairs]
            tensors[i] = x.clone(memory_format=torch.contiguous_format)
            tensors[i].select(axis, 0).mul_(1 - 1e-3 * torch.rand(x.select(axis, 0).shape))
            for old, new in zip(whole, applied(node, tensors), strict=True):
                rest = lambda y: y.narrow(result_axis, 1, y.shape[result_axis] - 1)
                assert_close(rest(new), rest(old), equal_nan=True)


def samples_of(name):
    """A GPU's attention takes the CPU's samples, less the results that its backward pass keeps.

    The forms that only Inductor is given take those of the primitives that they stand for.
    """
    if name == "stored" or name.startswith("unchecked_"):
        usual = sampled()["neg" if name == "stored" else name.removeprefix("unchecked_")]
        return [(PRIMITIVES[name](*x.args, **x.params), tensors) for x, tensors in usual]
    own = name.removeprefix("chosen_")
    if own == name:
        return sampled().get(name, ())
    given = lambda xs: [xs[0], *xs[3:]] if own.endswith("backward") else xs
    return [(PRIMITIVES[name](*given(x.args), **x.params), given(ts)) for x, ts in sampled()[own]]


@pytest.mark.parametrize("name", sorted(PRIMITIVES))
def test_the_rule_is_true(name):
    assert PRIMITIVES[name].axes is not axis_rules.mixing, "it needs an axis rule"
    checked = sum(check(node, tensors) for node, tensors in samples_of(name))
    assert checked, "it needs a sample in which it keeps an axis"


@pytest.mark.parametrize("name", ["softmax", "cumsum", "triangle", "flip", "layer_norm"])
def test_a_false_rule_is_caught(name, monkeypatch):
    samples = sampled()[name]
    monkeypatch.setattr(PRIMITIVES[name], "axes", axis_rules.broadcasting)
    with pytest.raises(AssertionError, match="not close"):
        for node, tensors in samples:
            check(node, tensors)
