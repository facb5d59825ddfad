"""Doses, totals, combinations and first doses beyond what a handful of training subjects had."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from cdeite.support.exposure import DOSE, TOTALS, USED, Drugs, Exposure
from cdeite.support.limits import MARGIN, TINY, TRACE, Arrays, Strains, above, blur, highest
from irregular_data.cohort import Cohort

LEVELS = TRACE * 2 ** np.arange(0, 10.5, 0.5)  # Of a fading total.
TOGETHER = slice(TOTALS, TOTALS + 2)  # Doses that only the longest memory joins are a sequence.
GRACE = 1 / 8  # Of the horizon: how much sooner or later than anyone's a first dose may come.


def learn(cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray) -> Arrays:
    owner, time, exposure = drugs.trace(cohort, horizon, ends)
    dose = np.where(exposure[..., DOSE] > 0, exposure[..., DOSE], np.nan)

    first = np.full((len(cohort), len(drugs.names)), np.inf)
    elapsed = (time - began[owner]) / horizon
    np.minimum.at(first, owner, np.where(dose > 0, elapsed[:, None], np.inf))
    subjects = np.arange(len(cohort))

    frontier = np.zeros((drugs.pairs.shape[1], 2, len(LEVELS) + 1))
    totals = exposure[..., TOGETHER]
    for pair, (one, other) in enumerate(drugs.pairs.T):
        most = np.zeros((len(cohort), *frontier.shape[1:]))
        np.maximum.at(most, (owner[:, None], np.arange(2), LEVELS.searchsorted(totals[:, one])), totals[:, other])
        frontier[pair] = highest(np.maximum.accumulate(most[..., ::-1], 2)[..., ::-1], subjects)
    limits = {
        "most": highest(exposure, owner),
        "least": -highest(-dose, owner),
        "frontier": frontier,
        "earliest": -highest(-first, subjects),
        "latest": highest(first, subjects),
    }
    return {name: blur(limit) for name, limit in limits.items()}


def strains(limits: Arrays, drugs: Drugs, exposure: Exposure, elapsed: Float[np.ndarray, " queries"]) -> Strains:
    """The strain at single instants, `elapsed` horizons into a record."""
    dose, rare = exposure[..., DOSE], limits["most"][:, DOSE] == 0
    given, untreated = dose > 0, dose + exposure[..., USED] == 0
    elapsed = elapsed[:, None]
    least, earliest = np.where(rare, 0, limits["least"]), np.where(rare, 0, limits["earliest"])
    by_drug = {
        "almost nobody in training got {}": rare * given / TINY,
        "the dose of {} is above almost any in training": ~rare * above(dose, limits["most"][:, DOSE]),
        "the dose of {} is below almost any in training": given * above(least, dose),
        "the cumulative dose of {} is above almost any in training": (
            ~rare * above(exposure[..., TOTALS:], limits["most"][:, TOTALS:]).max(2)
        ),
        # A steep power, since being early or late says little until the limit is passed.
        "almost nobody in training got {} this early": given * above(earliest, elapsed + GRACE) ** 4,
        "almost nobody in training went this long without {}": untreated
        * above(elapsed, limits["latest"] + GRACE) ** 4,
    }
    result = {
        reason.format(name): strain[:, drug]
        for reason, strain in by_drug.items()
        for drug, name in enumerate(drugs.names)
    }
    return result | _combinations(limits["frontier"], drugs, exposure[..., TOGETHER])


def _combinations(
    frontier: Float[np.ndarray, "pairs 2 levels"], drugs: Drugs, totals: Float[np.ndarray, "queries drugs 2"]
) -> Strains:
    """The frontier is the most of a pair's second drug that was had with at least each level of its first."""
    one, other = drugs.pairs
    level: Int[np.ndarray, "queries drugs 2"] = LEVELS.searchsorted(totals)
    limit = frontier[np.arange(len(one))[:, None], np.arange(2), level[:, one]]
    strain = ((level[:, one] > 0) * above(totals[:, other], np.maximum(MARGIN * limit, TRACE))).max(2)
    reason = "almost nobody in training got this much of {} and {} together"
    return {reason.format(drugs.names[a], drugs.names[b]): strain[:, pair] for pair, (a, b) in enumerate(drugs.pairs.T)}
