import copy

import pytest
import torch
import torch.nn.functional as F
from oracles import check_operation, randn
from torch import nn
from torch.testing import assert_close

import jetfold

MEAN, VARIANCE = torch.tensor([0.1, -1, 2]).double(), torch.tensor([0.5, 1, 2]).double()
CASES = {
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (3, 2, 2, 3), (2,), (2,)),
    "batch, plain": (lambda x: F.batch_norm(x, None, None, training=True), (5, 3)),
    "batch, weights only": (
        lambda w, b: F.batch_norm(torch.stack([MEAN, VARIANCE]), None, None, w, b, True),
        *((3,), (3,)),
    ),
    "batch, evaluating": (
        lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b),
        (2, 3, 2),
        (3,),
        (3,),
    ),
    "batch statistics": (
        lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 0.1),
        (4, 3),
    ),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (2, 3, 5), (3,), (3,)),
    "instance, evaluating": (
        lambda x: F.instance_norm(x, MEAN, VARIANCE, None, None, False),
        (2, 3, 4),
    ),
    "layer": (lambda x, w, b: F.layer_norm(x, (2, 3), w, b), (2, 2, 2, 3), (2, 3), (2, 3)),
    "layer statistics": (lambda x: torch.native_layer_norm(x, (4,), None, None, 0.1), (3, 4)),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 6, 2, 2), (6,), (6,)),
    "group, no space": (lambda x: F.group_norm(x, 2), (3, 8)),
    "group statistics": (
        lambda x: torch.native_group_norm(x, None, None, 2, 4, 3, 2, 0.1),
        (2, 4, 3),
    ),
    "rms": (lambda x, w: F.rms_norm(x, (4,), w), (3, 4), (4,)),
    "weight": (lambda v, g: torch._weight_norm(v, g, 0), (3, 2, 2), (3, 1, 1)),
    "weight, last axis": (lambda v, g: torch._weight_norm(v, g, 1), (3, 2), (1, 2)),
    "weight, middle axis": (lambda v, g: torch._weight_norm(v, g, 1), (3, 2, 2), (1, 2, 1)),
    "weight, whole": (lambda v, g: torch._weight_norm(v, g, -1), (3, 2), ()),
}


@pytest.mark.parametrize("name", CASES)
def test_every_order(name):
    f, *shapes = CASES[name]

    def curved(*xs):
        result = f(*xs)
        return [y.sin() for y in (result if isinstance(result, tuple) else [result])]

    check_operation(curved, *(randn(*shape) for shape in shapes), tolerance=1e-4)


def test_a_zero_scale_keeps_its_derivatives():
    f = lambda x, w: (F.batch_norm(x, None, None, w, None, True) + 1).sin()
    check_operation(f, randn(5, 2), torch.zeros(2).double())


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_change_once_for_each_call(layer, momentum):
    ours = layer(3, momentum=momentum, affine=True, track_running_stats=True).double()
    theirs = copy.deepcopy(ours)
    for _ in range(2):
        x = randn(2, 3, 4)
        jetfold.hessian(lambda x: ours(x).sin().sum())(x)
        theirs(x)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert not ours.running_mean.requires_grad


def test_an_ensemble_updates_each_members_statistics():
    members = [nn.BatchNorm1d(3).double() for _ in range(4)]
    state, x = jetfold.stack_module_state(members), randn(4, 5, 3)
    y = jetfold.vmap(lambda state, x: jetfold.functional_call(members[0], state, x))(state, x)
    assert_close(y, torch.stack([member(each) for member, each in zip(members, x, strict=True)]))
    assert_close(state[1]["running_var"], torch.stack([member.running_var for member in members]))


def test_samples_cannot_share_running_statistics():
    with pytest.raises(RuntimeError, match="vmap"):
        jetfold.vmap(nn.BatchNorm1d(3))(torch.randn(2, 4, 3))


@pytest.mark.parametrize(
    ("f", "shape", "offset", "tolerance"),
    [
        (lambda x: F.group_norm(x, 2), (2, 4, 8, 8), 1000, 1e-3),
        (lambda x: F.batch_norm(x, None, None, training=True), (400_000, 2), 1, 5e-6),
    ],
)
def test_float32_statistics_are_accurate(f, shape, offset, tolerance):
    x = torch.randn(shape) + offset
    assert_close(jetfold.vjp(f, x)[0].double(), f(x.double()), atol=tolerance, rtol=0)
