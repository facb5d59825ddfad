"""Widths of measurement intervals, from held-out subjects. The centre is never moved.

They are found for each outcome and horizon, and apart for forecasts across a change of treatment. Such changes
can be a small part of the records and most of the error.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_ndtr, ndtri, ndtri_exp

from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.strategies.fixed_plans import forecast
from irregular_data.cohort import Cohort, offsets_of
from irregular_data.decision import Decision
from irregular_data.neighbours import without_outcomes
from irregular_data.plan import Plan

LEVELS = np.array([0.5, 0.7, 0.8, 0.9, 0.95, 0.99])
EDGES = np.array([0, 0.1, 0.25, 0.5, 1])  # Bins, as shares of the horizon.
DECISIONS, PER_SUBJECT = 1800, 18
PRIOR_TARGETS = 50  # A bin's widths lean on those of all bins, and those on the Gaussian's, by this many targets.


def gaussian_width(level: float | np.ndarray) -> np.ndarray:
    return np.asarray(ndtri(0.5 + level / 2))


@dataclass(frozen=True)
class Calibration:
    ratios: Float[np.ndarray, "2 outcomes bins levels"]  # Of the width that covered to the Gaussian's, by `changed`.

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
        """Forecast under the treatments really given.

        A target is the first measurement after a random time, so that closely watched stretches do not dominate.
        """
        random, layout = np.random.default_rng(data.seed), data.layout
        horizon, outcomes, bins = data.horizon * layout.scaling.time_scale, layout.outcomes, len(EDGES) - 1
        if not outcomes:
            return cls(np.ones((2, 0, bins, len(LEVELS))))
        subjects = data.validation.repeat(min(-(-DECISIONS // len(data.validation)), PER_SUBJECT))
        cohort = data.cohort.take(subjects)
        at = _decision_times(cohort, cohort.ends, random)
        earliest = horizon * random.uniform(np.append(0, EDGES[1:-1] * 0.8), EDGES[1:] * 0.8, (len(cohort), bins))
        after, values = np.zeros((len(cohort), outcomes, bins)), np.full((len(cohort), outcomes, bins), np.nan)
        sides = np.zeros(values.shape, np.int8)
        lane, since = np.arange(len(cohort))[:, None], cohort.time - at.repeat(cohort.counts)
        for outcome, scale in enumerate(layout.scaling.scales[:outcomes]):
            rows = np.flatnonzero((cohort.variable == outcome) & (since > 0) & (since <= horizon))
            keys = np.append(cohort.owner[rows] + since[rows] / (2 * horizon), np.inf)
            found = np.searchsorted(keys, lane + earliest / (2 * horizon))
            exists = keys[found] < lane + 1
            targets = rows[found[exists]]
            after[:, outcome][exists], values[:, outcome][exists] = since[targets], scale.apply(cohort.value[targets])
            sides[:, outcome][exists] = cohort.sides[targets]

        decision = Decision(without_outcomes(cohort, at), at)  # No forecast is shown its neighbours' future.
        course = decision.treatments(Plan.observed(), horizon)
        answers = forecast(ensemble, decision, [course], after.reshape(len(at), -1))
        centre, variance = (
            np.einsum("sobo->sob", part.reshape(*after.shape, outcomes)) for part in (answers.centre, answers.variance)
        )
        z = (values - centre) / np.sqrt(variance)
        # A censored target is drawn from the forecast beyond its limit. Its mean there would make intervals too narrow.
        drawn = ndtri_exp(log_ndtr(-sides * z) - random.exponential(size=z.shape))
        errors, places = abs(np.where(sides == 0, z, drawn)), np.digitize(after / horizon, EDGES[1:-1], right=True)
        # A later change answers later readings, so sorting by it would sort by the error.
        changed, ratios = decision.first_change(course) == 0, np.empty((2, outcomes, bins, len(LEVELS)))
        for outcome in range(outcomes):
            overall = _ratios(errors[:, outcome], np.ones(len(LEVELS)))
            for group, members in enumerate((~changed, changed)):
                own, place = errors[members, outcome], places[members, outcome]
                prior = _ratios(own, overall)
                ratios[group, outcome] = [_ratios(own[place == index], prior) for index in range(bins)]
        return cls(ratios)


def _decision_times(
    cohort: Cohort, ends: Float[np.ndarray, " subjects"], random: np.random.Generator
) -> Float[np.ndarray, " subjects"]:
    """A third fall on one of the subject's treatments, if there is any, and the rest anywhere in the record."""
    start, share = cohort.starts, random.random(len(cohort))
    at = start + share * (ends - start)
    counts = np.bincount(cohort.owner[cohort.is_treatment], minlength=len(cohort))
    moved = (counts > 0) & (random.random(len(cohort)) < 1 / 3)
    at[moved] = cohort.time[cohort.is_treatment][(offsets_of(counts)[:-1] + (share * counts).astype(int))[moved]]
    return at


def _ratios(errors: np.ndarray, prior: Float[np.ndarray, " levels"]) -> Float[np.ndarray, " levels"]:
    errors = errors[np.isfinite(errors)]
    if not len(errors):
        return prior
    trust = len(errors) / (len(errors) + PRIOR_TARGETS)
    return trust * np.quantile(errors, LEVELS) / gaussian_width(LEVELS) + (1 - trust) * prior
