"""Each step of follow-up as a row for each subject, whatever happened within it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from cdeite.strategies.doubly_robust.adherence import Adherence
from cdeite.strategies.doubly_robust.basis import FeatureMap, Features
from cdeite.strategies.doubly_robust.follow_up import Rows
from cdeite.strategies.doubly_robust.weights import Weights

PENALTIES = (3, 30)  # As in `FeatureMap.penalty`.

Values = Float[np.ndarray, " rows"]


class Transition(NamedTuple):
    """The subjects who begin one step."""

    lane: Int[np.ndarray, " rows"]
    observed: Features  # With the treatment that they were given.
    departs: Bool[np.ndarray, " rows"]  # From the plan, with that treatment.
    adhering: Values
    # The rest are weighted for those who left during the step.
    events: Float[np.ndarray, "rows events"]
    completing: Values
    returning: Values
    onward: Features  # Times the next step's coefficients, this is the expected result from then on.


@dataclass(frozen=True, eq=False)
class Steps:
    """A step is built when it is asked for, since a large cohort's would not all fit in memory."""

    basis: FeatureMap
    plan: Adherence
    weights: Weights
    events: int

    def segments(self, index: int) -> Rows:
        """Of those who were followed for any of this step."""
        real, rows = self.basis.real, self.basis.real.steps[index]
        return rows[~real.is_first[rows] | (real.stop[rows] > real.start[rows])]

    def __getitem__(self, index: int) -> Transition:
        """A subject who leaves counts with what was expected at that point, which those who stay then cancel."""
        real, rows, (_, staying, returning) = self.basis.real, self.segments(index), self.weights
        is_first = real.is_first[rows]
        first, row = rows[is_first], is_first.cumsum() - 1
        after, rank = staying[rows], np.arange(len(rows)) - np.flatnonzero(is_first)[row]
        for place in (np.flatnonzero(rank == one) for one in range(1, rank.max() + 1)):
            after[place] = np.minimum(after[place] * after[place - 1], self.cap)
        last, final = rows[np.roll(is_first, -1)], after[np.roll(is_first, -1)]
        completing = final * real.completes[last]
        carried, ordered = completing * returning[last], self.plan.ordered[first]

        lost = np.where(is_first, 1, np.roll(after, 1)) - after
        some = np.flatnonzero(lost)
        totals = csr_array((lost[some], (row[some], np.arange(len(some)))), (len(first), len(some)))
        onward = totals @ self.basis(rows[some], ordered[row[some]])
        back = np.flatnonzero((carried > 0) & ~real.is_final[last])
        upcoming = self.basis(last[back] + 1, self.plan.ordered[last[back] + 1])
        onward[back] += carried[back, None] * upcoming
        if len(back) and (completing != carried).any():  # Of those who never came back, expect what the others showed.
            closing = self.basis.closing(last, real.given[first])
            gram = closing[back].T @ closing[back] + np.diag(self.basis.penalty(*PENALTIES))
            onward += (completing - carried)[:, None] * closing @ np.linalg.solve(gram, closing[back].T @ upcoming)

        events = final[:, None] * (real.ending[last, None] == np.arange(self.events))
        start = self.basis(first, real.given[first]), self.plan.deviates[first], self.weights.adhering[first]
        return Transition(real.lane[first], *start, events, completing, carried, onward)

    @cached_property
    def planned(self) -> Features:
        """Everyone at the decision, with the plan's first orders."""
        first = np.flatnonzero(self.basis.real.start == 0)
        return self.basis(first, self.plan.ordered[first])

    @property
    def cap(self) -> float:
        """The bound on a weight of Gruber and others (2022). It rises with the cohort, so its bias vanishes."""
        count = len(self.basis.real.end)
        return float(np.sqrt(count) * np.log(count) / 5)
