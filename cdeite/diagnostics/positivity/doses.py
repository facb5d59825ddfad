"""Doses, totals, combinations and first doses beyond what a handful of persons in training had."""

import numpy as np
from jaxtyping import Bool, Float, Int

from cdeite.diagnostics.positivity.exposure import DOSE, TOTALS, USED, Drugs, Exposure
from cdeite.diagnostics.positivity.limits import MARGIN, TINY, TRACE, Arrays, Ratios, above, coarsen, highest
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
    persons, alike = cohort.persons, drugs.variables[:, None] == drugs.variables
    chosen = np.where(alike, first[:, None], np.inf).min(2, initial=np.inf)

    frontier = np.zeros((drugs.pairs.shape[1], 2, len(LEVELS) + 1))
    totals = exposure[..., TOGETHER]
    for pair, (one, other) in enumerate(drugs.pairs.T):
        most = np.zeros((len(cohort), *frontier.shape[1:]))
        np.maximum.at(most, (owner[:, None], np.arange(2), LEVELS.searchsorted(totals[:, one])), totals[:, other])
        frontier[pair] = highest(np.maximum.accumulate(most[..., ::-1], 2)[..., ::-1], persons)
    limits = {
        "most": np.where(drugs.pooled[:, None], 0, highest(exposure, persons[owner])),
        "least": -highest(-dose, persons[owner]),
        "frontier": frontier,
        "earliest": -highest(-first, persons),
        "latest": highest(first, persons),
        "chosen_by": highest(chosen, persons),
    }
    return {name: coarsen(limit) for name, limit in limits.items()}


def untreated(exposure: Exposure) -> Bool[np.ndarray, "queries drugs"]:
    return np.asarray(exposure[..., DOSE] + exposure[..., USED] == 0)


def ratios(
    limits: Arrays,
    drugs: Drugs,
    exposure: Exposure,
    waited: Bool[np.ndarray, "queries drugs"],
    elapsed: Float[np.ndarray, " queries"],
) -> Ratios:
    """Violation ratios at single instants, `elapsed` horizons into a record. `waited` marks drugs not yet had."""
    dose, rare = exposure[..., DOSE], limits["most"][:, DOSE] == 0
    given, elapsed = dose > 0, elapsed[:, None]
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
        "almost nobody in training went this long without {}": waited * _overdue(elapsed, limits["latest"], earliest),
    }
    result = {
        reason.format(name): ratio[:, drug]
        for reason, ratio in by_drug.items()
        for drug, name in enumerate(drugs.names)
    }
    for index in np.unique(drugs.variables):
        own, variable = drugs.variables == index, drugs.scaling.variables[index]
        if variable.categories:
            overdue = _overdue(elapsed[:, 0], limits["chosen_by"][own][0], limits["earliest"][own].min())
            result[f"no {variable.name} is set, as it almost always was by now"] = waited[:, own].all(1) * overdue
    return result | _combinations(limits["frontier"], drugs, exposure[..., TOGETHER])


def _overdue(elapsed: np.ndarray, latest: np.ndarray, earliest: np.ndarray) -> np.ndarray:
    """Where first doses all came at one age, no record shows a wait, so there is no grace."""
    grace = np.clip(latest - np.minimum(earliest, 1 / TINY), 0, GRACE)
    return np.asarray(above(elapsed, latest + grace) ** 4)


def _combinations(
    frontier: Float[np.ndarray, "pairs 2 levels"], drugs: Drugs, totals: Float[np.ndarray, "queries drugs 2"]
) -> Ratios:
    """The frontier is the most of a pair's second drug that was had with at least each level of its first."""
    one, other = drugs.pairs
    level: Int[np.ndarray, "queries drugs 2"] = LEVELS.searchsorted(totals)
    limit = frontier[np.arange(len(one))[:, None], np.arange(2), level[:, one]]
    ratio = ((level[:, one] > 0) * above(totals[:, other], np.maximum(MARGIN * limit, TRACE))).max(2)
    reason = "almost nobody in training got this much of {} and {} together"
    return {reason.format(drugs.names[a], drugs.names[b]): ratio[:, pair] for pair, (a, b) in enumerate(drugs.pairs.T)}
