"""Give simulated measurements the distribution that `predict` states.

A rollout lacks the control variate and the calibration of widths. Each course keeps its rank among the others, and
takes the forecast's quantile at that rank, so that only the dependence between times is the rollout's own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri, softmax

from cdeite.diagnostics.calibration import LEVELS, gaussian_width
from cdeite.estimators.results import Answer
from cdeite.likelihoods.readings import as_charted
from cdeite.models.ensemble import Ensemble
from irregular_data.policy import Table

SCORES = np.linspace(-5, 5, 51)  # Where a mean is integrated.
EDGE = gaussian_width(0.9)
MOST_SKEW, HALVINGS = 0.5, 16  # Of the median's shift, in deviations. Past EDGE / 2, ranks would swap.

Draws = Float[np.ndarray, "courses rows after outcomes"]  # In standard units.


class Marginals(NamedTuple):
    mean: Float[np.ndarray, "*rows after outcomes"]  # In the user's units.
    centre: Float[np.ndarray, "*rows after outcomes"]
    spread: Float[np.ndarray, "*rows after outcomes levels"]  # Of the Gaussian that has each level's interval.

    @classmethod
    def of(cls, answer: Answer) -> Marginals:
        mean, centre, variance = (part[..., : answer.ensemble.layout.outcomes] for part in answer.forecast[:3])
        if not mean.size:
            return cls(mean, centre, variance[..., None].repeat(len(LEVELS), -1))
        ratios = np.stack([answer.width(level) / gaussian_width(level) for level in LEVELS], -1)
        return cls(mean, centre, np.sqrt(variance)[..., None] * ratios)

    def matched(self, ensemble: Ensemble, raw: Draws, event_free: Float[np.ndarray, "courses rows after"]) -> Draws:
        """Ranks are among the event-free, as forecasts are."""
        order = raw.argsort(0)
        weights = np.take_along_axis(event_free[..., None] + 1e-300, order, 0)
        within = np.random.default_rng([ensemble.members[0].seed, 5]).random(len(raw))[order]  # To reach the tails.
        ranks = np.empty(raw.shape)
        np.put_along_axis(ranks, order, (weights.cumsum(0) - within * weights) / weights.sum(0), 0)
        even, bump = self._quantiles(ndtri(ranks.clip(1e-9, 1 - 1e-9)))
        return np.where(np.isnan(raw), np.nan, even + self._skew(ensemble) * bump)

    def _quantiles(self, score: Draws) -> tuple[Draws, Draws]:
        """At these normal scores, and how far a skew of 1 moves them. From the 90% interval outwards it does not."""
        level, spread = 2 * ndtr(abs(score)) - 1, np.moveaxis(self.spread, -1, 0)
        width = sum(np.interp(level, LEVELS, hat) * own for hat, own in zip(np.eye(len(LEVELS)), spread, strict=True))
        return self.centre + width * score, width * (1 - (score / EDGE) ** 2).clip(min=0)

    def _skew(self, ensemble: Ensemble) -> Float[np.ndarray, "rows after outcomes"]:
        """What gives the forecast's mean. Widening in logs, or stopping at a bound, would otherwise change that."""
        (even, bump), skew = self._quantiles(SCORES[:, None, None, None]), np.zeros(self.mean.shape)
        for halving in range(1, 1 + HALVINGS):
            values = with_gaussians(ensemble, even, even + skew * bump)
            skew += MOST_SKEW / 2**halving * np.sign(self.mean - np.tensordot(softmax(-(SCORES**2) / 2), values, 1))
        return skew


def with_gaussians(ensemble: Ensemble, values: Table, scaled: Draws) -> Table:
    """The values, with these in place of each Gaussian outcome's. Any other is already what `predict` mixes."""
    scaling, values = ensemble.layout.scaling, values.copy()
    for outcome in set(range(ensemble.layout.outcomes)) - set(ensemble.regression.outcomes):
        own = as_charted(scaling.scales[outcome], scaled[..., outcome])
        values[..., outcome] = own.clip(*scaling.limits[:, outcome])
    return values
