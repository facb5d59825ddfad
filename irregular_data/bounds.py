"""The bounds that an outcome's values make evident. A mere extreme is none: the next patient may well pass it."""

import math
from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Float, Int

from irregular_data.privacy import HANDFUL

OPEN = (-math.inf, math.inf)
PILE = 0.02  # The least share of the readings that shows a bound.
STRAY = 0.001  # The share that may lie past a pile, as errors of charting.
CLIFF = 10  # How many times fewer those are than a tail that thinned out smoothly would hold.
NEAR = 0.25  # To zero, in standard deviations.

Values = Float[np.ndarray, " rows"]


def evident_bounds(
    values: Values, owner: Int[np.ndarray, " rows"], persons: Int[np.ndarray, " subjects"], sides: Collection[int] = ()
) -> tuple[float, float]:
    """Where readings pile up at an extreme, and zero if they crowd up to it and never cross.

    A pile on one of the `sides` that are censored is the assay's limit, which the true values pass.
    """
    # A record's first reading may be set by design, as a change from baseline is 0.
    is_later, person = np.diff(owner, prepend=-1) == 0, persons[owner]

    def is_common(rows: Bool[np.ndarray, " rows"], least: int) -> bool:
        return len(np.unique(person[rows & is_later])) >= least and rows[is_later].mean() >= PILE

    def ceiling(values: Values) -> float:
        top = np.quantile(values, 1 - STRAY, method="higher")
        at, below = ((values == value).sum() for value in (top, values.max(where=values < top, initial=-math.inf)))
        # Rounding makes ties too, but those thin out, and at a bound they stop short.
        is_pile = below > 0 and at * min(at / below, 1) ** 2 >= CLIFF * (1 + (values > top).sum())
        return float(top) if is_pile and is_common(values == top, HANDFUL) else math.inf

    if not len(values):
        return OPEN
    low = -math.inf if -1 in sides else 0.0 - ceiling(-values)
    if low == -math.inf and values.min() >= 0 and is_common(values < NEAR * values.std(), 4 * HANDFUL):
        low = 0.0
    return low, math.inf if 1 in sides else ceiling(values)
