"""Limits that enough persons in training have reached, so that they are evidence and identify nobody.

Each positivity rule has `learn`, which finds its limits, and `ratios`, which compares a question with them.
A violation ratio is 1 at the limit and greater beyond it.
"""

import numpy as np
from jaxtyping import Float, Int

from irregular_data.privacy import HANDFUL

MARGIN = 1.1  # How far past a limit still counts as at it.
TRACE = 0.101  # A fading total below this is nothing. It is no round number, so that round doses never tie with it.
TINY = 1e-12  # Dividing by this makes a rule that is simply broken or not into a ratio.

Arrays = dict[str, np.ndarray]
Ratios = dict[str, np.ndarray]  # Violation ratios, by the reason that a flag would give.


def highest(values: Float[np.ndarray, "rows ..."], person: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The highest value that a handful of persons reached, or -inf. NaN is no value."""
    order = person.argsort(kind="stable")
    first = np.flatnonzero(np.diff(person[order], prepend=-1))
    if len(first) < HANDFUL:
        return np.full(values.shape[1:], -np.inf)
    peaks = np.fmax(np.fmax.reduceat(values[order], first), -np.inf)
    return np.asarray(np.partition(peaks, -HANDFUL, 0)[-HANDFUL])


def coarsen(values: np.ndarray) -> np.ndarray:
    """Round to a grid of 4% steps, so that a saved limit is nobody's own value. Negatives become zero."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.exp2(np.round(16 * np.log2(np.maximum(values, 0))) / 16))


def above(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The violation ratio of an upper limit."""
    return values / (MARGIN * limit + TINY)
