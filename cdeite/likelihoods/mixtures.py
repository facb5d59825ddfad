"""Quantiles of a mixture of one likelihood over simulated courses."""

import numpy as np
from jaxtyping import Float

from cdeite.likelihoods.base import Likelihood

LEVELS = np.arange(1, 200) / 200
PER_COURSE = 16  # Values that stand for each course's distribution.


def mixture_quantiles(
    likelihood: Likelihood,
    parameters: Float[np.ndarray, "courses *rows size"],
    weights: Float[np.ndarray, " courses *rows"],
) -> Float[np.ndarray, "*rows levels"]:
    """At each of LEVELS. The weights add up to 1 over the courses."""
    courses, *rows = weights.shape
    parameters, weights = parameters.reshape(courses, -1, likelihood.size), weights.reshape(courses, -1).T
    # Between them the courses' levels are evenly spaced, so that the tails are reached.
    levels = (np.arange(PER_COURSE * courses).reshape(PER_COURSE, courses, 1) + 0.5) / (PER_COURSE * courses)
    values = likelihood.quantile(parameters[None], levels).reshape(PER_COURSE * courses, -1).T
    order, row = values.argsort(1), np.arange(len(values))[:, None]
    below = np.nan_to_num(weights)[row, order % courses].cumsum(1) / PER_COURSE + 2 * row  # Rising through all rows.
    place = below.ravel().searchsorted(LEVELS + 2 * row) - row * values.shape[1]
    return values[row, order[row, place.clip(max=values.shape[1] - 1)]].reshape(*rows, len(LEVELS))
