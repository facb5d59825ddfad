"""Rollouts that keep each course's visits, for questions about whole courses and not only their mean."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr

from cdeite.likelihoods.readings import Readings, as_charted, draw_readings
from cdeite.models.data import chunks
from cdeite.models.ensemble import Ensemble, Expected, States
from cdeite.models.state import assign, map_state, take
from cdeite.strategies.base import Arrays, joined
from cdeite.strategies.fixed_plans import encode_histories
from cdeite.strategies.gformula import CHUNK_EVENTS
from cdeite.strategies.rollout import COURSES, Lanes, Moment, Rollout, Start
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.errors import DataError
from irregular_data.policy import Policy, Table, Times, grouped, split
from solvers.threads import one_thread_each, workers

LANES, STOPS = 4096, 200_000  # The courses that are simulated at once, and the stops that they have between them.
MOST_STOPS = 1_000_000  # Of one subject's courses under one plan, which cannot be split.


class Visit(NamedTuple):
    """What was expected and what was found. A course with fewer visits than the others has the rest at infinity."""

    time: Float[np.ndarray, "*lanes"]
    event_free: Float[np.ndarray, "*lanes"]
    centre: Float[np.ndarray, "*lanes readings"]
    variance: Float[np.ndarray, "*lanes readings"]
    noise: Float[np.ndarray, "*lanes readings"]
    seen: Bool[np.ndarray, "*lanes readings"]
    latest: Float[np.ndarray, "*lanes variables"]


class Charting(Rollout):
    def __init__(
        self, ensemble: Ensemble, start: Start, course: Treatments, policy: Policy, unit: float, courses: int
    ) -> None:
        super().__init__(ensemble, start, course, policy, unit, draws=np.arange(courses)[None])
        self.start, self.event_free, self.visited = start, np.ones(len(self.row)), 0 * self.row
        self.log: list[tuple[Lanes, Lanes, Visit]] = []

    def visits(self) -> Visit:
        """Arrays that begin with (courses, rows, visits)."""
        shape, blank = (len(self.row), 1 + self.visited.max()), np.zeros(self.layout.readings)
        padding = Visit(np.array(np.inf), np.array(0.0), blank, blank + 1, blank, blank > 0, self.executor.latest[0])
        table = map_state(lambda part: np.broadcast_to(part, shape + part.shape).copy(), padding)
        for lanes, rank, visit in self.log:
            assign(table, (lanes, rank), visit)
        return map_state(self.by_course, table)

    def by_course(self, part: Float[np.ndarray, " lanes *rest"]) -> Float[np.ndarray, "courses rows *rest"]:
        return part.reshape(len(self.row) // self.courses, self.courses, *part.shape[1:]).swapaxes(0, 1)

    def _step(self, lanes: Lanes, until: Times, before: Moment) -> tuple[States, Moment]:
        """A lane's last step before a visit is the one that leads to it, since queries branch off first."""
        states, moment = super()._step(lanes, until, before)
        self.event_free[lanes] = moment.survival.event_free[:, 0]
        return states, moment

    def _measure(self, expected: Expected) -> None:
        super()._measure(expected)
        found = (self.appointments.noise, ~np.isnan(self.readings), self.executor.current)
        visit = Visit(self.now, self.event_free, expected.centre, expected.variance, *found)
        lanes = np.flatnonzero(self.is_visit)
        self.log.append((lanes, self.visited[lanes], take(visit, lanes)))
        self.visited[lanes] += 1


def measurements(ensemble: Ensemble, moment: Moment, noise: Readings) -> Table:
    """What a visit with this noise would chart, if it measured everything, beside the treatments in force."""
    layout, expected, lanes = ensemble.layout, moment.expected, moment.latest.shape[:-1]
    moments = np.broadcast_arrays(expected.centre, expected.variance, noise)
    scaled = draw_readings(layout, *(part.reshape(np.prod(lanes), -1) for part in moments))
    scaled = scaled.reshape(expected.centre.shape)
    values = moment.latest.copy()
    for variable, _, column, level in layout.slots[: layout.readings]:
        if level < 0:
            values[..., variable] = as_charted(layout.scaling.scales[variable], scaled[..., column])
        else:
            values[scaled[..., column] == 1, variable] = level
    for outcome, (likelihood, own) in ensemble.regression.outcomes.items():
        values[..., outcome] = likelihood.sample(expected.parameters[..., 0, own], ndtr(moments[2][..., outcome]))
    return values.clip(*layout.scaling.limits)


def rows_at_once(ensemble: Ensemble, decision: Decision, plans: Mapping[str, Plans], after: Times, draws: int) -> int:
    """How many subjects' courses fit in memory together."""
    visits = after.max() / ensemble.layout.scaling.per_model_time(decision.cohort.time_unit)
    orders = max(decision.sizes(plan, after.max()).max() for plan in plans.values())
    if draws * (stops := len(after) + visits + orders) > MOST_STOPS:
        raise DataError(
            f"draws={draws:,} courses, each with about {stops:,.0f} times, visits, doses and reviews, make over "
            f"{MOST_STOPS:,} steps for one subject and plan. Ask for fewer draws or times."
        )
    return max(int(min(LANES, STOPS / stops) / max(draws, COURSES)), 1)


def simulate(
    ensemble: Ensemble,
    decision: Decision,
    plans: Mapping[str, Plans],
    after: Times,
    draws: int,
    summarise: Callable[[Charting, Moment, Int[np.ndarray, " rows"], int], Arrays],
) -> Arrays:
    """Arrays that begin with (subjects, plans). `summarise` makes them from a rollout of some subjects under one plan.

    There are at least `draws` courses: never too few to rank, and each with its antithetic twin.
    """
    unit, courses = ensemble.layout.scaling.per_model_time(decision.cohort.time_unit), max(draws + draws % 2, COURSES)
    orders = [split(decision, plan, after.max()) for plan in plans.values()]

    @torch.no_grad()
    @np.errstate(all="ignore")  # A lane that fails has NaN.
    def answer(chunk: np.ndarray) -> Arrays:
        own, columns = decision.take(chunk), []
        start = Start.of(ensemble, own, encode_histories(ensemble, own.history, own.at))
        for plan, (course, policies) in enumerate(orders):
            groups, parts = grouped([policies[subject] for subject in chunk]), []
            for policy, rows in groups.items():
                rollout = Charting(ensemble, take(start, rows), course.take(chunk[rows]), policy, unit, courses)
                parts.append(summarise(rollout, rollout.run(after), chunk[rows], plan))
            columns.append(take(joined(parts), np.concatenate(list(groups.values())).argsort()))
        return map_state(lambda *parts: np.stack(parts, 1), *columns)

    rows = rows_at_once(ensemble, decision, plans, after, draws)
    with one_thread_each() as cores, workers(cores) as pool:
        work = np.maximum(decision.history.counts * rows / CHUNK_EVENTS, 1)
        return joined(list(pool.map(answer, chunks(work, rows))))
