"""Split a plan's effect into what a subject's own treatment does and what everyone else's does."""

from dataclasses import replace
from typing import Any

import xarray as xr

from cdeite.estimators.averages import contrasts, labelled
from cdeite.estimators.estimator import Estimator
from cdeite.estimators.model_averages import of_answer
from cdeite.estimators.results import require_level
from cdeite.models.forecast import Forecast
from cdeite.strategies.graph import OnGraph
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options

CONTRASTS = {"direct": [1, 2], "spillover": [0, 1], "total": [0, 2]}  # Of: everyone treated, one alone, and nobody.


@lists_options
def graph_effects(
    model: Estimator,
    cohort: Cohort,
    plan: Plans,
    *,
    versus: Plans,
    at: Any = None,
    after: Any,
    level: float = 0.9,
    average: bool = False,
) -> xr.Dataset:
    """`model.effect`, or with `average` `model.average_effect`, with a leading dimension `effect`.

    "direct" is this subject alone on `plan`, minus everyone on `versus`. "spillover" is everyone on `plan`, minus
    this subject alone on it. "total" is their sum. So that one forecast serves all subjects, the echo of a
    subject's own treatment, out to its neighbours' outcomes and back, is counted as spillover.

    Args:
        model: A fitted estimator that couples subjects.
        cohort, plan, versus, at, after, level: As for `Estimator.effect`.
        average: Average each effect over the subjects.

    Returns:
        The variables of `effect` or of `average_effect`, over "direct", "spillover" and "total".

    Example:
        >>> linked = cdeite.datasets.vaccination(12)
        >>> coupled = cdeite.CFGODE(horizon=2, epochs=1, networks=2).fit(linked.cohort)
        >>> effects = cdeite.graph_effects(coupled, linked.cohort, linked.plans["once"], versus=Plan(), at=5, after=1)
    """
    require_level(level)
    if not isinstance(model, Estimator) or not isinstance(model.fitted.strategy, OnGraph):
        raise DataError(f"{model!r:.200} knows no graph. Fit CFGODE or CAGODE, or add heads.GraphCoupling().")
    fitted = replace(model.fitted, strategy=replace(model.fitted.strategy, others={"alone": "nobody"}))
    answer, results = fitted.answer(cohort, at, after, {"everyone": plan, "alone": plan, "nobody": versus}), []
    for worlds in CONTRASTS.values():
        scores, slips = (
            {reason: score[:, worlds] if score.shape[1] > 1 else score for reason, score in each.items()}
            for each in (answer.scores, answer.slips)
        )
        forecast = Forecast(*(part.take(worlds, -3) for part in answer.forecast))
        plans = dict([*answer.plans.items()][world] for world in worlds)
        both = replace(answer, plans=plans, forecast=forecast, scores=scores, slips=slips)
        if average:
            table = contrasts(fitted, of_answer(both, paired=True), fitted.times(after, cohort.clock), level)
        results.append(labelled(table, fitted, cohort.time_unit, level) if average else both.effect(level))
    flags = " | ".join(f"{name}: {result.attrs['flags']}" for name, result in zip(CONTRASTS, results, strict=True))
    return xr.concat(results, "effect").assign_coords(effect=list(CONTRASTS)).assign_attrs(flags=flags)
