"""Which likelihood each outcome gets. A Gaussian is quicker and finer, so it is left only on clear evidence."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from cdeite.likelihoods.base import Likelihood
from cdeite.likelihoods.families import Bernoulli, Hurdle, NegativeBinomial, Ordinal
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.privacy import HANDFUL, shared
from irregular_data.scaling import MAX_CATEGORIES, MOST_LEVELS
from irregular_data.variables import Variable

FEW_LEVELS = 7  # More are a score only if whole and from near zero. Otherwise they are a rounded measurement.
NEAR_ZERO = 3
SMALL_COUNT = 10  # The most that a count's median may be, zeros aside.
LOW_COUNTS = 0.05  # The least share of a count that is 0 or 1. Further from zero, a Gaussian is close enough.
STEADY = 0.7  # Of the variance between successive readings, over the mean.
MANY_ZEROS = 0.3
STRAY = 0.01  # A share of values that is too small to decide anything.


def likelihoods_for(cohort: Cohort, given: Mapping[str, Likelihood]) -> dict[str, Likelihood]:
    """By name, those of the outcomes that are not Gaussian."""
    chosen, person = {}, cohort.persons.repeat(cohort.counts)
    for index, name in enumerate(cohort.names("outcome")):
        rows = cohort.variable == index
        if cohort.censored_shares[index]:
            if name in given:
                raise DataError(
                    f"{name!r} has censored values, such as <0.5, which only the Gaussian can take. Leave it out of "
                    "likelihoods=, or read it with censored='limit', 'half' or 'omit'."
                )
        elif likelihood := given.get(name) or choose(cohort.variables[index], cohort.value[rows], person[rows]):
            chosen[name] = likelihood
    return chosen


def choose(
    outcome: Variable, values: Float[np.ndarray, " rows"], person: Int[np.ndarray, " rows"]
) -> Likelihood | None:
    """By the outcome's kind or, if that is "auto", by its values. None stands for the Gaussian."""
    if outcome.kind not in ("auto", "ordinal"):
        return {"binary": Bernoulli(), "count": NegativeBinomial()}.get(outcome.kind)
    if outcome.kind == "ordinal":
        if not 2 <= len(levels := shared(values, person)) <= MAX_CATEGORIES:
            raise DataError(
                f"{outcome.name!r} is declared 'ordinal', and {len(levels)} of its values are shared by {HANDFUL} "
                f"persons or more. That must be 2 to {MAX_CATEGORIES}. Declare it 'continuous', or give its levels in "
                f"likelihoods={{{outcome.name!r}: cdeite.likelihoods.Ordinal([0, 1, 2])}}."
            )
        return Ordinal(levels)
    if np.count_nonzero(np.bincount(person)) < HANDFUL or values.min() == values.max():
        return None
    if np.isin(values, (0, 1)).all():
        return Bernoulli()
    positive, is_amount = values[values > 0], values.min() >= 0
    is_whole = (values[values != 0] % 1 > 0).mean() <= STRAY  # Readings that share a time are averaged into halves.
    levels = shared(values, person) if len(np.unique(values[:1000])) <= 2 * MOST_LEVELS else []
    most = MOST_LEVELS if is_whole and min(levels, default=0) <= NEAR_ZERO else FEW_LEVELS
    is_count = is_whole and is_amount and np.median(positive) <= SMALL_COUNT and (values <= 1).mean() >= LOW_COUNTS
    is_score = 2 <= len(levels) <= most and np.isin(positive if is_amount else values, levels).mean() >= 1 - STRAY
    # A count thins out towards its greatest values, and a score stops short. Nor is a count steadier than Poisson's.
    changes = np.diff(values)[np.diff(person) == 0]
    is_steady = np.square(changes).sum() / 2 < STEADY * values.mean() * len(changes)
    if is_score and (not is_count or is_steady or (positive == levels[-1]).mean() >= 2 * STRAY):
        return Ordinal(levels)
    if is_count:
        return NegativeBinomial()
    return Hurdle() if is_amount and (values == 0).mean() >= MANY_ZEROS else None
