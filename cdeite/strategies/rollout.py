"""The g-formula, course by course: simulate each visit, let the plan answer it, and feed both back to the model."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr
from scipy.stats import mode
from torch import Tensor

from cdeite.grid import TOLERANCE
from cdeite.likelihoods.random_numbers import antithetic
from cdeite.likelihoods.readings import as_charted, draw_readings
from cdeite.models.ensemble import Ensemble, Expected, States
from cdeite.models.state import assign, map_state, take
from cdeite.models.treatment import UsualCare
from cdeite.strategies.appointments import Appointments
from cdeite.strategies.incidence import Hazards, Survival, across
from irregular_data.cohort import offsets_of
from irregular_data.conditions import Known, known_features
from irregular_data.decision import Decision, Treatments
from irregular_data.layout import VALUE_LIMIT
from irregular_data.policy import Executor, Policy, Table, Times, overlaid, reached
from solvers.control import Control
from solvers.schedule import Events, Kind

COURSES = 32  # That are simulated for each subject and plan.
COMMON = np.arange(COURSES)[None]  # Every row gets the same random numbers.
PAUSES = 8  # The fewest stops in a horizon.
Lanes = Int[np.ndarray, " kept"]


class Start(NamedTuple):
    """What is known at the decision, with a row for each subject and plan."""

    states: States
    static: Float[Tensor, "rows static"]
    latest: Table
    is_visit: Bool[np.ndarray, " rows"]  # Whether usual care has yet to answer a measurement of that very instant.
    features: Known  # The static ones, as rules read them.

    @classmethod
    def of(cls, ensemble: Ensemble, decision: Decision, states: States) -> Start:
        history = decision.history
        static = torch.tensor(ensemble.layout.scaling.encode_static(history), dtype=torch.float32)
        measured_now = ~history.is_treatment & (history.time == decision.at[history.owner])
        is_visit = np.append(False, measured_now)[history.offsets[1:]] & (history.counts > 0)
        is_visit |= (history.counts == 0) & ~(history.starts < decision.at)  # Doses are ordered as a record starts.
        return cls(ensemble.without_draws(states), static, decision.latest, is_visit, known_features(history.static))


class Moment(NamedTuple):
    """Each lane at one time."""

    expected: Expected
    survival: Survival  # Since the decision.
    latest: Table  # The last charted values, and the rates and choices that ran up to this time.


class Rollout:
    """Some courses, or lanes, for each row of `start`. Each lane stops at its own visits, orders and reviews.

    A query branches off from the stop before it, so that asking changes no course. Times are in the cohort's unit.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        start: Start,
        course: Treatments,
        policy: Policy,
        unit: float,
        reviews: Sequence[float] = (),
        draws: Int[np.ndarray, "#rows courses"] = COMMON,
    ) -> None:
        """`unit` is the model's unit of time. `reviews` are periods of further stops.

        `draws` numbers each course's random numbers.
        """
        self.ensemble, self.layout, self.seed = ensemble, ensemble.layout, ensemble.members[0].seed
        self.courses, self.draws = draws.shape[1], draws.size
        self.row = np.arange(len(start.latest)).repeat(self.courses)
        self.draw = np.broadcast_to(draws, (len(start.latest), self.courses)).ravel()
        # Hazards and usual care's intensities are read at stops, so those must not be far apart.
        chart, has_intensities = ensemble.chart, ensemble.regression.size or ensemble.care
        pauses = [*reviews, *([chart.horizon * unit / PAUSES] if chart and has_intensities else [])]
        self.states, self.static, latest, self.is_visit, features = take(start, self.row)
        variables, course = self.layout.scaling.variables, course.take(self.row)
        self.executor = Executor(variables, course, policy.rules, latest, pauses, features, policy.stops)
        self.unit, self.policy, self.usual = unit, policy, list(policy.usual)
        self.now, self.appointments = np.zeros(len(self.row)), Appointments(ensemble, self.draw, self.draws)
        # This instant's readings and doses, which the model has yet to be fed.
        self.readings, self.doses = (
            np.full((len(self.row), self.layout.readings), np.nan),
            np.full(latest.shape, np.nan),
        )
        self.next_usual = np.full(latest.shape, np.inf)  # When usual care next gives each treatment, if not at a visit.
        self.next_tick = np.full(len(self.row), np.inf)  # The next point of usual care's grid, if doses are shifted.
        self.unsummed = np.zeros(latest.shape)  # Boluses since the last stop that all of a row's lanes share.
        self.shared_stops: list[tuple[np.ndarray, ...]] = []

    def run(self, after: Float[np.ndarray, " after"]) -> Moment:
        """Arrays that begin with (courses, rows, after)."""
        lanes, end = np.arange(len(self.row)), after.max()
        expected = self.ensemble.emit(self.states, self.static)
        moment = Moment(expected, Survival.under(self._hazards(expected), self.now), self.executor.latest.copy())
        answers = map_state(lambda part: part[:, None].repeat(len(after), 1), moment)
        waiting = np.tile(after > 0, (len(lanes), 1))
        is_due = np.ones(len(lanes), bool)
        for stop in count():
            self._treat(stop, reached(end, self.now) & (stop > 0))
            self._book(np.flatnonzero(is_due))
            visit = self.appointments.time * self.unit
            until = np.min([self.executor.next_stop(), visit, self._next_care(visit)], 0).clip(max=end)
            lane, query = (waiting & reached(after, until[:, None])).nonzero()
            if len(lane):
                assign(answers, (lane, query), self._step(lane, after[query], take(moment, lane))[1])
                waiting[lane, query] = False
            if not waiting.any():
                break
            if len(active := np.flatnonzero(waiting.any(1))) == len(lanes):
                self.states, moment = self._step(lanes, until, moment)
            else:  # Some courses have far more stops than the others.
                assign((self.states, moment), active, self._step(active, until[active], take(moment, active)))
            self.now = until
            is_due = reached(visit, until) & waiting.any(1)
            # Where real records have no measurements there is no visit, for readings or for usual care to answer.
            self.is_visit = is_due & bool(self.ensemble.visits.patterns.any())
            if self.ensemble.chart:
                self.is_visit &= self.ensemble.chart.is_measured(self.states["chart"])
            self._measure(moment.expected)
        shape = (len(lanes) // self.courses, self.courses)
        return map_state(lambda part: part.reshape(*shape, *part.shape[1:]).swapaxes(0, 1), answers)

    def given(self) -> list[Treatments]:
        """For each course, the doses that every row got."""
        lanes = self.executor.given()
        return [lanes.take(np.arange(course, len(self.row), self.courses)) for course in range(self.courses)]

    def average_course(self) -> Treatments:
        """A fixed schedule for each row: the mean of its draws' doses, at the stops that they all share."""
        holds, variables = self.executor.holds, self.layout.scaling.variables
        lane, time, doses = map(np.concatenate, zip(*self.shared_stops, strict=True))
        order = lane.argsort(kind="stable")
        rank = np.arange(len(lane)) - np.searchsorted(lane[order], lane[order])
        order = order[np.lexsort((lane[order], rank, self.row[lane[order]]))].reshape(-1, self.courses)
        row, time, doses = self.row[lane[order[:, 0]]], time[order].min(1), np.nan_to_num(doses[order], nan=-1)
        mean = doses[:, 0] + (doses - doses[:, :1]).mean(1)  # Exact where the draws agree.
        if choices := [index for index, variable in enumerate(variables) if variable.categories]:
            mean[:, choices] = mode(doses[..., choices], axis=1).mode
        before = np.where(np.diff(row, prepend=-1)[:, None] == 0, np.roll(mean, 1, 0), 0)
        before[np.ix_(np.diff(row, prepend=-1) != 0, choices)] = -1
        changes = mean != before * holds
        changes[:, choices] &= mean[:, choices] >= 0  # An unset choice is -1.
        stop, variable = changes.nonzero()
        offsets = offsets_of(np.bincount(row[stop], minlength=len(self.row) // self.courses))
        return Treatments(
            offsets, time[stop], variable, mean[stop, variable], self.executor.course.known_until[:: self.courses]
        )

    def _step(self, lanes: Lanes, until: Times, before: Moment) -> tuple[States, Moment]:
        states, expected = self._advance(lanes, until)
        if not self.ensemble.regression.events:
            return states, Moment(expected, before.survival, self.executor.current[lanes])
        ends = (self._hazards(before.expected), self._hazards(expected))
        step = across(lambda some, at: self._hazards(self._advance(some, at)[1]), lanes, (self.now[lanes], until), ends)
        return states, Moment(expected, before.survival.then(step), self.executor.current[lanes])

    def _advance(self, lanes: Lanes, until: Times) -> tuple[States, Expected]:
        is_all = np.array_equal(lanes, np.arange(len(self.row)))
        states, static = (self.states, self.static) if is_all else take((self.states, self.static), lanes)
        states = self.ensemble.advance(states, self._control(lanes, until))
        return states, self.ensemble.emit(states, static)

    def _hazards(self, expected: Expected) -> Hazards:
        return self.ensemble.regression.hazards(expected.parameters) / self.unit

    def _measure(self, expected: Expected) -> None:
        """Draw every reading, and keep those that this instant's visits take."""
        layout, noise, charted = self.layout, self.appointments.noise, np.full(self.doses.shape, np.nan)
        values, own_values = draw_readings(layout, expected.centre, expected.variance, noise), {}
        for outcome, (likelihood, own) in self.ensemble.regression.outcomes.items():
            drawn = likelihood.sample(expected.parameters[:, 0, own], ndtr(noise[:, outcome]))
            own_values[outcome] = drawn.clip(*layout.scaling.limits[:, outcome])
            values[:, outcome] = layout.scaling.scales[outcome].apply(own_values[outcome])
        seen = self.appointments.seen(values) & self.is_visit[:, None]
        self.readings = np.where(seen, values, np.nan)
        for variable, _, column, level in layout.slots[: layout.readings]:
            if variable in own_values:
                charted[:, variable] = np.where(seen[:, column], own_values[variable], np.nan)
            elif level < 0:
                charted[:, variable] = as_charted(layout.scaling.scales[variable], self.readings[:, column])
            else:
                charted[self.readings[:, column] == 1, variable] = level
        self.executor.note(charted.clip(*layout.scaling.limits))

    def _treat(self, stop: int, is_over: Bool[np.ndarray, " lanes"]) -> None:
        executor, care = self.executor, self.ensemble.care if self.usual else None
        shared, doses = np.flatnonzero(reached(executor.next_stop(), self.now) & ~is_over), executor.due(self.now)
        if care:
            first, uniforms = (
                doses.shape[1] - len(care.doses),
                antithetic([self.seed, stop, 2], self.draws, 3 * len(care.doses)),
            )
            whether, which, when = np.split(uniforms[self.draw], 3, 1)
            # What goes on running is known before usual care decides whether to change it.
            executor.give(self.now, np.where(executor.holds, doses, np.nan))
            self.doses, is_due = executor.running.copy(), reached(self.next_usual[:, first:], self.now[:, None])
            features, age = self._known_to(care)
            if not stop:  # No earlier stop has drawn a wait that could end at the decision.
                is_due = care.is_due(features, age, whether) & ~self.is_visit[:, None]
            natural = np.full(doses.shape, np.nan)
            natural[:, first:] = care.decide(features, self.is_visit & care.is_open(age), is_due, (whether, which))
            restates = self._tick(stop, care, age) if care.spacing and self.policy.shifts else None
            doses = overlaid(doses, self.policy.answer(self.now, executor.running, natural, restates))
        executor.give(self.now, np.where(is_over[:, None], np.nan, doses))
        self.doses = np.where(executor.holds, executor.running, np.where(doses > 0, doses, np.nan))
        if care:
            wait = care.wait(*self._known_to(care), when)[:, np.array(self.usual) - first]
            self.next_usual[:, self.usual] = self.now[:, None] + wait * self.unit
        self.unsummed += np.nan_to_num(self.doses) * ~executor.holds
        self.shared_stops.append(
            (shared, self.now[shared], np.where(executor.holds, self.doses, self.unsummed)[shared])
        )
        self.unsummed[shared] = 0

    def _tick(self, stop: int, care: UsualCare, age: Float[np.ndarray, "lanes 1"]) -> Bool[np.ndarray, " lanes"]:
        """Which lanes are at a point of usual care's grid, where a rate is a dose even if it does not change."""
        is_tick, ticks = reached(self.next_tick, self.now) if stop else care.is_open(age), age[:, 0] / care.spacing
        wait = (np.floor(ticks + 10 * TOLERANCE) + 1 - ticks).round(3) * care.spacing * self.unit
        self.next_tick = np.where(is_tick | (stop == 0), self.now + wait, self.next_tick)
        return is_tick

    def _next_care(self, visit: Times) -> Times:
        """When usual care next acts, if not at a visit."""
        if self.ensemble.care and np.isfinite(self.next_tick).any():
            # Round-off must not make two stops of one point of the grid, or its dose would be shifted twice.
            slack = 10 * TOLERANCE * self.ensemble.care.spacing * self.unit
            tick = self.next_tick = np.where(abs(visit - self.next_tick) < slack, visit, self.next_tick)
            self.next_usual = np.where(abs(self.next_usual - tick[:, None]) < slack, tick[:, None], self.next_usual)
        return np.minimum(self.next_usual.min(1), self.next_tick)

    def _book(self, lanes: Lanes) -> None:
        if len(lanes):
            states = self._just_now(lanes, "monitoring") if self.ensemble.monitoring else {}
            self.appointments.book(lanes, self.now[lanes] / self.unit, states, self.static[lanes])

    def _known_to(self, care: UsualCare) -> tuple[Tensor, Float[np.ndarray, "lanes 1"]]:
        """Its features, and the record's age."""
        states = self._just_now(np.arange(len(self.row)), "care")
        return care.features(states["care"], states["chart"], self.static), states["chart"].age.double().numpy()

    def _just_now(self, lanes: Lanes, part: str) -> States:
        """The chart and this other part's state, after this instant's events so far."""
        before = take({name: self.states[name] for name in ("chart", part)}, lanes)
        states = self.ensemble.advance(before, self._control(lanes, self.now[lanes]))
        is_input = np.array([slot.kind == Kind.INPUT for slot in self.layout.slots])
        running = torch.from_numpy(np.nan_to_num(self._slots(lanes)[:, is_input])).float()
        return states | {"chart": states["chart"]._replace(running=running)}

    def _slots(self, lanes: Lanes) -> Float[np.ndarray, "kept slots"]:
        columns, scales, doses = [self.readings[lanes]], self.layout.scaling.scales, self.doses[lanes]
        for slot in self.layout.slots[self.layout.readings :]:
            dose = doses[:, slot.variable]
            columns.append(scales[slot.variable].apply(dose) if slot.level < 0 else dose == slot.level)
        return np.column_stack(columns).clip(-VALUE_LIMIT, VALUE_LIMIT)

    def _control(self, lanes: Lanes, until: Times) -> Control:
        """This instant's readings and doses, and the flow from them."""
        table, (_, kind, column, _) = self._slots(lanes), np.array(self.layout.slots).T
        (lane, slot), start = (~np.isnan(table)).nonzero(), self.now[lanes] / self.unit
        offsets = offsets_of(np.bincount(lane, minlength=len(lanes)))
        events = Events(offsets, start[lane], kind[slot], column[slot], table[lane, slot])
        return self.layout.control(events, until / self.unit, self.static.numpy()[lanes], start)
