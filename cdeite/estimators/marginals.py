"""Give simulated measurements the distribution that `predict` states.

A rollout lacks the control variate and the calibration of widths. Each course keeps its rank among the others, and
takes the forecast's quantile at that rank, so that only the dependence between times is the rollout's own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri

from cdeite.diagnostics.calibration import LEVELS, gaussian_width
from cdeite.estimators.results import Answer
from cdeite.likelihoods.readings import as_charted
from cdeite.models.ensemble import Ensemble
from irregular_data.policy import Table

Draws = Float[np.ndarray, "courses rows after outcomes"]  # In standard units.


class Marginals(NamedTuple):
    centre: Float[np.ndarray, "*rows after outcomes"]
    spread: Float[np.ndarray, "*rows after outcomes levels"]  # Of the Gaussian that has each level's interval.

    @classmethod
    def of(cls, answer: Answer) -> Marginals:
        ratios = np.stack([answer.width(level) / gaussian_width(level) for level in LEVELS], -1)
        return cls(answer.forecast.centre, np.sqrt(answer.forecast.variance)[..., None] * ratios)

    def matched(self, raw: Draws, event_free: Float[np.ndarray, "courses rows after"], seed: int) -> Draws:
        """Ranks are among the event-free, as forecasts are."""
        order = raw.argsort(0)
        weights = np.take_along_axis(event_free[..., None] + 1e-300, order, 0)
        within = np.random.default_rng([seed, 5]).random(len(raw))[order]  # So that the tails are reached.
        ranks = np.empty(raw.shape)
        np.put_along_axis(ranks, order, (weights.cumsum(0) - within * weights) / weights.sum(0), 0)
        score = ndtri(ranks.clip(1e-9, 1 - 1e-9))
        level, spread = 2 * ndtr(abs(score)) - 1, np.moveaxis(self.spread, -1, 0)
        width = sum(np.interp(level, LEVELS, hat) * own for hat, own in zip(np.eye(len(LEVELS)), spread, strict=True))
        return np.where(np.isnan(raw), np.nan, self.centre + width * score)


def with_gaussians(ensemble: Ensemble, values: Table, scaled: Draws) -> Table:
    """The values, with these in place of each Gaussian outcome's. Any other is already what `predict` mixes."""
    scaling, values = ensemble.layout.scaling, values.copy()
    for outcome in set(range(ensemble.layout.outcomes)) - set(ensemble.regression.outcomes):
        own = as_charted(scaling.scales[outcome], scaled[..., outcome])
        values[..., outcome] = own.clip(*scaling.limits[:, outcome])
    return values
