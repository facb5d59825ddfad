"""Carry out adaptive plans, whose doses depend on what is measured, one instant at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from irregular_data.conditions import Known, Static, known_features, known_values
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.errors import DataError
from irregular_data.orders import Order, Shift, treatment
from irregular_data.plan import Plan
from irregular_data.ragged import offsets_of
from irregular_data.rules import Rule
from irregular_data.variables import Variable, dosed

Times = Float[np.ndarray, " lanes"]
Table = Float[np.ndarray, "lanes variables"]  # NaN where there is nothing.
SAME = 1e-9  # Times this close, as a share of their size, are one instant.


def reached(time: np.ndarray | float, now: np.ndarray | float) -> np.ndarray:
    """Whether `time` has come by `now`, allowing for round-off."""
    return np.less_equal(time, now * (1 + SAME))


def overlaid(under: Table, over: Table) -> Table:
    """`over`, and `under` where that has nothing."""
    return np.where(np.isnan(over), under, over)


class Grace(NamedTuple):
    """An order that usual care may start at any time up to its deadline."""

    position: int
    dose: float
    start: float
    deadline: float
    is_exact: bool  # Whether only this very dose starts it, as for a choice or a stop. Otherwise any but 0 does.

    @classmethod
    def of(cls, order: Order, plan: Plan, variables: Sequence[Variable]) -> Grace:
        position, dose = order.on(variables)
        others = [other for other in plan.orders if other is not order and other.name == order.name]
        if (
            plan.base == "observed"
            or any(rule.name == order.name for rule in plan.rules)
            or any(other.start <= order.deadline and order.start <= other.deadline for other in others)
            or any(order.start < (other.stop or 0) <= order.deadline for other in others)
        ):
            raise DataError(
                f"{plan!r} leaves {order.name!r} to usual care from {order.start:g} to {order.deadline:g}, but also "
                "sets it then by another order, a rule or the record. Leave out that, or the grace period."
            )
        return cls(position, dose, order.start, order.deadline, order.kind == "choice" or dose == 0)

    def answer(self, now: Times, running: Times, natural: Times) -> Times:
        """`running` and `natural` are its own treatment's."""
        both = np.stack([running, natural])
        has_started = (both == self.dose if self.is_exact else np.abs(both) > 0).any(0)
        doses = np.where(has_started | reached(self.deadline, now), self.dose, natural)
        return np.where(reached(self.start, now) & reached(now, self.deadline), doses, np.nan)


class Policy(NamedTuple):
    """The part of a plan whose doses depend on measurements still to come. Treatments are given by position."""

    rules: tuple[Rule, ...] = ()
    usual: tuple[int, ...] = ()  # Those on which usual care has a say.
    governed: tuple[int, ...] = ()  # Those that rules set.
    shifts: tuple[tuple[int, Shift], ...] = ()  # Of usual care's doses.
    graces: tuple[Grace, ...] = ()

    @classmethod
    def of(cls, plan: Plan, variables: Sequence[Variable], static: Static | None = None) -> Policy:
        rules = tuple(rule.on(variables, {} if static is None else static) for rule in plan.rules)
        governed = tuple(sorted({treatment(rule.name, variables)[0] for rule in rules}))
        graces = tuple(Grace.of(order, plan, variables) for order in plan.orders if order.grace)
        usual, shifts = {grace.position for grace in graces}, []
        if plan.base == "usual":
            named = {order.name for order in plan.orders} | {rule.name for rule in rules}
            usual |= {index for index, one in enumerate(variables) if one.role == "treatment" and one.name not in named}
            for name in sorted(named & {shift.name for shift in plan.shifts}):
                raise DataError(f"{plan!r} shifts usual care's {name!r}, but also orders it. Keep one of the two.")
            shifts = [shift.on(variables) for shift in plan.shifts]
        moving = tuple((position, shift) for position, shift in shifts if (shift.times, shift.plus) != (1, 0))
        return cls(rules, tuple(sorted(usual)), governed, moving, graces)

    @property
    def stops(self) -> list[float]:
        """When `answer` may give a dose unprompted. A grace period's deadline is among the plan's fixed orders."""
        return sorted({grace.start for grace in self.graces} | ({0.0} if self.shifts else set()))

    def answer(
        self, now: Times, running: Table, natural: Table, restates: Bool[np.ndarray, " lanes"] | None = None
    ) -> Table:
        """What the plan gives of the treatments in `usual`, if usual care orders `natural` at this instant.

        `running` is what is in force if usual care does nothing. In the lanes that `restates` marks, a rate that usual
        care leaves alone counts as its dose, and is shifted. By default those are the lanes at the decision.
        """
        doses, restates = np.full(natural.shape, np.nan), now == 0 if restates is None else restates
        doses[:, self.usual] = natural[:, self.usual]
        for position, shift in self.shifts:
            is_left = restates & np.isnan(doses[:, position]) & (not shift.of_bolus)
            doses[:, position] = shift.apply(np.where(is_left, running[:, position], doses[:, position]))
        doses[:, [grace.position for grace in self.graces]] = np.nan
        for grace in self.graces:
            own = grace.answer(now, running[:, grace.position], natural[:, grace.position])
            np.copyto(doses[:, grace.position], own, where=~np.isnan(own))
        return doses


