"""Cut records at a decision time, and spell out what each plan gives from then on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from irregular_data.cohort import Cohort
from irregular_data.cohort_data import locate
from irregular_data.conditions import Known, known_features, known_values
from irregular_data.endings import DISCHARGE, endings
from irregular_data.errors import DataError
from irregular_data.history import decision_times, known_by
from irregular_data.last_values import last_values
from irregular_data.plan import Plan
from irregular_data.ragged import offsets_of, spans

Plans = Plan | Mapping[Any, Plan]


class Treatments(NamedTuple):
    """Each subject's treatment events in time order, with times counted from the decision.

    Every rate and choice in force at the decision is stated at time 0, unless it is zero or unset.
    """

    offsets: Int[np.ndarray, " subjects+1"]
    time: Float[np.ndarray, " events"]
    variable: Int[np.ndarray, " events"]
    value: Float[np.ndarray, " events"]
    known_until: Float[np.ndarray, " subjects"]  # Finite where the plan is the record, which ends.

    @property
    def censored(self) -> None:
        """A dose is always exact."""

    def take(self, subjects: Int[np.ndarray, " kept"]) -> Treatments:
        counts = self.offsets[subjects + 1] - self.offsets[subjects]
        rows = spans(self.offsets[subjects], counts)
        return Treatments(
            offsets_of(counts), self.time[rows], self.variable[rows], self.value[rows], self.known_until[subjects]
        )

    @classmethod
    def join(cls, courses: Sequence[Treatments]) -> Treatments:
        counts = np.concatenate([np.diff(course.offsets) for course in courses])
        return cls(offsets_of(counts), *(np.concatenate([one[index] for one in courses]) for index in range(1, 5)))


@dataclass(frozen=True, eq=False)
class Decision:
    """The subjects being asked about, each with a decision time."""

    cohort: Cohort
    at: Float[np.ndarray, " subjects"]
    whole: bool = False  # Whether treatments at the decision time itself are history.
    everyone: Cohort | None = None  # The cohort that these subjects were picked from.

    @classmethod
    def of(cls, cohort: Cohort, at: Any = None) -> Decision:
        """`at` is one time, a mapping from subject to time, a condition, or None for each subject's last event.

        A timedelta counts from each record's start.
        """
        if at is None:
            if (empty := np.isnan(cohort.last)).any():
                subject = cohort.subjects[empty].tolist()[0]
                raise DataError(f"Subject {subject!r} has no timed row to decide at. Give `at`, or leave it out.")
            return cls(cohort, cohort.last, whole=True)
        return cls(*decision_times(cohort, at), everyone=cohort)

    def __len__(self) -> int:
        return len(self.at)

    def take(self, positions: Int[np.ndarray, " kept"]) -> Decision:
        return Decision(self.cohort.take(positions), self.at[positions], self.whole, self.everyone or self.cohort)

    @cached_property
    def is_past(self) -> Bool[np.ndarray, " events"]:
        """What was known by the decision time. A treatment at that time is the plan's, and ends the history."""
        return known_by(self.cohort, self.at, self.whole)

    def ended_in(self, events: Sequence[str]) -> Bool[np.ndarray, "subjects events"]:
        """Whose follow-up had stopped in each of these events by the decision.

        With no stated time the question is about the present, so any stop counts. Only a discharge after the last
        row does not, since that patient lives on.
        """
        is_over = (self.cohort.ends <= self.at) | (self.whole & (endings(self.cohort, [DISCHARGE]) < 0))
        return is_over[:, None] & (endings(self.cohort, events)[:, None] == np.arange(len(events)))

    @cached_property
    def history(self) -> Cohort:
        return self.cohort.where(self.is_past)

    @cached_property
    def latest(self) -> Float[np.ndarray, "subjects variables"]:
        """Each variable's last value in the history, NaN if it has none. A censored one lies just past its limit."""
        return last_values(self.history.past_limits(), np.arange(len(self)), np.full(len(self), np.inf)).value

    @property
    def running(self) -> Float[np.ndarray, "subjects variables"]:
        """The rate or choice in force. An unset choice is NaN, and any other variable 0."""
        holds, is_rate = np.array([(one.holds, one.is_rate) for one in self.cohort.variables]).T
        return np.where(holds, np.where(is_rate, np.nan_to_num(self.latest), self.latest), 0)

    @cached_property
    def known(self) -> Known:
        """What a condition reads at the decision: last values, running treatments and static features."""
        return known_features(self.cohort.static) | known_values(self.cohort.variables, self.latest)

    def treatments(self, plans: Plans, until: float) -> Treatments:
        """What `plans` gives each subject up to `until`. Subjects that a mapping omits get `Plan()`."""
        cohort = self.cohort
        distinct, which = self.assign(plans)
        bases = np.array([plan.base for plan in distinct])[which]
        kinds = np.array([variable.kind for variable in cohort.variables])

        continued, recorded = self._base_doses(distinct, which)
        running = np.where(kinds == "choice", continued >= 0, continued != 0)
        subject, variable = running.nonzero()
        parts = [(subject, np.zeros(len(subject)), variable, continued[running])]

        tables = [np.array(plan.events(cohort.variables, until)).reshape(-1, 3) for plan in distinct]
        counts = np.array([len(table) for table in tables])
        time, column, value = np.concatenate(tables)[spans(offsets_of(counts)[which], counts[which])].T
        ordered = (np.repeat(np.arange(len(self)), counts[which]), time, column.astype(np.int64), value)

        if (observed := bases == "observed").any():
            overridden = np.full(running.shape, np.inf)
            np.minimum.at(overridden, (ordered[0], ordered[2]), ordered[1])
            overridden[:, kinds == "bolus"] = np.inf
            owner = cohort.owner
            since = cohort.time - self.at[owner]
            shown = observed[owner] & cohort.is_treatment & ~self.is_past & (since <= until)
            shown &= since < overridden[owner, cohort.variable]
            parts.append((owner[shown], since[shown], cohort.variable[shown], recorded[shown]))

        subject, time, variable, value = map(np.concatenate, zip(*parts, ordered, strict=True))
        order = np.lexsort((variable, time, subject))  # Stable, so an order comes after what it replaces.
        subject, time, variable, value = subject[order], time[order], variable[order], value[order]
        replaced = np.zeros(len(time), bool)
        replaced[:-1] = (np.diff(subject) == 0) & (np.diff(time) == 0) & (np.diff(variable) == 0)
        keep = ~replaced | (kinds[variable] == "bolus")
        return Treatments(
            offsets_of(np.bincount(subject[keep], minlength=len(self))),
            time[keep],
            variable[keep],
            value[keep],
            np.where(observed, cohort.ends - self.at, np.inf),
        )

    def _base_doses(
        self, distinct: Sequence[Plan], which: Int[np.ndarray, " subjects"]
    ) -> tuple[Float[np.ndarray, "subjects variables"], Float[np.ndarray, " events"]]:
        """What goes on running from the decision, and each recorded value, after each plan's stop and shifts."""
        cohort, running = self.cohort, self.running
        stopped = np.outer(
            np.array([plan.base == "stop" for plan in distinct])[which], [one.is_rate for one in cohort.variables]
        )
        recorded = cohort.value.copy() if any(plan.shifts for plan in distinct) else cohort.value
        for plan, members in zip(distinct, np.split(which.argsort(), np.bincount(which).cumsum()), strict=False):
            for position, shift in (shift.on(cohort.variables) for shift in plan.shifts):
                if shift.of_bolus and plan.base != "observed":
                    raise DataError(
                        f"{plan!r} has no bolus of {shift.name!r} to shift. Start from Plan.usual() or Plan.observed()."
                    )
                running[members, position], stopped[members, position] = shift.apply(running[members, position]), False
                rows = spans(cohort.offsets[members], cohort.counts[members])
                rows = rows[cohort.variable[rows] == position]
                recorded[rows] = shift.apply(recorded[rows])
        return np.where(stopped, 0, running), recorded

    def sizes(self, plans: Plans, until: float) -> Float[np.ndarray, " subjects"]:
        """About how many doses and reviews `plans` orders for each subject."""
        distinct, which = self.assign(plans)
        return np.array([plan.size(until) for plan in distinct], float)[which]

    def first_change(self, course: Treatments) -> Float[np.ndarray, " subjects"]:
        """When the course first gives a bolus, or alters a rate or a choice. Infinite if it never does."""
        running, owner = self.running, np.arange(len(self)).repeat(np.diff(course.offsets))
        stopped = np.nan_to_num(running) != 0
        stopped[owner[course.time == 0], course.variable[course.time == 0]] = False
        first, differs = np.where(stopped.any(1), 0, np.inf), course.value != running[owner, course.variable]
        np.minimum.at(first, owner[differs], course.time[differs])
        return first

    def assign(self, plans: Plans) -> tuple[list[Plan], Int[np.ndarray, " subjects"]]:
        """The distinct plans, and which one each subject gets."""
        if isinstance(plans, Plan):
            return [plans], np.zeros(len(self), np.int64)
        if not isinstance(plans, Mapping) or not all(isinstance(plan, Plan) for plan in plans.values()):
            raise DataError(f"A plan must be a Plan, or a mapping from subject to Plan; got {plans!r:.200}.")
        locate(self.everyone or self.cohort, list(plans), "the plan")
        index: dict[Plan, int] = {}
        which = [index.setdefault(plans.get(subject, Plan()), len(index)) for subject in self.cohort.subjects.tolist()]
        return list(index), np.array(which, np.int64)
