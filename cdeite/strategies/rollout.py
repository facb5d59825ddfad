"""The g-formula, course by course: simulate each visit, let the plan answer it, and feed both back to the filter."""

from __future__ import annotations

from itertools import count
from typing import NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr
from scipy.stats import mode

from cdeite.likelihoods.random_numbers import DRAWS, Rounds, uniforms
from cdeite.likelihoods.readings import as_charted, draw_readings
from cdeite.models.chart import Belief
from cdeite.models.readout import risks_of
from cdeite.models.usual_care import UsualCare
from cdeite.strategies.incidence import across, then
from irregular_data.cohort import offsets_of
from irregular_data.decision import Treatments
from irregular_data.layout import VALUE_LIMIT
from irregular_data.policy import Executor, Policy, Table, Times, reached
from solvers.control import Control
from solvers.schedule import Events, Kind


class Start(NamedTuple):
    """What is known at the decision, with a row for each subject and plan."""

    belief: Belief
    latest: Table
    is_visit: Bool[np.ndarray, " rows"]  # Whether usual care has yet to answer a measurement of that very instant.
    unit: float  # The model's unit of time, in the cohort's.
    pauses: list[float]  # Periods of further stops, which keep the integral of a hazard accurate.


class Moment(NamedTuple):
    """Each lane at one time. `fate` ends in each event's incidence, the chance of none, and its integral."""

    centre: Float[np.ndarray, "*lanes readings"]
    variance: Float[np.ndarray, "*lanes readings"]
    hazard: Float[np.ndarray, "*lanes 1+doubts events"]  # Per unit of the cohort's time.
    chance: Float[np.ndarray, "*lanes 1+doubts binary"]
    fate: Float[np.ndarray, "*lanes 1+doubts events+2"]


