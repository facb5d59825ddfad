"""What the fitted model makes of the real follow-up: a summary of each history, and each outcome on the grid."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from cdeite.likelihoods.gaussian import SELDOM, expectation
from cdeite.models.data import SAMPLE_EVENTS, chunks
from cdeite.models.ensemble import Ensemble
from cdeite.models.state import beginning, states_before
from cdeite.recurrences import LATEST_LIMIT
from cdeite.strategies.doubly_robust.follow_up import FollowUp
from irregular_data.decision import Decision
from irregular_data.layout import until

WINDOW = 2  # In usual gaps. Where visits are irregular, a measurement this soon after a time speaks for it.
LEAST_MEASURED, LEAST_SHARE = 30, 0.4
ARTEFACT = 3  # A residual counts for no more than this many times the range of the middle 98% of them.


class ModelView(NamedTuple):
    """Arrays that begin with (subjects, points of the grid)."""

    summary: Float[np.ndarray, "subjects grid features"]  # Of the record before that instant.
    outcomes: Float[np.ndarray, "subjects grid outcomes"]
    is_measured: Bool[np.ndarray, "grid outcomes"]  # Whether enough real measurements stand behind `outcomes`.

    @classmethod
    def of(cls, ensemble: Ensemble, decision: Decision, real: FollowUp, columns: list[int]) -> "ModelView":
        """An outcome is what the model expected, plus its error at the next measurement.

        So it is the measurement itself if there is one at that instant, and otherwise the model's bias cancels.
        """
        cohort, outcomes = real.cohort, ensemble.layout.outcomes
        lane, point = (real.grid <= real.end[:, None]).nonzero()
        is_periodic = np.isin(cohort.time[(cohort.time > 0) & (cohort.time < real.grid[-1])], real.grid).all()
        gap = ensemble.layout.scaling.per_model_time(cohort.time_unit)
        window = 0 if is_periodic and gap < 1.5 * real.grid[1] else WINDOW * gap
        nexts = [_next_reading(real, outcome, lane, real.grid[point], window) for outcome in range(outcomes)]
        found = np.concatenate([np.zeros(0, int), *(rows[rows >= 0] for rows in nexts)])
        wanted = np.append(lane + 1j * real.grid[point], cohort.owner[found] + 1j * cohort.time[found])
        asked, place = np.unique(wanted, return_inverse=True)
        known, expected = _just_before(ensemble, decision, asked.real.astype(int), asked.imag, columns)
        summary = np.zeros((len(decision), len(real.grid), known.shape[1]), np.float32)
        values, is_measured = np.zeros((*summary.shape[:2], outcomes)), np.zeros((len(real.grid), outcomes), bool)
        summary[lane, point], values[lane, point] = known[place[: len(lane)]], expected[place[: len(lane)]]
        for outcome, rows in enumerate(nexts):
            seen, rows = rows >= 0, rows[rows >= 0]
            there = asked.searchsorted(cohort.owner[rows] + 1j * cohort.time[rows])
            counts, present = (np.bincount(own, minlength=len(real.grid)) for own in (point[seen], point))
            share = counts / present.clip(min=1)
            errors = _without_artefacts(cohort.value[rows] - expected[there, outcome])
            values[lane[seen], point[seen], outcome] += errors / share[point[seen]]
            is_measured[:, outcome] = (counts >= LEAST_MEASURED) & (share >= LEAST_SHARE)
        # A limit of detection is no value, and a failed solve none either.
        is_measured &= (cohort.censored_shares[:outcomes] <= SELDOM) & np.isfinite(values).all(0)
        return cls(np.nan_to_num(summary), np.nan_to_num(values), is_measured)


def _next_reading(
    real: FollowUp, outcome: int, lane: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"], window: float
) -> Int[np.ndarray, " rows"]:
    """The event that is this outcome's first measurement from each time on, or -1 if none is within the window."""
    cohort, owner = real.cohort, real.cohort.owner
    rows = np.flatnonzero((cohort.variable == outcome) & (cohort.time <= real.end[owner]))
    keys = np.append(owner[rows] + 1j * cohort.time[rows], np.inf)
    found = keys.searchsorted(lane + 1j * time)
    return np.where((keys[found].real == lane) & (keys[found].imag <= time + window), np.append(rows, -1)[found], -1)


def _without_artefacts(errors: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    low, high = np.quantile(errors, [0.01, 0.99]) if len(errors) else (0, 0)
    reach = max(ARTEFACT * (high - low), 1)  # So that a rare 1 among zeros stays whole.
    return errors.clip(low - reach, high + reach)


@torch.no_grad()
@np.errstate(all="ignore")
def _just_before(
    ensemble: Ensemble,
    decision: Decision,
    lane: Int[np.ndarray, " rows"],
    since: Float[np.ndarray, " rows"],
    columns: list[int],
) -> tuple[Float[np.ndarray, "rows features"], Float[np.ndarray, "rows outcomes"]]:
    """The summary of the history and the expected outcomes. Rows are in order of subject and time."""
    layout, rows, parts = ensemble.layout, [], []
    reach = np.zeros(len(decision))
    np.maximum.at(reach, lane, since)
    ends = decision.at + reach
    records = until(decision.cohort, ends)
    # A little early, or round-off could put a time just after the measurement that it is meant to precede.
    age = (layout.age(records, ends, decision.at[lane] + since, lane) - 1e-4).clip(min=0)
    for some in chunks(records.counts + np.bincount(lane, minlength=len(ends)), SAMPLE_EVENTS):
        control, own = layout.record(records.take(some), ends[some]), np.flatnonzero(np.isin(lane, some))
        start = ensemble.without_draws(ensemble.advance(None, beginning(control)))
        lanes = torch.from_numpy(some.searchsorted(lane[own]))
        for kept, states in states_before(ensemble.advance, start, control, lanes, torch.from_numpy(age[own])):
            expected, chart = ensemble.emit(states, control.static[lanes[kept]]), states["chart"]
            moments = (part[:, : layout.outcomes] for part in (expected.centre, expected.variance))
            means = expectation(layout, *moments) if layout.outcomes else expected.centre[:, :0]
            for outcome, (likelihood, parameters) in ensemble.regression.outcomes.items():
                means[:, outcome] = likelihood.mean(expected.parameters[:, 0, parameters])
            readings = np.column_stack([expected.centre[:, columns], chart.latest[:, columns].numpy()])
            summary = np.column_stack([readings.clip(-LATEST_LIMIT, LATEST_LIMIT), chart.doses.asinh().numpy()])
            rows.append(own[kept.numpy()])
            parts.append((summary, means))
    order = np.concatenate(rows).argsort()
    summary, means = (np.concatenate(each)[order] for each in zip(*parts, strict=True))
    return summary, means
