"""What really happened after each subject's decision, cut into steps on one grid and into segments between its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from cdeite.grid import Grid
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.endings import endings
from irregular_data.last_values import last_values
from irregular_data.policy import Table

STEPS, MOST_STEPS = 32, 100  # In a horizon.
SAME = 1e-6  # Times this close to the grid, as a share of the horizon, are on it.

Times = Float[np.ndarray, " times"]
Mask = Bool[np.ndarray, " segments"]
Rows = Int[np.ndarray, " rows"]


def regular_grid(decision: Decision, horizon: float) -> Times:
    """The records' own periods, if they have any, and finer steps if follow-up can end within one."""
    cohort = decision.cohort
    since, ends = cohort.time - decision.at[cohort.owner], cohort.ends - decision.at
    later = since > SAME * horizon
    found = Grid.of(torch.from_numpy(cohort.owner[later]), torch.from_numpy(since[later]))
    spacing = found.spacing or horizon / STEPS
    if horizon > MOST_STEPS * spacing:
        spacing *= np.ceil(horizon / STEPS / spacing)
    elif not found.holds(torch.from_numpy(ends)).all():
        spacing /= max(round(STEPS * spacing / horizon), 1)
    return spacing * np.arange(np.ceil(horizon / spacing - SAME) + 1)


def nearest(values: Times, rising: Times) -> Times:
    return rising[((rising[1:] + rising[:-1]) / 2).searchsorted(values)]


def snapped(times: Times, grid: Times) -> Times:
    return np.where(abs(times - (point := nearest(times, grid))) <= SAME * grid[-1], point, times)


@dataclass(frozen=True, eq=False)
class FollowUp:
    """A segment starts at each point of the grid and at each row. Segments are in order of subject and time.

    One of no length is an instant that was recorded, and after which the subject was censored.
    """

    cohort: Cohort  # Its times count from the decision.
    grid: Times
    end: Float[np.ndarray, " subjects"]
    event: Int[np.ndarray, " subjects"]  # The one that ended follow-up, or -1.
    lane: Int[np.ndarray, " segments"]
    start: Float[np.ndarray, " segments"]
    is_visit: Mask  # Whether it starts with a measurement.

    @classmethod
    def of(cls, decision: Decision, events: Sequence[str], grid: Times) -> FollowUp:
        cohort = decision.cohort
        owner, event = cohort.owner, endings(cohort, events)
        time, end = snapped(cohort.time - decision.at[owner], grid), snapped(cohort.ends - decision.at, grid)
        # A period's outcome is recorded as it ends, so that alone does not show that the next period began.
        begins = (cohort.variable >= len(cohort.names("outcome"))) | ~np.isin(time, grid)
        is_kept = (time >= 0) & (time < grid[-1])
        is_kept &= (time < end[owner]) | ((time == end[owner]) & (event[owner] < 0) & begins)
        lane, step = ((grid[:-1] < end[:, None]) | (grid[:-1] == 0)).nonzero()
        lane, start = np.append(lane, owner[is_kept]), np.append(grid[step], time[is_kept])
        is_visit = np.append(np.zeros(len(step), bool), ~cohort.is_treatment[is_kept])
        order = np.lexsort((~is_visit, start, lane))
        order = order[(np.diff(lane[order], prepend=-1) != 0) | (np.diff(start[order], prepend=-1) != 0)]
        return cls(
            replace(cohort, time=time, followed=None), grid, end, event, lane[order], start[order], is_visit[order]
        )

    @cached_property
    def step(self) -> Int[np.ndarray, " segments"]:
        return self.grid.searchsorted(self.start, "right") - 1

    @cached_property
    def is_first(self) -> Mask:
        """Whether it starts a step."""
        return self.start == self.grid[self.step]

    @property
    def spans(self) -> tuple[Rows, Rows]:
        """The first and the last segment of each subject's each step."""
        return np.flatnonzero(self.is_first), np.flatnonzero(np.roll(self.is_first, -1))

    @cached_property
    def is_final(self) -> Mask:
        """Whether it is its subject's last."""
        return np.diff(self.lane, append=-1) != 0

    @cached_property
    def stop(self) -> Float[np.ndarray, " segments"]:
        return np.where(self.is_final, np.minimum(self.end[self.lane], self.grid[-1]), np.roll(self.start, -1))

    @cached_property
    def ending(self) -> Int[np.ndarray, " segments"]:
        """The event that it ends in, or -1."""
        return np.where(self.is_final & (self.end[self.lane] <= self.grid[-1]), self.event[self.lane], -1)

    @cached_property
    def completes(self) -> Mask:
        """Whether it reaches the end of its step with no event."""
        return (self.stop == self.grid[self.step + 1]) & (self.ending < 0)

    @cached_property
    def steps(self) -> list[Rows]:
        """Each step's segments."""
        order = self.step.argsort(kind="stable")
        return np.split(order, self.step[order].searchsorted(np.arange(1, len(self.grid) - 1)))

    def measured(self, rows: Rows, time: Times) -> Table:
        """The last values by these times. One that was measured after a dose of the same instant is not yet known."""
        return last_values(self._measurements, self.lane[rows], time).value

    @cached_property
    def running(self) -> Table:
        """Each treatment as a segment starts, before that instant's orders. A bolus is 0, and an unset choice -1."""
        return self._held(np.nextafter(self.start, -np.inf))

    @cached_property
    def given(self) -> Table:
        """And after them."""
        given, doses = self._held(self.start), self.cohort.where(self.cohort.is_treatment)
        is_bolus = np.array([one.kind == "bolus" for one in doses.variables])[doses.variable]
        # Complex numbers sort by their real part first.
        keys, wanted = self.lane + 1j * self.start, doses.owner + 1j * doses.time
        segment = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        own = is_bolus & (keys[segment] == wanted)
        np.add.at(given, (segment[own], doses.variable[own] - self.first_treatment), doses.value[own])
        return given

    @property
    def first_treatment(self) -> int:
        return len(self.cohort.variables) - len(self.cohort.names("treatment"))

    def _held(self, time: Times) -> Table:
        doses, treatments = self.cohort.where(self.cohort.is_treatment), self.cohort.variables[self.first_treatment :]
        doses = replace(doses, variable=doses.variable - self.first_treatment, variables=treatments)
        latest, blank = last_values(doses, self.lane, time).value, [-bool(one.categories) for one in treatments]
        return np.where(np.isnan(latest) | np.array([not one.holds for one in treatments], bool), blank, latest)

    @cached_property
    def _measurements(self) -> Cohort:
        cohort, owner = self.cohort, self.cohort.owner
        dose = np.maximum.accumulate(np.where(cohort.is_treatment, np.arange(len(owner)), 0))
        is_late = cohort.is_treatment[dose] & (owner[dose] == owner) & (cohort.time[dose] == cohort.time)
        delayed = replace(cohort, time=np.where(is_late, np.nextafter(cohort.time, np.inf), cohort.time))
        return replace(delayed.where(~cohort.is_treatment), variables=cohort.variables[: self.first_treatment])
