"""A fit's errors over the whole horizon, in forecasts from random times under the treatments really given."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_ndtr, ndtri_exp

from cdeite.models.data import Positions, TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.strategies.fixed_plans import forecast
from irregular_data.cohort import Cohort, offsets_of
from irregular_data.decision import Decision
from irregular_data.neighbours import without_outcomes
from irregular_data.plan import Plan

EDGES = np.array([0, 0.1, 0.25, 0.5, 1])  # Bins, as shares of the horizon.


class ForecastErrors(NamedTuple):
    decision: Decision
    person: Int[np.ndarray, " decisions"]
    errors: Float[np.ndarray, "decisions outcomes targets"]  # In standard deviations. NaN where there is no target.
    bins: Int[np.ndarray, "decisions outcomes targets"]
    # Whether treatment changed at the decision. A later change answers later readings, and so follows the error.
    changed: Bool[np.ndarray, " decisions"]

    @classmethod
    def of(
        cls, ensemble: Ensemble, data: TrainingData, subjects: Positions, at_doses: float, random: np.random.Generator
    ) -> "ForecastErrors":
        """A target is the first measurement after a random time, so that closely watched stretches do not dominate.

        `at_doses` is the share of decisions that fall on a treatment.
        """
        layout, cohort = data.layout, data.cohort.take(subjects)
        horizon, outcomes, bins = data.horizon * layout.scaling.time_scale, layout.outcomes, len(EDGES) - 1
        at = _decision_times(cohort, at_doses, random)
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
        drawn = -sides * ndtri_exp(log_ndtr(-sides * z) - random.exponential(size=z.shape))
        places, changed = np.digitize(after / horizon, EDGES[1:-1], right=True), decision.first_change(course) == 0
        return cls(decision, data.persons[subjects], np.where(sides == 0, z, drawn), places, changed)


def _decision_times(cohort: Cohort, at_doses: float, random: np.random.Generator) -> Float[np.ndarray, " subjects"]:
    """The others, and those of the untreated, fall anywhere in the record."""
    start, share = cohort.starts, random.random(len(cohort))
    at = start + share * (cohort.ends - start)
    counts = np.bincount(cohort.owner[cohort.is_treatment], minlength=len(cohort))
    moved = (counts > 0) & (random.random(len(cohort)) < at_doses)
    at[moved] = cohort.time[cohort.is_treatment][(offsets_of(counts)[:-1] + (share * counts).astype(int))[moved]]
    return at
