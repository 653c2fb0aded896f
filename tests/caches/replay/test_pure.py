"""Safety is not bought with speed: ordinary pure code is recorded a few times, then replayed."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import math
import types
import typing

import einops
import numpy as np
import pytest
import torch
from einops.layers.torch import Rearrange
from programs import script
from replaying import recordings
from torch import distributions as d
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jetfold
from jetfold import grad, jit, vmap

pytestmark = pytest.mark.usefixtures("compiled")


def assert_replayed(f, most=3, same=assert_close):
    g = jit(f)
    with recordings() as messages:
        for k in range(most + 2):
            x = torch.rand(4, 6) + 0.1
            torch.manual_seed(k)
            found = g(x), torch.rand(())
            torch.manual_seed(k)
            same(found, (f(x), torch.rand(())))
    assert 0 < len(messages) <= most, messages[-1]


def _as_images(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *layers)


def _attention():
    layer = nn.MultiheadAttention(6, 2)
    return lambda x: layer(x, x, x)[0]


def _transformer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    encoder, mask = (
        nn.TransformerEncoder(layer, 2),
        nn.Transformer.generate_square_subsequent_mask(4),
    )
    return lambda x: encoder(x[None], mask)


def _stateless():
    net = nn.Linear(6, 2)
    weights = {name: torch.randn_like(x) for name, x in net.named_parameters()}
    return lambda x: jetfold.functional_call(net, weights, (x,))


def _decay():
    net = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 2))
    return lambda x: net(x).sum() + sum(p.square().sum() for p in net.parameters())


def _hooked():
    net = nn.Linear(6, 2)
    net.register_forward_hook(lambda module, inputs, y: y * 2)
    return net


MODELS = {
    "dropout": lambda: nn.Sequential(nn.Linear(6, 3), nn.Dropout(), nn.GELU(), nn.LayerNorm(3)),
    "convolution": lambda: _as_images(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.MaxPool2d(1)),
    "resampling": lambda: _as_images(nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(2)),
    "LSTM": lambda: nn.LSTM(6, 3, 2),
    "GRU": lambda: nn.GRUCell(6, 3),
    "attention": _attention,
    "transformer": _transformer,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    "a lazy layer": lambda: nn.LazyLinear(2).eval(),
    "functional_call": _stateless,
    "weight decay": _decay,
    "a hook": _hooked,
    "TorchScript": lambda: script(nn.Sequential(nn.Linear(6, 2), nn.LayerNorm(2))),
    "an einops layer": lambda: Rearrange("a (b c) -> b a c", b=2),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_are_replayed(name):
    model = MODELS[name]()
    model(torch.ones(4, 6))
    assert_replayed(model)


class Mode(enum.Enum):
    FAST = 2


class Base(abc.ABC):
    @abc.abstractmethod
    def __call__(self, x): ...


@dataclasses.dataclass(frozen=True)
class Scale(Base, typing.Generic[typing.AnyStr]):
    factor: float

    def __call__(self, x):
        return self.factor * x if isinstance(self, Base) else x


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


LOG, DOUBLE = logging.getLogger("a library"), functools.lru_cache(lambda n: 2 * n)
GRID, NODES = functools.cache(lambda n: torch.linspace(0, 1, n)), np.linspace(0, 1, 6, dtype="f")
SCALE, MATRIX = Scale(2.0), torch.eye(4).to_sparse_csr()
SWITCH = types.SimpleNamespace(on=False)


def _harmless(x):
    import math as maths

    LOG.debug("shape %s", x.shape)
    if SWITCH.on:
        print("slow")
    with torch.autograd.profiler.record_function("layer"):
        return x * DOUBLE(3) * maths.pi


@contextlib.contextmanager
def _switched():
    SWITCH.on = True
    yield
    SWITCH.on = False


def _restores(x):
    with _switched():
        return x * SWITCH.on


def _with_modes(x):
    with torch.no_grad(), torch.autocast("cpu"):
        y = x @ x.T
    with torch.enable_grad():
        return y.float() + 1


def _with_hook(x):
    y = x.requires_grad_() * 2
    scale = y.detach()
    y.register_hook(lambda gradient: gradient * scale)
    return torch.autograd.grad((y * y).sum(), x)[0]


FUNCTIONS = {
    "logging, a cache and a range": _harmless,
    "a cached tensor": lambda x: x * GRID(6),
    "a write that is undone": _restores,
    "modes": _with_modes,
    "a tensor's hook": _with_hook,
    "classes": lambda x: SCALE(x) * Scale(3.0)(x) * Mode.FAST.value * math.sqrt(2),
    "NumPy": lambda x: (
        x * torch.from_numpy(NODES) * torch.tensor(np.sqrt(NODES)) * np.prod(x.shape)
    ),
    "new arrays": lambda x: x * torch.as_tensor(np.linspace(0, 1, 6)) * np.mean([1, 2]),
    "einops": lambda x: einops.reduce(einops.rearrange(x, "a b -> b a"), "b a -> b", "sum"),
    "einsum": lambda x: torch.einsum("ab,cb,cd->ad", x, x, x) + einops.einsum(x, "a b -> b"),
    "functional": lambda x: functional.pad(functional.normalize(x), (1, 1)).norm(dim=1),
    "a loss": lambda x: functional.cross_entropy(x, x.argmax(1)) + functional.mse_loss(x, -x),
    "a custom rule": lambda x: vmap(grad(lambda y: Square.apply(y).sum()))(x),
    "torch.func": lambda x: torch.func.vmap(torch.func.jacrev(torch.sin))(x),
    "a checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "linear algebra": lambda x: torch.linalg.solve(
        torch.linalg.cholesky(x @ x.T + torch.eye(4)), x
    ),
    "a computed index": lambda x: x[x[:, 0].argmax()],
    "bincount": lambda x: torch.bincount((x.flatten() * 4).long(), minlength=6),
    "a sparse matrix": lambda x: MATRIX @ x,
    "conversions": lambda x: x.to(x.device).to(torch.float64).type_as(x).cpu() * torch.finfo().eps,
    "Normal": lambda x: d.Independent(d.Normal(x, x), 1).log_prob(d.Normal(x, x).rsample()),
    "MultivariateNormal": lambda x: d.MultivariateNormal(x, torch.diag_embed(x)).log_prob(2 * x),
    "Categorical": lambda x: d.Categorical(logits=x).sample(),
    "Bernoulli": lambda x: d.Bernoulli(x / 2).log_prob(d.Bernoulli(x / 2).sample()),
    "Gamma": lambda x: d.Gamma(x + 1, x).rsample() + d.Beta(x + 1, x + 1).rsample(),
    "a divergence": lambda x: d.kl_divergence(d.Normal(x, x), d.Normal(0.0, 1.0)),
    "LogNormal": lambda x: d.LogNormal(x, x).log_prob(x) + d.Geometric(x / 2).mean,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_replayed(name):
    assert_replayed(FUNCTIONS[name])


@dataclasses.dataclass(slots=True)
class Losses:
    total: torch.Tensor
    terms: dict


Pair = collections.namedtuple("Pair", "first second")


def test_results_of_any_make_are_rebuilt():
    def f(x):
        terms = collections.OrderedDict(pair=Pair(x + 1, [x + 2, "text"]), most=x.max(0))
        return Losses(x.sum(), terms)

    def same(found, expected):
        (found, _), (expected, _) = found, expected
        assert found.terms["pair"].second.pop() == expected.terms["pair"].second.pop()
        assert_close(dataclasses.astuple(found)[0], expected.total)
        assert_close(found.terms, expected.terms)
        assert_close(found.terms["most"].indices, expected.terms["most"].indices)

    assert_replayed(f, 1, same)


def test_tensors_that_are_stored_for_logging_are_the_latest():
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("latest", torch.zeros(()))

        def forward(self, x):
            self.latest, self.terms = x.sum(), {"mean": x.mean()}
            return vmap(self.row)(x)

        def row(self, x):
            self.sample = x * 2
            return self.sample

    model = Logged()
    f = jit(model)
    with recordings() as messages:
        for k in range(6):
            f(torch.full((2, 2), float(k)))
            assert (model.latest, model.terms["mean"]) == (4 * k, k)
    assert len(messages) <= 2, messages[-1]


def test_an_unrelated_getattr_does_not_guard_the_step_counter():
    class Trainer:
        step, activation = 0, "square"

        def loss(self, x):
            return getattr(torch, self.activation)(x).mean()

    trainer = Trainer()
    loss = jit(trainer.loss)
    with recordings() as messages:
        for trainer.step in range(6):
            assert loss(torch.full((2,), 3.0)) == 9
    assert len(messages) == 1


def test_another_object_of_the_same_make_is_replayed():
    f = jit(lambda model, batch, activation: activation(model(batch.x)))
    with recordings() as messages:
        for _ in range(4):
            model, batch = nn.Linear(2, 2), types.SimpleNamespace(x=torch.randn(2))
            assert_close(f(model, batch, lambda y: y.sin()), model(batch.x).sin())
    assert len(messages) == 1


def test_a_cache_by_id_ties_a_replay_to_that_object_alone():
    first, second, state = [], [], types.SimpleNamespace()
    factors = {id(first): 2, id(second): 3}

    def f(x):
        key = state.key
        return x * factors[id(key)]

    state.key = first
    assert_replayed(f)
    g = jit(f)
    assert [g(torch.ones(())) for state.key in (first, first, second, first)] == [2, 2, 3, 2]
