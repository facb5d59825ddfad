"""The weight of each real subject in each step, and how far the data support a plan.

A product of inverse probabilities is noisy, so it is smoothed over the state, and then moved just enough to make the
real subjects resemble those under the plan. Where inverse weights fail, that move is all there is: a linear estimate of
the Riesz representer.
"""

from typing import NamedTuple

import numpy as np

from cdeite.strategies.doubly_robust.basis import FREE, MOST_CURVED
from cdeite.strategies.doubly_robust.steps import Steps, Transition, Values

WEIGHTED, ORTHOGONAL = "doubly robust", "orthogonal correction"
LEAST_EFFECTIVE, LEAST_BALANCED = 30, 15  # Effective sample sizes, of the inverse weights and of the balancing ones.
LEAST_MASS = 0.9  # Inverse weights average 1, unless some subjects could never have followed the plan.
MOST_NEGATIVE = 0.2  # Balancing weights that are more negative than this, beside their total, are extrapolating.
DEPARTING = 0.03  # The share of followers who must leave the plan at a step, for the weights to be smoothed there.
HALF_SMOOTHED = 500  # The effective sample size at which weights are half smoothed. Far past it, they hardly are.
PENALTIES, SMOOTHING = (3, 30), 30  # Ridge penalties for balancing, as in `FeatureMap.penalty`, and for smoothing.


class Balanced(NamedTuple):
    weights: Values
    method: str
    effective: float  # The sample size.


def balance(steps: Steps, most: int) -> list[Balanced]:
    """For as many steps as the data support, up to `most`."""
    count, target, found = len(steps.planned), steps.planned.sum(0), list[Balanced]()
    # What each subject brings to the next step, as it is and smoothed; and the weights of those who have had an event.
    exact, smooth, ended = np.array([[1.0], [1.0], [0.0]]).repeat(count, 1)
    is_weighted, effective, penalty = True, float(count), np.diag(steps.basis.penalty(*PENALTIES))
    for index in range(most):
        if len(steps.segments(index)) < 2:
            break
        step = steps[index]
        lane, kept = step.lane, step.events.sum(1) + step.completing
        brought = smooth[lane]
        # Smoothing pays only where the product is about to grow. After a single decision it would just blur it.
        if brought @ step.departs > DEPARTING * brought.sum():
            brought = brought + (_smoothed(steps, step, brought) - brought) / (1 + effective / HALF_SMOOTHED)
        inverse, start = (np.minimum(part * step.adhering, steps.cap) for part in (exact[lane], brought))
        start *= _effective(start) >= LEAST_EFFECTIVE * len(lane) / count
        everyone = ended + np.bincount(lane, inverse * kept, count)
        effective, error = _effective(everyone), everyone.std() / np.sqrt(count)
        is_weighted = is_weighted and effective >= LEAST_EFFECTIVE and everyone.mean() + 2 * error >= LEAST_MASS

        gram = step.observed.T @ step.observed + penalty
        weights = start + step.observed @ np.linalg.solve(gram, target - start @ step.observed)
        balanced = count**2 / max(target @ np.linalg.solve(gram, target), 1e-9)
        is_near = balanced >= LEAST_BALANCED and -weights.clip(max=0).sum() <= MOST_NEGATIVE * weights.sum()
        if is_weighted:
            found.append(Balanced(weights, WEIGHTED, effective))
        elif index < steps.plan.regressible and kept.mean() > 0.5 and is_near:
            found.append(Balanced(weights, ORTHOGONAL, balanced))
        else:
            break
        exact, smooth = (np.bincount(lane, part * step.returning, count) for part in (inverse, start))
        ended[lane], target = inverse * step.events.sum(1), weights @ step.onward
    return found


def _smoothed(steps: Steps, step: Transition, weights: Values) -> Values:
    """Their regression on the state. If that holds what matters of the past, it does as well with far less noise."""
    actions = steps.basis.actions
    running, rest = np.split(step.observed[:, 1 + actions : steps.basis.straight], [actions], 1)
    products = (running[..., None] * rest[:, None, :MOST_CURVED]).reshape(len(rest), -1)
    design = np.column_stack([np.ones(len(rest)), running, rest, products])
    penalty = np.where(np.arange(design.shape[1]) <= actions, FREE, SMOOTHING)
    fitted = (design @ np.linalg.solve(design.T @ design + np.diag(penalty), weights @ design)).clip(min=0)
    return np.asarray(fitted * weights.sum() / max(fitted.sum(), 1e-9))


def _effective(weights: Values) -> float:
    return float(weights.sum() ** 2 / max(np.square(weights).sum(), 1e-9))