class Rollout:
    """DRAWS lanes for each row of `start`. Each goes from stop to stop of its own, and queries are side steps."""

    def __init__(self, start: Start, course: Treatments, policy: Policy, after: Float[np.ndarray, " after"]) -> None:
        ensemble = start.belief.ensemble
        self.layout, self.risks, self.seed = ensemble.layout, risks_of(ensemble), ensemble.networks[0].seed
        self.unit, self.after, self.usual = start.unit, after, list(policy.usual)
        self.row, self.draw = np.divmod(np.arange(len(start.latest) * DRAWS), DRAWS)
        self.belief, variables = start.belief.take(torch.from_numpy(self.row)), self.layout.scaling.variables
        self.executor = Executor(variables, course.take(self.row), policy.rules, start.latest[self.row], start.pauses)
        self.rounds = Rounds.draw(ensemble.networks[0].visits, after.max() / self.unit, self.seed)
        self.now, self.visit = np.zeros(len(self.row)), np.zeros(len(self.row), np.int64)
        self.is_visit = start.is_visit[self.row]
        self.readings = np.full((len(self.row), self.layout.readings), np.nan)  # Those not yet fed to the filter.
        self.doses = np.full((len(self.row), len(variables)), np.nan)
        self.alarms = np.full(self.doses.shape, np.inf)  # When usual care next gives each treatment unprompted.
        self.rang = np.zeros(self.doses.shape, bool)
        self.unsummed = np.zeros(self.doses.shape)
        self.checkpoints: list[tuple[np.ndarray, ...]] = []

    def run(self) -> Moment:
        """Arrays that begin with (draws, rows, after)."""
        lanes, end = np.arange(len(self.row)), self.after.max()
        moment = self._look(self.belief)
        answers = Moment(*(part[:, None].repeat(len(self.after), 1) for part in moment))
        waiting = np.tile(self.after > 0, (len(lanes), 1))
        for stop in count():
            self._treat(stop)
            visit = self.rounds.time[self.draw, self.visit] * self.unit
            until = np.minimum(np.minimum(self.executor.next_stop(), visit), self.alarms.min(1)).clip(max=end)
            lane, query = (waiting & reached(self.after, until[:, None])).nonzero()
            if len(lane):
                _, there = self._step(self.belief.take(torch.from_numpy(lane)), lane, self.after[query], moment)
                for table, part in zip(answers, there, strict=True):
                    table[lane, query] = part
                waiting[lane, query] = False
            if not waiting.any():
                break
            (self.belief, moment), self.now = self._step(self.belief, lanes, until, moment), until
            self.is_visit, self.rang = reached(visit, until), reached(self.alarms, until[:, None])
            self._measure(moment)
        return Moment(*(part.reshape(len(lanes) // DRAWS, DRAWS, *part.shape[1:]).swapaxes(0, 1) for part in answers))

    def average_course(self) -> Treatments:
        """A fixed schedule for each row: the mean of its draws' doses, at the stops that they all share."""
        holds, variables = self.executor.holds, self.layout.scaling.variables
        lane, time, doses = map(np.concatenate, zip(*self.checkpoints, strict=True))
        order = lane.argsort(kind="stable")
        rank = np.arange(len(lane)) - np.searchsorted(lane[order], lane[order])
        order = order[np.lexsort((lane[order], rank, self.row[lane[order]]))].reshape(-1, DRAWS)
        row, time, doses = self.row[lane[order[:, 0]]], time[order].min(1), np.nan_to_num(doses[order], nan=-1)
        mean = doses[:, 0] + (doses - doses[:, :1]).mean(1)  # Exact where the draws agree.
        if choices := [index for index, variable in enumerate(variables) if variable.categories]:
            mean[:, choices] = mode(doses[..., choices], axis=1).mode
        before = np.where(np.diff(row, prepend=-1)[:, None] == 0, np.roll(mean, 1, 0), 0)
        before[np.ix_(np.diff(row, prepend=-1) != 0, choices)] = -1
        stop, variable = ((mean != before * holds) & (mean >= 0)).nonzero()
        offsets = offsets_of(np.bincount(row[stop], minlength=len(self.row) // DRAWS))
        return Treatments(
            offsets, time[stop], variable, mean[stop, variable], self.executor.course.known_until[::DRAWS]
        )

    def _step(
        self, belief: Belief, lanes: Int[np.ndarray, " kept"], until: Times, before: Moment
    ) -> tuple[Belief, Moment]:
        """`belief` holds these lanes, and `before` every lane."""
        later, everyone = belief.advance(self._control(lanes, until)), np.arange(len(lanes))
        moment = self._look(later)
        if not moment.hazard.size:
            return later, moment

        def hazards_at(rows: np.ndarray, times: Times) -> np.ndarray:
            own = belief if np.array_equal(rows, everyone) else belief.take(torch.from_numpy(rows))
            return self._look(own.advance(self._control(lanes[rows], times))).hazard

        step = across(hazards_at, everyone, (self.now[lanes], until), (before.hazard[lanes], moment.hazard))
        return later, moment._replace(fate=then(before.fate[lanes], step))

    def _look(self, belief: Belief) -> Moment:
        """The fate is that of no time at all."""
        centre, variance = belief.expect()
        hazard, chance = self.risks.read(belief, centre) if self.risks else np.zeros((2, len(centre), 1, 0))
        fate = np.zeros((*hazard.shape[:2], hazard.shape[2] + 2))
        fate[..., -2] = 1
        return Moment(centre.double().numpy(), variance.double().numpy(), hazard / self.unit, chance, fate)

    def _measure(self, moment: Moment) -> None:
        noise, scaling = self.rounds.noise[self.draw, self.visit], self.layout.scaling
        values = draw_readings(self.layout, moment.centre, moment.variance, noise)
        if self.risks:
            values[:, self.risks.binary] = ndtr(-noise[:, self.risks.binary]) < moment.chance[:, 0]
            values[~self.risks.is_measured(self.belief)] = np.nan
        self.readings = np.where(self.rounds.seen[self.draw, self.visit] & self.is_visit[:, None], values, np.nan)
        self.visit += self.is_visit
        charted = np.full(self.doses.shape, np.nan)
        for slot in self.layout.slots:
            if slot.kind == Kind.READING and slot.level < 0:
                charted[:, slot.variable] = as_charted(scaling.scales[slot.variable], self.readings[:, slot.column])
        self.executor.note(charted)

    def _treat(self, stop: int) -> None:
        executor, is_over = self.executor, reached(self.after.max(), self.now) & (stop > 0)
        shared = np.flatnonzero(reached(executor.next_stop(), self.now) & ~is_over)
        doses = executor.due(self.now)
        if self.usual:
            care = cast(UsualCare, self.belief.ensemble.followers["care"])
            first, kinds = doses.shape[1] - len(care.doses), len(care.doses)
            luck = np.split(uniforms([self.seed, stop, 2], 3 * kinds)[self.draw], 3, 1)
            # What goes on running is known before usual care decides whether to change it.
            executor.give(self.now, np.where(executor.holds, doses, np.nan))
            self.doses = executor.running.copy()
            chosen = care.decide(*self._aside(), self.is_visit, self.rang[:, first:], (luck[0], luck[1]))
            doses[:, self.usual] = chosen[:, np.array(self.usual) - first]
        executor.give(self.now, np.where(is_over[:, None], np.nan, doses))
        self.doses = np.where(executor.holds, executor.running, np.where(doses > 0, doses, np.nan))
        if self.usual:
            wait = care.wait(*self._aside(), luck[2])[:, np.array(self.usual) - first]
            self.alarms[:, self.usual] = self.now[:, None] + wait * self.unit
        self.unsummed += np.nan_to_num(self.doses) * ~executor.holds
        self.checkpoints.append((shared, self.now[shared], np.where(executor.holds, self.doses, self.unsummed)[shared]))
        self.unsummed[shared] = 0

    def _aside(self) -> tuple[Belief, torch.Tensor]:
        """What the model of usual care knows after this instant's events so far, and the inputs that then hold."""
        lanes = np.arange(len(self.row))
        is_input = [slot.kind == Kind.INPUT for slot in self.layout.slots]
        inputs = torch.from_numpy(np.nan_to_num(self._slots(lanes)[:, is_input])).float()
        return self.belief.only("chart", "care").advance(self._control(lanes, self.now)), inputs

    def _slots(self, lanes: Int[np.ndarray, " kept"]) -> Float[np.ndarray, "kept slots"]:
        columns, scales, doses = [self.readings[lanes]], self.layout.scaling.scales, self.doses[lanes]
        for slot in self.layout.slots[self.layout.readings :]:
            dose = doses[:, slot.variable]
            columns.append(scales[slot.variable].apply(dose) if slot.level < 0 else dose == slot.level)
        return np.column_stack(columns).clip(-VALUE_LIMIT, VALUE_LIMIT)

    def _control(self, lanes: Int[np.ndarray, " kept"], until: Times) -> Control:
        """This instant's readings and doses, and the flow from them."""
        table, (_, kind, column, _) = self._slots(lanes), np.array(self.layout.slots).T
        (lane, slot), start = (~np.isnan(table)).nonzero(), self.now[lanes] / self.unit
        offsets = offsets_of(np.bincount(lane, minlength=len(lanes)))
        events = Events(offsets, start[lane], kind[slot], column[slot], table[lane, slot])
        return self.layout.control(events, until / self.unit, self.belief.static.numpy()[lanes], start)
