"""What `jit` notices, and how often it records. Compiled code has its tests in `backends`."""

import threading
import types

import pytest
import torch
from oracles import randn
from programs import mlp
from replaying import Counted
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jit, vmap

SCALE = 2.0


pytestmark = pytest.mark.usefixtures("compiled")


def laplacian_loss(net):
    return lambda x: vmap(hessian(net))(x).diagonal(0, -2, -1).sum(-1).square().mean()


def test_parameters_are_read_afresh_without_tracing_again():
    net, x = mlp([2, 5, 5, 1]), randn(4, 2)
    loss, optimiser = Counted(laplacian_loss(net)), torch.optim.SGD(net.parameters(), 0.5)
    for _ in range(3):
        optimiser.zero_grad()
        loss(x).backward()
        optimiser.step()
    net[0].weight = nn.Parameter(randn(5, 2))
    net[2].weight.data = randn(5, 5)
    loss(x).backward()
    assert_close(net[0].weight.grad, torch.autograd.grad(loss.f(x), net[0].weight)[0])
    net.load_state_dict(mlp([2, 5, 5, 1]).state_dict(), assign=True)
    loss(randn(4, 2))
    assert loss.traces == 1


def _transpose_storage(net):
    net[2].weight = nn.Parameter(randn(5, 5).t())


