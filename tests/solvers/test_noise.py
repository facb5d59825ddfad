"""Brownian motion, and SDE solves against the Ornstein-Uhlenbeck process and geometric Brownian motion."""

import math

import numpy as np
import pytest
import torch

from cdeite import Brownian, Solver, Terms, schedule, solve


def wiener(z):
    return Terms(torch.zeros_like(z), diffusion=torch.ones_like(z))


def ornstein_uhlenbeck(z):
    return Terms(-z, diffusion=torch.ones_like(z))


def zeros(batch, hidden=1):
    return torch.zeros(batch, hidden, dtype=torch.float64)


def test_the_path_depends_only_on_seed_subject_and_draw():
    alone = solve(wiener, zeros(1, 3), schedule([2], step=0.5, subjects=["b"]), at=[1.3], noise=Brownian(1, 2)).at
    control = schedule([9, 5], step=0.5, start=0, subjects=["a", "b"], doses=[(1, 0.77, 1, 1)])

    def with_dose(z):
        return Terms(z.new_zeros(*z.shape, 2), diffusion=torch.ones_like(z))

    together = solve(with_dose, zeros(2, 3), control, at=[0.1, 1.3, 4], noise=Brownian(1, 5)).at
    np.testing.assert_allclose(together[:2, 1, 1], alone[:, 0, 0], atol=1e-12)
    other_seed = solve(with_dose, zeros(2, 3), control, at=[1.3], noise=Brownian(2, 5)).at
    assert len({*together[:, :, 1].flatten().tolist(), *other_seed.flatten().tolist()}) == 60


def test_covariance_is_brownian_on_and_off_the_cells():
    times = np.array([0.004, 0.13, 0.3, 0.5, 0.77, 1, 2.6])
    path = solve(wiener, zeros(1, 8), schedule([3], step=1), at=times, noise=Brownian(0, 4000)).at[:, 0]
    samples = path.transpose(1, 2).flatten(0, 1).numpy()
    scale = np.sqrt(np.outer(times, times))
    np.testing.assert_allclose(np.cov(samples.T) / scale, np.minimum.outer(times, times) / scale, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(path[:, -1].T), np.eye(8), atol=0.06)


@pytest.mark.parametrize(
    "method",
    ["euler", "heun", *(Solver(name, backend="torchsde") for name in ("euler", "milstein", "srk", "midpoint"))],
    ids=str,
)
def test_ornstein_uhlenbeck_variance_between_steps_too(method):
    times = np.array([0.01, 0.05, 1])
    control = schedule([1], step=0.02)
    path = solve(ornstein_uhlenbeck, zeros(1, 16), control, at=times, noise=Brownian(0, 1000), method=method).at
    np.testing.assert_allclose(path.detach().var((0, 1, 3)), (1 - np.exp(-2 * times)) / 2, rtol=0.04)


@pytest.mark.parametrize(
    ("method", "ito", "order"),
    [
        ("euler", True, 0.5),
        ("heun", False, 1),
        ("midpoint", False, 1),
        (Solver("milstein", backend="torchsde"), True, 1),
    ],
    ids=str,
)
def test_strong_order_on_geometric_brownian_motion(method, ito, order):
    def error(step):
        control, noise = schedule([1], step=step), Brownian(0, 4000)
        final = solve(lambda z: Terms(0 * z, diffusion=z / 2), zeros(1) + 1, control, noise=noise, method=method).final
        brownian = solve(wiener, zeros(1), control, noise=noise).final
        return (final - torch.exp(brownian / 2 - ito / 8)).abs().mean().item()

    assert math.log(error(1 / 8) / error(1 / 64), 8) == pytest.approx(order, abs=0.1)


def test_path_divergence_of_a_constant_shift():
    def shifted(diffusion):
        return lambda z: Terms(3 - z, diffusion=torch.full_like(z, diffusion))

    control, noise = schedule([1, 2.5], step=0.3), Brownian(0, 2)
    divergence = solve(shifted(2), zeros(2, 4), control, noise=noise, prior=torch.neg).kl
    np.testing.assert_allclose(divergence, [[4 * 0.5 * 1.5**2 * end for end in (1, 2.5)]] * 2)
    assert (solve(shifted(0), zeros(2, 4), control, noise=noise, prior=lambda z: 3 - z).kl == 0).all()


def test_noise_is_never_silently_ignored():
    control = schedule([1], step=1)
    with pytest.raises(ValueError, match="needs noise=Brownian"):
        solve(wiener, zeros(1), control)
    with pytest.raises(ValueError, match="need such a field"):
        solve(torch.neg, zeros(1), control, noise=Brownian())
    with pytest.raises(ValueError, match="cannot take noise"):
        solve(wiener, zeros(1), control, noise=Brownian(), method=Solver("rk4", backend="torchdiffeq"))
