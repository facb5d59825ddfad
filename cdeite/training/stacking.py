"""Each family's share of an ensemble, from its errors on held-out next measurements."""

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.special import softmax

from cdeite.likelihoods.gaussian import TAIL, residual
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import FAMILIES, Ensemble

# Dirichlet's. Where data are too few to tell the families apart, they are also too few for the more flexible ones.
PRIOR = np.array([1.0, 2.0, 3.0])
LEAST_SHARE = 0.1  # What a state space family adds with less does not pay for its time, or for its errors further on.
ROUNDS = 8  # Of EM, where readings are censored.
STEPS = 200  # Of the grid over the shares.


def stack(ensemble: Ensemble, data: TrainingData) -> None:
    control, families = data.select(data.validation), ensemble.families
    person = data.persons[data.validation][control.lane[control.readings.step].numpy()]
    expected, rows = ensemble.predictions_by_family(control).double(), [FAMILIES.index(name) for name in families]
    credence = torch.zeros_like(ensemble.shares)
    for outcome in range(data.layout.outcomes):
        own = control.readings.channel == outcome
        value, sides = control.readings.value[own], control.readings.sides[own]
        mean, log_scale = (part[own.numpy()] for part in expected.numpy().T)
        shares = PRIOR[rows] / PRIOR[rows].sum()
        for _ in range(ROUNDS if sides.any() else 1):  # EM: a censored reading is what the blend so far expects of it.
            centre, deviation = (torch.from_numpy(np.nan_to_num(part) @ shares) for part in (mean, np.exp(log_scale)))
            filled = torch.where(sides == 0, value, centre + deviation * residual(value, centre, deviation, sides))
            misses = (filled.numpy()[:, None] - mean) / np.exp(np.fmin.reduce(log_scale, 1))[:, None]
            shares = posterior_shares(misses, person[own.numpy()], PRIOR[rows])
        shares[1:] *= shares[1:] >= LEAST_SHARE
        credence[rows, outcome] = torch.from_numpy(shares / shares.sum())
    # A family's errors compound over a forecast, so the one that is worse at next readings is worse still further on.
    ensemble.blend(credence, credence.square() / credence.square().sum(0))


def posterior_shares(
    misses: Float[np.ndarray, "readings families"],
    person: Int[np.ndarray, " readings"],
    prior: Float[np.ndarray, " families"],
) -> Float[np.ndarray, " families"]:
    """The posterior mean of the blend with the least squared error. The misses are in standard deviations."""
    misses = np.nan_to_num(misses, nan=100 * TAIL).clip(-100 * TAIL, 100 * TAIL)
    # A reading far from every forecast counts for less. One far from only some counts fully against those.
    misses = misses * (TAIL / np.maximum(abs(misses).min(1, keepdims=True), TAIL))
    grid = np.indices([STEPS] * (len(prior) - 1)).reshape(len(prior) - 1, -1).T
    grid = (grid[grid.sum(1) < STEPS] + 1 / len(prior)) / STEPS
    grid, gaps = np.column_stack([1 - grid.sum(1), grid]), misses[:, :1] - misses[:, 1:]
    power = gaps.T @ gaps + 1e-9 * np.eye(len(prior) - 1)
    scores = gaps * (misses[:, 0] - gaps @ np.linalg.solve(power, gaps.T @ misses[:, 0]))[:, None]
    by_person = np.stack([np.bincount(person, score) for score in scores.T])
    # With few persons the clustered error can be small by chance, so the plain one is its floor.
    dispersion = max(np.trace(np.linalg.solve(power, by_person @ by_person.T)) / len(power), 1)
    misfit = (grid @ (misses.T @ misses) * grid).sum(1) / (2 * dispersion)
    return softmax(np.log(grid) @ (prior - 1) - misfit) @ grid