CHANGES = {
    "a layer": lambda net: net.__setitem__(1, nn.SiLU()),
    "a new layer": lambda net: net.append(nn.Sigmoid()),
    "requires_grad": lambda net: net.requires_grad_(False),
    "a removed bias": lambda net: setattr(net[0], "bias", None),
    "strides": _transpose_storage,
    "an attribute": lambda net: setattr(net[1], "beta", 3.0),
    "a hook": lambda net: net[0].register_forward_hook(lambda _, __, y: 2 * y),
    "tied weights": lambda net: setattr(net[2], "bias", net[0].bias),
    "a parametrisation": lambda net: nn.utils.parametrizations.weight_norm(net[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_noticed(change):
    net, x = mlp([2, 5, 5, 1], nn.Softplus), randn(4, 2)
    loss = Counted(laplacian_loss(net))
    loss(x)
    CHANGES[change](net)
    result = loss(x)
    if result.requires_grad:
        found = [
            torch.autograd.grad(y, list(net.parameters()), materialize_grads=True)
            for y in (result, loss.f(x))
        ]
        assert_close(*found)


def test_shapes_strides_dtypes_and_modes_each_have_a_trace():
    net = mlp([2, 5, 1], dtype=torch.float32)
    f = Counted(lambda x: vmap(jetfold.jacrev(net))(x.float()))
    for _ in range(2):
        for x in (torch.randn(4, 2), torch.randn(3, 2), torch.randn(2, 4).t(), randn(4, 2)):
            f(x)
        f(torch.randn(4, 2, requires_grad=True))
        with torch.no_grad():
            f(torch.randn(4, 2))
        with torch.autocast("cpu"):
            f(torch.randn(4, 2))
    assert f.traces == 7


def test_batch_norm_follows_train_and_eval_and_updates_its_buffers():
    nets = [nn.BatchNorm1d(3).double() for _ in range(2)]
    plain, jitted = (
        grad(lambda x: nets[0](x).sin().sum()),
        jit(grad(lambda x: nets[1](x).sin().sum())),
    )
    for training in (True, True, False, True, False):
        x = randn(5, 3)
        for net in nets:
            net.train(training)
        assert_close(jitted(x), plain(x))
        assert_close(nets[1].state_dict(), nets[0].state_dict())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self._shift, self.activation = 1.0, torch.sin

    def forward(self, x):
        return self.activation(x) * SCALE + self._shift


def test_what_a_modules_forward_reads_is_noticed(monkeypatch):
    module, x = Scaled(), randn(3)
    f = Counted(module)
    f(x)
    module._shift = 5.0
    f(x)
    module.activation = torch.cos
    f(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    f(x)
    assert f.traces == 4


class Trainer:
    power = 2

    def __init__(self):
        self.net, self.points, self.step = mlp([2, 3, 1]), randn(4, 2), 0
        self.settings, self.terms = types.SimpleNamespace(weight=1.0, epoch=0), [1.0]
        self.optimiser = torch.optim.Adam(self.net.parameters())

    @property
    def weight(self):
        return self.settings.weight * sum(self.terms)

    def loss(self):
        return self.weight * (self.net(self.points) ** self.power).mean()


def test_an_object_is_guarded_by_the_attributes_that_are_named(monkeypatch):
    trainer = Trainer()
    loss = Counted(trainer.loss)
    for _ in range(3):
        loss().backward()
        trainer.optimiser.step()
        trainer.step += 1
        trainer.settings.epoch += 1
        trainer.points = randn(4, 2)
    assert loss.traces == 1
    trainer.settings.weight = 0.5
    loss()
    trainer.terms.append(2.0)
    loss()
    monkeypatch.setattr(Trainer, "power", 4)
    loss()
    trainer.power = 3
    loss()
    assert loss.traces == 5


def test_an_annealed_float_is_not_compiled_at_each_step(compiled):
    f, x = Counted(lambda x, weight: grad(lambda y: (weight * y.sin()).sum())(x)), randn(3)
    for step in range(20):
        f(x, weight=0.9**step)
    assert len(compiled) <= 3


def test_a_closed_over_tensor_that_is_rebound_is_read_again():
    points = randn(3)
    f = Counted(lambda: points.sin())
    f()
    points = randn(3)
    f()
    assert f.traces == 1


def test_state_that_the_function_rebinds_moves_on():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = 0.5 * self.mean + 0.5 * x
            return self.mean * 2

    step = jit(Average())
    assert [step(torch.ones(2))[0].item() for _ in range(3)] == [1.0, 1.5, 1.75]


def test_random_numbers_follow_the_eager_stream():
    drop = nn.Dropout(0.5)
    f = lambda x: drop(x) * torch.randn_like(x) + torch.rand(8, dtype=x.dtype)
    x, results = randn(8), []
    for function in (f, jit(f)):
        torch.manual_seed(1)
        results.append([function(x) for _ in range(3)])
    assert_close(*results)
    assert not torch.equal(*results[1][:2])


def test_a_branch_on_a_value_is_taken_afresh_and_compiled_once_for_each_side(compiled):
    f = Counted(lambda x: x.sin() if x.sum() > 0 else -x)
    for sign in (1, -1, 1, -1):
        f(sign * torch.ones(3))
    assert (f.traces, len(compiled)) == (4, 2)


def test_distributions_check_their_arguments_on_every_call():
    f = jit(grad(lambda scale: Normal(0.0, scale).log_prob(torch.tensor(1.0))))
    assert_close(f(torch.tensor(2.0)), torch.tensor(1 / 8 - 1 / 2))
    with pytest.raises(ValueError, match=r"constraint.*test_jit.py"):
        f(torch.tensor(-1.0))


@pytest.mark.parametrize("marked_inside", [False, True])
def test_autograd_grad_loops_run_under_it(marked_inside):
    net = mlp([2, 6, 6, 1])

    def loss(x):
        x = x.detach().requires_grad_() if marked_inside else x
        u = net(x)
        (first,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
        return (first[:, 1] + u[:, 0] * first[:, 0] - 0.1 * second[:, 0]).square().mean()

    jitted, weights = jit(loss), [layer.weight for layer in net[::2]]
    for _ in range(2):
        x = randn(5, 2).requires_grad_(not marked_inside)
        assert_close(*((y, torch.autograd.grad(y, weights)) for y in (jitted(x), loss(x))))


def test_a_mutated_argument_is_written_on_every_call():
    f, x = jit(lambda x: x.mul_(2).sum()), torch.ones(2)
    assert [f(x).item() for _ in range(3)] == [4, 8, 16]


def test_results_of_separate_calls_share_no_memory():
    f = jit(lambda x: (torch.ones(3), x))
    for result in f(torch.zeros(3)):
        result.add_(1)
    assert_close(f(torch.zeros(3)), (torch.ones(3), torch.zeros(3)))


def test_it_nests_inside_a_transform():
    x = randn(3)
    assert_close(grad(jit(lambda x: x.sin().sum()))(x), x.cos())


def test_threads_share_one_wrapper():
    f, results = jit(grad(lambda x: (x**3).sum())), {}
    work = lambda i: results.__setitem__(i, [f(torch.full((2,), float(i))) for _ in range(20)])
    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {i: torch.stack(r).unique().item() for i, r in results.items()} == {
        i: 3 * i * i for i in range(4)
    }
