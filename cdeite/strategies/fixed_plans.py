"""From histories and plans to an ensemble's forecasts, a bounded number of lanes at a time."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from cdeite.likelihoods.visits import DIGITS
from cdeite.models.data import chunks
from cdeite.models.ensemble import Ensemble, States
from cdeite.models.forecast import Forecast, Future
from cdeite.models.state import concatenate
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Treatments
from irregular_data.layout import Layout
from solvers.threads import one_thread_each, workers

CHUNK_STEPS = {"cpu": 8_000, "cuda": 60_000}  # Before draws multiply them. Small chunks stay in cache.
DOSE_STEPS = 4  # What a dose costs in memory. It splits a flow and adds a jump, in every draw of every member.

Encode = Callable[[np.ndarray, Cohort], States]  # From subjects' positions and histories to their states.


def encode_histories(ensemble: Ensemble, history: Cohort, at: Float[np.ndarray, " subjects"]) -> States:
    """Each subject's states at its decision time."""
    runs = chunks(history.counts / 2, 2 * CHUNK_STEPS[ensemble.device.type])
    with one_thread_each():
        return concatenate([ensemble.advance(None, ensemble.layout.record(history.take(run), at[run])) for run in runs])


def forecast(
    ensemble: Ensemble,
    decision: Decision,
    courses: Sequence[Treatments],
    after: Float[np.ndarray, "subjects after"],
    encode: Encode | None = None,
) -> Forecast:
    """Arrays of (subjects, plans, after, outcomes). Each history is encoded once, however many plans there are."""
    layout, history = ensemble.layout, decision.history
    work = np.maximum(history.counts / 2, _steps(layout, history, courses, after).sum(0))
    parts = chunks(work, CHUNK_STEPS[ensemble.device.type])

    def answer(subjects: np.ndarray) -> Forecast:
        part = history.take(subjects)
        states = (
            encode(subjects, part) if encode else ensemble.advance(None, layout.record(part, decision.at[subjects]))
        )
        return forecast_from(ensemble, states, part, [course.take(subjects) for course in courses], after[subjects])

    with one_thread_each() as cores:
        if len(parts) == 1:
            return answer(parts[0])
        with workers(cores) as pool:
            return Forecast.join(list(pool.map(answer, parts)), -4)


def forecast_from(
    ensemble: Ensemble,
    states: States,
    cohort: Cohort,
    courses: Sequence[Treatments],
    after: Float[np.ndarray, "subjects after"],
) -> Forecast:
    """Forecast from the members' states. The cohort gives only static features and the time unit."""
    steps, budget, parts = _steps(ensemble.layout, cohort, courses, after), CHUNK_STEPS[ensemble.device.type], []
    for subjects in chunks(steps.max(0), 2 * budget):
        groups = (
            _solve(ensemble, states, cohort, subjects, [courses[plan].take(subjects) for plan in plans], after)
            for plans in chunks(np.full(len(courses), steps[:, subjects].sum(1).max()), 2 * budget)
        )
        parts.append(Forecast.join(list(groups), -3))
    return Forecast.join(parts, -4)


def _steps(
    layout: Layout, cohort: Cohort, courses: Sequence[Treatments], after: Float[np.ndarray, "subjects after"]
) -> Float[np.ndarray, "plans subjects"]:
    """About how many steps each future takes, which is what its memory grows with."""
    span = after.max() / layout.scaling.per_model_time(cohort.time_unit)
    return DOSE_STEPS * np.array([np.diff(course.offsets) for course in courses]) + span + after.shape[1]


def _solve(
    ensemble: Ensemble,
    states: States,
    cohort: Cohort,
    subjects: Int[np.ndarray, " kept"],
    courses: Sequence[Treatments],
    after: Float[np.ndarray, "subjects after"],
) -> Forecast:
    layout, plans = ensemble.layout, len(courses)
    unit, owner = layout.scaling.per_model_time(cohort.time_unit), np.tile(subjects, plans)
    rows = Treatments.join(courses)
    counts = np.diff(rows.offsets)
    times = (after / unit).round(DIGITS)[owner]
    events = layout.events(rows, np.minimum((rows.time / unit).round(DIGITS), times.max(1).repeat(counts)))
    future = Future(layout, ensemble.visits, events, times, owner, layout.scaling.encode_static(cohort)[owner])
    parts = ensemble.forecast(states, future)
    return Forecast(
        *(part.reshape(*part.shape[:-3], plans, len(subjects), *part.shape[-2:]).swapaxes(-4, -3) for part in parts)
    )
