"""The chance that a condition holds at a time, the chance that it has held by then, and for how long."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int
from scipy.special import ndtri

from cdeite.estimators.fitted import Fitted
from cdeite.estimators.marginals import Draws, Marginals, with_gaussians
from cdeite.estimators.results import DIMENSIONS, weakest
from cdeite.estimators.samples import require_simulation
from cdeite.likelihoods.random_numbers import antithetic
from cdeite.models.state import map_state
from cdeite.strategies.base import Arrays
from cdeite.strategies.charting import Charting, measurements, rows_at_once, simulate
from cdeite.strategies.rollout import Moment
from irregular_data.cohort import Cohort
from irregular_data.conditions import Condition, known_values, parse, require_readable
from irregular_data.decision import Plans
from irregular_data.errors import DataError
from irregular_data.policy import Times, reached

STEPS = 24  # In a horizon, of the fixed grid that carries a figure from the decision to an asked time.


def probability(
    fitted: Fitted, cohort: Cohort, when: str, at: Any, after: Any, plans: Mapping[str, Plans], draws: int
) -> xr.Dataset:
    require_simulation(fitted, draws)
    ensemble, condition = fitted.ensemble, parse(when)
    decision, asked = fitted.decide(cohort, at), fitted.times(after, cohort.clock)
    require_readable(condition, decision.cohort.variables, decision.cohort.static)
    measured = {one.name for one in fitted.scaling.variables if one.role != "treatment"}
    for name in sorted(measured.intersection(condition.names).difference(ensemble.members[0].modelled)):
        raise DataError(f"The condition reads {name!r}, which this model does not forecast. Name it in `covariates`.")
    grid = _grid(fitted, cohort.time_unit, asked.max())
    times = np.union1d(grid, asked)
    rows_at_once(ensemble, decision, plans, times, draws)
    answer, place = fitted.respond(decision, times, plans), times.searchsorted(asked)
    summarise = partial(_chances, condition, Marginals.of(answer), times, times.searchsorted(grid))
    arrays = simulate(ensemble, decision, plans, times, draws, summarise)

    values = {name: np.where(answer.void[:, None], np.nan, part) for name, part in arrays.items()}
    if fitted.events:
        values["event_free"] = answer.extras["event_free"][..., 0]
    support, reason = weakest(*answer.flags, axis=-1)  # The outcomes' courses rest on one another.
    values |= {"support": support, "flagged": reason != "", "reason": reason}
    answer = replace(answer, after=asked)
    result = answer.dataset({name: part[:, :, place] for name, part in values.items()}, DIMENSIONS[:3], 0)
    del result.attrs["level"]
    return result.assign_attrs(condition=when)


def _grid(fitted: Fitted, time_unit: str, until: float) -> Times:
    """It keeps to any grid that the training records kept to."""
    horizon = fitted.horizon_in(time_unit)
    spacing = horizon * fitted.positivity.limits["grid"].item()
    step = spacing * np.ceil(horizon / STEPS / spacing - 1e-9) if spacing else horizon / STEPS
    grid = step * np.arange(STEPS + 1)
    return grid[grid <= until]


def _chances(
    condition: Condition,
    marginals: Marginals,
    after: Times,
    grid: Int[np.ndarray, " points"],
    rollout: Charting,
    moment: Moment,
    subjects: Int[np.ndarray, " rows"],
    plan: int,
) -> Arrays:
    """Arrays of (rows, after). `grid` says which times are the grid's, and no other touches a later one."""
    ensemble, expected, event_free = rollout.ensemble, moment.expected, moment.survival.event_free[..., 0]
    outcomes, uniforms = (
        rollout.layout.outcomes,
        antithetic([rollout.seed, 0, 7], rollout.courses, rollout.layout.readings),
    )
    noise = (ndtri(uniforms) @ ensemble.visits.mixing.numpy())[:, None, None]
    raw = (expected.centre + np.sqrt(expected.variance) * noise)[..., :outcomes]
    scaled = map_state(lambda part: part[subjects, plan], marginals).matched(ensemble, raw, event_free)
    values = with_gaussians(ensemble, measurements(ensemble, moment, noise), scaled)
    holds = _holds(condition, rollout, values) * event_free
    now = holds.mean(0) + 0 * (expected.centre.sum((0, 3)) + scaled.sum((0, 3)))  # NaN if any course failed.

    first, reaches = _first_visit(condition, rollout, after[grid], raw[:, :, grid], scaled[:, :, grid])
    by = np.where(reached(after, first[..., None]), holds, reaches[..., None]).mean(0) + 0 * now
    last = after[grid].searchsorted(after, "right") - 1
    by = np.maximum(by, np.maximum.accumulate(by[:, grid], 1)[:, last])
    steps = np.diff(after[grid], prepend=0) * (now[:, grid] + np.roll(now[:, grid], 1, 1)) / 2
    time = steps.cumsum(1)[:, last] + (after - after[grid][last]) * (now + now[:, grid[last]]) / 2
    return {"probability": (now / (event_free.mean(0) + 1e-300)).clip(max=1), "probability_by": by, "time": time}


def _first_visit(
    condition: Condition, rollout: Charting, grid: Times, raw: Draws, scaled: Draws
) -> tuple[Float[np.ndarray, "courses rows"], ...]:
    """When a visit first shows the condition, and the course's chance to be event-free then.

    A visit's readings are moved as the same values are at the grid's last point.
    """
    visits, layout = rollout.visits(), rollout.layout
    found = (visits.centre + np.sqrt(visits.variance) * visits.noise)[..., : layout.outcomes]
    point, order = grid.searchsorted(visits.time * (1 + 1e-9), "right") - 1, raw.argsort(0)
    ranked, moves = (np.take_along_axis(part, order, 0) for part in (raw, scaled - raw))
    for row, index, outcome in np.ndindex(raw.shape[1:]):
        own, here = found[:, row, :, outcome], point[:, row] == index
        own[here] += np.interp(own[here], ranked[:, row, index, outcome], moves[:, row, index, outcome])
    seen = np.zeros(visits.latest.shape, bool)
    for variable, _, column, _ in layout.slots[: layout.readings]:
        seen[..., variable] |= visits.seen[..., column]
    # Each variable's last simulated value, or else the record's.
    last = np.maximum.accumulate(np.where(seen, np.arange(np.size(seen, 2))[:, None], -1), 2)
    carried = np.take_along_axis(with_gaussians(rollout.ensemble, visits.latest, found), last, 2)
    # A visit counts if it measures something that the condition reads, or else old values would stand for new ones.
    variables = enumerate(layout.scaling.variables)
    read = [index for index, one in variables if one.role != "treatment" and one.name in condition.names]
    shows = _holds(condition, rollout, np.where(last < 0, visits.latest, carried))
    shows &= (seen[..., read] if read else seen).any(-1)
    first = np.where(shows.any(2), shows.argmax(2), -1)[..., None]  # Every course's last visit is padding.
    return tuple(np.take_along_axis(part, first, 2)[..., 0] for part in (visits.time, visits.event_free))


def _holds(
    condition: Condition, rollout: Charting, values: Float[np.ndarray, "courses rows times variables"]
) -> Bool[np.ndarray, "courses rows times"]:
    features = {name: column[:, None] for name, column in rollout.start.features.items()}
    holds = condition.holds(features | known_values(rollout.layout.scaling.variables, values))
    return np.broadcast_to(holds, values.shape[:-1]).copy()
