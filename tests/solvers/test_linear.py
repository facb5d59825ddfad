"""The scan and the Kalman filter against plain formulas and finite differences."""

import numpy as np
import torch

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


def test_filter_gradients_with_an_outlier():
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
        return kalman(OFFSETS, mean, first @ first.mT / 9, settled @ settled.mT / 9, keep, loading, value, noise.exp())[
            :2
        ]

    assert torch.autograd.gradcheck(
        moments, [part.requires_grad_() for part in (*inputs, value, random(7))], fast_mode=True
    )
