"""Sequential regression, which gives each subject's doubly robust score.

With V(k) the expected result from step k on, under the plan, and Q(k) the same given the treatment really given at k:

    score = V(0) + sum over k of weight(k) * (reward(k) + V(k + 1) - Q(k))

If the weights are right the sum telescopes, whatever the regressions. If the regressions are right, every term has mean
zero, whatever the weights.
"""

import numpy as np
from jaxtyping import Float, Int

from cdeite.strategies.doubly_robust.balancing import Balanced
from cdeite.strategies.doubly_robust.basis import Features
from cdeite.strategies.doubly_robust.steps import Steps

PENALTIES = [(straight, straight * more) for straight in (1, 10, 100, 1000) for more in (1, 10, 100)]
CAUTION = 1.2  # Generalised cross-validation overfits small samples, unless degrees of freedom count a little more.


def scores(
    steps: Steps,
    balanced: list[Balanced],
    outcomes: Float[np.ndarray, "subjects grid outcomes"],
    folds: Int[np.ndarray, " subjects"],
) -> Float[np.ndarray, "subjects steps columns"]:
    """By the end of each step: each event's incidence, and then each outcome times being event-free.

    A subject's regressions are those that were fitted without its fold.
    """
    events, width = steps.events, steps.events + outcomes.shape[2]
    totals, penalties = np.zeros((len(folds), len(balanced) * width)), [steps.basis.penalty(*one) for one in PENALTIES]
    later = np.zeros((folds.max() + 1, steps.planned.shape[1], 0))
    for index in reversed(range(len(balanced))):
        step, fitted = steps[index], []
        reward = np.zeros((len(step.lane), len(balanced) - index, width))
        reward[..., :events] = step.events[:, None]
        reward[:, 0, events:] = step.completing[:, None] * outcomes[step.lane, index + 1]
        for fold, coefficients in enumerate(later):
            targets, own = reward.reshape(len(reward), -1).copy(), folds[step.lane] == fold
            targets[:, width:] += step.onward @ coefficients
            fitted.append(ridge(step.observed[~own], targets[~own], np.array(penalties)))
            errors = targets[own] - step.observed[own] @ fitted[-1]
            totals[step.lane[own], index * width :] += balanced[index].weights[own, None] * errors
        later = np.array(fitted)
    for fold, coefficients in enumerate(later):
        totals[folds == fold] += steps.planned[folds == fold] @ coefficients
    return totals.reshape(len(folds), len(balanced), width)


def ridge(
    features: Features, targets: Float[np.ndarray, "rows targets"], penalties: Float[np.ndarray, "candidates features"]
) -> Float[np.ndarray, "features targets"]:
    """Each target takes the penalties with the least generalised cross-validation error."""
    gram, moments = features.T @ features, features.T @ targets
    inverses = np.linalg.inv(gram + penalties[..., None] * np.eye(len(gram)))
    fits, freedom = inverses @ moments, len(gram) - np.einsum("cii,ci->c", inverses, penalties)
    errors = np.square(targets).sum(0) - (fits * (moments + penalties[..., None] * fits)).sum(1)
    best = (errors / np.square(np.maximum(len(features) - CAUTION * freedom, 1e-3))[:, None]).argmin(0)
    return fits[best, :, np.arange(len(best))].T
