"""Whole simulated courses as a labelled dataset."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Int

from cdeite.estimators.fitted import Fitted
from cdeite.estimators.marginals import Marginals, with_gaussians
from cdeite.estimators.results import DIMENSIONS, weakest
from cdeite.likelihoods.random_numbers import antithetic
from cdeite.models.state import map_state
from cdeite.parts import require_whole
from cdeite.strategies.base import Arrays
from cdeite.strategies.charting import Charting, measurements, rows_at_once, simulate
from cdeite.strategies.incidence import Survival
from cdeite.strategies.innovations import innovations
from cdeite.strategies.rollout import Moment
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError
from irregular_data.policy import Times, delivered
from irregular_data.variables import dosed

MOST_DRAWS = 10_000
MOST_NUMBERS = 100_000_000  # In one result.


def sample(fitted: Fitted, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans], draws: int) -> xr.Dataset:
    require_simulation(fitted, draws)
    ensemble, decision, asked = fitted.ensemble, fitted.decide(cohort, at), fitted.times(after, cohort.clock)
    each = ensemble.layout.outcomes + len(dosed(fitted.scaling.variables)) + 2 * bool(fitted.events)
    if (size := len(decision) * len(plans) * draws * len(asked) * each) > MOST_NUMBERS:
        raise DataError(
            f"{len(decision):,} subjects, {len(plans)} plans, draws={draws:,} and {len(asked):,} times make {size:,} "
            f"numbers, and the most is {MOST_NUMBERS:,}. Ask about some subjects at a time, or use `probability`."
        )
    times, place = np.unique(asked, return_inverse=True)
    rows_at_once(ensemble, decision, plans, times, draws)
    answer = fitted.respond(decision, times, plans)
    arrays = simulate(ensemble, decision, plans, times, draws, partial(_courses, Marginals.of(answer), times, draws))

    void, ending, axes = answer.void[:, None, None], arrays["ending"], ("subject", "plan", "draw", "after")
    for name in ("value", "dose"):
        arrays[name][void | (ending > 0)] = np.nan
    support, reason = answer.flags if ensemble.layout.outcomes else weakest(*answer.flags, axis=-1)
    flags = {"support": support, "flagged": reason != "", "reason": reason}
    result = answer.dataset(flags, DIMENSIONS[: support.ndim], 0)
    values: dict[str, Any] = {"value": ((*axes, "outcome"), arrays["value"])} if ensemble.layout.outcomes else {}
    if fitted.events:
        values["event"] = (axes, np.array(["", *fitted.events], object)[ending * ~void])
        values["event_free"] = (axes, np.where(void, np.nan, ending == 0))
    values["dose"] = ((*axes, "treatment"), arrays["dose"])
    labels = {**result.coords, "draw": np.arange(draws), "treatment": answer.dosed}
    notes = {name: result.attrs[name] for name in ("flags", "time_unit")}
    result = xr.Dataset(values | dict(result.data_vars), labels, notes)
    return result if np.array_equal(times, asked) else result.isel(after=place)


def require_simulation(fitted: Fitted, draws: int) -> None:
    if not fitted.strategy.simulates:
        raise DataError("This estimator does not simulate courses, which `sample` and `probability` need. Use GCDE.")
    require_whole(1, MOST_DRAWS, draws=draws)


def _courses(
    marginals: Marginals,
    after: Times,
    draws: int,
    rollout: Charting,
    moment: Moment,
    subjects: Int[np.ndarray, " rows"],
    plan: int,
) -> Arrays:
    """Arrays that begin with (rows, draws, after)."""
    ensemble, expected, outcomes = rollout.ensemble, moment.expected, rollout.layout.outcomes
    values, noise = moment.latest, np.zeros(expected.centre.shape)
    if outcomes:
        noise[..., :outcomes] = innovations(rollout, moment, after)
        raw = (expected.centre + np.sqrt(expected.variance) * noise)[..., :outcomes]
        own = map_state(lambda part: part[subjects, plan], marginals)
        scaled = own.matched(ensemble, raw, moment.survival.event_free[..., 0])
        values = with_gaussians(ensemble, measurements(ensemble, moment, noise), scaled)
    dose = rollout.by_course(delivered(rollout.executor.given(), rollout.layout.scaling.variables, after))
    arrays = {"value": values[..., :outcomes], "dose": dose, "ending": _endings(moment.survival, rollout.seed)}
    return {name: part[:draws].swapaxes(0, 1).copy() for name, part in arrays.items()}


def _endings(survival: Survival, seed: int) -> Int[np.ndarray, "courses rows after"]:
    """0, or the number from 1 of the event that a course has had. Its chances are those of its own hazards."""
    when, which = antithetic([seed, 0, 6], len(survival.event_free), 2).T[..., None, None]
    is_over = np.logical_or.accumulate(survival.event_free[..., 0] < when, 2)
    shares = np.diff(survival.incidence[..., 0, :], axis=2, prepend=0).clip(min=0).cumsum(-1)
    event = 1 + (shares < which[..., None] * shares[..., -1:]).sum(-1)
    return is_over * np.take_along_axis(event, is_over.argmax(2)[..., None], 2)
