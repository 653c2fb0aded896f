"""Two Bayesian regressions, written with `torch.distributions` as a sampler would call them."""

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Exponential, Gamma, Normal, StudentT

from jetfold._bench.models.model import Model

POINTS, FEATURES = 10, 11


def ppl_simple_reg() -> Model:
    x, y = torch.rand(POINTS, FEATURES), torch.rand(POINTS, 1)
    prior = Normal(torch.zeros(FEATURES, 1), torch.ones(FEATURES, 1))

    def log_density(coefficients: Tensor) -> Tensor:
        likelihood = Bernoulli(logits=x.mm(coefficients), validate_args=False)  # y is not binary
        total: Tensor = likelihood.log_prob(y).sum() + prior.log_prob(coefficients).sum()
        return total

    return log_density, (prior.sample(),)


def ppl_robust_reg() -> Model:
    x, y = torch.rand(POINTS, FEATURES), torch.rand(POINTS, 1)
    freedom_prior = Gamma(torch.rand(1, 1), torch.rand(1, 1))
    scale_prior = Exponential(torch.rand(POINTS, 1))
    coefficient_prior = Normal(torch.rand(FEATURES, 1), torch.rand(FEATURES, 1))

    def log_density(freedom: Tensor, log_scale: Tensor, coefficients: Tensor) -> Tensor:
        scale, location = log_scale.exp(), x.mm(coefficients)

        def score(log_prior: Tensor) -> Tensor:
            # Each variable's score holds the whole likelihood, once for each of its entries.
            likelihood: Tensor = StudentT(freedom, location, scale).log_prob(y).sum()
            return (likelihood + log_prior).sum()

        return (
            score(freedom_prior.log_prob(freedom))
            + score(scale_prior.log_prob(scale) + log_scale)
            + score(coefficient_prior.log_prob(coefficients))
        )

    start = (freedom_prior.sample(), scale_prior.sample().log(), coefficient_prior.sample())
    return log_density, start
