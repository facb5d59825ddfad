"""Widths of measurement intervals, from held-out subjects. The centre is never moved.

They are found for each outcome and horizon, and apart for forecasts across a change of treatment. Such changes
can be a small part of the records and most of the error.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import ndtri

from cdeite.diagnostics.forecast_errors import EDGES, ForecastErrors
from cdeite.diagnostics.shared_error import shared_error
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble

LEVELS = np.array([0.5, 0.7, 0.8, 0.9, 0.95, 0.99])
DECISIONS, PER_SUBJECT = 1800, 18
PRIOR_TARGETS = 50  # A bin's widths lean on those of all bins, and those on the Gaussian's, by this many targets.


def gaussian_width(level: float | np.ndarray) -> np.ndarray:
    return np.asarray(ndtri(0.5 + level / 2))


@dataclass(frozen=True)
class Calibration:
    ratios: Float[np.ndarray, "2 outcomes bins levels"]  # Of the width that covered to the Gaussian's, by `changed`.
    shared: Float[np.ndarray, " outcomes"]  # From `shared_error`.

    def width(
        self, level: float, share: Float[np.ndarray, "*#lanes after"], changed: Bool[np.ndarray, "*lanes after"]
    ) -> Float[np.ndarray, "*lanes after outcomes"]:
        """An interval's half-width in standard deviations, at these shares of the horizon."""
        by_bin = np.apply_along_axis(lambda ratios: np.interp(level, LEVELS, ratios), -1, self.ratios)
        middles = (EDGES[1:] + EDGES[:-1]) / 2
        by_time = np.apply_along_axis(lambda ratios: np.interp(share, middles, ratios), -1, by_bin)
        steady, changing = np.moveaxis(by_time, 1, -1)
        return gaussian_width(level) * np.where(changed[..., None], changing, steady)

    @classmethod
    def fit(cls, ensemble: Ensemble, data: TrainingData) -> "Calibration":
        random, outcomes, bins = np.random.default_rng(data.seed), data.layout.outcomes, len(EDGES) - 1
        if not outcomes:
            return cls(np.ones((2, 0, bins, len(LEVELS))), np.zeros(0))
        subjects = data.validation.repeat(min(-(-DECISIONS // len(data.validation)), PER_SUBJECT))
        held_out = ForecastErrors.of(ensemble, data, subjects, 1 / 3, random)
        errors, ratios = abs(held_out.errors), np.empty((2, outcomes, bins, len(LEVELS)))
        for outcome in range(outcomes):
            overall = _ratios(errors[:, outcome], np.ones(len(LEVELS)))
            for group, members in enumerate((~held_out.changed, held_out.changed)):
                own, place = errors[members, outcome], held_out.bins[members, outcome]
                prior = _ratios(own, overall)
                ratios[group, outcome] = [_ratios(own[place == index], prior) for index in range(bins)]
        return cls(ratios, shared_error(ensemble, data, held_out, random))


def _ratios(errors: np.ndarray, prior: Float[np.ndarray, " levels"]) -> Float[np.ndarray, " levels"]:
    errors = errors[np.isfinite(errors)]
    if not len(errors):
        return prior
    trust = len(errors) / (len(errors) + PRIOR_TARGETS)
    return trust * np.quantile(errors, LEVELS) / gaussian_width(LEVELS) + (1 - trust) * prior
