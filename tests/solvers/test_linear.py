"""The scan and the Kalman filter against plain formulas and finite differences."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

from solvers.linear import STATES, kalman, scan

OFFSETS = torch.tensor([0, 4, 4, 7])


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def test_scan_sums_a_geometric_series_and_has_the_right_gradient():
    torch.manual_seed(0)
    half, one = torch.full((7, 1), 0.5), torch.ones(7, 1)
    assert scan(OFFSETS, torch.zeros(3, 1), half, one)[:, 0].tolist() == [0, 1, 1.5, 1.75, 0, 1, 1.5]
    inputs = [random(rows, 2).requires_grad_() for rows in (3, 7, 7)]
    assert torch.autograd.gradcheck(lambda *inputs: scan(OFFSETS, *inputs), inputs)


def test_filter_gives_the_likelihood_of_the_gaussian_process():
    torch.manual_seed(0)
    times, rates = random(6).abs().cumsum(0), random(STATES).abs()
    loading, value, noise = random(6, STATES), random(6), random(6).square() + 0.1
    keep, identity = torch.exp(-rates * times.diff(prepend=times[:1])[:, None]), torch.eye(STATES).double()[None]
    filtered = kalman(torch.tensor([0, 6]), 0 * random(1, STATES), identity, identity, keep, loading, value, noise)
    ours = torch.distributions.Normal(filtered.expected, filtered.variance.sqrt()).log_prob(value).sum()
    kernel = (loading[:, None] * loading * torch.exp(-rates * (times[:, None] - times).abs()[..., None])).sum(2)
    np.testing.assert_allclose(
        ours, torch.distributions.MultivariateNormal(0 * value, kernel + noise.diag()).log_prob(value)
    )


@pytest.mark.parametrize(("side", "limit"), [(-1, -0.7), (-1, 2.0), (1, 3.0)])
def test_a_censored_reading_gives_the_posterior_mean_and_variance(side, limit):
    one, identity = torch.ones(1).double(), torch.eye(STATES).double()[None]
    model = (0 * identity[0, :1], identity, identity, one.repeat(1, STATES), identity[0, :1])
    filtered = kalman(torch.tensor([0, 1]), *model, limit * one, 0.25 * one, torch.tensor([side], dtype=torch.int8))
    state = np.linspace(-10, 10, 2001)
    weight = norm.pdf(state) * norm.cdf(side * (state - limit) / 0.5)
    expected = np.average(state, weights=weight), np.cov(state, aweights=weight, ddof=0)
    np.testing.assert_allclose([filtered.mean[0, 0], filtered.covariance[0, 0, 0]], expected)


@pytest.mark.parametrize("censored", [None, torch.tensor([-1, 1, -1, 0, 1, -1, 0], dtype=torch.int8)])
def test_filter_gradients_with_an_outlier(censored):
    torch.manual_seed(0)
    value = random(7) + 300 * (torch.arange(7) == 1)
    inputs = [
        random(3, STATES),
        random(3, STATES, STATES),
        random(3, STATES, STATES),
        random(7, STATES),
        random(7, STATES),
    ]

    def moments(mean, first, settled, speed, loading, value, noise):
        keep = speed[:, :1].sigmoid().expand(-1, STATES) * (0.99 + 0.01 * speed.sigmoid())
        covariances = first @ first.mT / 9, settled @ settled.mT / 9
        return kalman(OFFSETS, mean, *covariances, keep, loading, value, noise.exp(), censored)[:2]

    assert torch.autograd.gradcheck(
        moments, [part.requires_grad_() for part in (*inputs, value, random(7))], fast_mode=True
    )
