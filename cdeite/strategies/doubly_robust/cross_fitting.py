"""Generalised linear models on the basis, each fitted without one fold of the persons."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.special import logit

from cdeite.likelihoods import Bernoulli, Likelihood
from cdeite.strategies.doubly_robust.basis import FeatureMap, Features, Prognosis
from cdeite.training.laplace import regress

FOLDS, MOST_ROWS = 5, 12_000
SHARP = 0.1  # The least precision of a prior, since a protocol makes for steep slopes.
CERTAIN = 30.0  # Log odds.


def cross_fitted(
    basis: FeatureMap, table: Features, values: np.ndarray, likelihood: Likelihood, fold: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "folds features"]:
    """Of whether something happened, which is the last column of `values`. Any features past the basis are loose."""
    happened, random = values.reshape(len(values), -1)[:, -1] > 0, np.random.default_rng(0)
    curved, loose = range(basis.straight, basis.width), range(basis.width, table.shape[1])
    scale = np.where(np.isin(np.arange(table.shape[1]), curved), 0.5, 1)  # The prior's bound would leave them too free.
    weights = np.zeros((FOLDS, table.shape[1]))
    for one, own in enumerate(weights):
        if 0 < happened[fold != one].sum() < (fold != one).sum():
            rows, seen = (torch.from_numpy(part[fold != one]) for part in (table * scale, values))
            own[:] = regress(rows, seen, likelihood, random, loose, SHARP, curved)[:, 0, 0].numpy() * scale
        else:  # The other folds show no contrast, so only the overall share is known.
            own[0] = np.clip(logit(happened.mean()), -CERTAIN, CERTAIN)
    return weights


def with_prognosis(basis: FeatureMap, events: int, folds: Int[np.ndarray, " subjects"]) -> FeatureMap:
    """Pooled over the steps, each of which has too few events for more than a straight line."""
    real = basis.real
    first, last = real.spans
    seen = np.flatnonzero((real.completes | (real.ending >= 0))[last])
    seen = seen[:: 1 + len(seen) // MOST_ROWS]
    if not events or not len(seen):
        return basis
    table, lane, ending = basis(first[seen], real.given[first[seen]]), real.lane[first[seen]], real.ending[last[seen]]
    each = [cross_fitted(basis, table, ending == one, Bernoulli(), folds[lane]) for one in range(events)]
    prognosis = Prognosis(np.stack(each, 2), folds, max(len(real.grid) / 2, 2))
    return replace(basis, prognosis=prognosis._replace(spread=prognosis(lane, table).std(0).clip(min=1e-3)))
