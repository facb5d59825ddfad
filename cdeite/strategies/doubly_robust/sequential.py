"""Sequential regression with balanced weights, which gives each subject's doubly robust score.

With V(k) the expected result from step k on, under the plan, and Q(k) the same given the treatment really given at k:

    score = V(0) + sum over k of weight(k) * (reward(k) + V(k + 1) - Q(k))

If the weights are right the sum telescopes, whatever the regressions. If the regressions are right, every term has mean
zero, whatever the weights (Bang and Robins, 2005; Luedtke and others, 2017).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from cdeite.strategies.doubly_robust.adherence import Adherence
from cdeite.strategies.doubly_robust.basis import Basis, Features
from cdeite.strategies.doubly_robust.weights import Weights

WEIGHTED, ORTHOGONAL = "doubly robust", "orthogonal correction"
LEAST_EFFECTIVE, LEAST_BALANCED = 30, 15  # Effective sample sizes, of the inverse weights and of the balancing ones.
LEAST_MASS = 0.9  # Inverse weights average 1, unless some subjects could never have followed the plan.
# Ridge penalties on the straight features, and on the splines and products.
PENALTIES = [(straight, straight * more) for straight in (1, 10, 100, 1000) for more in (1, 10, 100)]
BALANCE, FREE = (3, 100), 0.1  # Those for balancing, and the one on a treatment's own effect.

Values = Float[np.ndarray, " rows"]


class Step(NamedTuple):
    """The subjects who begin one step."""

    lane: Int[np.ndarray, " rows"]
    observed: Features  # With the treatment that they were given.
    adhering: Values
    # The rest are weighted for those who left during the step.
    events: Float[np.ndarray, "rows events"]
    completing: Values
    returning: Values
    onward: Features  # Times the next step's coefficients, this is V(k + 1).


class Balanced(NamedTuple):
    weights: Values
    method: str
    effective: float  # The sample size.


@dataclass(frozen=True, eq=False)
class Sequence:
    basis: Basis
    plan: Adherence
    weights: Weights
    events: int

    def step(self, index: int) -> Step:
        """A subject who leaves counts with V at the point of leaving, which those who stay then cancel."""
        real, rows, (_, staying, returning) = self.basis.real, self.basis.real.steps[index], self.weights
        is_first = real.is_first[rows]
        first, row = rows[is_first], is_first.cumsum() - 1
        after, rank = staying[rows], np.arange(len(rows)) - np.flatnonzero(is_first)[row]
        for place in (np.flatnonzero(rank == one) for one in range(1, rank.max() + 1)):
            after[place] = np.minimum(after[place] * after[place - 1], self._cap)
        last, final = rows[np.roll(is_first, -1)], after[np.roll(is_first, -1)]
        completing = final * real.completes[last]
        carried, ordered = completing * returning[last], self.plan.ordered[first]

        lost = np.where(is_first, 1, np.roll(after, 1)) - after
        some = np.flatnonzero(lost)
        totals = csr_array((lost[some], (row[some], np.arange(len(some)))), (len(first), len(some)))
        onward = totals @ self.basis(rows[some], ordered[row[some]])
        some = np.flatnonzero(completing != carried)
        onward[some] += (completing - carried)[some, None] * self.basis.closing(last[some], ordered[some])
        some = np.flatnonzero((carried > 0) & ~real.is_final[last])
        onward[some] += carried[some, None] * self.basis(last[some] + 1, self.plan.ordered[last[some] + 1])

        events = final[:, None] * (real.ending[last, None] == np.arange(self.events))
        observed = self.basis(first, real.given[first])
        return Step(real.lane[first], observed, self.weights.adhering[first], events, completing, carried, onward)

    def balance(self, steps: int) -> list[Balanced]:
        """Each step's weights, for as many of these steps as the data support.

        They are the inverse weights, moved just enough to make the real subjects resemble those under the plan. Where
        inverse weights fail, that move is all there is: a linear estimate of the Riesz representer.
        """
        real, found = self.basis.real, list[Balanced]()
        count, target = len(real.end), self._planned.sum(0)
        carried, everyone, is_weighted = np.ones(count), np.ones(count), True
        for index in range(steps):
            if len(real.steps[index]) < 2:
                break
            step = self.step(index)
            inverse, kept = np.minimum(carried[step.lane] * step.adhering, self._cap), step.events.sum(1) + step.completing
            everyone *= np.isin(np.arange(count), real.lane[(real.ending >= 0) & (real.step < index)])
            everyone[step.lane] = inverse * kept
            is_weighted = is_weighted and _is_supported(everyone)
            inverse, carried = inverse * is_weighted, np.zeros(count)
            carried[step.lane] = inverse * step.returning
            gram = step.observed.T @ step.observed + np.diag(self._penalty(*BALANCE))
            weights = inverse + step.observed @ np.linalg.solve(gram, target - inverse @ step.observed)
            balanced = count**2 / max(target @ np.linalg.solve(gram, target), 1e-9)
            is_followed = kept.mean() > 0.5 and abs(weights.sum() - target[0]) < 0.1 * count
            if not (is_weighted or (index < self.plan.regressible and is_followed and balanced >= LEAST_BALANCED)):
                break
            method, effective = (WEIGHTED, _effective(everyone)) if is_weighted else (ORTHOGONAL, balanced)
            found.append(Balanced(weights, method, effective))
            target = weights @ step.onward
        return found

    def scores(
        self,
        balanced: list[Balanced],
        outcomes: Float[np.ndarray, "subjects grid outcomes"],
        folds: Int[np.ndarray, " subjects"],
    ) -> Float[np.ndarray, "subjects steps columns"]:
        """By the end of each step: each event's incidence, and then each outcome times being event-free.

        A subject's regressions are those that were fitted without its fold.
        """
        count, width = len(folds), self.events + outcomes.shape[2]
        scores = np.zeros((count, len(balanced) * width))
        later = np.zeros((folds.max() + 1, self._planned.shape[1], 0))
        for index in reversed(range(len(balanced))):
            step, fitted = self.step(index), []
            reward = np.zeros((len(step.lane), len(balanced) - index, width))
            reward[..., : self.events] = step.events[:, None]
            reward[:, 0, self.events :] = step.completing[:, None] * outcomes[step.lane, index + 1]
            for fold, coefficients in enumerate(later):
                targets, own = reward.reshape(len(reward), -1).copy(), folds[step.lane] == fold
                targets[:, width:] += step.onward @ coefficients
                fitted.append(self._regress(step.observed[~own], targets[~own]))
                errors = targets[own] - step.observed[own] @ fitted[-1]
                scores[step.lane[own], index * width :] += balanced[index].weights[own, None] * errors
            later = np.array(fitted)
        for fold, coefficients in enumerate(later):
            scores[folds == fold] += self._planned[folds == fold] @ coefficients
        return scores.reshape(count, len(balanced), width)

    def _regress(self, features: Features, targets: Features) -> Float[np.ndarray, "features targets"]:
        """Ridge regressions. Each target takes the penalties with the least generalised cross-validation error."""
        gram, moments = features.T @ features, features.T @ targets
        penalties = np.array([self._penalty(*pair) for pair in PENALTIES])
        inverses = np.linalg.inv(gram + penalties[..., None] * np.eye(len(gram)))
        fits, freedom = inverses @ moments, len(gram) - np.einsum("cii,ci->c", inverses, penalties)
        errors = np.square(targets).sum(0) - (fits * (moments + penalties[..., None] * fits)).sum(1)
        best = (errors / np.square(np.maximum(len(features) - 1.2 * freedom, 1e-3))[:, None]).argmin(0)
        return fits[best, :, np.arange(len(best))].T

    def _penalty(self, straight: float, curved: float) -> Float[np.ndarray, " features"]:
        penalty = np.full(self._planned.shape[1], float(curved))
        penalty[: self.basis.straight], penalty[: 1 + self.basis.actions], penalty[0] = straight, FREE, 1e-6
        return penalty

    @cached_property
    def _planned(self) -> Features:
        """Everyone at the decision, with the plan's first orders."""
        first = np.flatnonzero(self.basis.real.start == 0)
        return self.basis(first, self.plan.ordered[first])

    @property
    def _cap(self) -> float:
        """The bound on a weight of Gruber and others (2022). It rises with the cohort, so its bias vanishes."""
        count = len(self.basis.real.end)
        return float(np.sqrt(count) * np.log(count) / 5)


def _effective(weights: Values) -> float:
    return float(weights.sum() ** 2 / max(np.square(weights).sum(), 1e-9))


def _is_supported(weights: Values) -> bool:
    error = weights.std() / np.sqrt(len(weights))
    return _effective(weights) >= LEAST_EFFECTIVE and weights.mean() + 2 * error >= LEAST_MASS
