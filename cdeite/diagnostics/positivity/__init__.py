"""Positivity flags that need no model: how far a history and a plan lie from the training cohort, and in what way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from cdeite.diagnostics.positivity import doses, grid, histories, propensity, protocols
from cdeite.diagnostics.positivity.exposure import DOSE, USED, Drugs
from cdeite.diagnostics.positivity.limits import TINY, Arrays, Ratios
from cdeite.diagnostics.positivity.summary import Summary
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Treatments
from irregular_data.scaling import Scaling

__all__ = ["THRESHOLD", "Positivity", "Summary"]

THRESHOLD = 0.5  # The score of something exactly at its limit.
NO_BASELINE = "almost nobody in training had an outcome measured as the record began, before any treatment"
SAMPLE_SUBJECTS, SAMPLE_EVENTS, LEAST_SUBJECTS = 5000, 1_000_000, 200

Scores = dict[str, Float[np.ndarray, "#subjects #plans #after"]]


@dataclass(frozen=True, eq=False)
class Positivity:
    """The limits of what a training cohort shows. It holds aggregates only."""

    limits: Arrays
    drugs: Drugs
    horizon: float  # In the scaling's time unit.

    @classmethod
    def fit(
        cls, cohort: Cohort, scaling: Scaling, horizon: float, variables: Sequence[int] | None = None
    ) -> Positivity:
        """Learn from a cohort aligned to `scaling`, or from a fixed sample of a large one.

        The propensities read these measured `variables`, best first, or else the most measured numbers.
        """
        # Where events are all there is to learn, time in follow-up is evidence even without a row.
        is_followed = (cohort.ends > cohort.starts) & (not cohort.names("outcome"))
        usable = np.flatnonzero((cohort.counts > 0) | is_followed)
        size = np.clip(SAMPLE_EVENTS // cohort.counts[usable].mean(), LEAST_SUBJECTS, SAMPLE_SUBJECTS)
        cohort = cohort.take(np.sort(np.random.default_rng(0).permutation(usable)[: int(size)]))
        ends = cohort.ends
        positivity = cls({}, Drugs(scaling), horizon)
        began, span = np.fmin(cohort.starts, ends), positivity._horizon_in(cohort.time_unit)
        for rules in (doses, protocols, histories, grid):
            positivity.limits.update(rules.learn(cohort, positivity.drugs, span, began, ends))
        positivity.limits.update(propensity.learn(cohort, positivity.drugs, span, began, ends, variables))
        return positivity

    def arrays(self) -> Arrays:
        return {name: np.ascontiguousarray(array) for name, array in self.limits.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays, scaling: Scaling, horizon: float) -> Positivity:
        return cls(dict(arrays), Drugs(scaling), horizon)

    def assess(self, decision: Decision, courses: Sequence[Treatments], after: Float[np.ndarray, " after"]) -> Scores:
        """A score from 0 to 1 for each way in which a forecast may lack support. Below `THRESHOLD` it is a flag.

        The decision's cohort is aligned to the scaling, and `courses` and `after` are in its time unit.
        """
        return self.judge(self.summarise(decision), courses, after, decision.cohort.time_unit)

    def summarise(self, decision: Decision) -> Summary:
        return Summary.of(decision, self.drugs, self._horizon_in(decision.cohort.time_unit))

    def judge(
        self, summary: Summary, courses: Sequence[Treatments], after: Float[np.ndarray, " after"], time_unit: str
    ) -> Scores:
        """`assess`, for histories already summarised."""
        times, back = np.unique(np.asarray(after, float), return_inverse=True)
        horizon = self._horizon_in(time_unit)
        ratios = self._of_plans(summary, courses, times, horizon)
        known = np.stack([course.known_until for course in courses], 1)[..., None]
        ratios["the record ends before this time"] = (times > known + 1e-6 * horizon) / TINY
        age = summary.elapsed[:, None, None] + np.zeros(known.shape) + times / horizon
        ratios[grid.REASON] = grid.ratio(self.limits, age)
        ratios[NO_BASELINE] = (age == 0) * ~self.limits["has_baseline"] / TINY
        past = histories.ratios(self.limits, self.drugs, summary)
        scores = dict(zip(ratios, _score(np.stack(list(ratios.values())))[..., back], strict=True))
        return scores | dict(zip(past, _score(np.stack(list(past.values())))[..., None, None], strict=True))

    def _horizon_in(self, time_unit: str) -> float:
        return self.drugs.scaling.convert(self.horizon, time_unit)

    def _of_plans(
        self, summary: Summary, courses: Sequence[Treatments], after: Float[np.ndarray, " after"], horizon: float
    ) -> Ratios:
        """The worst violation ratio up to each of the rising times `after`. A lane is one subject under one plan."""
        drugs, shape = self.drugs, (len(courses), len(summary.elapsed), len(after))
        rows = Treatments.join(courses)
        lanes = np.arange(len(rows.known_until))
        start, elapsed = np.tile(summary.exposure, (len(courses), 1, 1)), np.tile(summary.elapsed, len(courses))
        start[..., DOSE] = 0  # A course states what goes on running.

        def expose(times: np.ndarray) -> np.ndarray:
            return drugs.expose(rows, horizon, lanes.repeat(len(times)), np.tile(times, len(lanes)), start=start)

        owner, asked = lanes.repeat(np.diff(rows.offsets)), expose(after)
        exposure = np.concatenate([asked, drugs.expose(rows, horizon, owner, rows.time, inclusive=True, start=start)])
        age = np.append(elapsed[:, None] + after / horizon, elapsed[owner] + rows.time / horizon)
        # A dose ends a wait, so its instant is judged by what had been given before it.
        waited, is_first = doses.untreated(exposure), np.diff(owner, prepend=-1) != 0
        waited[len(asked) :] = np.roll(waited[len(asked) :], 1, 0)
        waited[len(asked) :][is_first] = np.tile(doses.untreated(summary.exposure), (len(courses), 1))[owner[is_first]]
        instants = doses.ratios(self.limits, drugs, exposure, waited, age)
        instants |= protocols.ratios(self.limits, drugs, exposure, age)
        table = np.reshape(list(instants.values()), (len(instants), len(age))).T
        steps = np.zeros((len(lanes), len(after) + 1, len(instants)))
        np.maximum.at(steps, (owner, after.searchsorted(rows.time, "right")), table[len(asked) :])
        worst = np.maximum.accumulate(steps[:, :-1], 1).reshape(*shape, len(instants))
        worst = np.maximum(worst, table[: len(asked)].reshape(worst.shape))

        # Cumulative use never falls, so where a query ends before a window's edge, the use is the smaller of the two.
        width = len(drugs.names)
        at_edges = expose(propensity.EDGES * horizon)[..., USED].reshape(*shape[:2], 1, len(propensity.EDGES), width)
        used = np.minimum(at_edges.swapaxes(-1, -2), asked[..., USED].reshape(*shape, width, 1))
        planned = propensity.actions(used, after[:, None, None] / horizon, drugs).swapaxes(0, 1)
        ratios = dict(zip(instants, worst.transpose(3, 1, 0, 2), strict=True))
        return ratios | propensity.ratios(self.limits, drugs, summary, planned)


def _score(ratio: np.ndarray) -> np.ndarray:
    """Falls from 1 to 0 as a violation ratio grows, through `THRESHOLD` at the limit."""
    return 1 / (1 + np.square(np.square(ratio.clip(max=1e6))))
