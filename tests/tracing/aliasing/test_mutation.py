"""Writes, through views and to tensors from outside."""

import copy
import random

import pytest
import torch
import torch.nn.functional as functional
from oracles import randn
from torch import nn
from torch.testing import assert_close
from tracing.eager import check, names

import jetfold

ALIASES = {
    "contiguous": lambda y: y.contiguous(),
    "copied contiguous": lambda y: y.t().contiguous(),
    "reshape": lambda y: y.reshape(-1),
    "copied reshape": lambda y: y.t().reshape(-1),
    "to": lambda y: y.to(y.dtype),
    "as_tensor": torch.as_tensor,
    "einsum": lambda y: torch.einsum("ij->ji", y)[0],
    "dropout": lambda y: functional.dropout(y, 0.5, False),
    "broadcast": lambda y: torch.broadcast_tensors(y, y)[0],
    "chain": lambda y: y.narrow(1, 1, 2).unflatten(1, (1, 2)).movedim(0, 2),
    "steps": lambda y: y.view(-1)[::5],
    "transpose": lambda y: y.T[1:3],
    "index": lambda y: y[-1],
    "tensor index": lambda y: y[torch.tensor(1)],
    "copied index": lambda y: y[[0, 2]],
    "flip": lambda y: y.flip(0),
    "data": lambda y: y.data,
    "detach": lambda y: y[0].detach(),
}


@pytest.mark.parametrize("alias", **names(ALIASES))
def test_a_write_reaches_the_base_exactly_when_it_does_in_pytorch(alias):
    def f(x):
        y = x * 1
        alias(y).mul_(2)
        return y * x

    check(f, second=False)


def swapped_rows(y, x):
    y[0], y[1] = y[1], y[0]


def masked(y, x):
    y[x > 0] = 0


def unseen_row(y, x):
    with torch.no_grad():
        y[0] = x[1].detach() * 3


def unseen_view(y, x):
    row = y[1]
    with torch.no_grad():
        row.mul_(1).add_(1)
    y[2] += row


def swapped_data(y, x):
    old = y.data
    y.data = torch.ones_like(y)
    y.data = old


WRITES = {
    **{f.__name__: f for f in (swapped_rows, masked, unseen_view, swapped_data)},
    "accumulate": lambda y, x: y.index_put_((torch.tensor([0, 0, 2]),), x * x, accumulate=True),
    "reshaping": lambda y, x: y.unsqueeze_(0).transpose_(1, 2).squeeze_()[0].add_(1).t_(),
    "fused": lambda y, x: y.addcmul_(x, x, value=2).lerp_(x, 0.3).tril_().cumsum_(1),
    "foreach": lambda y, x: torch._foreach_mul_([y[0], y[1]], 2.0),
    "fill": lambda y, x: y[0].fill_(x[1, 1]),
    "detach_": lambda y, x: y.detach_(),
}


@pytest.mark.parametrize("write", **names(WRITES))
def test_writes(write):
    def f(x):
        y = x * 2
        write(y, x)
        return y.flatten() * x.flatten()

    check(f)


def test_a_write_under_no_grad_keeps_the_reverse_derivatives_of_the_old_value():
    def f(x):
        y = x * 2
        unseen_row(y, x)
        return y * x

    check(f, second=False)


def test_writes_to_the_parts_of_a_complex_tensor():
    def f(x):
        z = torch.complex(x, x * x)
        z.real.mul_(2)
        z.conj()[0] *= 1j
        return (z * z).imag

    check(f)


def test_a_failed_write_raises_as_in_pytorch():
    weight = nn.Parameter(randn(3, 2))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        jetfold.vmap(lambda x: x * weight.mul_(2))(randn(4))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        jetfold.vmap(lambda w: w.mul_(2))(weight)
    with pytest.raises(RuntimeError, match="single memory location"):
        jetfold.grad(lambda x: (x * 1).expand(2, 3).add_(1).sum())(randn(3))
    with pytest.raises(RuntimeError, match="not mapped"):
        jetfold.vmap(lambda x: weight.data.add_(x))(randn(4))


def test_mapped_arguments_are_changed_in_place():
    def step(position, velocity):
        return position.add_(velocity).sum()

    state = randn(5, 2, 3)
    expected = state.clone()
    expected[:, 0] += expected[:, 1]
    jetfold.vmap(jetfold.vmap(step), in_dims=1)(state[:, 0], state[:, 1])
    assert_close(state, expected)


