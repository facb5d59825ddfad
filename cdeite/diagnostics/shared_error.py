"""The error in a response to treatment that all of an ensemble's models make alike.

Their disagreement cannot show it. But noise cannot be foretold, so whatever part of the held-out errors a second model
foretells from the record is an error of the mean.
"""

import numpy as np
from jaxtyping import Float
from sklearn.ensemble import ExtraTreesRegressor

from cdeite.diagnostics.forecast_errors import ForecastErrors
from cdeite.likelihoods.gaussian import TAIL
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble
from irregular_data.last_values import last_values

DECISIONS, MOST_EVENTS, LEAST_PERSONS = 600, 100_000, 15
TREES, MOST_VARIABLES = 30, 12
SURE = 2.33  # The z-score over persons that counts. One fit in a hundred gets wider intervals for nothing.


def shared_error(
    ensemble: Ensemble, data: TrainingData, held_out: ForecastErrors, random: np.random.Generator
) -> Float[np.ndarray, " outcomes"]:
    """After a change of treatment, as a share of a measurement's standard deviation. 0 unless it is sure."""
    shares = np.zeros(data.layout.outcomes)
    if len(np.unique(held_out.person[held_out.changed])) < LEAST_PERSONS:
        return shares
    treated = np.intersect1d(data.train, data.cohort.owner[data.cohort.is_treatment])
    if not len(treated):
        return shares
    subjects = data.thinned(treated[:: 1 + len(treated) // DECISIONS], MOST_EVENTS)
    trained = ForecastErrors.of(ensemble, data, subjects, 1, random)
    for outcome in range(len(shares)):
        (rows, errors, _), (new, seen, person) = (_examples(data, one, outcome) for one in (trained, held_out))
        if min(len(errors), len(seen)) < LEAST_PERSONS:
            continue
        trees = ExtraTreesRegressor(TREES, min_samples_leaf=3, max_features=0.5, random_state=data.seed)
        foretold = trees.fit(rows, errors).predict(new)
        foretold, seen = foretold - foretold.mean(), seen - seen.mean()
        if foretold @ seen > SURE * np.linalg.norm(np.bincount(person, foretold * seen)):
            shares[outcome] = np.corrcoef(foretold, seen)[0, 1]
    return shares


def _examples(data: TrainingData, backtest: ForecastErrors, outcome: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each target after a change: what was known at the decision, the error, and the person.

    Nothing later may be read, not even a dose or the target's own time, since those answer the error.
    """
    cohort, at, step = backtest.decision.cohort, backtest.decision.at, data.layout.scaling.time_scale
    shown = [index for index, one in enumerate(cohort.variables) if index < MOST_VARIABLES or one.role == "treatment"]
    first, *recent = (
        last_values(cohort, np.arange(len(at)), time).value[:, shown]
        for time in (cohort.starts, at - 2 * step, at - step, at)
    )
    known = np.column_stack([first, recent[-1], *np.diff(recent, axis=0), data.layout.scaling.encode_static(cohort)])
    lane, target = (backtest.changed[:, None] & np.isfinite(backtest.errors[:, outcome])).nonzero()
    rows = np.column_stack([np.nan_to_num(known[lane]).clip(-1e30, 1e30), target])
    return rows, backtest.errors[lane, outcome, target].clip(-TAIL, TAIL), backtest.person[lane]
