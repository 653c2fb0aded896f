"""Every class of `torch.distributions`, and the derivatives of reparameterised draws."""

import contextlib
import inspect

import pytest
import torch
from oracles import central_jacobian, randn
from torch import distributions as d
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import jetfold

pytestmark = [
    pytest.mark.filterwarnings("error::jetfold.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Singular sample"),
]


def definite(a, b):
    return torch.outer(a, a) + torch.diag(b)


# Each takes two real numbers and two positive ones.
MAKERS = {
    d.Bernoulli: lambda a, b: (None, a),
    d.Binomial: lambda a, b: (5, None, a),
    d.Categorical: lambda a, b: (b,),
    d.ContinuousBernoulli: lambda a, b: (a.sigmoid(),),
    d.GeneralizedPareto: lambda a, b: (0.0, b, a.sigmoid()),
    d.Geometric: lambda a, b: (a.sigmoid(),),
    d.Independent: lambda a, b: (d.Normal(a, b), 1),
    d.LKJCholesky: lambda a, b: (3, b[0]),
    d.LowRankMultivariateNormal: lambda a, b: (a, a[:, None], b),
    d.MixtureSameFamily: lambda a, b: (d.Categorical(b), d.Normal(a, b)),
    d.Multinomial: lambda a, b: (4, b),
    d.MultivariateNormal: lambda a, b: (a, definite(a, b)),
    d.NegativeBinomial: lambda a, b: (b, None, a),
    d.Pareto: lambda a, b: (1.0, b),
    d.RelaxedBernoulli: lambda a, b: (b[0], None, a),
    d.RelaxedOneHotCategorical: lambda a, b: (b[0], None, a),
    d.StudentT: lambda a, b: (b, a, b),
    d.TransformedDistribution: lambda a, b: (d.Normal(a, b), [d.TanhTransform()]),
    d.Uniform: lambda a, b: (a - 9, b + 9),
    d.Wishart: lambda a, b: (b[0] + 3, definite(a, b)),
    **dict.fromkeys(
        (d.Cauchy, d.Gumbel, d.Laplace, d.LogNormal, d.LogisticNormal, d.Normal, d.VonMises),
        lambda a, b: (a, b),
    ),
    **dict.fromkeys(
        (d.Beta, d.FisherSnedecor, d.Gamma, d.InverseGamma, d.Kumaraswamy, d.Weibull),
        lambda a, b: (a.exp() + 1, b),
    ),
    **dict.fromkeys(
        (d.Chi2, d.Dirichlet, d.Exponential, d.HalfCauchy, d.HalfNormal, d.Poisson),
        lambda a, b: (b,),
    ),
    **dict.fromkeys((d.OneHotCategorical, d.OneHotCategoricalStraightThrough), lambda a, b: (b,)),
}


def test_no_class_is_left_out():
    classes = {x for x in vars(d).values() if inspect.isclass(x) and issubclass(x, d.Distribution)}
    assert classes - set(MAKERS) == {d.Distribution, d.ExponentialFamily}


def seeded(f, *args):
    torch.manual_seed(1)
    return f(*args)


@pytest.fixture
def float64():
    """Some classes make their constants in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kind", MAKERS, ids=lambda kind: kind.__name__)
def test_distribution(kind):
    make = lambda t: kind(*MAKERS[kind](t[:2], t[2:].exp() + 1))
    points = randn(4) / 2 + randn(3, 4) / 50
    value, other = make(points[0]).sample(), make(randn(4) / 4)

    def density(t):
        total = make(t).log_prob(value).sum()
        with contextlib.suppress(NotImplementedError):
            other.entropy()
            total = total + make(t).entropy().sum()
        return total

    def divergence(t):
        return d.kl_divergence(make(t), other).sum()

    expected = torch.stack([jacobian(density, t) for t in points])
    assert_close(jetfold.vmap(jetfold.grad(density))(points), expected)
    assert_close(jetfold.hessian(density)(points[0]), hessian(density, points[0]))
    if kind in (d.Beta, d.Categorical, d.Gamma, d.MultivariateNormal, d.Normal, d.Wishart):
        expected = torch.stack([jacobian(divergence, t) for t in points])
        assert_close(jetfold.vmap(jetfold.grad(divergence))(points), expected)
    if other.has_rsample:
        draw = lambda t: make(t).rsample().sin().sum()
        expected = seeded(jacobian, draw, points[0])
        assert_close(seeded(jetfold.grad(draw), points[0]), expected)
        assert_close(seeded(jetfold.jacfwd(draw, randomness="same"), points[0]), expected)


@pytest.mark.parametrize("fault", [[[1.0, 0.5], [0.0, 1.0]], [[1.0, 2.0], [2.0, 1.0]]])
def test_a_mapped_covariance_is_still_checked(fault):
    entropy = jetfold.vmap(lambda c: d.MultivariateNormal(torch.zeros(2), c).entropy())
    with pytest.raises(ValueError, match=r"constraint|check"):
        entropy(torch.stack([torch.eye(2), torch.tensor(fault)]))


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.6), (1.0, 4.0), (20.0, 7.0)])
def test_first_two_derivatives_of_a_beta_draw(a, b):
    """At a constant quantile. PyTorch's first derivative is good to a few digits."""
    special = pytest.importorskip("scipy.special")
    point = torch.tensor([a, b], dtype=torch.float64)
    draw = lambda t: d.Beta(t[0], t[1]).rsample()
    level = special.betainc(a, b, float(seeded(draw, point)))
    quantile = lambda t: torch.tensor(special.betaincinv(*t.tolist(), level))
    slope = lambda t: central_jacobian(quantile, t, 1e-4)
    assert_close(seeded(jetfold.grad(draw), point), slope(point), rtol=2e-3, atol=1e-6)
    curvature = seeded(jetfold.jacrev(jetfold.grad(draw)), point)
    assert_close(curvature, central_jacobian(slope, point, 1e-4), rtol=1e-2, atol=1e-6)


def test_a_covariance_is_checked_on_every_call_of_a_traced_program():
    entropy = lambda c: d.MultivariateNormal(torch.zeros(2), c).entropy()
    module = jetfold.make_fx(entropy)(torch.eye(2))
    assert_close(module(2 * torch.eye(2)), entropy(2 * torch.eye(2)))
    with pytest.raises(RuntimeError, match=r"constraint|check|definite"):
        module(-torch.eye(2))