def test_changing_an_argument_that_another_one_overlaps_is_refused():
    x = randn(4, 3)
    with pytest.raises(jetfold.UnsupportedError, match="shares memory"):
        jetfold.vmap(lambda a, b: a.mul_(2) + b)(x, x)


def test_a_closed_over_tensor_is_read_at_the_time_of_each_use():
    scale, x = randn(3), randn(4, 3)
    first, before = scale[:1], scale.clone()
    result = jetfold.vmap(lambda t: torch.stack([t * scale, t * scale.mul_(2), t * first]))(x)
    assert_close(result, torch.stack([x * before, x * before * 2, x * before[0] * 2], 1))
    assert_close(scale, before * 2)


def test_data_that_is_swapped_out_and_back_is_restored():
    weight, other, x = nn.Parameter(randn(3)), randn(3), randn(4, 3)
    before = weight.detach().clone()

    def f(t):
        old, weight.data = weight.data, other
        y = t * weight
        weight.data = old
        return y + t * weight

    result = jetfold.vmap(f)(x)
    assert_close(result, x * (other + before))
    assert_close(weight, before)
    assert_close(torch.autograd.grad(result.sum(), weight)[0], 2 * x.sum(0))


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(3, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "lazy": lambda: nn.LazyLinear(2),
}


@pytest.mark.parametrize("make", **names(STATEFUL))
def test_a_module_changes_its_state_once_a_call(make):
    x, outcomes = randn(2, 3, 3), []
    for jacobian in (jetfold.jacrev, lambda f: lambda x: torch.autograd.functional.jacobian(f, x)):
        torch.manual_seed(1)
        module = make().double()
        outcomes.append(([jacobian(module)(x) for _ in range(2)], module.state_dict()))
    assert_close(*outcomes)


def test_an_ensemble_updates_its_stacked_buffers():
    models = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double() for _ in range(2)]
    state, x = jetfold.stack_module_state(models), randn(4, 3)
    skeleton = copy.deepcopy(models[0]).to("meta")
    result = jetfold.vmap(lambda state: jetfold.functional_call(skeleton, state, x))(state)
    assert_close(result, torch.stack([model(x) for model in models]))
    assert_close(state[1], jetfold.stack_module_state(models)[1])


def test_a_module_may_be_converted_or_loaded_inside_the_function():
    layer, state, x = nn.Linear(3, 2), nn.Linear(3, 2).state_dict(), randn(4, 3)
    before = copy.deepcopy(layer).double()

    def f(t):
        y = layer.double()(t)
        layer.load_state_dict(state)
        return y + layer(t)

    assert_close(jetfold.vmap(f)(x), before(x) + layer(x))
    assert_close(layer.weight, state["weight"].double())


def random_view(choices, x):
    for _ in range(choices.randint(1, 2)):
        if x.ndim:
            axis = choices.randrange(x.ndim)
            start = choices.randrange(x.shape[axis])
            window = slice(start, choices.randint(start + 1, x.shape[axis]), choices.randint(1, 2))
            x = x.movedim(axis, 0)[choices.choice([start, window])]
    return x


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_through_random_views(seed):
    def f(x):
        choices, buffers, total = random.Random(seed), [x * 2, x.cos()], 0
        for _ in range(20):
            target, source = (random_view(choices, choices.choice(buffers)) for _ in range(2))
            with torch.set_grad_enabled(choices.random() < 0.7):
                choices.choice([target.add_, target.fill_])(source.clone().sin().mean())
            total = total + target.clone().cos().sum()
        return total + buffers[0] * buffers[1]

    check(f, second=False)


def test_out_resizes_an_empty_tensor_from_outside():
    x, buffer = randn(3), randn(0)
    jetfold.functionalize(lambda x, out: torch.exp(x, out=out))(x, buffer)
    assert_close(buffer, x.exp())


def test_a_tangent_follows_a_primal_that_is_changed_in_place():
    state, tangent = torch.ones(()), torch.ones(())
    slopes = [jetfold.jvp(lambda x: x.mul_(2), (state,), (tangent,))[1].item() for _ in range(3)]
    assert slopes == [2, 4, 8]
