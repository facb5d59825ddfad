"""Inverse probabilities of keeping to a plan and of staying under follow-up, each from the other folds' persons."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from cdeite.likelihoods import Bernoulli, Hazard, Likelihood
from cdeite.strategies.doubly_robust.adherence import Adherence
from cdeite.strategies.doubly_robust.basis import FeatureMap, Features
from cdeite.strategies.doubly_robust.cross_fitting import MOST_ROWS, cross_fitted
from cdeite.strategies.doubly_robust.follow_up import Rows
from irregular_data.policy import Table

CHUNK = 50_000  # Rows whose features are in memory at once.
MOST_STRATA = 4  # Distinct orders that each get a model of their own.
LEAST_CHANCE = 0.01

Factors = Float[np.ndarray, " segments"]
Flags = Bool[np.ndarray, " rows"]


class Weights(NamedTuple):
    """For each segment: 0 if the subject left there, and otherwise one over the chance of not leaving."""

    adhering: Factors  # To the plan's orders at the start of a step, and not being censored then.
    staying: Factors  # Under follow-up and on the same treatment, to the segment's end.
    returning: Factors  # For the next step, after completing this one.

    @classmethod
    def of(cls, basis: FeatureMap, plan: Adherence, folds: Int[np.ndarray, " subjects"]) -> "Weights":
        real, models = basis.real, _Models(basis, folds[basis.real.lane])
        adhering, staying, returning = np.ones((3, len(real.lane)))

        first = np.flatnonzero(real.is_first)
        orders, order = np.unique(plan.ordered[first], axis=0, return_inverse=True)
        # Starting, stopping and the first choice of all follow different laws.
        goes_on = (plan.ordered[first] == real.running[first]).all(1)
        strata = 4 * order.ravel() * (len(orders) <= MOST_STRATA) + 2 * goes_on + (real.step[first] > 0)
        adhering[first] = models.at_instants(first, plan.deviates[first], plan.ordered, strata)

        is_lost = real.is_final & ~real.completes & (real.ending < 0)
        is_instant, changes = real.stop == real.start, plan.deviates & ~real.is_first
        trials = np.flatnonzero(real.is_first | real.is_visit)
        leaves = (changes | (is_lost & is_instant))[trials]
        known = np.where(real.is_first[:, None], real.given, real.running)  # A change in a step is what is foretold.
        staying[trials] = models.at_instants(trials, leaves, known, real.is_first[trials])
        adhering[first], staying[first] = adhering[first] * staying[first], 1

        # A change that no visit prompted happens at some rate, as does a loss to follow-up.
        leaves = is_lost | (np.roll(changes & ~real.is_visit, -1) & ~real.is_final)
        flows = np.flatnonzero(~is_instant)
        staying[flows] *= models.in_time(flows, leaves[flows], (real.stop - real.start)[flows] / real.grid[1])
        staying[is_lost] = 0

        last = np.flatnonzero(real.completes & (real.stop < real.grid[-1]))
        returning[last] = models.at_ends(last, real.is_final[last])
        return cls(adhering, staying, returning)


class _Models(NamedTuple):
    basis: FeatureMap
    fold: Int[np.ndarray, " segments"]

    def at_instants(self, rows: Rows, leaves: Flags, given: Table, strata: np.ndarray) -> Factors:
        factors = np.empty(len(rows))
        for own in (strata == stratum for stratum in np.unique(strata)):
            factors[own] = self._at(rows[own], leaves[own], lambda some: self.basis(some, given[some]))
        return factors

    def at_ends(self, rows: Rows, leaves: Flags) -> Factors:
        return self._at(rows, leaves, lambda some: self.basis.closing(some, self.basis.real.given[some]))

    def in_time(self, rows: Rows, leaves: Flags, exposure: Float[np.ndarray, " rows"]) -> Factors:
        given, values = self.basis.real.given, np.column_stack([exposure, leaves])
        scores = self._scores(rows, leaves, lambda some: self.basis(some, given[some]), Hazard(), values)
        return ~leaves / np.maximum(np.exp(-Hazard().rate(scores[:, None]) * exposure), LEAST_CHANCE)

    def _at(self, rows: Rows, leaves: Flags, features: Callable[[Rows], Features]) -> Factors:
        return ~leaves / np.maximum(expit(-self._scores(rows, leaves, features, Bernoulli(), leaves)), LEAST_CHANCE)

    def _scores(
        self,
        rows: Rows,
        leaves: Flags,
        features: Callable[[Rows], Features],
        likelihood: Likelihood,
        values: np.ndarray,
    ) -> Float[np.ndarray, " rows"]:
        """The log odds or log hazard of leaving. Each step has its own intercept, unless nobody leaves in it."""
        step, fold, scores = self.basis.real.step[rows], self.fold[rows], np.full(len(rows), -np.inf)
        counts, left = np.bincount(step), np.bincount(step, leaves)
        steps, random = np.flatnonzero((left > 0) & (left < counts)), np.random.default_rng(0)
        if not len(unsure := np.flatnonzero(np.isin(step, steps))):
            return scores

        def design(some: Rows) -> Features:
            return np.column_stack([features(rows[some]), step[some, None] == steps[1:]])

        sample = np.sort(random.permutation(unsure)[:MOST_ROWS])
        weights = cross_fitted(self.basis, design(sample), values[sample], likelihood, fold[sample])
        for some in np.array_split(unsure, 1 + len(unsure) // CHUNK):
            scores[some] = (design(some) * weights[fold[some]]).sum(1)
        return scores
