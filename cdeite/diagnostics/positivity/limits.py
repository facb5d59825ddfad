"""What enough persons in training have reached. Every rule gives a strain, which is over 1 beyond its limit."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from irregular_data.privacy import HANDFUL

MARGIN = 1.1  # How far past a limit still counts as at it.
TRACE = 0.101  # A fading total below this is nothing. It is no round number, so that round doses never tie with it.
TINY = 1e-12

Arrays = dict[str, np.ndarray]
Strains = dict[str, np.ndarray]


def highest(values: Float[np.ndarray, "rows ..."], person: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The highest value that a handful of persons reached, or -inf. NaN is no value."""
    order = person.argsort(kind="stable")
    first = np.flatnonzero(np.diff(person[order], prepend=-1))
    if len(first) < HANDFUL:
        return np.full(values.shape[1:], -np.inf)
    peaks = np.fmax(np.fmax.reduceat(values[order], first), -np.inf)
    return np.asarray(np.partition(peaks, -HANDFUL, 0)[-HANDFUL])


def blur(values: np.ndarray) -> np.ndarray:
    """Round to a grid of 4% steps, so that a saved limit is nobody's own value. Negatives become zero."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.exp2(np.round(16 * np.log2(np.maximum(values, 0))) / 16))


def above(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return values / (MARGIN * limit + TINY)
