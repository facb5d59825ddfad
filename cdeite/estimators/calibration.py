"""Widths of measurement intervals, by outcome and horizon, from held-out subjects. The centre is never moved."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from cdeite.estimators.forecasting import forecast
from cdeite.models.committee import Committee
from cdeite.training.data import TrainingData
from irregular_data.decision import Decision
from irregular_data.layout import starts
from irregular_data.neighbours import without_outcomes
from irregular_data.plan import Plan

LEVELS = np.array([0.5, 0.7, 0.8, 0.9, 0.95, 0.99])
EDGES = np.array([0, 0.1, 0.25, 0.5, 1])  # Bins, as shares of the horizon.
DECISIONS, PER_SUBJECT = 1200, 12
PRIOR_TARGETS = 50  # A bin's widths lean on those of all bins, and those on the Gaussian's, by this many targets.


def gaussian_width(level: float | np.ndarray) -> np.ndarray:
    return np.asarray(ndtri(0.5 + level / 2))


@dataclass(frozen=True)
class Calibration:
    ratios: Float[np.ndarray, "outcomes bins levels"]  # Of the width that covered, to the Gaussian's.

    def width(self, level: float, share: Float[np.ndarray, " after"]) -> Float[np.ndarray, "after outcomes"]:
        """An interval's half-width in standard deviations, at these shares of the horizon."""
        by_bin = np.apply_along_axis(lambda ratios: np.interp(level, LEVELS, ratios), 2, self.ratios)
        middles = (EDGES[1:] + EDGES[:-1]) / 2
        return gaussian_width(level) * np.stack([np.interp(share, middles, ratios) for ratios in by_bin], 1)

    @classmethod
    def fit(cls, ensemble: Committee, data: TrainingData) -> "Calibration":
        """Forecast from random decision times under the treatments really given.

        A target is the first measurement after a random time, so that closely watched stretches do not dominate.
        """
        random, layout = np.random.default_rng(data.seed), data.layout
        horizon, outcomes, bins = data.horizon * layout.scaling.time_scale, layout.outcomes, len(EDGES) - 1
        subjects = data.validation.repeat(min(-(-DECISIONS // len(data.validation)), PER_SUBJECT))
        cohort = data.cohort.take(subjects)
        start = starts(cohort)
        at = start + random.random(len(cohort)) * (data.ends[subjects] - start)
        earliest = horizon * random.uniform(np.append(0, EDGES[1:-1] * 0.8), EDGES[1:] * 0.8, (len(cohort), bins))
        after, values = np.zeros((len(cohort), outcomes, bins)), np.full((len(cohort), outcomes, bins), np.nan)
        lane, since = np.arange(len(cohort))[:, None], cohort.time - at.repeat(cohort.counts)
        for outcome, scale in enumerate(layout.scaling.scales[:outcomes]):
            rows = np.flatnonzero((cohort.variable == outcome) & (since > 0) & (since <= horizon))
            keys = np.append(cohort.owner[rows] + since[rows] / (2 * horizon), np.inf)
            found = np.searchsorted(keys, lane + earliest / (2 * horizon))
            exists = keys[found] < lane + 1
            targets = rows[found[exists]]
            after[:, outcome][exists], values[:, outcome][exists] = since[targets], scale.apply(cohort.value[targets])

        decision = Decision(without_outcomes(cohort, at), at)  # No forecast is shown its neighbours' future.
        answers = forecast(
            ensemble, decision, [decision.treatments(Plan.observed(), horizon)], after.reshape(len(at), -1)
        )
        centre, variance = (np.einsum("sobo->sob", part.reshape(*after.shape, outcomes)) for part in answers[1:3])
        errors, places = abs(values - centre) / np.sqrt(variance), np.digitize(after / horizon, EDGES[1:-1], right=True)
        ratios = np.empty((outcomes, bins, len(LEVELS)))
        for outcome in range(outcomes):
            overall = _ratios(errors[:, outcome], np.ones(len(LEVELS)))
            ratios[outcome] = [
                _ratios(errors[:, outcome][places[:, outcome] == index], overall) for index in range(bins)
            ]
        return cls(ratios)


def _ratios(errors: np.ndarray, prior: Float[np.ndarray, " levels"]) -> Float[np.ndarray, " levels"]:
    errors = errors[np.isfinite(errors)]
    if not len(errors):
        return prior
    trust = len(errors) / (len(errors) + PRIOR_TARGETS)
    return trust * np.quantile(errors, LEVELS) / gaussian_width(LEVELS) + (1 - trust) * prior
