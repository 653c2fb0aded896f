"""Random draws take the same numbers from the generator as they do in `torch.func`."""

import pytest
import torch
import torch.nn.functional as functional
from oracles import randn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close
from tracing.eager import names

import jetfold


def assert_same_stream(program, *args):
    """The draw at the end shows that both left the generator in the same state."""
    outcomes = []
    for api in (jetfold, jetfold, torch.func):
        torch.manual_seed(1)
        outcomes.append((program(api)(*args), torch.rand(2)))
    assert_close(outcomes[:2], outcomes[2:] * 2)


DRAWS = {
    "randn": lambda x: torch.randn(5),
    "rand_like": torch.rand_like,
    "randint": lambda x: torch.randint(9, (5,)),
    "randperm": lambda x: torch.randperm(5),
    "in place": lambda x: x.clone().exponential_(),
    "bernoulli": lambda x: torch.bernoulli(torch.full((5,), 0.5)),
    "multinomial": lambda x: torch.multinomial(torch.ones(5), 5, True),
    "dropout": functional.dropout,
    "gumbel": functional.gumbel_softmax,
    "distribution": lambda x: Normal(0.0, 1.0).sample((5,)),
    "generator": lambda x: torch.randn(5, generator=torch.Generator(x.device).manual_seed(3)),
    "two": lambda x: torch.randn(5) * torch.rand(5),
}


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("draw", **names(DRAWS))
def test_the_stream_under_vmap(draw, randomness):
    f = lambda x: x.sum() + draw(x)
    assert_same_stream(lambda api: api.vmap(f, randomness=randomness), randn(7, 5))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_the_stream_with_chunks(randomness):
    f = lambda x: functional.dropout(x) + torch.randn(20)[:5] * torch.rand_like(x)
    assert_same_stream(lambda api: api.vmap(f, randomness=randomness, chunk_size=3), randn(7, 5))


def test_a_distribution_that_depends_on_an_earlier_chunked_draw():
    def f(x):
        coin = torch.rand(()).round()
        return coin, torch.bernoulli(coin + x)

    assert_close(*jetfold.vmap(f, randomness="different", chunk_size=3)(torch.zeros(50)))


@pytest.mark.parametrize("draw", **names(DRAWS))
def test_a_draw_under_vmap_raises_by_default(draw):
    with pytest.raises(RuntimeError, match="randomness"):
        jetfold.vmap(lambda x: x + draw(x))(randn(3, 5))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.bernoulli(x.sigmoid()),
        lambda x: torch.poisson(x.exp()),
        lambda x: torch.normal(x, 1.0),
        lambda x: Categorical(logits=x).sample(),
    ],
)
def test_distributions_that_differ_between_samples(draw):
    assert_same_stream(lambda api: api.vmap(draw, randomness="different"), randn(3, 5))


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_nested_modes(outer, inner):
    f = lambda x: x + torch.randn(())
    program = lambda api: api.vmap(api.vmap(f, randomness=inner), randomness=outer)
    assert_same_stream(program, randn(3, 4))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_the_modes_of_jacfwd(randomness):
    f = lambda x: functional.dropout(x) * torch.randn(4)
    assert_same_stream(lambda api: api.jacfwd(f, randomness=randomness), randn(4))


def test_reverse_mode_draws_once():
    assert_same_stream(lambda api: api.jacrev(functional.dropout), randn(8))
    value, pullback = jetfold.vjp(functional.dropout, torch.ones(8))
    assert_close([pullback(torch.ones(8))[0] for _ in range(2)], [value] * 2)


def test_reparameterised_samples_differ_and_have_gradients():
    f = jetfold.grad_and_value(lambda scale: Normal(0.0, scale).rsample())
    slopes, samples = jetfold.vmap(f, randomness="different")(torch.full((50,), 2.0))
    assert samples.unique().numel() == 50
    assert_close(slopes, samples / 2)


def test_a_seed_set_inside_a_chunked_function_holds_for_every_chunk():
    def f(x):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return x + torch.rand(2)

    mapped = jetfold.vmap(f, randomness="different", chunk_size=2)
    first = mapped(torch.zeros(5, 2))
    torch.rand(1)
    assert_close(mapped(torch.zeros(5, 2)), first)
