"""Sparse least squares with no threshold to set: drop terms one by one, and let held-out persons say when to stop."""

import numpy as np
from jaxtyping import Float, Int

RIDGE = 1e-10  # On terms of unit size. It only settles those that repeat each other.
MOST_TERMS = 24


def least_squares(gram: Float[np.ndarray, "terms terms"], moment: Float[np.ndarray, " terms"]) -> np.ndarray:
    return np.linalg.solve(steadied(gram), moment)


def steadied(gram: Float[np.ndarray, "terms terms"]) -> Float[np.ndarray, "terms terms"]:
    return gram + np.diag(np.where(gram.diagonal() > 0, RIDGE * gram.diagonal(), 1))


def eliminate(
    gram: Float[np.ndarray, "terms terms"], moment: Float[np.ndarray, " terms"], group: Int[np.ndarray, " terms"]
) -> Float[np.ndarray, "fits terms"]:
    """Ever sparser fits, each without the term that the one before needed least. Groups from 0 up keep a term."""
    size = np.sqrt(steadied(gram).diagonal())
    gram, moment = gram / np.outer(size, size), moment / size
    active, fits = np.flatnonzero(gram.diagonal() > 0), []
    inverse = np.linalg.inv(steadied(gram[np.ix_(active, active)]))
    while len(active):
        is_last = (group[active] >= 0) & (np.bincount(group[active] + 1)[group[active] + 1] == 1)
        if len(active) <= MOST_TERMS or is_last.all():
            inverse = np.linalg.inv(steadied(gram[np.ix_(active, active)]))  # Free of the updates' round-off.
            fits.append(np.zeros(len(gram)))
            fits[-1][active] = inverse @ moment[active]
        if is_last.all():
            break
        need = np.where(is_last, np.inf, (inverse @ moment[active]) ** 2 / inverse.diagonal())
        rest = np.arange(len(active)) != (worst := need.argmin())
        update = np.outer(inverse[rest, worst], inverse[worst, rest] / inverse[worst, worst])
        active, inverse = active[rest], inverse[np.ix_(rest, rest)] - update
    return np.reshape(fits or [np.zeros(len(gram))], (-1, len(gram))) / size


def simplest(losses: Float[np.ndarray, "choices persons"], negligible: float = 0.0) -> int:
    """The last choice whose total loss is within one standard error of the least, or within `negligible` of it."""
    losses = np.nan_to_num(losses, nan=1e100).clip(max=1e100)
    gaps = losses - losses[losses.sum(1).argmin()]
    # One wild loss is its own standard error, and must not pass for a tie.
    error = np.minimum(gaps.std(1), losses[losses.sum(1).argmin()].std()) * np.sqrt(gaps.shape[1])
    return int(np.flatnonzero(gaps.sum(1) <= error + negligible)[-1])
