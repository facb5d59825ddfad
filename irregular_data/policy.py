"""Carry out adaptive plans, whose doses depend on what is measured, one instant at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.plan import Plan, Rule
from irregular_data.ragged import offsets_of
from irregular_data.variables import Variable, dosed

Times = Float[np.ndarray, " lanes"]
Table = Float[np.ndarray, "lanes variables"]  # NaN where there is nothing.
SAME = 1e-9  # Times this close, as a share of their size, are one instant.


def reached(time: np.ndarray, now: np.ndarray | float) -> np.ndarray:
    """Whether `time` has come by `now`, allowing for round-off."""
    return time <= now * (1 + SAME)


class Policy(NamedTuple):
    """The part of a plan whose doses depend on measurements still to come."""

    rules: tuple[Rule, ...] = ()
    usual: tuple[int, ...] = ()  # The positions of the treatments that are left to usual care.

    @classmethod
    def of(cls, plan: Plan, variables: Sequence[Variable]) -> Policy:
        for rule in plan.rules:
            rule.require_possible(variables)
        named = {order.name for order in plan.orders} | {rule.name for rule in plan.rules}
        free = [index for index, one in enumerate(variables) if one.role == "treatment" and one.name not in named]
        return cls(plan.rules, tuple(free) if plan.base == "usual" else ())


def is_adaptive(plans: Plans) -> bool:
    each = plans.values() if isinstance(plans, Mapping) else [plans]
    return any(isinstance(plan, Plan) and plan.adaptive for plan in each)


def split(decision: Decision, plans: Plans, until: float) -> tuple[Treatments, list[Policy]]:
    """The doses that the plans fix in advance, and each subject's policy for the rest."""
    distinct, which = decision.assign(plans)
    policies = [Policy.of(plan, decision.cohort.variables) for plan in distinct]
    fixed = plans.fixed if isinstance(plans, Plan) else {subject: plan.fixed for subject, plan in plans.items()}
    return decision.treatments(fixed, until), [policies[index] for index in which]


def grouped(policies: Sequence[Policy]) -> dict[Policy, Int[np.ndarray, " members"]]:
    """The positions at which each distinct policy occurs."""
    groups: dict[Policy, list[int]] = {}
    for position, policy in enumerate(policies):
        groups.setdefault(policy, []).append(position)
    return {policy: np.array(positions) for policy, positions in groups.items()}


class Executor:
    """Carries out fixed doses and rules in a batch of lanes. A lane is one simulated course, on its own clock.

    A caller advances each lane to its `next_stop`, `note`s what was measured, and `give`s the doses that are `due`.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        course: Treatments,
        rules: Sequence[Rule],
        latest: Table,
        pauses: Sequence[float] = (),
    ) -> None:
        """`latest` has each variable's last value. Lanes also stop at each multiple of the periods in `pauses`."""
        self.variables, self.course, self.rules = variables, course, rules
        self.holds = np.array([variable.holds for variable in variables])
        self.latest = latest.copy()
        # Rates start at zero, since `course` states at time 0 every one that goes on running.
        self.running = np.tile([0.0 if one.is_rate else np.nan for one in variables], (len(latest), 1))
        self.periods = np.array([*(rule.every for rule in rules), *pauses])
        self.reviews = np.zeros((len(latest), len(self.periods)))
        self.pointer, self.times = course.offsets[:-1].copy(), np.append(course.time, np.inf)
        self.log = [tuple(np.empty(0, kind) for kind in (int, float, int, float))]

    def next_stop(self) -> Times:
        """When each lane has its next fixed dose, review or pause."""
        return np.minimum(self._next_order(), (self.reviews * self.periods).min(1, initial=np.inf))

    def note(self, values: Float[np.ndarray, "lanes measured"]) -> None:
        """Record new measurements of the first variables. NaN keeps the last value."""
        np.copyto(self.latest[:, : values.shape[1]], values, where=~np.isnan(values))

    def due(self, now: Times) -> Table:
        """The orders of this instant: fixed ones, then each rule's. Boluses add up, and the last rate wins."""
        doses = np.full(self.latest.shape, np.nan)

        def order(lanes: np.ndarray, variable: np.ndarray | int, value: np.ndarray) -> None:
            doses[lanes, variable] = value + np.nan_to_num(doses[lanes, variable]) * ~self.holds[variable]

        while len(lanes := np.flatnonzero(reached(self._next_order(), now))):
            order(lanes, self.course.variable[self.pointer[lanes]], self.course.value[self.pointer[lanes]])
            self.pointer[lanes] += 1
        reviewed = reached(self.reviews * self.periods, now[:, None])
        self.reviews += reviewed
        by_name = {variable.name: self.latest[:, index] for index, variable in enumerate(self.variables)}
        for rule, is_due in zip(self.rules, reviewed.T, strict=False):
            value = np.where(rule.condition.holds(by_name), rule.value, np.array(rule.otherwise, float))
            lanes = np.flatnonzero(is_due & ~np.isnan(value))
            order(lanes, list(by_name).index(rule.name), value[lanes])
        return doses

    def give(self, now: Times, doses: Table) -> None:
        """Log the doses that change anything: a bolus above zero, or a new rate or choice."""
        lane, variable = (~np.isnan(doses) & (doses != np.where(self.holds, self.running, 0))).nonzero()
        self.log.append((lane, now[lane], variable, doses[lane, variable]))
        np.copyto(self.running, doses, where=self.holds & ~np.isnan(doses))

    def given(self) -> Treatments:
        """The treatments that each lane has been given so far."""
        lane, *rows = map(np.concatenate, zip(*self.log, strict=True))
        time, variable, value = (part[lane.argsort(kind="stable")] for part in rows)
        offsets = offsets_of(np.bincount(lane, minlength=len(self.latest)))
        return Treatments(offsets, time, variable, value, self.course.known_until)

    def _next_order(self) -> Times:
        return np.where(self.pointer < self.course.offsets[1:], self.times[self.pointer], np.inf)


def delivered(
    course: Treatments, variables: Sequence[Variable], after: Float[np.ndarray, " after"]
) -> Float[np.ndarray, "lanes after dosed"]:
    """The total of each bolus, and the integral of each rate, before these times."""
    lanes = len(course.offsets) - 1
    lane = np.repeat(np.arange(lanes), np.diff(course.offsets))
    order = np.lexsort((course.variable, lane))
    lane, time, variable, value = (part[order] for part in (lane, course.time, course.variable, course.value))
    ends = np.full(len(time), np.inf)
    ends[:-1] = np.where((np.diff(lane) == 0) & (np.diff(variable) == 0), time[1:], np.inf)
    is_rate = np.array([one.is_rate for one in variables])[variable]
    totals = np.zeros((lanes, len(after), len(variables)))
    for index, until in enumerate(after):
        share = np.where(is_rate, np.minimum(ends, until) - time, 1) * ~reached(until, time)
        np.add.at(totals[:, index], (lane, variable), value * share)
    return totals[..., [variable.name in dosed(variables) for variable in variables]]
