"""What a plan would order along the real records, and where those depart from it."""

from typing import NamedTuple

import numpy as np

from cdeite.strategies.doubly_robust.follow_up import MOST_STEPS, SAME, FollowUp, Mask, Rows, Times, nearest, snapped
from irregular_data.decision import Decision, Plans
from irregular_data.policy import Executor, Policy, Table, grouped, overlaid, split

OFF_GRID = 0.05  # If more of the real changes than this fall within steps, only weights can adjust for them.
# A regression is trusted with a plan if this share of its doses lie this near a real one, beside the real ones' range.
IN_RANGE, NEAR = 0.95, 0.02


def _executors(decision: Decision, plans: Plans, horizon: float) -> list[tuple[Rows, Policy, Executor]]:
    """One for each policy, with the subjects that it treats."""
    course, policies = split(decision, plans, horizon)
    return [
        (lanes, policy, Executor.of(decision, course, policy, lanes)) for policy, lanes in grouped(policies).items()
    ]


def with_orders(grid: Times, decision: Decision, plans: Plans) -> Times | None:
    """The grid, with each time at which the plan orders or reviews. None if no real record could keep to so many."""
    if decision.sizes(plans, grid[-1]).max() > MOST_STEPS**2:
        return None
    times = grid
    for _, _, executor in _executors(decision, plans, grid[-1]):
        while (now := executor.next_stop()).min() < grid[-1]:
            executor.due(np.minimum(now, grid[-1]))
            times = np.union1d(times, snapped(now[now < grid[-1]], times))
            if len(times) > 2 * MOST_STEPS:
                return None
    return times


class Adherence(NamedTuple):
    ordered: Table  # Over segments and treatments, like `FollowUp.given`. Only the start of a step has orders.
    deviates: Mask
    regressible: int  # The steps for which a regression on each step's treatment can stand in for weights.

    @classmethod
    def of(cls, real: FollowUp, decision: Decision, plans: Plans) -> "Adherence":
        changes, ordered = (real.given != real.running).any(1), real.running.copy()
        for lanes, policy, executor in _executors(decision, plans, real.grid[-1]):
            own = np.isin(real.lane, lanes)
            rows = np.flatnonzero(own & changes & ~real.is_first)
            natural = np.where(real.given[rows] != real.running[rows], real.given[rows], np.nan)
            ordered[rows] = overlaid(ordered[rows], _answer(policy, real, rows, real.start[rows], natural))
            for step, segments in enumerate(real.steps):
                first = segments[real.is_first[segments]]
                planned, is_due = _orders(executor, policy, real, step, lanes, first[own[first]])
                # Where neither the plan nor anyone in the cohort acts, there is no decision to model.
                if is_due or not step or changes[first].any():
                    ordered[first[own[first]]] = planned
        deviates = ~np.isclose(ordered, real.given, atol=0).all(1)
        is_inside = np.ones(len(ordered), bool)
        for own, doses in zip(ordered.T, map(np.unique, real.given.T), strict=True):
            is_inside &= abs(nearest(own, doses) - own) <= NEAR * np.ptp(doses)
        shares = [is_inside[rows[real.is_first[rows]]].mean() if len(rows) else 0 for rows in real.steps]
        regressible = int(np.cumprod(np.greater_equal(shares, IN_RANGE)).sum())
        return cls(ordered, deviates, regressible * bool(changes[~real.is_first].sum() <= OFF_GRID * changes.sum()))

    def followers(self, real: FollowUp) -> Rows:
        """How many have kept to the plan, under follow-up or until an event, by the end of each step."""
        left = np.where(real.event < 0, real.end, np.inf)
        np.minimum.at(left, real.lane[self.deviates], real.start[self.deviates])
        return len(left) - np.sort(left).searchsorted(real.grid[1:])


def _orders(
    executor: Executor, policy: Policy, real: FollowUp, step: int, lanes: Rows, rows: Rows
) -> tuple[Table, bool]:
    """The plan's treatments as a step starts, and whether it had an order then. Rules see the real record."""
    lane, first, governed = lanes.searchsorted(real.lane[rows]), real.first_treatment, np.array(policy.governed, int)
    executor.latest[lane, :first] = real.measured(rows, real.start[rows])
    executor.running[np.ix_(lane, governed)] = real.running[np.ix_(rows, governed - first)]
    stop, time = executor.next_stop(), real.grid[step]
    now = np.where(abs(stop - time) <= SAME * real.grid[-1], stop, time)
    executor.give(now, doses := executor.due(now))
    planned = np.where(executor.holds, np.nan_to_num(executor.running, nan=-1), np.nan_to_num(doses))[lane, first:]
    return overlaid(planned, _answer(policy, real, rows, now[lane], real.given[rows])), not np.isnan(doses).all()


def _answer(policy: Policy, real: FollowUp, rows: Rows, now: Times, natural: Table) -> Table:
    """The policy's answer to the real orders. Its tables have a column for every variable."""
    running, natural = (np.pad(part, ((0, 0), (real.first_treatment, 0))) for part in (real.running[rows], natural))
    return policy.answer(now, running, natural)[:, real.first_treatment :]