def is_adaptive(plans: Plans) -> bool:
    each = plans.values() if isinstance(plans, Mapping) else [plans]
    return any(isinstance(plan, Plan) and plan.adaptive for plan in each)


def split(decision: Decision, plans: Plans, until: float) -> tuple[Treatments, list[Policy]]:
    """The doses that the plans fix in advance, and each subject's policy for the rest."""
    distinct, which = decision.assign(plans)
    policies = [Policy.of(plan, decision.cohort.variables, decision.cohort.static) for plan in distinct]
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
        features: Known | None = None,
        stops: Sequence[float] = (),
    ) -> None:
        """`latest` has each variable's last value, and `features` the static ones.

        Lanes also stop at each multiple of the periods in `pauses`, and at the rising times in `stops`.
        """
        self.variables, self.course, self.rules, self.features = variables, course, rules, dict(features or {})
        self.positions = [treatment(rule.name, variables)[0] for rule in rules]
        self.stops, self.passed = np.append(stops, np.inf), np.zeros(len(latest), int)
        self.holds = np.array([variable.holds for variable in variables])
        self.latest = latest.copy()
        # Rates start at zero, since `course` states at time 0 every one that goes on running.
        self.running = np.tile([0.0 if one.is_rate else np.nan for one in variables], (len(latest), 1))
        self.periods = np.array([*(rule.every for rule in rules), *pauses])
        self.reviews = np.zeros((len(latest), len(self.periods)))
        self.pointer, self.times = course.offsets[:-1].copy(), np.append(course.time, np.inf)
        self.log = [tuple(np.empty(0, kind) for kind in (int, float, int, float))]

    @classmethod
    def of(
        cls, decision: Decision, course: Treatments, policy: Policy, rows: Int[np.ndarray, " lanes"] | None = None
    ) -> Executor:
        """For a course and a policy from `split`. `rows` has each lane's subject, and by default each has one lane."""
        cohort, rows = decision.cohort, np.arange(len(decision)) if rows is None else rows
        features = {name: column[rows] for name, column in known_features(cohort.static).items()}
        return cls(cohort.variables, course.take(rows), policy.rules, decision.latest[rows], (), features, policy.stops)

    @property
    def current(self) -> Table:
        """Each measurement's last value, and each rate and choice in force."""
        return np.where(self.holds, self.running, self.latest)

    def next_stop(self) -> Times:
        """When each lane has its next fixed dose, review, pause or other stop."""
        review = (self.reviews * self.periods).min(1, initial=np.inf)
        return np.minimum(np.minimum(self._next_order(), review), self.stops[self.passed])

    def note(self, values: Float[np.ndarray, "lanes measured"]) -> None:
        """Record new measurements of the first variables. NaN keeps the last value."""
        np.copyto(self.latest[:, : values.shape[1]], values, where=~np.isnan(values))

    def due(self, now: Times) -> Table:
        """The orders of this instant: fixed ones, then each rule's. Boluses add up, and the last rate wins.

        Rules see this instant's fixed orders, but not each other's.
        """
        doses = np.full(self.latest.shape, np.nan)

        def order(lanes: np.ndarray, variable: np.ndarray | int, value: np.ndarray) -> None:
            doses[lanes, variable] = value + np.nan_to_num(doses[lanes, variable]) * ~self.holds[variable]

        while len(lanes := np.flatnonzero(reached(self._next_order(), now))):
            order(lanes, self.course.variable[self.pointer[lanes]], self.course.value[self.pointer[lanes]])
            self.pointer[lanes] += 1
        reviewed = reached(self.reviews * self.periods, now[:, None])
        self.reviews += reviewed
        self.passed = np.maximum(self.passed, reached(self.stops, now[:, None]).sum(1))
        if reviewed[:, : len(self.rules)].any():
            known = self.features | known_values(self.variables, overlaid(self.current, doses))
            for rule, position, is_due in zip(self.rules, self.positions, reviewed.T, strict=False):
                value = rule.dose(known)
                lanes = np.flatnonzero(is_due & ~np.isnan(value))
                order(lanes, position, value[lanes])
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
