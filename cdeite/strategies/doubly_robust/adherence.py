"""What a plan would order along the real records, and where those depart from it."""

from typing import NamedTuple

import numpy as np

from cdeite.strategies.doubly_robust.follow_up import MOST_STEPS, SAME, FollowUp, Mask, Rows, Times, snapped
from irregular_data.decision import Decision, Plans
from irregular_data.policy import Executor, Policy, Table, grouped, split

OFF_GRID = 0.05  # If more of the real changes than this fall within steps, only weights can adjust for them.
IN_RANGE = 0.95  # A regression is not trusted with a plan that has fewer of its doses within the real ones' range.


def _executors(decision: Decision, plans: Plans, horizon: float) -> list[tuple[Rows, Policy, Executor]]:
    """One for each policy, with the subjects that it treats."""
    course, policies = split(decision, plans, horizon)
    return [
        (lanes, policy, Executor(decision.cohort.variables, course.take(lanes), policy.rules, decision.latest[lanes]))
        for policy, lanes in grouped(policies).items()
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
        changes = (real.given != real.running).any(1)
        ordered, first = real.running.copy(), real.first_treatment
        for lanes, policy, executor in _executors(decision, plans, real.grid[-1]):
            usual = np.array(policy.usual, int) - first
            own = np.isin(real.lane, lanes)
            ordered[np.ix_(own, usual)] = real.given[np.ix_(own, usual)]
            for time, segments in zip(real.grid, real.steps, strict=False):
                rows = segments[real.is_first[segments] & own[segments]]
                lane, now = lanes.searchsorted(real.lane[rows]), np.full(len(lanes), time + SAME * real.grid[-1])
                executor.latest[lane, :first] = real.measured(rows, real.start[rows])
                doses = executor.due(now)
                executor.give(now, doses)
                if changes[segments[real.is_first[segments]]].any() or not np.isnan(doses).all():
                    planned = np.where(executor.holds, np.nan_to_num(executor.running, nan=-1), np.nan_to_num(doses))
                    planned = planned[lane, first:]
                    planned[:, usual] = real.given[np.ix_(rows, usual)]
                    ordered[rows] = planned
        deviates = ~np.isclose(ordered, real.given, atol=0).all(1)
        is_inside = ((real.given.min(0) <= ordered) & (ordered <= real.given.max(0))).all(1)
        shares = [is_inside[rows[real.is_first[rows]]].mean() if len(rows) else 0 for rows in real.steps]
        regressible = int(np.cumprod(np.greater_equal(shares, IN_RANGE)).sum())
        return cls(ordered, deviates, regressible * bool(changes[~real.is_first].sum() <= OFF_GRID * changes.sum()))

    def followers(self, real: FollowUp) -> Rows:
        """How many have kept to the plan, under follow-up or until an event, by the end of each step."""
        left = np.where(real.event < 0, real.end, np.inf)
        np.minimum.at(left, real.lane[self.deviates], real.start[self.deviates])
        return len(left) - np.sort(left).searchsorted(real.grid[1:])
